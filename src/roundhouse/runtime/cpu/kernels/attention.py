"""Paged, grouped-query attention, a segment of tokens at a time. `kv_cache.py` lays the blocks out.

A segment gives each query a partial result: a weighted sum of values, the highest score, and the sum of the weights.
Those are merged in order. Segments are fixed by position, so it makes no difference whether one task merges them as it
goes, or each is a task and `merge_attention` does.

A task's queries may see different ranges of tokens. Outside its own range a query's weights are exactly zero, and
adding a zero changes nothing, so its result does not depend on its neighbours.
"""

import math
from collections.abc import Callable

from roundhouse.runtime.cpu.kernels.activations import cap_values
from roundhouse.runtime.cpu.kernels.float_tiles import float_tile, paged_tile
from roundhouse.runtime.cpu.kernels.kv_cache import LARGEST_VALUE, scale_by_length
from roundhouse.runtime.cpu.kernels.rowwise import row_of
from roundhouse.runtime.cpu.kernels.simd import (
    ISA,
    Pointer,
    Record,
    as_floats,
    as_int16s,
    at,
    exp,
    first_lane,
    floats,
    fma,
    int32s,
    int64s,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    splat,
    store,
    within,
)
from roundhouse.runtime.cpu.structs import QUERIES, SEGMENT, TILE_FIELDS
from roundhouse.weights.quantize import LANES

_HEIGHT, _BLOCKS = ISA.float_rows, SEGMENT // LANES
_STRIDE = SEGMENT + LANES  # an odd number of cache lines, so that rows do not evict each other
_NO_SCORE = -1e30  # as the highest of none
_WEIGHTS = 2**31 / (LARGEST_VALUE + 1) - SEGMENT  # the most that int16 weights may add up to, before rounding


@kernel
def _clear(partial: Pointer, span: int) -> None:
    for i in range(0, span + LANES, LANES):
        store(partial, i, splat(0.0))
    partial[span] = _NO_SCORE


@kernel
def _merge(partial: Pointer, span: int, other: Pointer, unit: float) -> None:
    """Both are [sum of values][highest score, sum of weights]. The `other`'s values count in that `unit`."""
    peak = larger(splat(other[span]), splat(partial[span]))
    own, added = exp(splat(partial[span]) - peak), exp(splat(other[span]) - peak)
    for i in range(0, span, LANES):
        store(partial, i, fma(load(partial, i), own, load(other, i) * splat(unit) * added))
    partial[span] = first_lane(peak)
    partial[span + 1] = first_lane(fma(splat(partial[span + 1]), own, splat(other[span + 1]) * added))


@kernel
def _highest(scores: Pointer, count: int, first: int, stop: int) -> float:
    """Of those from `first` to `stop`. The rest are hidden."""
    hidden, peaks = splat(-math.inf), splat(_NO_SCORE)
    for i in range(0, count, LANES):
        if i < first or i + LANES > stop:
            store(scores, i, within(load(scores, i), first - i, stop - i, hidden))
        peaks = larger(load(scores, i), peaks)
    peak: float = lane_max(peaks)
    return peak


@kernel
def _to_weights(scores: Pointer, count: int, value_scales: Pointer, ending: Pointer) -> float:
    """Replace scores by exponentials. `ending` has the highest, and gets their sum. Returns what a weight of 1 is."""
    peak, total = splat(ending[0]), splat(0.0)
    for i in range(0, count, LANES):
        weights = exp(load(scores, i) - peak)
        store(scores, i, weights)
        total = total + weights
    ending[1] = lane_sum(total)
    return 1.0


@kernel
def _to_int16_weights(scores: Pointer, count: int, value_scales: Pointer, ending: Pointer) -> float:
    """The same, times each value's scale."""
    peak, total, most, scaled_total = splat(ending[0]), splat(0.0), splat(1e-30), splat(0.0)
    for i in range(0, count, LANES):
        weights = exp(load(scores, i) - peak)
        scaled = larger(weights * load(value_scales, i), splat(0.0))  # a hidden token's scale may be anything
        store(scores, i, scaled)
        total, most, scaled_total = total + weights, larger(scaled, most), scaled_total + scaled
    ending[1] = lane_sum(total)
    unit: float = max(lane_max(most) / 32767.0, lane_sum(scaled_total) / _WEIGHTS)
    factor = splat(1.0 / unit)
    for i in range(0, count, LANES):
        store(as_int16s(scores), i, load(scores, i) * factor)
    return unit


