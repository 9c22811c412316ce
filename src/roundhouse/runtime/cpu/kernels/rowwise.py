"""The operations that work on one row at a time."""

from roundhouse.runtime.cpu.kernels.simd import (
    Pointer,
    Record,
    absolute,
    at,
    floats,
    fma,
    int8s,
    int16s,
    int32s,
    int64s,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    rounded,
    splat,
    sqrt,
    store,
)
from roundhouse.weights.quantize import INT4_GROUP, INT4_GROUP_WORDS, INT8_GROUP, LANES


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


@kernel
def quantize_int16(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """Write the row as [scale, unused to 64 bytes][int16 values, zeros to a whole group].

    Sixteen bits keep the few huge activations of a language model from flattening all the others.
    """
    x = row_of(op.x, op.x_stride, row)
    peaks, poison = splat(1e-30), splat(0.0)
    for i in range(0, op.width, LANES):
        peaks = larger(absolute(load(x, i)), peaks)
        poison = poison + load(x, i) * splat(0.0)  # NaN if any input is not finite, which integers would hide
    peak = lane_max(peaks)
    row_of(op.out, op.out_stride, row)[0] = peak / 32767.0 + lane_sum(poison)
    out = int16s(op.out + 4 * (op.out_stride * row + LANES))
    factor = splat(32767.0 / peak)
    for i in range(0, op.width, LANES):
        store(out, i, load(x, i) * factor)
    for i in range(op.width, op.width + -op.width % INT8_GROUP, LANES):
        store(out, i, splat(0.0))


@kernel
def quantize_int8(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """Write each group as [int8 values][scale][-8 times their sum]. A huge activation flattens only its own group."""
    x = row_of(op.x, op.x_stride, row)
    for i in range(0, op.width, INT4_GROUP):
        low, high = load(x, i), load(x, i + LANES) if i + LANES < op.width else splat(0.0)
        peak = lane_max(larger(larger(absolute(low), absolute(high)), splat(1e-30)))
        low, high = low * splat(127.0 / peak), high * splat(127.0 / peak)
        group = op.out + 4 * (op.out_stride * row + i // INT4_GROUP * INT4_GROUP_WORDS)
        store(int8s(group), 0, low)
        store(int8s(group), LANES, high)
        floats(group)[INT4_GROUP_WORDS - 2] = peak / 127.0 + lane_sum((low + high) * splat(0.0))  # NaN, as above
        int32s(group)[INT4_GROUP_WORDS - 1] = -8 * int(lane_sum(rounded(low) + rounded(high)))
