"""RWKV's operations. `step.chunk` lists each chunk's first row, its number of rows, and its entry in the state cache.

A head's state is [key][value], so that a vector covers 16 values and no sum runs across its lanes.
"""

from roundhouse.runtime.cpu.kernels.rowwise import row_of
from roundhouse.runtime.cpu.kernels.simd import (
    Pointer,
    Record,
    at,
    exp,
    floats,
    fma,
    int64s,
    kernel,
    lane_sum,
    larger,
    load,
    splat,
    sqrt,
    store,
)
from roundhouse.runtime.ops import HEAD_EPSILON
from roundhouse.weights.quantize import LANES


@kernel
def shift(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    chunk = at(int64s(step.chunk), 3 * task)
    before = state = row_of(op.keys, op.head_stride, chunk[2])
    for row in range(chunk[0], chunk[0] + chunk[1]):
        for i in range(0, op.width, LANES):
            store(row_of(op.out, op.out_stride, row), i, load(before, i))
        before = row_of(op.x, op.x_stride, row)
    for i in range(0, op.width, LANES):
        store(state, i, load(before, i))


@kernel
def _four(op: Record, row: int, first: int, state: Pointer) -> None:
    """A running average of the values: its sum, its weight, and the exponent that both are scaled by."""
    settings, width = floats(op.weight), op.width
    for i in range(first, first + op.span, LANES):
        k, v = load(row_of(op.x, op.x_stride, row), i), load(row_of(op.y, op.y_stride, row), i)
        total, weight, scale = load(state, i), load(state, width + i), load(state, 2 * width + i)
        now = load(settings, width + i) + k
        old, new = exp(scale - larger(scale, now)), exp(now - larger(scale, now))
        store(row_of(op.out, op.out_stride, row), i, (old * total + new * v) / (old * weight + new))
        scale = scale + load(settings, i)
        old, new = exp(scale - larger(scale, k)), exp(k - larger(scale, k))
        store(state, i, old * total + new * v)
        store(state, width + i, old * weight + new)
        store(state, 2 * width + i, larger(scale, k))


@kernel
def _head(op: Record, row: int, first: int, state: Pointer, scratch: Pointer) -> None:
    """Versions 5 to 7. The inputs are r, k, v, the decay, and for 7 the rate at which a key's old value is removed."""
    span, width, seven = op.span, op.width, op.part == 7
    settings, out = at(floats(op.weight), first), at(row_of(op.out, op.out_stride, row), first)
    r, k = at(row_of(op.x, op.x_stride, row), first), at(row_of(op.y, op.y_stride, row), first)
    v, w = at(row_of(op.z, op.z_stride, row), first), at(row_of(op.w, op.w_stride, row), first)
    unit, removal = at(scratch, span), at(scratch, 2 * span)
    if seven:
        a, squares = at(row_of(op.a, op.a_stride, row), first), splat(0.0)
        for i in range(0, span, LANES):
            store(unit, i, load(k, i) * load(settings, 3 * width + i))
            squares = fma(load(unit, i), load(unit, i), squares)
        length = splat(max(sqrt(lane_sum(squares) + 0.0), 1e-12))
        for i in range(0, span, LANES):
            store(unit, i, load(unit, i) / length)
            store(removal, i, splat(0.0) - load(unit, i) * load(a, i))
            store(scratch, i, load(k, i) * fma(load(a, i) - splat(1.0), load(settings, 4 * width + i), splat(1.0)))
        k = scratch
    products = splat(0.0)
    for i in range(0, span, LANES):
        products = fma(load(r, i) * load(k, i), load(settings, i), products)
    bonus, total = splat(lane_sum(products)), splat(0.0)
    for i in range(0, span, LANES):
        value, result = load(v, i), splat(0.0)
        if seven:
            held = splat(0.0)
            for key in range(span):
                held = fma(load(state, key * span + i), splat(unit[key]), held)
            for key in range(span):
                cell = fma(held, splat(removal[key]), value * splat(k[key]))
                cell = fma(load(state, key * span + i), splat(w[key]), cell)
                store(state, key * span + i, cell)
                result = fma(cell, splat(r[key]), result)
        else:
            result = bonus * value
            for key in range(span):
                cell = load(state, key * span + i)
                result = fma(cell, splat(r[key]), result)
                store(state, key * span + i, fma(cell, splat(w[key]), value * splat(k[key])))
        store(out, i, result)
        total = total + result
    mean, squares = splat(lane_sum(total) / span), splat(0.0)
    for i in range(0, span, LANES):
        squares = fma(load(out, i) - mean, load(out, i) - mean, squares)
    scale = splat(1.0 / sqrt(lane_sum(squares) / span + HEAD_EPSILON))
    for i in range(0, span, LANES):
        result = fma((load(out, i) - mean) * scale, load(settings, width + i), load(settings, 2 * width + i))
        store(out, i, fma(bonus, load(v, i), result) if seven else result)


@kernel
def recur(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    """One head through one chunk. Tokens go one at a time, so no way of cutting up a prompt changes a bit."""
    chunk, first = at(int64s(step.chunk), 3 * (task % step.chunks)), task // step.chunks * op.span
    state = row_of(op.keys, op.head_stride, chunk[2])
    for row in range(chunk[0], chunk[0] + chunk[1]):
        if op.part == 4:
            _four(op, row, first, state)
        else:
            _head(op, row, first, at(state, first * op.span), scratch)
