"""Matrix products. A task is a few panels of 16 columns, for all rows, so each weight leaves memory once."""

from collections.abc import Callable
from typing import Any

from roundhouse.runtime.cpu.kernel_table import INTEGER_PANELS
from roundhouse.runtime.cpu.kernels.float_tiles import float_tile
from roundhouse.runtime.cpu.kernels.integer_tiles import int4_row, int4_tile, int8_row, int8_tile
from roundhouse.runtime.cpu.kernels.rowwise import row_of
from roundhouse.runtime.cpu.kernels.simd import (
    ISA,
    Pointer,
    Record,
    at,
    brains,
    floats,
    halves,
    int8s,
    kernel,
    load,
    store,
)
from roundhouse.weights.formats import FORMATS, Format
from roundhouse.weights.quantize import COLUMNS, LANES

_PANELS, _INT_ROWS, _FLOAT_ROWS = ISA.int_panels, ISA.int_rows, ISA.float_rows
_TASK_COLUMNS = _PANELS * LANES
_LOOKAHEAD, _STREAMS_LOOKAHEAD = 2048, 512  # bytes


@kernel
def rows_of(op: Record, step: Record) -> int:
    rows: int = step.picked_rows if op.picked else step.rows
    return rows


@kernel
def task_columns(op: Record, rows: int) -> int:
    return COLUMNS if rows == 1 and op.split == INTEGER_PANELS else _TASK_COLUMNS


@kernel
def _add_bias(op: Record, rows: int, task: int) -> None:
    for row in range(rows if op.bias else 0):
        out = row_of(op.out, op.out_stride, row)
        for i in range(task * task_columns(op, rows), (task + 1) * task_columns(op, rows), LANES):
            store(out, i, load(out, i) + load(floats(op.bias), i))


def _float_product(pointer_to: Callable[[int], Pointer]) -> Callable[..., None]:
    """A panel is [input][16 columns]."""

    @kernel
    def product(op: Record, step: Record, task: int, scratch: Pointer) -> None:
        rows = rows_of(op, step)
        for index in range(task * _PANELS, (task + 1) * _PANELS):
            panel = at(pointer_to(op.weight), index * op.width * LANES)
            for row in range(0, rows, _FLOAT_ROWS):
                x, out = row_of(op.x, op.x_stride, row), at(row_of(op.out, op.out_stride, row), index * LANES)
                height, ahead = min(_FLOAT_ROWS, rows - row), at(panel, _LOOKAHEAD // 2)
                float_tile(height, x, op.x_stride, panel, op.width, out, op.out_stride, False, ahead)
        _add_bias(op, rows, task)

    return product


def _integer_product(stored: Format, turns: int, row_tile: Any, tile: Any) -> Callable[..., None]:
    """The tiles take a group in so many `turns` of their inner loop."""
    group, group_bytes, turn_bytes = stored.group, stored.group_bytes, stored.group_bytes // turns

    @kernel
    def product(op: Record, step: Record, task: int, scratch: Pointer) -> None:
        rows, groups = rows_of(op, step), (op.width + group - 1) // group
        size, first = groups * group_bytes, task * task_columns(op, rows)
        panels = at(int8s(op.weight), first // LANES * size)
        if rows == 1:
            out, near = at(floats(op.out), first), at(panels, _STREAMS_LOOKAHEAD)
            row_tile(rows, floats(op.x), op.x_stride, panels, groups, out, op.out_stride, near, turn_bytes)
        else:
            passes = (rows + _INT_ROWS - 1) // _INT_ROWS
            pace = (turn_bytes + passes - 1) // passes
            for index in range(passes):
                # One pass waits on memory, and reads just ahead of itself. Several wait on arithmetic,
                # and each fetches its share of the next task meanwhile.
                far = at(panels, _LOOKAHEAD if passes == 1 else _PANELS * size + index * size // passes)
                row = index * rows // passes
                height, x = (index + 1) * rows // passes - row, row_of(op.x, op.x_stride, row)
                out = at(row_of(op.out, op.out_stride, row), first)
                tile(height, x, op.x_stride, panels, groups, out, op.out_stride, far, pace)
        _add_bias(op, rows, task)

    return product


linear_float32, linear_float16, linear_bfloat16 = map(_float_product, (floats, halves, brains))
linear_int8 = _integer_product(FORMATS["int8"], 16, int8_row, int8_tile)
linear_int4 = _integer_product(FORMATS["int4"], 4, int4_row, int4_tile)
