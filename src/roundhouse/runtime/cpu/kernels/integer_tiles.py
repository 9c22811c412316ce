"""The register tiles for quantised weights. Like the float tiles, they give the same bits in any shape.

`weights/quantize.py` draws a panel, and says why no sum overflows. `quantize_int8` writes the rows.
"""

from functools import partial, reduce
from itertools import product
from typing import Any

from numba import types
from numba.core import cgutils

from roundhouse.runtime.cpu.kernels.float_tiles import for_each_height, offset
from roundhouse.runtime.cpu.kernels.integer_groups import GROUP_LINES, Group, sums_in_int32
from roundhouse.runtime.cpu.kernels.products import ONES, PAIRS, add_four_products, pair_products
from roundhouse.runtime.cpu.kernels.simd import (
    ISA,
    Value,
    broadcast,
    constant,
    f32,
    fetch,
    i16,
    i32,
    i64,
    lanes,
    multiply_add,
    primitive,
    read,
    write,
)
from roundhouse.runtime.cpu.structs import GROUP_WORDS
from roundhouse.weights.quantize import GROUP, LANES, RUN, Integers

_Cells = dict[tuple[int, int], Value]  # by row and panel
FEW_ROWS = 3  # so few wait on memory, which gives a core more if it reads several panels at once


