"""Paged, grouped-query attention. Both of its products are float tiles, because of how a page is laid out:

    keys   [kv head][page][dimension][16 tokens]
    values [kv head][page][dimension / 16][16 tokens][16 dimensions]

A tile's queries may see different ranges of tokens. Outside its own range a query's weights are exactly zero, and
adding a zero changes nothing, so its result does not depend on its neighbours.
"""

import math

from roundhouse.runtime.cpu.kernels.float_tiles import float_tile, paged_tile
from roundhouse.runtime.cpu.kernels.rows import row_of
from roundhouse.runtime.cpu.kernels.simd import (
    ISA,
    Pointer,
    Record,
    at,
    exp,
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
from roundhouse.weights.formats import LANES

_QUERIES = ISA.float_rows
_PAGES = 4  # whose values are summed in registers


@kernel
def store_row(op: Record, step: Record, row: int, keys: Pointer, values: Pointer) -> None:
    slot = int64s(step.slots)[row]
    key, value = row_of(op.x, op.x_stride, row), row_of(op.y, op.y_stride, row)
    for head in range(op.kv_heads):
        page = head * op.head_stride + slot // LANES * LANES * op.span
        for i in range(0, op.span, LANES):
            scatter(keys, page + i * LANES + slot % LANES, load(key, head * op.span + i))
            store(values, page + i * LANES + slot % LANES * LANES, load(value, head * op.span + i))


@kernel
def _softmax(scores: Pointer, low: int, high: int, first: int, stop: int) -> float:
    """Replace scores `first` to `stop` by exponentials, the rest of `low` to `high` by zeros; return their sum."""
    hidden = splat(-math.inf)
    for i in range(low, first, LANES):
        store(scores, i, within(load(scores, i), first - i, stop - i, hidden))
    for i in range(stop - stop % LANES, high, LANES):
        store(scores, i, within(load(scores, i), first - i, stop - i, hidden))
    peaks = hidden
    for i in range(low, high, LANES):
        peaks = larger(load(scores, i), peaks)
    peak, total = splat(lane_max(peaks)), splat(0.0)
    for i in range(low, high, LANES):
        weights = exp(load(scores, i) - peak)
        store(scores, i, weights)
        total = total + weights
    result: float = lane_sum(total)
    return result


@kernel
def attend(op: Record, step: Record, task: int, scratch: Pointer, keys: Pointer, values: Pointer) -> None:
    """One tile of queries against one kv head. `scratch` holds [queries][results][totals][scores]."""
    kv_head, tile = task // step.tiles, at(int64s(step.tile), 3 * (task % step.tiles))
    start, count, pages = tile[0], tile[1], at(int64s(step.pages), tile[2])
    span, positions = op.span, int64s(step.positions)
    group = op.width // span // op.kv_heads
    keys, values = at(keys, kv_head * op.head_stride), at(values, kv_head * op.head_stride)
    queries, results, totals = scratch, at(scratch, _QUERIES * span), at(scratch, 2 * _QUERIES * span)
    scores = at(totals, LANES)

    high = positions[(start + count - 1) // group] + 1
    first_page, last_page = max(0, positions[start // group] + 1 - op.window) // LANES, (high - 1) // LANES
    stride = ((last_page + 1) | 1) * LANES  # an odd number of cache lines, so that rows do not evict each other
    page_size = span * LANES

    for q in range(count):
        x = at(row_of(op.x, op.x_stride, (start + q) // group), (kv_head * group + (start + q) % group) * span)
        for i in range(0, span, LANES):
            store(queries, q * span + i, load(x, i) * splat(op.scalar))

    for page in range(first_page, last_page + 1):
        ahead = at(keys, pages[min(page + 2, last_page)] * page_size)
        if page + 2 > last_page:
            ahead = at(values, pages[first_page + last_page - page] * page_size)
        panel = at(keys, pages[page] * page_size)
        float_tile(count, queries, span, panel, span, at(scores, page * LANES), stride, False, ahead)

    for q in range(count):
        stop = positions[(start + q) // group] + 1
        totals[q] = _softmax(at(scores, q * stride), first_page * LANES, high, max(0, stop - op.window), stop)

    for page in range(first_page, last_page + 1, _PAGES):
        tokens = min(_PAGES * LANES, high - page * LANES)  # the last page's rest may hold another sequence's leftovers
        weights, listed = at(scores, page * LANES), at(pages, page)
        ahead = min(_PAGES, max(0, last_page + 1 - page - _PAGES))
        for i in range(0, span, LANES):
            base, result = at(values, i * LANES), at(results, i)
            paged_tile(count, weights, stride, base, listed, page_size, tokens, result, span, page > first_page, ahead)

    for q in range(count):
        out = at(row_of(op.out, op.out_stride, (start + q) // group), (kv_head * group + (start + q) % group) * span)
        for i in range(0, span, LANES):
            store(out, i, load(results, q * span + i) / splat(totals[q]))
