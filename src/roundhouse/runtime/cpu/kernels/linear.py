"""Matrix products. A task is a few panels of 16 columns, for all rows, so each weight leaves memory once."""

from collections.abc import Callable
from typing import Any

from roundhouse.runtime.cpu.kernel_table import INTEGER_PANELS
from roundhouse.runtime.cpu.kernels.float_tiles import float_tile
from roundhouse.runtime.cpu.kernels.integer_tiles import int4_row, int4_tile, int8_row, int8_tile, mxfp4_row, mxfp4_tile
from roundhouse.runtime.cpu.kernels.rowwise import integers_of, row_of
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
    rows: int = step.picked_rows if op.picked else step.rows * max(1, op.top_k)
    return rows


@kernel
def task_columns(op: Record, rows: int) -> int:
    return COLUMNS if rows == 1 and op.split == INTEGER_PANELS else _TASK_COLUMNS


@kernel
def _locate(op: Record, step: Record, task: int) -> tuple[int, int, int, int, int]:
    """The task's first row and how many, its first column and its end, and how many bytes on its expert lies."""
    if op.experts:
        group, index = integers_of(op.y, op.y_stride, task // (op.span // COLUMNS)), task % (op.span // COLUMNS)
        return group[1], group[2], index * COLUMNS, (index + 1) * COLUMNS, group[0] * op.expert_stride
    rows = rows_of(op, step)
    return 0, rows, task * task_columns(op, rows), (task + 1) * task_columns(op, rows), 0


@kernel
def _add_bias(op: Record, top: int, rows: int, left: int, right: int, expert: int) -> None:
    for row in range(top, top + rows if op.bias else top):
        out = row_of(op.out, op.out_stride, row)
        for i in range(left, right, LANES):
            store(out, i, load(out, i) + load(floats(op.bias + expert), i))


def _float_product(pointer_to: Callable[[int], Pointer]) -> Callable[..., None]:
    """A panel is [input][16 columns]."""

    @kernel
    def product(op: Record, step: Record, task: int, scratch: Pointer) -> None:
        top, rows, left, right, expert = _locate(op, step, task)
        for column in range(left, right, LANES):
            panel = at(pointer_to(op.weight + expert), column * op.width)
            for row in range(top, top + rows, _FLOAT_ROWS):
                x, out = row_of(op.x, op.x_stride, row), at(row_of(op.out, op.out_stride, row), column)
                height, ahead = min(_FLOAT_ROWS, top + rows - row), at(panel, _LOOKAHEAD // 2)
                float_tile(height, x, op.x_stride, panel, op.width, out, op.out_stride, False, ahead)
        _add_bias(op, top, rows, left, right, expert)

    return product


def _integer_product(stored: Format, turns: int, row_tile: Any, tile: Any) -> Callable[..., None]:
    """The tiles take a group in so many `turns` of their inner loop."""
    group, group_bytes, turn_bytes = stored.group, stored.group_bytes, stored.group_bytes // turns

    @kernel
    def product(op: Record, step: Record, task: int, scratch: Pointer) -> None:
        top, rows, left, right, expert = _locate(op, step, task)
        groups = (op.width + group - 1) // group
        size, passes = groups * group_bytes, (rows + _INT_ROWS - 1) // _INT_ROWS
        if rows == 1:
            panels, x = int8s(op.weight + expert + left // LANES * size), row_of(op.x, op.x_stride, top)
            out, near = at(row_of(op.out, op.out_stride, top), left), at(panels, _STREAMS_LOOKAHEAD)
            row_tile(rows, x, op.x_stride, panels, groups, out, op.out_stride, near, turn_bytes)
        elif rows:
            pace = (turn_bytes + passes - 1) // passes
            for column in range(left, right, _TASK_COLUMNS):
                panels = int8s(op.weight + expert + column // LANES * size)
                for index in range(passes):
                    # One pass waits on memory, and reads just ahead of itself. Several wait on arithmetic,
                    # and each fetches its share of the next panels meanwhile.
                    far = at(panels, _LOOKAHEAD if passes == 1 else _PANELS * size + index * size // passes)
                    row = index * rows // passes
                    height, x = (index + 1) * rows // passes - row, row_of(op.x, op.x_stride, top + row)
                    out = at(row_of(op.out, op.out_stride, top + row), column)
                    tile(height, x, op.x_stride, panels, groups, out, op.out_stride, far, pace)
        _add_bias(op, top, rows, left, right, expert)

    return product


linear_float32, linear_float16, linear_bfloat16 = map(_float_product, (floats, halves, brains))
linear_int8 = _integer_product(FORMATS["int8"], 16, int8_row, int8_tile)
linear_int4 = _integer_product(FORMATS["int4"], 4, int4_row, int4_tile)
linear_mxfp4 = _integer_product(FORMATS["mxfp4"], 4, mxfp4_row, mxfp4_tile)
