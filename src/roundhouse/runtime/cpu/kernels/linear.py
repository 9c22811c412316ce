"""Matrix products. A task is a few panels of 16 columns, for all rows, so each weight leaves memory once."""

from collections.abc import Callable

from roundhouse.runtime.cpu.kernel_table import INTEGER_PANELS
from roundhouse.runtime.cpu.kernels.float_tiles import float_tile
from roundhouse.runtime.cpu.kernels.integer_groups import GROUP_LINES, unpacker
from roundhouse.runtime.cpu.kernels.integer_tiles import FEW_ROWS, integer_tile
from roundhouse.runtime.cpu.kernels.rowwise import integers_of, row_of, rows_of
from roundhouse.runtime.cpu.kernels.simd import (
    ISA,
    Pointer,
    Record,
    as_bytes,
    at,
    brains,
    floats,
    halves,
    int8s,
    kernel,
    load,
    store,
)
from roundhouse.runtime.cpu.structs import GROUP_WORDS
from roundhouse.weights.formats import FORMATS
from roundhouse.weights.quantize import COLUMNS, GROUP, LANES, Integers

_PANELS, _INT_ROWS, _FLOAT_ROWS = ISA.int_panels, ISA.int_rows, ISA.float_rows
_TASK_COLUMNS = _PANELS * LANES
_LOOKAHEAD = 2048  # bytes
_FEW_PANELS = max(2, _PANELS)


@kernel
def task_columns(op: Record, rows: int) -> int:
    return COLUMNS if rows <= FEW_ROWS and op.split == INTEGER_PANELS else _TASK_COLUMNS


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


def _integer_product(stored: Integers) -> Callable[..., None]:
    group_bytes, narrow = stored.group_bytes, stored.bits < 8
    pace, unpack = group_bytes // (2 * stored.bits), unpacker(stored)
    row_tile, few_tile = integer_tile(stored, 1, COLUMNS // LANES), integer_tile(stored, FEW_ROWS, _FEW_PANELS)
    tile = integer_tile(stored.unpacked if narrow else stored, _INT_ROWS, _PANELS)

    @kernel
    def product(op: Record, step: Record, task: int, scratch: Pointer) -> None:
        top, rows, left, right, expert = _locate(op, step, task)
        groups, x_stride = (op.width + GROUP - 1) // GROUP, rows_of(op, step) * GROUP_WORDS
        size, passes = groups * group_bytes, (rows + _INT_ROWS - 1) // _INT_ROWS
        columns = COLUMNS if rows == 1 else _FEW_PANELS * LANES if rows <= FEW_ROWS else _TASK_COLUMNS
        for column in range(left, right if rows else left, columns):
            panels = int8s(op.weight + expert + column // LANES * size)
            x, out = row_of(op.x, GROUP_WORDS, top), at(row_of(op.out, op.out_stride, top), column)
            near, strip = at(panels, _LOOKAHEAD), as_bytes(scratch) if narrow else panels
            if rows == 1:
                row_tile(1, x, x_stride, panels, groups, out, 0, near, pace, size)
            elif rows <= FEW_ROWS:
                few_tile(rows, x, x_stride, panels, groups, out, op.out_stride, near, pace, size)
            else:
                if narrow:  # once, for all rows
                    unpack(panels, _PANELS * groups, strip)
                share = group_bytes // (GROUP_LINES * passes) + 1
                for index in range(passes):
                    # One pass waits on memory, and reads just ahead of itself. Several wait on arithmetic,
                    # and each fetches its share of the next panels meanwhile.
                    alone = passes == 1 and not narrow
                    far = near if alone else at(panels, _PANELS * size + index * size // passes)
                    row = index * rows // passes
                    height = (index + 1) * rows // passes - row
                    own, result = at(x, row * GROUP_WORDS), at(out, row * op.out_stride)
                    tile(height, own, x_stride, strip, groups, result, op.out_stride, far, share, size)
        _add_bias(op, top, rows, left, right, expert)

    return product


linear_float32, linear_float16, linear_bfloat16 = map(_float_product, (floats, halves, brains))
globals().update({f"linear_{name}": _integer_product(each.integers) for name, each in FORMATS.items() if each.integers})
