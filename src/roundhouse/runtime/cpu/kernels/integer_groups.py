"""Reads a group of quantised weights, which `weights/quantize.py` draws, and unpacks it."""

from functools import partial, reduce
from typing import Any

from numba import types
from numba.core import cgutils

from roundhouse.runtime.cpu.kernels.float_tiles import offset
from roundhouse.runtime.cpu.kernels.products import DOTS, PAIRS, look_up
from roundhouse.runtime.cpu.kernels.simd import (
    BRAIN,
    HALF,
    Value,
    constant,
    f32,
    i8,
    i32,
    i64,
    lanes,
    primitive,
    read,
    shuffle,
    widen,
    write,
)
from roundhouse.weights.quantize import GROUP, LANES, LINE, RUN, SUPERGROUP, Integers

GROUP_LINES, RUN_LINES = GROUP // 4, RUN // 4
_BYTES = lanes(i8, LINE)


def sums_in_int32(stored: Integers) -> bool:
    return DOTS or stored.unbounded


class Group:
    """The one at `index`, counted from the start of a panel."""

    def __init__(self, b: Any, stored: Integers, panel: Value, index: Value) -> None:
        self._b, self._stored = b, stored
        supergroup = b.udiv(index, i64(SUPERGROUP))
        self.start = offset(b, panel, (index, stored.own_bytes), (supergroup, stored.shared_bytes))
        self._shared = offset(
            b, panel, (supergroup, SUPERGROUP * stored.group_bytes), (i64(SUPERGROUP), stored.own_bytes)
        )

    def line(self, number: int) -> Value:
        """A byte for each weight."""
        b, stored = self._b, self._stored
        if stored.is_unpacked or stored.bits == 8:
            return self.stored_line(i64(number))
        codes = self._codes(number)
        if stored.table:
            return look_up(b, [each + 128 for each in stored.table], codes)
        return codes if stored.unsigned else b.add(codes, _BYTES([128 - (1 << stored.bits - 1)] * LINE))

    def stored_line(self, number: Value) -> Value:
        return read(self._b, offset(self._b, self.start, (number, LINE)), _BYTES)

    def _codes(self, number: int) -> Value:
        bits = self._stored.bits
        if bits == 6:
            first, place = number // 4 * 3, number % 4
            tops = (self._bits(first + at, 6, 2, 2 * at) for at in range(3))
            return self._bits(first + place, 0, 6) if place < 3 else reduce(self._b.or_, tops)
        (run, place), width = divmod(number, RUN_LINES), bits - bits % 2
        low = self._bits(run * bits + place * width // 8, place * width % 8, width)
        return self._b.or_(low, self._bits(run * bits + width, place, 1, width)) if bits % 2 else low

    def _bits(self, line: int, lowest: int, count: int, to: int = 0) -> Value:
        """Of each byte of a stored line, moved `to` another place."""
        b, distance = self._b, PAIRS([abs(lowest - to)] * 2 * LANES)
        pairs = b.bitcast(self.stored_line(i64(line)), PAIRS)  # x86 cannot shift bytes
        moved = b.lshr(pairs, distance) if lowest > to else b.shl(pairs, distance)
        return b.and_(b.bitcast(moved, _BYTES), _BYTES([(1 << count) - 1 << to] * LINE))

    def factor(self, kind: str, number: int = 0) -> Value:
        """One of `Integers.factors`. A small scale is an int32, or the same int16 twice, as the sums are.

        A small pair is of minimums, or without them of scales.
        """
        b, stored, scales = self._b, self._stored, GROUP // self._stored.scaled
        after = b.gep(self.start, [i64(stored.value_bytes)])
        if stored.is_unpacked:
            vector = {"small scale": lanes(i32), "small pair": PAIRS}.get(kind, lanes(f32))
            return read(b, b.gep(after, [i64(LINE * stored.factors.index((kind, number)))]), vector)
        if kind in ("scale", "minimum"):
            place = 2 * LANES * stored.factors.index((kind, number))
            start = b.gep(self._shared if stored.two_levels else after, [i64(place)])
            return widen(b, HALF if stored.float16 else BRAIN, start)
        pair = number // 2 if kind == "small scale" else number + scales // 2 * stored.minimums
        pairs = b.sext(read(b, b.gep(after, [i64(2 * LANES * pair)]), lanes(i8, 2 * LANES)), PAIRS)
        if kind == "small pair":
            return pairs
        twice = b.bitcast(shuffle(b, pairs, [lane & ~1 | number % 2 for lane in range(2 * LANES)]), lanes(i32))
        return b.ashr(twice, constant(i32, 16)) if sums_in_int32(stored) else twice


def _unpack(stored: Integers, b: Any, _: Any, panels: Value, groups: Value, out: Value) -> None:
    with cgutils.for_range(b, groups) as loop:
        group, target = Group(b, stored, panels, loop.index), offset(b, out, (loop.index, stored.unpacked.group_bytes))
        for number in range(GROUP_LINES):
            write(b, b.gep(target, [i64(number * LINE)]), group.line(number))
        for number, factor in enumerate(stored.factors, GROUP_LINES):
            write(b, b.gep(target, [i64(number * LINE)]), group.factor(*factor))


def unpacker(stored: Integers) -> Any:
    """Writes so many groups as `stored.unpacked`."""
    return primitive(types.void)(partial(_unpack, stored))
