"""The operations that work on one row at a time."""

from roundhouse.runtime.cpu.kernels.simd import (
    Pointer,
    Record,
    at,
    floats,
    fma,
    int32s,
    int64s,
    kernel,
    lane_sum,
    load,
    splat,
    sqrt,
    store,
)
from roundhouse.weights.quantize import LANES


@kernel
def rows_of(op: Record, step: Record) -> int:
    rows: int = step.picked_rows if op.picked else step.rows * max(1, op.top_k)
    return rows


@kernel
def row_of(address: int, stride: int, row: int) -> Pointer:
    return at(floats(address), stride * row)


@kernel
def integers_of(address: int, stride: int, row: int) -> Pointer:
    return at(int32s(address), stride * row)


@kernel
def rms_norm(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    for head in range(op.width // op.span):
        x = at(row_of(op.x, op.x_stride, row), head * op.span)
        out = at(row_of(op.out, op.out_stride, row), head * op.span)
        squares = splat(0.0)
        for i in range(0, op.span, LANES):
            squares = fma(load(x, i), load(x, i), squares)
        factor = splat(1.0 / sqrt(lane_sum(squares) / op.span + op.scalar))
        for i in range(0, op.span, LANES):
            store(out, i, load(x, i) * factor * load(floats(op.weight), i))


@kernel
def layer_norm(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    x, out, total = row_of(op.x, op.x_stride, row), row_of(op.out, op.out_stride, row), splat(0.0)
    for i in range(0, op.width, LANES):
        value = load(x, i)
        store(out, i, value)
        total = total + value
    mean, squares = splat(lane_sum(total) / op.width), splat(0.0)
    for i in range(0, op.width, LANES):
        squares = fma(load(out, i) - mean, load(out, i) - mean, squares)
    factor = splat(1.0 / sqrt(lane_sum(squares) / op.width + op.scalar))
    for i in range(0, op.width, LANES):
        weight, bias = load(floats(op.weight), i), load(floats(op.weight), op.width + i)
        store(out, i, fma((load(out, i) - mean) * factor, weight, bias))


@kernel
def add(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    x, y, out = row_of(op.x, op.x_stride, row), row_of(op.y, op.y_stride, row), row_of(op.out, op.out_stride, row)
    for i in range(0, op.width, LANES):
        store(out, i, load(x, i) + load(y, i))


@kernel
def multiply(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    x, y, out = row_of(op.x, op.x_stride, row), row_of(op.y, op.y_stride, row), row_of(op.out, op.out_stride, row)
    for i in range(0, op.width, LANES):
        store(out, i, load(x, i) * load(y, i))


@kernel
def scale(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """Each `span` by its value of `y`, or without that by `scalar`."""
    x, out = row_of(op.x, op.x_stride, row), row_of(op.out, op.out_stride, row)
    for head in range(op.width // op.span):
        factor = splat(row_of(op.y, op.y_stride, row)[head] if op.y else op.scalar)
        for i in range(head * op.span, (head + 1) * op.span, LANES):
            store(out, i, load(x, i) * factor)


@kernel
def copy_heads(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """A `span` from every `part` values."""
    x, out = row_of(op.x, op.x_stride, row), row_of(op.out, op.out_stride, row)
    for head in range(op.width // op.span):
        whole = op.span - op.span % LANES
        for i in range(0, whole, LANES):
            store(out, head * op.span + i, load(x, head * op.part + i))
        for i in range(whole, op.span):
            out[head * op.span + i] = x[head * op.part + i]


@kernel
def mix(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    x, y, out = row_of(op.x, op.x_stride, row), row_of(op.y, op.y_stride, row), row_of(op.out, op.out_stride, row)
    for i in range(0, op.width, LANES):
        store(out, i, fma(load(y, i) - load(x, i), load(row_of(op.z, op.z_stride, row), i), load(x, i)))


@kernel
def rope(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """`y` holds the row's cosines, then its sines."""
    x, y, out = row_of(op.x, op.x_stride, row), row_of(op.y, op.y_stride, row), row_of(op.out, op.out_stride, row)
    half = op.part // 2
    for head in range(op.width // op.span):
        low, high = head * op.span, head * op.span + half
        whole = half - half % LANES
        for i in range(0, whole, LANES):
            first, second, cos, sin = load(x, low + i), load(x, high + i), load(y, i), load(y, half + i)
            store(out, low + i, first * cos - second * sin)
            store(out, high + i, second * cos + first * sin)
        for i in range(whole, half):
            out[low + i] = x[low + i] * y[i] - x[high + i] * y[half + i]
            out[high + i] = x[high + i] * y[i] + x[low + i] * y[half + i]
        for i in range(low + op.part, low + op.span):
            out[i] = x[i]


@kernel
def pick(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    x, out = row_of(op.x, op.x_stride, int64s(step.picked)[row]), row_of(op.out, op.out_stride, row)
    for i in range(0, op.width, LANES):
        store(out, i, load(x, i))