def _tile(stored: Integers, most: int, across: int, b: Any, _: Any, *arguments: Value) -> None:
    """out[r] = x[r] @ panels, for `across` neighbouring panels.

    For each cache line that it reads it prefetches at `ahead`, which then moves on by `pace` bytes.
    """
    rows, x, x_stride, panels, groups, out, out_stride, ahead, pace, ahead_stride = arguments
    panel_bytes, wide, bits = b.mul(groups, i64(stored.group_bytes)), sums_in_int32(stored), stored.value_bytes // 128
    stretch = stored.scaled if wide else min(RUN, stored.scaled)  # the inputs that one sum takes
    kind = lanes(i32) if wide else PAIRS
    streams = most <= FEW_ROWS and across > 1  # it waits on memory, and reads just ahead of itself
    together = [range(across)[first : first + ISA.int_panels] for first in range(0, across, ISA.int_panels)]
    fetched = [cgutils.alloca_once_value(b, offset(b, ahead, (ahead_stride, panel))) for panel in range(across)]

    def add_lines(sums: _Cells, inputs: list[Value], line: Value, weights: dict[int, Value]) -> None:
        """Of some panels. Each input is read once for them all, or else on AVX-512 the loads would set the pace."""
        for row, each in enumerate(inputs):
            four = read(b, b.gep(each, [line]), i32)
            for panel, ws in weights.items():
                added = add_four_products(b, b.load(sums[row, panel]), four, ws, unsigned=stored.unsigned)
                b.store(added, sums[row, panel])

    def prefetch(some: range) -> None:
        for panel in some:
            fetch(b, b.load(fetched[panel]))
            b.store(b.gep(b.load(fetched[panel]), [pace]), fetched[panel])

    def aim(place: Value) -> None:
        """From a panel's end, go on in the one that takes its place in the next tile, not in its neighbour."""
        beyond = b.icmp_unsigned(">=", place, b.gep(panels, [panel_bytes]))
        for panel, each in enumerate(fetched):
            b.store(offset(b, place, (panel_bytes, b.select(beyond, i64(panel + across - 1), i64(panel)))), each)

    def add_stretch(sums: _Cells, inputs: list[Value], weights: list[Group], first: int) -> None:
        lines = range(first // 4, (first + stretch) // 4)
        for (row, _), each in sums.items():
            word = b.gep(inputs[row], [i64(GROUP_LINES + (first // RUN if stretch == RUN else 2))])
            b.store(kind(None) if stored.unsigned else b.bitcast(broadcast(b, read(b, word, i32)), kind), each)
        # A narrow tile has so little work in a line that a loop's own instructions would show.
        if len(together) == 1 or bits < 8:
            for some, line in product(together, lines):
                if (line + 1) * bits // 8 > line * bits // 8:
                    prefetch(some)
                add_lines(sums, inputs, i64(line), {panel: weights[panel].line(line) for panel in some})
            return
        with cgutils.for_range_slice(b, i64(lines.start), i64(lines.stop), i64(2)) as (base, _index):
            for number, some in product((base, b.add(base, i64(1))), together):
                prefetch(some)
                add_lines(sums, inputs, number, {panel: weights[panel].stored_line(number) for panel in some})

    def emit(height: int) -> None:
        cells = [(row, panel) for row in range(height) for panel in range(across)]
        totals = {cell: cgutils.alloca_once_value(b, lanes(f32)(None)) for cell in cells}
        sums = {cell: cgutils.alloca_once(b, kind) for cell in cells}
        span = GROUP if stored.two_levels else stored.scaled  # the inputs that share a float
        with cgutils.for_range(b, groups) as group:
            if streams:
                aim(offset(b, ahead, (group.index, stored.group_bytes)))
            inputs = [offset(b, x, (x_stride, group.index), (i64(row), GROUP_WORDS)) for row in range(height)]
            weights = [Group(b, stored, offset(b, panels, (panel_bytes, each)), group.index) for each in range(across)]
            for word in range(0, height * GROUP_WORDS + LANES if height > FEW_ROWS else 0, LANES):
                fetch(b, offset(b, inputs[0], (x_stride, 2), (i64(word), 1)))
            for part in range(GROUP // span):
                exact: _Cells = {}
                for first in range(part * span, (part + 1) * span, stretch):
                    add_stretch(sums, inputs, weights, first)
                    for (row, panel), each in sums.items():
                        more = _widened(b, stored, weights[panel], first // stretch, b.load(each))
                        exact[row, panel] = b.add(exact[row, panel], more) if (row, panel) in exact else more
                for (row, panel), total in totals.items():
                    whole = exact[row, panel]
                    b.store(_add_scaled(b, stored, weights[panel], inputs[row], part, whole, b.load(total)), total)
        for (row, panel), total in totals.items():
            write(b, offset(b, out, (out_stride, row), (i64(panel), LANES)), b.load(total))

    for_each_height(b, rows, most, emit)


def _widened(b: Any, stored: Integers, weights: Group, number: int, sums: Value) -> Value:
    """To int32. The instruction that does this multiplies by a small scale for nothing."""
    if not stored.two_levels:
        return pair_products(b, i32(ONES), sums) if sums.type == PAIRS else sums
    scale = weights.factor("small scale", number)
    if sums.type != PAIRS and stored.bits <= 4 and not stored.table:  # its sum fits the lower half
        return pair_products(b, b.and_(scale, constant(i32, 0xFFFF)), b.bitcast(sums, PAIRS))
    return pair_products(b, scale, sums) if sums.type == PAIRS else b.mul(scale, sums)


def _add_scaled(
    b: Any, stored: Integers, weights: Group, inputs: Value, part: int, whole: Value, total: Value
) -> Value:
    """What all codes have in common, a minimum or their middle, is multiplied by the sums of the inputs."""
    sums = b.gep(inputs, [i64(GROUP_LINES + (2 if stored.scaled == RUN else 0))])
    if stored.unsigned and stored.two_levels:
        pairs = (read(b, b.gep(sums, [i64(each)]), i32) for each in range(RUN // stored.scaled))
        common = reduce(b.add, (pair_products(b, x, weights.factor("small pair", at)) for at, x in enumerate(pairs)))
        whole = whole if stored.minimums else b.sub(whole, b.shl(common, constant(i32, stored.bits - 1)))
    elif stored.minimums:
        common = broadcast(b, b.sext(b.extract_element(read(b, sums, lanes(i16, 2)), i32(part)), i32))
    scale, own = weights.factor("scale", part), broadcast(b, b.load(b.gep(inputs, [i64(GROUP_WORDS - 1)])))
    if not stored.minimums:
        return multiply_add(b, b.sitofp(whole, lanes(f32)), b.fmul(scale, own), total)
    scaled = b.fmul(b.sitofp(whole, lanes(f32)), scale)
    return multiply_add(
        b, multiply_add(b, b.sitofp(common, lanes(f32)), weights.factor("minimum", part), scaled), own, total
    )


def integer_tile(stored: Integers, most: int, across: int) -> Any:
    """For up to `most` rows."""
    return primitive(types.void)(partial(_tile, stored, most, across))
