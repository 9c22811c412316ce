"""Attention within a pack of examples, and its gradient. There is no cache: all keys are rows of the step.

A tile is the first of a few queries of one example, how many, where that example's own rows begin, and how many rows
at the pack's start it shares. So its keys lie on two sides: the shared ones, and its own. Weights are computed again
for the gradient, so memory does not grow with the square of the length.
"""

import math

from roundhouse.runtime.cpu.kernels.activations import cap_values
from roundhouse.runtime.cpu.kernels.factors import multiply_rows
from roundhouse.runtime.cpu.kernels.rowwise import row_of
from roundhouse.runtime.cpu.kernels.simd import (
    Pointer,
    Record,
    at,
    exp,
    first_lane,
    floats,
    fma,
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
from roundhouse.runtime.cpu.structs import PACK_QUERIES, TILE_FIELDS
from roundhouse.weights.quantize import LANES


@kernel
def to_panels(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    """Sixteen rows as [value][row]. Those past the step's end are zeros."""
    for row in range(task * LANES, (task + 1) * LANES if task * LANES < step.rows else 0):
        x, out = row_of(op.x, op.x_stride, row), row_of(op.out, op.out_stride, task * LANES)
        for i in range(0, op.width, LANES):
            scatter(out, i * LANES + row % LANES, load(x, i) if row < step.rows else splat(0.0), 1, LANES)


@kernel
def _seen(op: Record, tile: Pointer, query: int, side: int) -> tuple[int, int]:
    """The keys of a side that one of the tile's queries sees: the first, and the one past the last."""
    row, start, shared = tile[0] + query, tile[2], tile[3]
    earliest = shared + row - start + 1 - op.window  # as a position
    return (min(max(0, earliest), shared), shared) if side == 0 else (start + max(0, earliest - shared), row + 1)


@kernel
def _keys(op: Record, tile: Pointer, side: int) -> tuple[int, int, int]:
    """Those that any of them sees, and what is added to a key's row for its place among the tile's scores."""
    first, stop = _seen(op, tile, 0, side)[0], _seen(op, tile, tile[1] - 1, side)[1]
    return first, stop, side * (tile[3] + -tile[3] % LANES - first // LANES * LANES)


@kernel
def _stride(op: Record, tile: Pointer) -> int:
    _, stop, shift = _keys(op, tile, 1)
    return (stop + shift + LANES - 1) // LANES * LANES | LANES


@kernel
def _products(op: Record, tile: Pointer, x: Pointer, x_stride: int, panels: Pointer, stride: int, out: Pointer) -> None:
    """Of the tile's rows of `x` with each key's row in the `panels`."""
    for side in range(2):
        first, stop, shift = _keys(op, tile, side)
        for key in range(first // LANES * LANES, stop, LANES):
            panel, own = at(panels, key * stride), at(out, key + shift)
            multiply_rows(tile[1], x, (x_stride, 1), panel, LANES, op.span, own, _stride(op, tile), LANES, False)


@kernel
def _weights(op: Record, tile: Pointer, head: int, scores: Pointer, weights: Pointer) -> None:
    """`x` has the queries, and `z` the keys' panels. Neighbouring heads, `parts` of them, share a key."""
    queries, panels = (
        at(row_of(op.x, op.x_stride, tile[0]), head * op.span),
        at(floats(op.z), head // op.parts * op.span * LANES),
    )
    _products(op, tile, queries, op.x_stride, panels, op.z_stride, scores)
    hidden, stride = splat(-math.inf), _stride(op, tile)
    for query in range(tile[1]):
        own, out = at(scores, query * stride), at(weights, query * stride)
        peaks = splat(floats(op.bias)[head]) if op.bias else hidden
        for side in range(2):
            (first, stop, shift), (low, high) = _keys(op, tile, side), _seen(op, tile, query, side)
            for key in range(first // LANES * LANES, stop, LANES):
                store(own, key + shift, load(own, key + shift) * splat(op.scalar))
                if op.limit:
                    cap_values(own, own, key + shift, key + shift + LANES, op.limit)
                store(out, key + shift, within(load(own, key + shift), low - key, high - key, hidden))
                peaks = larger(load(out, key + shift), peaks)
        peak, total = splat(lane_max(peaks)), splat(0.0)
        first, stop, shift = _keys(op, tile, 1)
        for i in range(_keys(op, tile, 0)[0] // LANES * LANES, stop + shift, LANES):
            store(out, i, exp(load(out, i) - peak))
            total = total + load(out, i)
        sink = first_lane(exp(splat(floats(op.bias)[head]) - peak)) if op.bias else 0.0
        factor = splat(1.0 / (lane_sum(total) + sink))
        for i in range(_keys(op, tile, 0)[0] // LANES * LANES, stop + shift, LANES):
            store(out, i, load(out, i) * factor)


@kernel
def _mix_keys(op: Record, tile: Pointer, weights: Pointer, head: int) -> None:
    """The weighted sum of the rows of `y`, for each query."""
    out = at(row_of(op.out, op.out_stride, tile[0]), head * op.span)
    for side in range(2):
        first, stop, shift = _keys(op, tile, side)
        own, rows = at(weights, first + shift), at(row_of(op.y, op.y_stride, first), head // op.parts * op.span)
        multiply_rows(
            tile[1], own, (_stride(op, tile), 1), rows, op.y_stride, stop - first, out, op.out_stride, op.span, side > 0
        )


@kernel
def attend_pack(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    """A task is a tile and a head. `y` has the values."""
    tile, head = at(int64s(step.tile), task % step.tiles * TILE_FIELDS), task // step.tiles
    weights = at(scratch, PACK_QUERIES * _stride(op, tile))
    _weights(op, tile, head, scratch, weights)
    _mix_keys(op, tile, weights, head)


@kernel
def _add_to_keys(op: Record, tile: Pointer, weights: Pointer, x: Pointer, x_stride: int, column: int) -> None:
    for side in range(2):
        first, stop, shift = _keys(op, tile, side)
        own, out = at(weights, first + shift), at(row_of(op.out, op.out_stride, first), column)
        multiply_rows(
            stop - first, own, (1, _stride(op, tile)), x, x_stride, tile[1], out, op.out_stride, op.span, True
        )


@kernel
def attend_pack_backward(op: Record, step: Record, head: int, scratch: Pointer) -> None:
    """`y` has the keys, `w` the values' panels, and `a` the result's gradient.

    `out` gets the gradients of the queries, and after them each query head's share of the keys' and the values'.
    """
    column = head * op.span
    for row in range(step.rows):
        for i in range(column, column + op.span, LANES):
            store(row_of(op.out, op.out_stride, row), op.width + i, splat(0.0))
            store(row_of(op.out, op.out_stride, row), 2 * op.width + i, splat(0.0))
    for number in range(step.tiles):
        tile = at(int64s(step.tile), number * TILE_FIELDS)
        stride, given = _stride(op, tile), at(row_of(op.a, op.a_stride, tile[0]), column)
        weights, slopes = at(scratch, PACK_QUERIES * stride), at(scratch, 2 * PACK_QUERIES * stride)
        _weights(op, tile, head, scratch, weights)
        _products(
            op, tile, given, op.a_stride, at(floats(op.w), head // op.parts * op.span * LANES), op.w_stride, slopes
        )
        begin, end = _keys(op, tile, 0)[0] // LANES * LANES, _keys(op, tile, 1)[1] + _keys(op, tile, 1)[2]
        for first in range(0, tile[1] * stride, stride):
            total = splat(0.0)
            for i in range(first + begin, first + end, LANES):
                total = fma(load(weights, i), load(slopes, i), total)
            mean = splat(lane_sum(total))
            for i in range(first + begin, first + end, LANES):
                slope = load(weights, i) * (load(slopes, i) - mean) * splat(op.scalar)
                if op.limit:
                    slope = slope * (
                        splat(1.0) - load(scratch, i) * load(scratch, i) * splat(1.0 / (op.limit * op.limit))
                    )
                store(slopes, i, slope)
        _mix_keys(op, tile, slopes, head)
        _add_to_keys(op, tile, slopes, at(row_of(op.x, op.x_stride, tile[0]), column), op.x_stride, op.width + column)
        _add_to_keys(op, tile, weights, given, op.a_stride, 2 * op.width + column)


@kernel
def sum_heads(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """Of every `parts` neighbours."""
    x, out = row_of(op.x, op.x_stride, row), row_of(op.out, op.out_stride, row)
    for head in range(op.width // (op.span * op.parts)):
        for i in range(0, op.span, LANES):
            total = splat(0.0)
            for each in range(head * op.parts, (head + 1) * op.parts):
                total = total + load(x, each * op.span + i)
            store(out, head * op.span + i, total)
