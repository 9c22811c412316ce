"""Paged, grouped-query attention. Both of its products are float tiles, because of how a block is laid out:

    keys   [kv head][block][dimension][16 tokens]
    values [kv head][block][dimension / 16][16 tokens][16 dimensions]

A tile's queries may see different ranges of tokens. Outside its own range a query's weights are exactly zero, and
adding a zero changes nothing, so its result does not depend on its neighbours.
"""

import math
from collections.abc import Callable

from roundhouse.runtime.cpu.kernels.activations import cap_values
from roundhouse.runtime.cpu.kernels.float_tiles import float_tile, paged_tile
from roundhouse.runtime.cpu.kernels.rowwise import row_of
from roundhouse.runtime.cpu.kernels.simd import (
    ISA,
    Pointer,
    Record,
    at,
    exp,
    first_lane,
    floats,
    halves,
    int64s,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    scatter,
    splat,
    store,
    within,
)
from roundhouse.weights.quantize import LANES

_QUERIES = ISA.float_rows
_BLOCKS = 4  # whose values are summed in registers


@kernel
def _store(op: Record, step: Record, row: int, keys: Pointer, values: Pointer) -> None:
    slot = int64s(step.window_slots if op.windowed else step.slots)[row]
    key, value = row_of(op.x, op.x_stride, row), row_of(op.y, op.y_stride, row)
    for head in range(op.num_kv_heads):
        block = head * op.head_stride + slot // LANES * LANES * op.span
        for i in range(0, op.span, LANES):
            scatter(keys, block + i * LANES + slot % LANES, load(key, head * op.span + i))
            store(values, block + i * LANES + slot % LANES * LANES, load(value, head * op.span + i))


@kernel
def _softmax(scores: Pointer, low: int, high: int, first: int, stop: int, sink: float) -> float:
    """Replace scores `first` to `stop` by exponentials, the rest of `low` to `high` by zeros; return their sum.

    The `sink` is one more score, which counts only in that sum.
    """
    hidden = splat(-math.inf)
    for i in range(low, first, LANES):
        store(scores, i, within(load(scores, i), first - i, stop - i, hidden))
    for i in range(stop - stop % LANES, high, LANES):
        store(scores, i, within(load(scores, i), first - i, stop - i, hidden))
    peaks = splat(sink)
    for i in range(low, high, LANES):
        peaks = larger(load(scores, i), peaks)
    peak, total = splat(lane_max(peaks)), splat(0.0)
    for i in range(low, high, LANES):
        weights = exp(load(scores, i) - peak)
        store(scores, i, weights)
        total = total + weights
    result: float = lane_sum(total) + first_lane(exp(splat(sink) - peak))
    return result


@kernel
def _attend(op: Record, step: Record, task: int, scratch: Pointer, keys: Pointer, values: Pointer) -> None:
    """One tile of queries against one kv head. `scratch` holds [queries][results][totals][scores]."""
    tiles, listed = (step.window_tiles, int64s(step.window_tile)) if op.windowed else (step.tiles, int64s(step.tile))
    kv_head, tile = task // tiles, at(listed, 3 * (task % tiles))
    start, count, blocks = tile[0], tile[1], at(int64s(step.window_blocks if op.windowed else step.blocks), tile[2])
    span, positions, last_visible = op.span, int64s(step.positions), int64s(step.last_visible)
    group = op.width // span // op.num_kv_heads
    keys, values = at(keys, kv_head * op.head_stride), at(values, kv_head * op.head_stride)
    queries, results, totals = scratch, at(scratch, _QUERIES * span), at(scratch, 2 * _QUERIES * span)
    scores = at(totals, LANES)

    high = last_visible[(start + count - 1) // group] + 1
    first_block, last_block = max(0, positions[start // group] + 1 - op.window) // LANES, (high - 1) // LANES
    stride = ((last_block + 1) | 1) * LANES  # an odd number of cache lines, so that rows do not evict each other
    block_elements = span * LANES

    for q in range(count):
        x = at(row_of(op.x, op.x_stride, (start + q) // group), (kv_head * group + (start + q) % group) * span)
        for i in range(0, span, LANES):
            store(queries, q * span + i, load(x, i) * splat(op.scalar))

    for block in range(first_block, last_block + 1):
        ahead = at(keys, blocks[min(block + 2, last_block)] * block_elements)
        if block + 2 > last_block:
            ahead = at(values, blocks[first_block + last_block - block] * block_elements)
        panel = at(keys, blocks[block] * block_elements)
        float_tile(count, queries, span, panel, span, at(scores, block * LANES), stride, False, ahead)

    for q in range(count):
        row = (start + q) // group
        first, stop = max(0, positions[row] + 1 - op.window), last_visible[row] + 1
        own, head = at(scores, q * stride), kv_head * group + (start + q) % group
        sink = floats(op.bias)[head] if op.bias else -math.inf
        if op.limit:
            cap_values(own, own, first_block * LANES, high, op.limit)
        totals[q] = _softmax(own, first_block * LANES, high, first, stop, sink)

    for block in range(first_block, last_block + 1, _BLOCKS):
        # The last block's rest may hold another sequence's leftovers.
        tokens = min(_BLOCKS * LANES, high - block * LANES)
        weights, listed = at(scores, block * LANES), at(blocks, block)
        ahead = min(_BLOCKS, max(0, last_block + 1 - block - _BLOCKS))
        for i in range(0, span, LANES):
            base, result = at(values, i * LANES), at(results, i)
            paged_tile(
                count, weights, stride, base, listed, block_elements, tokens, result, span, block > first_block, ahead
            )

    for q in range(count):
        out = at(row_of(op.out, op.out_stride, (start + q) // group), (kv_head * group + (start + q) % group) * span)
        for i in range(0, span, LANES):
            store(out, i, load(results, q * span + i) / splat(totals[q]))


def _kernels_for(pointer_to: Callable[[int], Pointer]) -> tuple[Callable[..., None], Callable[..., None]]:
    """For one type of the cache's elements."""

    @kernel
    def storing(op: Record, step: Record, row: int, scratch: Pointer) -> None:
        _store(op, step, row, pointer_to(op.keys), pointer_to(op.values))

    @kernel
    def attending(op: Record, step: Record, task: int, scratch: Pointer) -> None:
        _attend(op, step, task, scratch, pointer_to(op.keys), pointer_to(op.values))

    return storing, attending


store_float32, attend_float32 = _kernels_for(floats)
store_float16, attend_float16 = _kernels_for(halves)
