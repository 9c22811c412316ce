"""Products with a matrix's transpose, which take a gradient from its outputs to its inputs.

A task is a run of 32 inputs, for all rows. It turns those inputs' weights, a few thousand outputs at a time, into
panels in its scratch, where the forward tiles can multiply by them. Quantised weights have their scales along the sum
here, so each such panel is rounded to 8 bits, with a scale for each input and 64 outputs. Nothing of that is kept.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import types

from roundhouse.runtime.cpu.kernels.float_tiles import float_tile, offset
from roundhouse.runtime.cpu.kernels.integer_groups import RUN_LINES, Group, sums_in_int32
from roundhouse.runtime.cpu.kernels.integer_tiles import integer_tile
from roundhouse.runtime.cpu.kernels.products import DOTS
from roundhouse.runtime.cpu.kernels.rowwise import integers_of, row_of, rows_of
from roundhouse.runtime.cpu.kernels.simd import (
    ISA,
    Pointer,
    Record,
    Value,
    absolute,
    as_bytes,
    as_floats,
    at,
    brains,
    constant,
    f32,
    floats,
    fma,
    hadamard,
    halves,
    i8,
    i32,
    i64,
    int8s,
    kernel,
    lanes,
    larger,
    load,
    multiply_add,
    nearest,
    prefetch,
    primitive,
    root,
    scatter,
    shuffle,
    splat,
    store,
    swap_lanes,
    within,
    write,
)
from roundhouse.runtime.cpu.structs import GROUP_WORDS, TURNED, TURNED_OUTPUTS
from roundhouse.weights.formats import FORMATS
from roundhouse.weights.quantize import GROUP, LANES, LINE, NORM, RUN, SUPERGROUP, Integers

_PANELS, _INT_ROWS, _FLOAT_ROWS = ISA.int_panels, ISA.int_rows, ISA.float_rows
_TURNED_BYTES, _TURNED_VALUES = TURNED.group_bytes, TURNED.value_bytes
_FLOATS = GROUP * RUN  # of the weights that are turned together
_AHEAD = 8  # panels

swap_fours, swap_eights = map(swap_lanes, (4, 8))
_tile = integer_tile(TURNED, _INT_ROWS, _PANELS)


def _factors(b: Any, stored: Integers, group: Group, part: int) -> tuple[Value, Value]:
    """For each column, what turns a stored byte into its weight: a factor, and what is added."""
    own = 0 if stored.two_levels else part
    scale, minimum = group.factor("scale", own), group.factor("minimum", own) if stored.minimums else None
    if stored.two_levels:
        small = group.factor("small scale", part)
        scale = b.fmul(
            scale, b.sitofp(small if sums_in_int32(stored) else b.ashr(small, constant(i32, 16)), lanes(f32))
        )
    if stored.two_levels and stored.minimums:
        small = shuffle(b, group.factor("small pair", part // 2), range(part % 2, 2 * LANES, 2))
        minimum = b.fmul(minimum, b.sitofp(small, lanes(f32)))
    return scale, minimum or b.fmul(scale, constant(f32, -(1 << stored.bits - 1 if stored.unsigned else 128)))


def _widen_run(stored: Integers, b: Any, _: Any, panel: Value, run: Value, out: Value) -> None:
    """A panel's run as floats, in the order of its bytes: a vector has 4 inputs for each of 4 columns."""
    group = Group(b, stored, panel, b.lshr(run, i64(1)))
    with b.if_else(b.icmp_unsigned("==", b.and_(run, i64(1)), i64(0))) as branches:
        for half, branch in enumerate(branches):
            with branch:
                for line in range(RUN_LINES):
                    number = half * RUN_LINES + line
                    codes, factors = group.line(number), _factors(b, stored, group, 4 * number // stored.scaled)
                    for quarter in range(4):
                        some = b.zext(shuffle(b, codes, range(quarter * LANES, (quarter + 1) * LANES)), lanes(i32))
                        spread = (
                            shuffle(b, each, [4 * quarter + lane // 4 for lane in range(LANES)]) for each in factors
                        )
                        weights = multiply_add(b, b.sitofp(some, lanes(f32)), *spread)
                        write(b, offset(b, out, (i64(4 * line + quarter), LANES)), weights)


@primitive(types.void)
def _store_turned(b: Any, _: Any, pointer: Value, x: Value) -> None:
    """As bytes, with 4 columns for each of 4 inputs."""
    write(
        b, pointer, shuffle(b, b.trunc(nearest(b, x), lanes(i8)), [lane % 4 * 4 + lane // 4 for lane in range(LANES)])
    )


@kernel
def _turn(weights: Pointer, group: Pointer, panel_bytes: int) -> None:
    """From the runs of four panels, as `_widen_run` gives them, to a group in each of two panels."""
    for line in range(RUN_LINES):
        peak, length = splat(1e-13), splat(0.0)
        for half in range(2):
            squares = splat(0.0)
            for panel in range(2 * half, 2 * half + 2):
                first = at(weights, panel * LANES * RUN + line * LINE)
                a, b, c, d = load(first, 0), load(first, LANES), load(first, 2 * LANES), load(first, 3 * LANES)
                peak = larger(peak, larger(larger(absolute(a), absolute(b)), larger(absolute(c), absolute(d))))
                squares = squares + (fma(a, a, b * b) + fma(c, c, d * d))
            length = larger(length, squares + swap_fours(squares))
        scale = larger(peak, swap_fours(peak)) * splat(1 / 127)
        if not DOTS:  # whose sums are in int16
            scale = larger(scale, root(length) * splat(1 / NORM))
        scale = larger(scale, swap_eights(scale))
        factor, target, place = splat(1.0) / scale, at(group, line // 4 * panel_bytes), line % 4
        for panel in range(4):
            first, lines = at(weights, panel * LANES * RUN + line * LINE), at(target, 4 * panel * LINE + place * LANES)
            _store_turned(lines, fma(load(first, 0), factor, splat(128.0)))
            _store_turned(at(lines, LINE), fma(load(first, LANES), factor, splat(128.0)))
            _store_turned(at(lines, 2 * LINE), fma(load(first, 2 * LANES), factor, splat(128.0)))
            _store_turned(at(lines, 3 * LINE), fma(load(first, 3 * LANES), factor, splat(128.0)))
        scales = as_floats(at(target, _TURNED_VALUES))
        store(scales, 0, within(scale, 4 * place, 4 * place + 4, load(scales, 0)))


@kernel
def _locate(op: Record, step: Record, task: int) -> tuple[int, int, int, int]:
    """The task's first row and how many, its run, and its matrix. `part` is the number of runs."""
    rows = rows_of(op, step)
    if not op.experts:
        return 0, rows, task, op.weight
    if task // op.part >= rows:
        return 0, 0, 0, 0
    group = integers_of(op.y, op.y_stride, task // op.part)
    return group[1], group[2], task % op.part, op.weight + group[0] * op.expert_stride


@kernel
def _multiply(
    op: Record, x_stride: int, top: int, rows: int, run: int, first: int, groups: int, at_hand: Pointer
) -> None:
    """By the turned panels, of so many `groups` of outputs from the `first` on."""
    sums, strip, passes = at_hand, as_bytes(at(at_hand, _FLOATS)), (rows + _INT_ROWS - 1) // _INT_ROWS
    for index in range(passes):
        row = top + index * rows // passes
        height = top + (index + 1) * rows // passes - row
        x, out = at(row_of(op.x, GROUP_WORDS, row), first * x_stride), at(row_of(op.out, op.out_stride, row), run * RUN)
        for panel in range(0, 2, _PANELS):
            panels = at(strip, panel * groups * _TURNED_BYTES)
            _tile(height, x, x_stride, panels, groups, at(sums, panel * LANES), RUN, panels, 0, 0)
        for each in range(height):
            for i in range(0, RUN, LANES):
                place, more = each * op.out_stride + i, load(sums, each * RUN + i)
                store(out, place, load(out, place) + more if first else more)


def _integer_product(stored: Integers) -> Callable[..., None]:
    """`span` is the matrix's inputs, and `width` its outputs."""
    widen_run, group_bytes = primitive(types.void)(partial(_widen_run, stored)), stored.group_bytes
    own_bytes, shared_bytes, run_bytes = stored.own_bytes, stored.shared_bytes, stored.value_bytes // 2

    @kernel
    def product(op: Record, step: Record, task: int, scratch: Pointer) -> None:
        top, rows, run, matrix = _locate(op, step, task)
        size, total = (op.span + GROUP - 1) // GROUP * group_bytes, (op.width + GROUP - 1) // GROUP
        start = run // 2 * own_bytes + run // 2 // SUPERGROUP * shared_bytes
        for first in range(0, total if rows else 0, TURNED_OUTPUTS // GROUP):
            groups = min(TURNED_OUTPUTS // GROUP, total - first)
            for group in range(groups):
                for index in range(4):
                    panel = int8s(matrix + (4 * (first + group) + index) * size)
                    later = at(panel, _AHEAD * size + start)
                    for byte in range(run % 2 * run_bytes, (run % 2 + 1) * run_bytes + 1, LINE):
                        prefetch(at(later, byte))
                    prefetch(at(later, own_bytes - 1))
                    widen_run(panel, run, at(scratch, index * LANES * RUN))
                _turn(scratch, at(as_bytes(at(scratch, _FLOATS)), group * _TURNED_BYTES), groups * _TURNED_BYTES)
            _multiply(op, rows_of(op, step) * GROUP_WORDS, top, rows, run, first, groups, scratch)

    return product


def _float_product(pointer_to: Callable[[int], Pointer]) -> Callable[..., None]:
    @kernel
    def product(op: Record, step: Record, task: int, scratch: Pointer) -> None:
        top, rows, run, matrix = _locate(op, step, task)
        for left in range(run * RUN, min((run + 1) * RUN, op.span) if rows else 0, LANES):
            for first in range(0, op.width, TURNED_OUTPUTS // 4):
                depth = min(TURNED_OUTPUTS // 4, op.width - first)
                for column in range(0, depth, LANES):
                    panel = at(pointer_to(matrix), (first + column) * op.span + left * LANES)
                    for i in range(LANES):
                        scatter(scratch, column * LANES + i, load(panel, i * LANES), 1, LANES)
                for row in range(top, top + rows, _FLOAT_ROWS):
                    x, out = at(row_of(op.x, op.x_stride, row), first), at(row_of(op.out, op.out_stride, row), left)
                    height = min(_FLOAT_ROWS, top + rows - row)
                    float_tile(height, x, op.x_stride, scratch, depth, out, op.out_stride, first > 0, scratch)

    return product


@kernel
def rotate(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """Each group in its place, as `quantize_int8` does: that rotation is its own transpose."""
    x = row_of(op.out, op.out_stride, row)
    for i in range(0, op.width, GROUP):
        a, b, c, d = load(x, i), load(x, i + LANES), load(x, i + 2 * LANES), load(x, i + 3 * LANES)
        store(x, i, hadamard(a + b + (c + d)))
        store(x, i + LANES, hadamard(a - b + (c - d)))
        store(x, i + 2 * LANES, hadamard(a + b - (c + d)))
        store(x, i + 3 * LANES, hadamard(a - b - (c - d)))


transposed_float32, transposed_float16, transposed_bfloat16 = map(_float_product, (floats, halves, brains))
globals().update(
    {f"transposed_{name}": _integer_product(each.integers) for name, each in FORMATS.items() if each.integers}
)
