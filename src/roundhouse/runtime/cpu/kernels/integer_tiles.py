"""The register tiles for quantised weights. Like the float tiles, they give the same bits in any shape.

`weights/quantize.py` draws a panel, and says why no sum overflows. `quantize_int8` writes the rows.
"""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import product
from typing import Any

from numba import types
from numba.core import cgutils

from roundhouse.runtime.cpu.kernels.float_tiles import for_each_height, offset
from roundhouse.runtime.cpu.kernels.products import DOTS, FOUR_SUMS, ONES, add_four_products, look_up, pair_products
from roundhouse.runtime.cpu.kernels.simd import (
    BRAIN,
    Value,
    broadcast,
    f32,
    fetch,
    i8,
    i16,
    i32,
    i64,
    lanes,
    multiply_add,
    primitive,
    read,
    widen,
    write,
)
from roundhouse.runtime.cpu.structs import GROUP_WORDS
from roundhouse.weights.quantize import GROUP, LANES, LINE, RUN, Integers

FEW_ROWS = 3  # so few wait on memory, which gives a core more if it reads several panels at once
_BYTES = lanes(i8, LINE)
_GROUP_LINES = GROUP // 4


def _lines_together(stored: Integers) -> int:
    """So many fill whole cache lines."""
    return {8: 1, 6: 4, 4: 2}[stored.bits]


def _read_lines(b: Any, stored: Integers, start: Value) -> Iterator[Value]:
    """Those that lie together, as bytes with 128 added."""

    def bits(packed: Value, shift: int, mask: int) -> Value:
        pairs = b.bitcast(packed, lanes(i16, LINE // 2))  # x86 cannot shift bytes
        return b.and_(b.bitcast(b.lshr(pairs, pairs.type([shift] * (LINE // 2))), _BYTES), _BYTES([mask] * LINE))

    packed = (read(b, b.gep(start, [i64(index * LINE)]), _BYTES) for index in range(3))
    if stored.bits == 8:
        yield next(packed)
    elif stored.bits == 4:
        both = next(packed)
        yield from (look_up(b, [each + 128 for each in stored.table], bits(both, shift, 15)) for shift in (0, 4))
    else:
        tops = []
        for index, each in enumerate(packed):
            yield b.add(bits(each, 0, 63), _BYTES([96] * LINE))
            tops.append(bits(each, 6 - 2 * index, 3 << 2 * index))
        yield b.add(reduce(b.or_, tops), _BYTES([96] * LINE))


def _tile(stored: Integers, most: int, across: int, b: Any, _: Any, *arguments: Value) -> None:
    """out[r] = x[r] @ panels, for `across` neighbouring panels.

    For each cache line that it reads it prefetches at `ahead`, which then moves on by `pace` bytes.
    """
    rows, x, x_stride, panels, groups, out, out_stride, ahead, pace, ahead_stride = arguments
    panel_bytes, lines = b.mul(groups, i64(stored.group_bytes)), _lines_together(stored)
    stretch = stored.scaled if DOTS else RUN  # the inputs that one sum takes
    fetched = [cgutils.alloca_once_value(b, offset(b, ahead, (ahead_stride, panel))) for panel in range(across)]

    def add_stretch(sums: dict[tuple[int, int], Value], inputs: list[Value], group: Value, first: int) -> None:
        # A tile of one panel has so little work in a line that a loop's own instructions would show.
        unrolled = stretch // 4 if across == 1 else max(2, lines)
        with cgutils.for_range_slice(b, i64(first // 4), i64((first + stretch) // 4), i64(unrolled)) as (base, _index):
            for further, panel in product(range(0, unrolled, lines), range(across)):
                line = b.add(base, i64(further))
                for _ in range(lines * stored.bits // 8):
                    fetch(b, b.load(fetched[panel]))
                    b.store(b.gep(b.load(fetched[panel]), [pace]), fetched[panel])
                start = offset(b, panels, (panel_bytes, panel), (group, stored.group_bytes), (line, 8 * stored.bits))
                for index, weights in enumerate(_read_lines(b, stored, start)):
                    for row, each in enumerate(inputs):
                        four = read(b, offset(b, each, (line, 1), (i64(index), 1)), i32)
                        b.store(add_four_products(b, b.load(sums[row, panel]), four, weights), sums[row, panel])

    def emit(height: int) -> None:
        cells = [(row, panel) for row in range(height) for panel in range(across)]
        totals = {cell: cgutils.alloca_once_value(b, lanes(f32)(None)) for cell in cells}
        sums = {cell: cgutils.alloca_once(b, FOUR_SUMS) for cell in cells}
        with cgutils.for_range(b, groups) as group:
            inputs = [offset(b, x, (x_stride, group.index), (i64(row), GROUP_WORDS)) for row in range(height)]
            for word in range(0, height * GROUP_WORDS + LANES if height > FEW_ROWS else 0, LANES):
                fetch(b, offset(b, inputs[0], (x_stride, 2), (i64(word), 1)))
            for part in range(GROUP // stored.scaled):
                exact: dict[tuple[int, int], list[Value]] = {cell: [] for cell in cells}
                for first in range(part * stored.scaled, (part + 1) * stored.scaled, stretch):
                    word = i64(_GROUP_LINES + (first // RUN if stretch == RUN else 2))
                    for (row, _), each in sums.items():
                        b.store(b.bitcast(broadcast(b, read(b, b.gep(inputs[row], [word]), i32)), FOUR_SUMS), each)
                    add_stretch(sums, inputs, group.index, first)
                    for cell, each in sums.items():
                        exact[cell].append(b.load(each) if DOTS else pair_products(b, i32(ONES), b.load(each)))
                scales = b.gep(panels, [i64(stored.value_bytes + 2 * LANES * part)])
                for (row, panel), total in totals.items():
                    scale = b.fmul(
                        widen(b, BRAIN, offset(b, scales, (panel_bytes, panel), (group.index, stored.group_bytes))),
                        broadcast(b, b.load(b.gep(inputs[row], [i64(GROUP_WORDS - 1)]))),
                    )
                    whole = b.sitofp(reduce(b.add, exact[row, panel]), lanes(f32))
                    b.store(multiply_add(b, whole, scale, b.load(total)), total)
        for (row, panel), total in totals.items():
            write(b, offset(b, out, (out_stride, row), (i64(panel), LANES)), b.load(total))

    for_each_height(b, rows, most, emit)


def _unpack(stored: Integers, b: Any, _: Any, panels: Value, groups: Value, out: Value) -> None:
    lines, scales = _lines_together(stored), lanes(i8, stored.group_bytes - stored.value_bytes)
    with cgutils.for_range(b, groups) as group:
        source = offset(b, panels, (group.index, stored.group_bytes))
        target = offset(b, out, (group.index, stored.unpacked.group_bytes))
        for first in range(0, _GROUP_LINES, lines):
            for line, weights in enumerate(_read_lines(b, stored, offset(b, source, (i64(first), 8 * stored.bits)))):
                write(b, offset(b, target, (i64(first + line), LINE)), weights)
        write(b, b.gep(target, [i64(GROUP * LANES)]), read(b, b.gep(source, [i64(stored.value_bytes)]), scales))


def integer_tile(stored: Integers, most: int, across: int) -> Any:
    """For up to `most` rows."""
    return primitive(types.void)(partial(_tile, stored, most, across))


def unpacker(stored: Integers) -> Any:
    """Writes so many groups as `stored.unpacked`."""
    return primitive(types.void)(partial(_unpack, stored))
