"""Activation functions, alone and as gates."""

from collections.abc import Callable

from roundhouse.runtime.cpu.kernels.rowwise import row_of
from roundhouse.runtime.cpu.kernels.simd import (
    Pointer,
    Record,
    Vector,
    absolute,
    exp,
    fma,
    kernel,
    larger,
    load,
    smaller,
    splat,
    store,
)
from roundhouse.runtime.ops import DECAY_7
from roundhouse.weights.quantize import LANES


def _elementwise(function: Callable[[Vector], Vector]) -> Callable[[Record, Record, int, Pointer], None]:
    compiled = kernel(function)

    @kernel
    def over_row(op: Record, step: Record, row: int, scratch: Pointer) -> None:
        x, out = row_of(op.x, op.x_stride, row), row_of(op.out, op.out_stride, row)
        for i in range(0, op.width, LANES):
            store(out, i, compiled(load(x, i)))

    return over_row


@_elementwise
def gelu(x: Vector) -> Vector:
    """With the normal distribution's tail from Abramowitz and Stegun's formula 26.2.17, good to 7.5e-8."""
    t = splat(1.0) / fma(absolute(x), splat(0.2316419), splat(1.0))
    series = fma(fma(t, splat(1.330274429), splat(-1.821255978)), t, splat(1.781477937))
    series = fma(fma(series, t, splat(-0.356563782)), t, splat(0.319381530)) * t
    tail = series * splat(0.3989422804014327) * exp(x * x * splat(-0.5))
    return larger(x, splat(0.0)) - absolute(x) * tail


@_elementwise
def gelu_tanh(x: Vector) -> Vector:
    return x / (splat(1.0) + exp(x * fma(x * x, splat(-0.0713548162726), splat(-1.5957691216057))))


@_elementwise
def silu(x: Vector) -> Vector:
    return x / (splat(1.0) + exp(splat(0.0) - x))


@_elementwise
def sigmoid(x: Vector) -> Vector:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


@_elementwise
def tanh(x: Vector) -> Vector:
    return splat(2.0) / (splat(1.0) + exp(x * splat(-2.0))) - splat(1.0)


@_elementwise
def squared_relu(x: Vector) -> Vector:
    return larger(splat(0.0), x) * larger(splat(0.0), x)


@_elementwise
def decay6(x: Vector) -> Vector:
    return exp(splat(0.0) - exp(x))


@_elementwise
def decay7(x: Vector) -> Vector:
    return exp(splat(1.0) / (splat(1.0) + exp(splat(0.0) - x)) * splat(DECAY_7))


@kernel
def swiglu(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    x, y, out = row_of(op.x, op.x_stride, row), row_of(op.y, op.y_stride, row), row_of(op.out, op.out_stride, row)
    for i in range(0, op.width, LANES):
        gate = load(x, i)
        store(out, i, gate / (splat(1.0) + exp(splat(0.0) - gate)) * load(y, i))


@kernel
def geglu(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """GELU's tanh form is `x` times the sigmoid of a cubic."""
    x, y, out = row_of(op.x, op.x_stride, row), row_of(op.y, op.y_stride, row), row_of(op.out, op.out_stride, row)
    for i in range(0, op.width, LANES):
        gate = load(x, i)
        cubic = gate * fma(gate * gate, splat(-0.0713548162726), splat(-1.5957691216057))
        store(out, i, gate / (splat(1.0) + exp(cubic)) * load(y, i))


@kernel
def clamped_swiglu(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    x, y, out = row_of(op.x, op.x_stride, row), row_of(op.y, op.y_stride, row), row_of(op.out, op.out_stride, row)
    for i in range(0, op.width, LANES):
        gate = smaller(splat(op.limit), load(x, i))
        up = larger(splat(-op.limit), smaller(splat(op.limit), load(y, i)))
        store(out, i, gate / (splat(1.0) + exp(gate * splat(-op.scalar))) * (up + splat(1.0)))


@kernel
def clamp(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    x, out = row_of(op.x, op.x_stride, row), row_of(op.out, op.out_stride, row)
    for i in range(0, op.width, LANES):
        store(out, i, larger(splat(op.scalar), smaller(splat(op.limit), load(x, i))))


@kernel
def cap_values(x: Pointer, out: Pointer, first: int, stop: int, cap: float) -> None:
    for i in range(first, stop, LANES):
        store(out, i, splat(2.0 * cap) / (splat(1.0) + exp(load(x, i) * splat(-2.0 / cap))) - splat(cap))


@kernel
def soft_cap(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    cap_values(row_of(op.x, op.x_stride, row), row_of(op.out, op.out_stride, row), 0, op.width, op.limit)
