"""The kernels for an adapter that is being trained: its products, its gradients, and AdamW.

Each of its factors is kept as [rank][width], and again as [width][rank], with the rank padded to a whole vector.
"""

from roundhouse.runtime.cpu.kernels.float_tiles import strided_tile
from roundhouse.runtime.cpu.kernels.rowwise import row_of
from roundhouse.runtime.cpu.kernels.simd import (
    ISA,
    Pointer,
    Record,
    at,
    floats,
    fma,
    int64s,
    kernel,
    lane_sum,
    larger,
    load,
    root,
    scatter,
    splat,
    store,
)
from roundhouse.runtime.cpu.structs import FACTOR_COLUMNS
from roundhouse.weights.quantize import LANES

_ROWS = ISA.float_rows


@kernel
def multiply_rows(
    rows: int, x: Pointer, x_strides: tuple[int, int], y: Pointer, y_stride: int, depth: int,
    out: Pointer, out_stride: int, width: int, resume: bool,
) -> None:  # fmt: skip
    """out[:rows, :width] (+)= x[:rows, :depth] @ y[:depth, :width]."""
    for row in range(0, rows, _ROWS):
        height, own = min(_ROWS, rows - row), at(x, row * x_strides[0])
        for i in range(0, width, LANES):
            target = at(out, row * out_stride + i)
            strided_tile(height, own, x_strides[0], x_strides[1], at(y, i), y_stride, depth, target, out_stride, resume)


@kernel
def to_rank(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    """A run of rows times a factor, and times `scalar`. `span` is the padded rank."""
    top, rows = int64s(step.run)[3 * task], int64s(step.run)[3 * task + 1]
    x, out = row_of(op.x, op.x_stride, top), row_of(op.out, op.out_stride, top)
    multiply_rows(rows, x, (op.x_stride, 1), floats(op.weight), op.span, op.width, out, op.out_stride, op.span, False)
    for row in range(rows):
        for i in range(row * op.out_stride, row * op.out_stride + op.span, LANES):
            store(out, i, load(out, i) * splat(op.scalar))


@kernel
def from_rank(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    """Adds to `out`, which is `span` wide. The factor's rows are `part` apart."""
    top, rows = int64s(step.run)[3 * task], int64s(step.run)[3 * task + 1]
    x, out = row_of(op.x, op.x_stride, top), row_of(op.out, op.out_stride, top)
    multiply_rows(rows, x, (op.x_stride, 1), floats(op.weight), op.part, op.width, out, op.out_stride, op.span, True)


@kernel
def factor_gradient(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    """Adds `y`, transposed, times some columns of `x` to the gradient at `keys`. `span` is the rank."""
    left = task * FACTOR_COLUMNS
    out, width = at(floats(op.keys), left), min(FACTOR_COLUMNS, op.width - left)
    for top in range(0, step.rows, 32):  # so many rows of those columns stay in the nearest cache
        x, y = at(row_of(op.x, op.x_stride, top), left), row_of(op.y, op.y_stride, top)
        multiply_rows(op.span, y, (1, op.y_stride), x, op.x_stride, min(32, step.rows - top), out, op.part, width, True)


@kernel
def sum_squares(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    """Of the task's `span` values at `keys`, into its place at `values`."""
    x, total = at(floats(op.keys), task * op.span), splat(0.0)
    for i in range(0, op.span, LANES):
        total = fma(load(x, i), load(x, i), total)
    floats(op.values)[task] = lane_sum(total)


@kernel
def adam(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    """Updates some columns of the factor at `keys` and of its transpose at `values`, and clears their gradient.

    The gradient and the two moments each lie `head_stride` further on. `weight` has what `trained_adapter.py` sets.
    """
    settings, apart, padded = floats(op.weight), op.head_stride, op.span + -op.span % LANES
    clip, rate, correction = splat(settings[0]), splat(settings[1]), splat(settings[2])
    for rank in range(op.span):
        x = at(floats(op.keys), rank * op.part)
        for i in range(task * FACTOR_COLUMNS, min((task + 1) * FACTOR_COLUMNS, op.width), LANES):
            gradient = load(x, apart + i) * clip
            first = fma(load(x, 2 * apart + i), splat(0.9), gradient * splat(0.1))
            second = larger(splat(1e-32), fma(load(x, 3 * apart + i), splat(0.999), gradient * gradient * splat(0.001)))
            value = load(x, i) - rate * first / fma(root(second), correction, splat(1e-8))
            store(x, i, value)
            store(x, apart + i, splat(0.0))
            store(x, 2 * apart + i, first)
            store(x, 3 * apart + i, second)
            scatter(floats(op.values), i * padded + rank, value, 1, padded)
