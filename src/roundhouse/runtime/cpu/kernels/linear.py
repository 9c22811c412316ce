"""Matrix products. A task is a few panels of 16 columns, for all rows, so each weight leaves memory once."""

from roundhouse.runtime.cpu.kernels.float_tiles import float_tile
from roundhouse.runtime.cpu.kernels.integer_tiles import int4_row, int4_tile, int8_row, int8_tile
from roundhouse.runtime.cpu.kernels.rows import row_of
from roundhouse.runtime.cpu.kernels.simd import (
    ISA,
    Pointer,
    Record,
    at,
    brains,
    floats,
    halves,
    int8s,
    int16s,
    kernel,
    load,
    store,
)
from roundhouse.weights.formats import (
    COLUMNS,
    FLOAT16,
    FLOAT32,
    INT4_GROUP,
    INT4_GROUP_BYTES,
    INT8,
    INT8_GROUP,
    INT8_GROUP_BYTES,
    LANES,
)

_PANELS, _INT_ROWS, _FLOAT_ROWS = ISA.int_panels, ISA.int_rows, ISA.float_rows
_TASK_COLUMNS = _PANELS * LANES
_LOOKAHEAD, _STREAMS_LOOKAHEAD = 2048, 512  # bytes


@kernel
def task_columns(op: Record, rows: int) -> int:
    return COLUMNS if rows == 1 and op.storage >= INT8 else _TASK_COLUMNS


@kernel
def _integer_product(op: Record, rows: int, task: int) -> None:
    group, group_bytes = (INT8_GROUP, INT8_GROUP_BYTES) if op.storage == INT8 else (INT4_GROUP, INT4_GROUP_BYTES)
    turn_bytes = (
        INT8_GROUP_BYTES // 16 if op.storage == INT8 else INT4_GROUP_BYTES // 4
    )  # in one turn of a tile's inner loop
    groups = (op.width + group - 1) // group
    size = groups * group_bytes
    panels = at(int8s(op.weight), task * task_columns(op, rows) // LANES * size)
    if rows == 1:
        x, out, near = floats(op.x), at(floats(op.out), task * COLUMNS), at(panels, _STREAMS_LOOKAHEAD)
        if op.storage == INT8:
            int8_row(
                rows,
                int16s(op.x + 4 * LANES),
                op.x_stride,
                x,
                op.x_stride,
                panels,
                groups,
                out,
                op.out_stride,
                near,
                turn_bytes,
            )
        else:
            int4_row(rows, x, op.x_stride, panels, groups, out, op.out_stride, near, turn_bytes)
        return
    passes = (rows + _INT_ROWS - 1) // _INT_ROWS
    pace = (turn_bytes + passes - 1) // passes
    for index in range(passes):
        # One pass waits on memory, and reads just ahead of itself. Several wait on arithmetic,
        # and each fetches its share of the next task meanwhile.
        ahead = _LOOKAHEAD if passes == 1 else _PANELS * size + index * size // passes
        row = index * rows // passes
        height, x, far = (index + 1) * rows // passes - row, row_of(op.x, op.x_stride, row), at(panels, ahead)
        out = at(row_of(op.out, op.out_stride, row), task * _TASK_COLUMNS)
        if op.storage == INT8:
            values = int16s(op.x + 4 * (op.x_stride * row + LANES))
            int8_tile(height, values, 2 * op.x_stride, x, op.x_stride, panels, groups, out, op.out_stride, far, pace)
        else:
            int4_tile(height, x, op.x_stride, panels, groups, out, op.out_stride, far, pace)


@kernel
def _float_product(op: Record, rows: int, task: int, weights: Pointer) -> None:
    """A panel is [input][16 columns], in the checkpoint's own type."""
    for index in range(task * _PANELS, (task + 1) * _PANELS):
        panel = at(weights, index * op.width * LANES)
        for row in range(0, rows, _FLOAT_ROWS):
            x, out = row_of(op.x, op.x_stride, row), at(row_of(op.out, op.out_stride, row), index * LANES)
            height = min(_FLOAT_ROWS, rows - row)
            float_tile(height, x, op.x_stride, panel, op.width, out, op.out_stride, False, at(panel, _LOOKAHEAD // 2))


@kernel
def linear(op: Record, rows: int, task: int) -> None:
    if op.storage >= INT8:
        _integer_product(op, rows, task)
    elif op.storage == FLOAT32:
        _float_product(op, rows, task, floats(op.weight))
    elif op.storage == FLOAT16:
        _float_product(op, rows, task, halves(op.weight))
    else:
        _float_product(op, rows, task, brains(op.weight))
    if op.bias:
        for row in range(rows):
            out = row_of(op.out, op.out_stride, row)
            for i in range(task * task_columns(op, rows), (task + 1) * task_columns(op, rows), LANES):
                store(out, i, load(out, i) + load(floats(op.bias), i))