def _attention(paired: bool) -> Callable[..., None]:
    """For a cache in float32, or in `paired` int16."""
    pointer_to, to_weights, packed = (int32s, _to_int16_weights, 2) if paired else (floats, _to_weights, 1)

    @kernel
    def attend(op: Record, step: Record, task: int, scratch: Pointer) -> None:
        """Some queries against some segments of one kv head. `structs.attention_scratch` has room for all this."""
        tiles, listed = (step.window_tiles, step.window_tile) if op.windowed else (step.tiles, step.tile)
        kv_head, tile = task // tiles, at(int64s(listed), TILE_FIELDS * (task % tiles))
        start, count, blocks = tile[0], tile[1], at(int64s(step.window_blocks if op.windowed else step.blocks), tile[2])
        span, size, positions, last_visible = op.span, op.part, int64s(step.positions), int64s(step.last_visible)
        group, partials = (
            op.width // span // op.num_kv_heads,
            int64s(step.window_partials if op.windowed else step.partials),
        )
        keys, values = (
            at(pointer_to(op.keys), kv_head * op.head_stride),
            at(pointer_to(op.values), kv_head * op.head_stride),
        )
        depth, wide = span // packed, span + LANES
        key_scales, value_scales, scores = scratch, at(scratch, SEGMENT), at(scratch, 2 * SEGMENT)
        queries = at(scores, QUERIES * _STRIDE)
        results, own_partials = at(queries, count * (depth + LANES)), at(floats(op.out), kv_head * group * wide)

        for q in range(count):
            row, head, query = (start + q) // group, (start + q) % group, at(queries, q * (depth + LANES))
            x = at(row_of(op.x, op.x_stride, row), (kv_head * group + head) * span)
            scale = scale_by_length(x, span) if paired else 1.0
            for i in range(0, span, LANES):
                if paired:
                    store(as_int16s(query), i, load(x, i) * splat(1.0 / scale))
                else:
                    store(query, i, load(x, i))
            query[depth] = scale * op.scalar
            _clear(at(own_partials, (partials[row] + tile[5]) * op.out_stride + head * wide), span)

        last = (start + count - 1) // group
        high = min(last_visible[last], positions[last] + op.parts) + 1
        first_block, end = max(0, positions[start // group] + 1 - op.window) // LANES, (high + LANES - 1) // LANES
        for segment in range(max(tile[3], first_block // _BLOCKS), min(tile[4], (end + _BLOCKS - 1) // _BLOCKS)):
            low, stop = max(first_block, segment * _BLOCKS), min(end, (segment + 1) * _BLOCKS)
            # The last block's rest may hold another sequence's leftovers.
            listing, tokens = at(blocks, low), min(high, stop * LANES) - low * LANES
            for index in range(stop - low):  # while their values are fetched
                panel, ahead = at(keys, listing[index] * size), at(values, listing[index] * size)
                for q in range(0, count, _HEIGHT):
                    query, out = at(queries, q * (depth + LANES)), at(scores, q * _STRIDE + index * LANES)
                    float_tile(min(_HEIGHT, count - q), query, depth + LANES, panel, depth, out, _STRIDE, False, ahead)
                if paired:
                    store(key_scales, index * LANES, load(as_floats(panel), size - LANES))
                    store(value_scales, index * LANES, load(as_floats(ahead), size - LANES))

            for q in range(count):
                row, own, ending = (start + q) // group, at(scores, q * _STRIDE), at(results, q * wide + span)
                factor = splat(queries[q * (depth + LANES) + depth])
                for i in range(0, tokens, LANES):
                    store(own, i, load(own, i) * (factor * load(key_scales, i) if paired else factor))
                if op.weight:
                    middle = (2 * (kv_head * group + (start + q) % group) + 1) * (op.expert_stride // 2)
                    added = at(floats(op.weight), middle + low * LANES - positions[row])
                    for i in range(0, tokens, LANES):
                        store(own, i, load(own, i) + load(added, i))
                if op.limit:
                    cap_values(own, own, 0, tokens, op.limit)
                first, last = max(0, positions[row] + 1 - op.window), min(last_visible[row], positions[row] + op.parts)
                ending[0] = _highest(own, tokens, first - low * LANES, last + 1 - low * LANES)
                ending[2] = to_weights(own, tokens, value_scales, ending)

            later, pairs = at(listing, min(stop - low, end - stop)), (tokens + packed - 1) // packed
            for i in range(0, span, LANES):  # while the next keys are fetched
                base, ahead = at(values, i * LANES // packed), at(keys, i * LANES // packed)
                for q in range(0, count, _HEIGHT):
                    height, weights, out = min(_HEIGHT, count - q), at(scores, q * _STRIDE), at(results, q * wide + i)
                    paged_tile(
                        height, weights, _STRIDE, base, listing, size, LANES // packed, pairs, out, wide, ahead, later
                    )

            for q in range(count):
                row, head, result = (start + q) // group, (start + q) % group, at(results, q * wide)
                partial = at(own_partials, (partials[row] + tile[5]) * op.out_stride + head * wide)
                _merge(partial, span, result, result[span + 2])

    return attend


attend_float32, attend_int16 = map(_attention, (False, True))


@kernel
def merge_attention(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """A row's result from its partial ones. A sink is one more score, which has no value."""
    span, partials = op.span, int64s(step.window_partials if op.windowed else step.partials)
    for head in range(op.width // span):
        merged = at(row_of(op.x, op.x_stride, partials[row]), head * (span + LANES))
        for index in range(1, partials[row + 1] - partials[row]):
            _merge(merged, span, at(merged, index * op.x_stride), 1.0)
        if op.bias:
            _clear(scratch, span)
            scratch[span], scratch[span + 1] = floats(op.bias)[head], 1.0
            _merge(merged, span, scratch, 1.0)
        for i in range(0, span, LANES):
            store(row_of(op.out, op.out_stride, row), head * span + i, load(merged, i) / splat(merged[span + 1]))
