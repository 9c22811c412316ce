"""The gradients of the operations that work on one row at a time.

Unless a kernel says otherwise, `x` and `y` are the operation's own inputs, and `z` is the gradient of its result.
"""

import math
from collections.abc import Callable

from roundhouse.runtime.cpu.kernels.rowwise import integers_of, row_of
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
    lane_max,
    lane_sum,
    larger,
    load,
    smaller,
    splat,
    sqrt,
    store,
    unless_above,
    within,
)
from roundhouse.weights.quantize import LANES


@kernel
def clear(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    for i in range(0, op.width, LANES):
        store(row_of(op.out, op.out_stride, row), i, splat(0.0))


@kernel
def rms_norm_backward(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    weight = floats(op.weight)
    for first in range(0, op.width, op.span):
        x, given = at(row_of(op.x, op.x_stride, row), first), at(row_of(op.z, op.z_stride, row), first)
        out, squares, along = at(row_of(op.out, op.out_stride, row), first), splat(0.0), splat(0.0)
        for i in range(0, op.span, LANES):
            squares = fma(load(x, i), load(x, i), squares)
            along = fma(load(x, i), load(given, i) * load(weight, i), along)
        mean = lane_sum(squares) / op.span + op.scalar
        factor, share = splat(1.0 / sqrt(mean)), splat(lane_sum(along) / op.span / mean)
        for i in range(0, op.span, LANES):
            store(out, i, (load(given, i) * load(weight, i) - load(x, i) * share) * factor)


@kernel
def _sigmoid(x: Vector) -> Vector:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


def _gated(slopes: Callable[[Record, Vector, Vector], tuple[Vector, Vector]]) -> Callable[..., None]:
    """`out` gets the gate's gradient, and after it the other input's."""
    compiled = kernel(slopes)

    @kernel
    def over_row(op: Record, step: Record, row: int, scratch: Pointer) -> None:
        x, y, given = row_of(op.x, op.x_stride, row), row_of(op.y, op.y_stride, row), row_of(op.z, op.z_stride, row)
        out = row_of(op.out, op.out_stride, row)
        for i in range(0, op.width, LANES):
            of_gate, of_up = compiled(op, load(x, i), load(y, i))
            store(out, i, of_gate * load(given, i))
            store(out, op.width + i, of_up * load(given, i))

    return over_row


@_gated
def swiglu_backward(op: Record, gate: Vector, up: Vector) -> tuple[Vector, Vector]:
    share = _sigmoid(gate)
    return up * share * fma(gate, splat(1.0) - share, splat(1.0)), gate * share


@_gated
def geglu_backward(op: Record, gate: Vector, up: Vector) -> tuple[Vector, Vector]:
    share = _sigmoid(gate * fma(gate * gate, splat(0.0713548162726), splat(1.5957691216057)))
    inner = fma(gate * gate, splat(3 * 0.0713548162726), splat(1.5957691216057))
    return up * share * fma(gate * inner, splat(1.0) - share, splat(1.0)), gate * share


@_gated
def clamped_swiglu_backward(op: Record, gate: Vector, up: Vector) -> tuple[Vector, Vector]:
    limit, cut = splat(op.limit), smaller(splat(op.limit), gate)
    share, factor = _sigmoid(cut * splat(op.scalar)), larger(splat(-op.limit), smaller(limit, up)) + splat(1.0)
    slope = factor * share * fma(cut * splat(op.scalar), splat(1.0) - share, splat(1.0))
    return unless_above(slope, gate, limit), unless_above(cut * share, absolute(up), limit)


@kernel
def soft_cap_backward(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """`x` is the operation's result."""
    x, given, out = row_of(op.x, op.x_stride, row), row_of(op.z, op.z_stride, row), row_of(op.out, op.out_stride, row)
    for i in range(0, op.width, LANES):
        slope = splat(1.0) - load(x, i) * load(x, i) * splat(1.0 / (op.limit * op.limit))
        store(out, i, load(given, i) * slope)


@kernel
def log_probability(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """`out` gets its gradient, for the row's token in `picked`. `y` gets the token's logit and the sum of all
    exponentials, both from the largest logit."""
    x, out, hidden = row_of(op.x, op.x_stride, row), row_of(op.out, op.out_stride, row), splat(-math.inf)
    peaks, totals, token = hidden, splat(0.0), int64s(step.picked)[row]
    for i in range(0, op.width, LANES):
        peaks = larger(within(load(x, i), 0, op.width - i, hidden), peaks)
    peak = lane_max(peaks)
    for i in range(0, op.width, LANES):
        store(out, i, exp(within(load(x, i), 0, op.width - i, hidden) - splat(peak)))
        totals = totals + load(out, i)
    found = row_of(op.y, op.y_stride, row)
    found[0], found[1] = x[token] - peak, lane_sum(totals)
    for i in range(0, op.width, LANES):
        store(out, i, load(out, i) * splat(-1.0 / found[1]))
    out[token] += 1.0


@kernel
def combine_backward(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """For each choice, its token's row of `x` times its weight. `y` has the routes, and `z` the tokens."""
    token = integers_of(op.z, op.z_stride, row)[0]
    for rank in range(op.top_k):
        if integers_of(op.y, op.y_stride, token)[2 * op.top_k + rank] == row:
            weight, x = splat(row_of(op.y, op.y_stride, token)[op.top_k + rank]), row_of(op.x, op.x_stride, token)
            for i in range(0, op.width, LANES):
                store(row_of(op.out, op.out_stride, row), i, load(x, i) * weight)


@kernel
def gather_backward(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """The sum of a token's `span` rows of `z`, by the routes in `y`."""
    out = row_of(op.out, op.out_stride, row)
    for rank in range(op.span):
        given = row_of(op.z, op.z_stride, integers_of(op.y, op.y_stride, row)[2 * op.span + rank])
        for i in range(0, op.width, LANES):
            store(out, i, load(out, i) + load(given, i) if rank else load(given, i))


@kernel
def route_backward(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """Of a softmax's logits in `x`: over the chosen ones, if `parts`. `y` has the routes, `w` the experts' results,
    which are `part` wide, and `z` the gradient of their sum."""
    logits, out, hidden = row_of(op.x, op.x_stride, row), row_of(op.out, op.out_stride, row), splat(-math.inf)
    routes, given = integers_of(op.y, op.y_stride, row), row_of(op.z, op.z_stride, row)
    for i in range(0, op.width, LANES):
        store(out, i, hidden if op.parts else within(load(logits, i), 0, op.width - i, hidden))
    total = 0.0
    for rank in range(op.span):
        result, along = row_of(op.w, op.w_stride, routes[2 * op.span + rank]), splat(0.0)
        for i in range(0, op.part, LANES):
            along = fma(load(result, i), load(given, i), along)
        scratch[rank] = lane_sum(along) * row_of(op.y, op.y_stride, row)[op.span + rank]
        out[routes[rank]] = logits[routes[rank]]
        total += scratch[rank]
    sums = splat(0.0)
    for i in range(0, op.width, LANES):
        store(out, i, exp(load(out, i) - splat(logits[routes[0]])))
        sums = sums + load(out, i)
    for i in range(0, op.width, LANES):
        store(out, i, load(out, i) * splat(-total / lane_sum(sums)))
    for rank in range(op.span):
        out[routes[rank]] += scratch[rank]
