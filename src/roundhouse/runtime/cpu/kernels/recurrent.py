"""The recurrent operations of hybrids. Tokens go one at a time, so no way of cutting up a prompt changes a bit."""

from roundhouse.runtime.cpu.kernels.rowwise import row_of
from roundhouse.runtime.cpu.kernels.simd import (
    Pointer,
    Record,
    Vector,
    absolute,
    at,
    exp,
    floats,
    fma,
    int64s,
    kernel,
    lane_sum,
    larger,
    load,
    prefetch,
    splat,
    sqrt,
    store,
)
from roundhouse.runtime.ops import LENGTH_EPSILON
from roundhouse.weights.quantize import LANES


@kernel
def convolve(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    """A `span` of channels through one chunk, with `parts` taps. The state is the rows just before the chunk."""
    chunk, first = at(int64s(step.chunk), 3 * (task // op.repeat)), task % op.repeat * op.span
    state, weights, kept = row_of(op.keys, op.head_stride, chunk[2]), floats(op.weight), op.parts - 1
    for row in range(chunk[1]):
        out, total = row_of(op.out, op.out_stride, chunk[0] + row), at(weights, op.parts * op.width)
        for tap in range(op.parts):
            source = row + tap - kept
            x = row_of(op.x, op.x_stride, chunk[0] + source) if source >= 0 else at(state, (row + tap) * op.width)
            for i in range(first, first + op.span, LANES):
                store(out, i, fma(load(x, i), load(weights, tap * op.width + i), load(total, i)))
            total = out
    for row in range(kept):
        source = chunk[1] + row - kept
        x = row_of(op.x, op.x_stride, chunk[0] + source) if source >= 0 else at(state, (source + kept) * op.width)
        for i in range(first, first + op.span, LANES):
            store(state, row * op.width + i, load(x, i))


@kernel
def _softplus(x: Vector) -> Vector:
    """log(1 + u) is twice the inverse tanh of u / (2 + u), whose series is short for u up to 1."""
    small = exp(splat(0.0) - absolute(x))
    ratio, series = small / (splat(2.0) + small), splat(0.0)
    for power in range(15, 0, -2):
        series = fma(series, ratio * ratio, splat(2.0 / power))
    return fma(series, ratio, larger(splat(0.0), x))


@kernel
def delta_rule(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    """One head through one chunk. `part` is the length of a key.

    A head's state is [strip of 16 values][key][16], so that a strip stays in the cache between its two passes.
    """
    head, chunk = task // step.chunks, at(int64s(step.chunk), 3 * (task % step.chunks))
    state, settings = at(row_of(op.keys, op.head_stride, chunk[2]), head * op.part * op.span), floats(op.weight)
    first = head // (op.repeat // op.num_kv_heads) * op.part
    for row in range(chunk[0], chunk[0] + chunk[1]):
        query, key = at(row_of(op.y, op.y_stride, row), first), at(row_of(op.z, op.z_stride, row), first)
        value = at(row_of(op.x, op.x_stride, row), head * op.span)
        out = at(row_of(op.out, op.out_stride, row), head * op.span)
        queries = keys = products = splat(0.0)
        for i in range(0, op.part, LANES):
            q, k = load(query, i), load(key, i)
            queries, keys, products = fma(q, q, queries), fma(k, k, keys), fma(q, k, products)
        query_scale = splat(1.0 / sqrt((lane_sum(queries) + LENGTH_EPSILON) * op.part))
        key_scale, overlap = splat(1.0 / sqrt(lane_sum(keys) + LENGTH_EPSILON)), splat(lane_sum(products))
        rate = splat(1.0) / (splat(1.0) + exp(splat(-row_of(op.w, op.w_stride, row)[head])))
        time_step = _softplus(splat(row_of(op.a, op.a_stride, row)[head] + settings[op.repeat + head]))
        decay = exp(splat(-settings[head]) * time_step)
        for i in range(0, op.span, LANES):
            strip, held, seen = at(state, i * op.part), splat(0.0), splat(0.0)
            for j in range(op.part):
                prefetch(at(strip, (op.part + j) * LANES))
                cell = load(strip, j * LANES)
                held, seen = fma(cell, splat(key[j]), held), fma(cell, splat(query[j]), seen)
            change = (load(value, i) - held * decay * key_scale) * rate * key_scale
            for j in range(op.part):
                store(strip, j * LANES, fma(change, splat(key[j]), load(strip, j * LANES) * decay))
            store(out, i, fma(change, overlap, seen * decay) * query_scale)
