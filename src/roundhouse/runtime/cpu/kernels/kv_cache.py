"""Stores keys and values. A block is laid out so that both products of attention are tiles:

    keys   [kv head][block][dimension][16 tokens]
    values [kv head][block][dimension / 16][16 tokens][16 dimensions]

In int16, a word holds two dimensions of a key, or a dimension of two neighbouring tokens' values. A block then ends
with a scale for each of its tokens.
"""

from numba import float64

from roundhouse.runtime.cpu.kernels.rowwise import row_of
from roundhouse.runtime.cpu.kernels.simd import (
    Pointer,
    Record,
    absolute,
    as_int16s,
    at,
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
    sqrt,
    store,
)
from roundhouse.weights.quantize import LANES

_LENGTH = 32_000.0  # of a key or a query in int16, so that their product fits an int32
LARGEST_VALUE = 8191.0


@kernel
def scale_by_length(x: Pointer, count: int) -> float:
    """NaN if any of them is not finite, which integers would hide."""
    squares = splat(0.0)
    for i in range(0, count, LANES):
        squares = fma(load(x, i), load(x, i), squares)
    total = float64(lane_sum(squares))
    scale: float = sqrt(total) / _LENGTH + 1e-18 + 0.0 * total
    return scale


@kernel
def _slot(op: Record, step: Record, row: int) -> int:
    slot: int = int64s(step.window_slots if op.windowed else step.slots)[row]
    return slot


@kernel
def store_float32(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    slot, key, value = _slot(op, step, row), row_of(op.x, op.x_stride, row), row_of(op.y, op.y_stride, row)
    for head in range(op.num_kv_heads):
        block, token = head * op.head_stride + slot // LANES * op.part, slot % LANES
        for i in range(0, op.span, LANES):
            scatter(floats(op.keys), block + i * LANES + token, load(key, head * op.span + i), 1, LANES)
            store(floats(op.values), block + (i + token) * LANES, load(value, head * op.span + i))


@kernel
def store_int16(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    slot, span = _slot(op, step, row), op.span
    for head in range(op.num_kv_heads):
        block, token = head * op.head_stride + slot // LANES * op.part, slot % LANES
        key, value = at(row_of(op.x, op.x_stride, row), head * span), at(row_of(op.y, op.y_stride, row), head * span)
        keys, values = at(floats(op.keys), block), at(floats(op.values), block)
        peaks, poison = splat(1e-30), splat(0.0)
        for i in range(0, span, LANES):
            peaks, poison = larger(absolute(load(value, i)), peaks), fma(load(value, i), splat(0.0), poison)
        key_scale, value_scale = scale_by_length(key, span), lane_max(peaks) / LARGEST_VALUE
        keys[op.part - LANES + token], values[op.part - LANES + token] = key_scale + lane_sum(poison), value_scale
        for i in range(0, span, LANES):
            scatter(as_int16s(keys), i * LANES + 2 * token, load(key, i) * splat(1.0 / key_scale), 2, 2 * LANES)
            place = (i + token - token % 2) * LANES + token % 2
            scatter(as_int16s(values), place, load(value, i) * splat(1.0 / value_scale), 1, 2)
