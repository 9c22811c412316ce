"""The register tiles for 8-bit and 4-bit weights. Like the float tiles, they give the same bits in any shape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numba import types
from numba.core import cgutils

from roundhouse.runtime.cpu.kernels.float_tiles import for_each_height, offset
from roundhouse.runtime.cpu.kernels.simd import (
    BRAIN,
    ISA,
    Value,
    broadcast,
    call,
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
    shuffle,
    widen,
    write,
)
from roundhouse.weights.low_bit_floats import FP4
from roundhouse.weights.quantize import (
    COLUMNS,
    INT4_GROUP,
    INT4_GROUP_BYTES,
    INT4_GROUP_WORDS,
    INT8_GROUP,
    INT8_GROUP_BYTES,
    LANES,
)

_PAIRS = 2  # input pairs in one turn of the int8 loop: a cache line of each panel


def _add_pair_products(b: Any, total: Value, pair: Value, weights: Value) -> Value:
    """total[c] + pair[0] * weights[2c] + pair[1] * weights[2c + 1], exactly, with both int16 of `pair` in an int32."""
    x = b.bitcast(broadcast(b, pair), lanes(i16, 2 * LANES))
    if "avx512bw" in ISA.features:  # with VNNI, LLVM fuses the addition into vpdpwssd
        return b.add(total, call(b, "llvm.x86.avx512.pmaddw.d.512", lanes(i32), x, weights))
    if "avx2" in ISA.features:
        low, high = (
            call(b, "llvm.x86.avx2.pmadd.wd", lanes(i32, 8), shuffle(b, x, range(LANES)), shuffle(b, weights, half))
            for half in (range(LANES), range(LANES, 2 * LANES))
        )
        return b.add(total, shuffle(b, low, range(LANES), high))
    products = b.mul(b.sext(x, lanes(i32, 2 * LANES)), b.sext(weights, lanes(i32, 2 * LANES)))
    return b.add(total, b.add(*(shuffle(b, products, range(first, 2 * LANES, 2)) for first in (0, 1))))


def _int8_tile(most: int, across: int, b: Any, _: Any, *arguments: Value) -> None:
    """out[r] = scales[r] * (x[r] @ panels), for rows of a scale and int16 `x`, and `across` neighbouring int8 panels.

        panel = group, group, ...                                  16 columns of the matrix
        group = pair * 32, then 16 bfloat16 scales                 64 inputs
        pair  = c0[k] c0[k+1] c1[k] c1[k+1] ... c15[k] c15[k+1]    32 bytes

    A group's sum is at most 64 * 127 * 32767, so it is exact in int32. Each turn of the inner loop prefetches
    at `ahead`, which then moves on by `pace` bytes.
    """
    rows, scales, scale_stride, panels, groups, out, out_stride, ahead, pace = arguments
    x, x_stride = b.bitcast(b.gep(scales, [i64(LANES)]), i16.as_pointer()), b.mul(scale_stride, i64(2))
    panel_bytes = b.mul(groups, i64(INT8_GROUP_BYTES))

    def emit(height: int) -> None:
        cells = [(row, panel) for row in range(height) for panel in range(across)]
        totals = {cell: cgutils.alloca_once_value(b, lanes(f32)(None)) for cell in cells}
        sums = {cell: cgutils.alloca_once(b, lanes(i32)) for cell in cells}
        with cgutils.for_range(b, groups) as group:
            starts = [offset(b, panels, (panel_bytes, p), (group.index, INT8_GROUP_BYTES)) for p in range(across)]
            for cell in cells:
                b.store(lanes(i32)(None), sums[cell])
            turns = INT8_GROUP // 2 // _PAIRS
            with cgutils.for_range(b, i64(turns)) as turn:
                elapsed = b.add(b.mul(group.index, i64(turns)), turn.index)
                for panel in range(across):
                    fetch(b, offset(b, ahead, (panel_bytes, panel), (elapsed, pace)))
                for pair in range(_PAIRS):
                    k = b.add(b.mul(turn.index, i64(2 * _PAIRS)), i64(2 * pair))
                    packed = [read(b, offset(b, start, (k, LANES)), lanes(i8, 2 * LANES)) for start in starts]
                    weights = [b.sext(values, lanes(i16, 2 * LANES)) for values in packed]
                    for row, panel in cells:
                        inputs = read(b, offset(b, x, (x_stride, row), (group.index, INT8_GROUP), (k, 1)), i32)
                        b.store(
                            _add_pair_products(b, b.load(sums[row, panel]), inputs, weights[panel]), sums[row, panel]
                        )
            for row, panel in cells:
                scale = widen(b, BRAIN, b.gep(starts[panel], [i64(INT8_GROUP * LANES)]))
                exact = b.sitofp(b.load(sums[row, panel]), lanes(f32))
                b.store(multiply_add(b, exact, scale, b.load(totals[row, panel])), totals[row, panel])
        for row, panel in cells:
            scale = broadcast(b, b.load(offset(b, scales, (scale_stride, row))))
            target = offset(b, out, (out_stride, row), (i64(panel), LANES))
            write(b, target, b.fmul(b.load(totals[row, panel]), scale))

    for_each_height(b, rows, most, emit)


_DOTS = "avx512vnni" in ISA.features or "dotprod" in ISA.features  # four products to an int32 in one instruction
# Numba also compiles for its own host, which may not know the instruction. So the build gives this name its meaning.
ARM_DOT = "roundhouse.sdot"
_PARTIAL = lanes(i32) if _DOTS else lanes(i16, 2 * LANES)


def _by_register(b: Any, count: int, emit: Callable[..., Value], *vectors: Value) -> Value:
    """Cut the vectors into `count` pieces for an instruction of one register's width, and join its results."""
    results = []
    for index in range(count):
        sizes = [vector.type.count // count for vector in vectors]
        pieces = (shuffle(b, v, range(index * n, (index + 1) * n)) for v, n in zip(vectors, sizes, strict=True))
        results.append(emit(*pieces))
    while len(results) > 1:
        results = [shuffle(b, x, range(2 * x.type.count), y) for x, y in zip(results[::2], results[1::2], strict=True)]
    return results[0]


def _add_four_products(b: Any, total: Value, four: Value, weights: Value) -> Value:
    """Add the products of four int8 in an int32 with each column's four weights, which are unsigned.

    Without an instruction for that, a column keeps two int16 sums, which the caller must widen in time.
    """
    x = b.bitcast(broadcast(b, four), lanes(i8, 4 * LANES))
    if "dotprod" in ISA.features:
        return _by_register(b, 4, partial(call, b, ARM_DOT, lanes(i32, 4)), total, weights, x)
    if _DOTS:
        return call(b, "llvm.x86.avx512.vpdpbusd.512", lanes(i32), total, weights, x)
    if "avx2" in ISA.features:
        count, name = (1, "avx512.pmaddubs.w.512") if "avx512bw" in ISA.features else (2, "avx2.pmadd.ub.sw")
        multiply = partial(call, b, f"llvm.x86.{name}", lanes(i16, 2 * LANES // count))
        return b.add(total, _by_register(b, count, multiply, weights, x))
    products = b.mul(b.sext(x, lanes(i16, 4 * LANES)), b.zext(weights, lanes(i16, 4 * LANES)))
    return b.add(total, b.add(*(shuffle(b, products, range(first, 4 * LANES, 2)) for first in (0, 1))))


def _look_up(b: Any, table: Sequence[int], codes: Value) -> Value:
    """Each of 64 codes in a table of 16 bytes."""
    if "avx2" in ISA.features:
        count, name = (1, "avx512.pshuf.b.512") if "avx512bw" in ISA.features else (2, "avx2.pshuf.b")
        kind = lanes(i8, 4 * LANES // count)
        return _by_register(b, count, partial(call, b, f"llvm.x86.{name}", kind, kind([*table] * (4 // count))), codes)

    def one_by_one(piece: Value) -> Value:  # which LLVM knows as Arm's table lookup
        found = lanes(i8)(None)
        for lane in map(i32, range(LANES)):
            found = b.insert_element(found, b.extract_element(lanes(i8)(table), b.extract_element(piece, lane)), lane)
        return found

    return _by_register(b, 4, one_by_one, codes)


def _int4_tile(table: Sequence[int] | None, most: int, across: int, b: Any, _: Any, *arguments: Value) -> None:
    """out[r] = x[r] @ panels, for `x` in groups of int8 and `across` neighbouring int4 panels.

        panel = group, group, ...                    16 columns of the matrix
        group = line * 4, then 16 bfloat16 scales    32 inputs
        line  = 4 bytes for each column              8 inputs: the first four in the low halves

    A weight is stored with 8 added, which a group of `x` takes off again: it ends with -8 times its sum.
    With a `table`, what is stored is a place in that, and its values have 12 added.
    """
    rows, x, x_stride, panels, groups, out, out_stride, ahead, pace = arguments
    panel_bytes, low = b.mul(groups, i64(INT4_GROUP_BYTES)), lanes(i8, 4 * LANES)([15] * 4 * LANES)
    lines = 2 if table and not _DOTS else 4  # whose products an int16 sum can hold

    def emit(height: int) -> None:
        cells = [(row, panel) for row in range(height) for panel in range(across)]
        totals = {cell: cgutils.alloca_once_value(b, lanes(f32)(None)) for cell in cells}
        sums = {cell: cgutils.alloca_once(b, _PARTIAL) for cell in cells}
        with cgutils.for_range(b, groups) as group:
            starts = [offset(b, panels, (panel_bytes, p), (group.index, INT4_GROUP_BYTES)) for p in range(across)]
            inputs = [offset(b, x, (x_stride, row), (group.index, INT4_GROUP_WORDS)) for row in range(height)]
            taken = [read(b, b.gep(each, [i64(INT4_GROUP_WORDS - 1)]), i32) for each in inputs]
            taken = [b.add(each, b.ashr(each, i32(1))) for each in taken] if table else taken
            exacts = {cell: broadcast(b, taken[cell[0]]) for cell in cells}
            for first in range(0, INT4_GROUP // 8, lines):
                for cell in cells:
                    b.store(_PARTIAL(None), sums[cell])
                with cgutils.for_range(b, i64(first + lines), start=i64(first)) as line:
                    elapsed = b.add(b.mul(group.index, i64(INT4_GROUP // 8)), line.index)
                    for panel, start in enumerate(starts):
                        fetch(b, offset(b, ahead, (panel_bytes, panel), (elapsed, pace)))
                        packed = read(b, offset(b, start, (line.index, 4 * LANES)), lanes(i16, 2 * LANES))
                        for half, bits in enumerate((packed, b.lshr(packed, packed.type([4] * 2 * LANES)))):
                            weights = b.and_(b.bitcast(bits, low.type), low)
                            weights = _look_up(b, table, weights) if table else weights
                            for row in range(height):
                                four = read(b, offset(b, inputs[row], (line.index, 2), (i64(half), 1)), i32)
                                total = sums[row, panel]
                                b.store(_add_four_products(b, b.load(total), four, weights), total)
                for cell, exact in exacts.items():
                    part = b.load(sums[cell])
                    exacts[cell] = b.add(exact, part) if _DOTS else _add_pair_products(b, exact, i32(0x10001), part)
            for (row, panel), exact in exacts.items():
                scale = b.fmul(
                    widen(b, BRAIN, b.gep(starts[panel], [i64(INT4_GROUP * LANES // 2)])),
                    broadcast(b, b.load(b.gep(inputs[row], [i64(INT4_GROUP_WORDS - 2)]))),
                )
                total = totals[row, panel]
                b.store(multiply_add(b, b.sitofp(exact, lanes(f32)), scale, b.load(total)), total)
        for row, panel in cells:
            write(b, offset(b, out, (out_stride, row), (i64(panel), LANES)), b.load(totals[row, panel]))

    for_each_height(b, rows, most, emit)


_TILES = (_int8_tile, partial(_int4_tile, None), partial(_int4_tile, [int(2 * each) + 12 for each in FP4]))
int8_tile, int4_tile, mxfp4_tile = (
    primitive(types.void)(partial(each, ISA.int_rows, ISA.int_panels)) for each in _TILES
)
# A lone row waits on memory, which gives a core more if it reads several streams at once.
int8_row, int4_row, mxfp4_row = (primitive(types.void)(partial(each, 1, COLUMNS // LANES)) for each in _TILES)
