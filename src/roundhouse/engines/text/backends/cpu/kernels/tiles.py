"""The register tiles that all matrix work goes through.

A tile keeps a few rows of output in registers and walks the inner dimension once, in order. Each output is
therefore the same chain of operations whichever rows share its tile, which makes logits independent of the batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import types
from numba.core import cgutils

from roundhouse.engines.text.backends.cpu.kernels.vector import (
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
from roundhouse.engines.text.backends.cpu.records import BLOCK, BLOCK_BYTES, BLOCK_WORDS, GROUP, GROUP_BYTES, LANES

_PAIRS = 2  # input pairs in one turn of the int8 loop: a cache line of each panel


def _for_each_height(b: Any, rows: Value, most: int, emit: Callable[[int], None]) -> None:
    """Branch on `rows` to code that is unrolled for just that many."""
    end = b.append_basic_block()
    switch = b.switch(rows, end)
    for height in range(1, most + 1):
        block = b.append_basic_block()
        switch.add_case(i64(height), block)
        b.position_at_end(block)
        emit(height)
        b.branch(end)
    b.position_at_end(end)


def _offset(b: Any, pointer: Value, *terms: tuple[Value, Value | int]) -> Value:
    for index, stride in terms:
        pointer = b.gep(pointer, [b.mul(index, i64(stride) if isinstance(stride, int) else stride)])
    return pointer


@primitive(types.void)
def float_tile(b: Any, kinds: Any, *arguments: Value) -> None:
    """out[r, :16] = (out[r, :16] if resume else 0) + x[r, :depth] @ panel[:depth, :16], prefetching from `ahead`."""
    rows, x, x_stride, panel, depth, out, out_stride, resume, ahead = arguments

    def emit(height: int) -> None:
        outs = [_offset(b, out, (out_stride, row)) for row in range(height)]
        sums = [cgutils.alloca_once_value(b, lanes(f32)(None)) for _ in outs]
        with b.if_then(resume):
            for total, target in zip(sums, outs, strict=True):
                b.store(read(b, target, lanes(f32)), total)
        with cgutils.for_range(b, depth) as loop:
            fetch(b, _offset(b, ahead, (loop.index, LANES)))
            column = widen(b, kinds[3].dtype, _offset(b, panel, (loop.index, LANES)))
            for row, total in enumerate(sums):
                factor = broadcast(b, b.load(_offset(b, x, (x_stride, row), (loop.index, 1))))
                b.store(multiply_add(b, factor, column, b.load(total)), total)
        for total, target in zip(sums, outs, strict=True):
            write(b, target, b.load(total))

    _for_each_height(b, rows, ISA.float_rows, emit)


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


@primitive(types.void)
def int8_tile(b: Any, _: Any, *arguments: Value) -> None:
    """out[r] = scales[r] * (x[r] @ panels), for int16 `x` and `ISA.int_panels` neighbouring int8 panels.

        panel = group, group, ...                                  16 columns of the matrix
        group = pair * 32, then 16 bfloat16 scales                 64 inputs
        pair  = c0[k] c0[k+1] c1[k] c1[k+1] ... c15[k] c15[k+1]    32 bytes

    A group's sum is at most 64 * 127 * 32767, so it is exact in int32. Each turn of the inner loop prefetches
    at `ahead`, which then moves on by `pace` bytes.
    """
    rows, x, x_stride, scales, scale_stride, panels, groups, out, out_stride, ahead, pace = arguments
    panel_bytes = b.mul(groups, i64(GROUP_BYTES))

    def emit(height: int) -> None:
        cells = [(row, panel) for row in range(height) for panel in range(ISA.int_panels)]
        totals = {cell: cgutils.alloca_once_value(b, lanes(f32)(None)) for cell in cells}
        sums = {cell: cgutils.alloca_once(b, lanes(i32)) for cell in cells}
        with cgutils.for_range(b, groups) as group:
            starts = [_offset(b, panels, (panel_bytes, p), (group.index, GROUP_BYTES)) for p in range(ISA.int_panels)]
            for cell in cells:
                b.store(lanes(i32)(None), sums[cell])
            turns = GROUP // 2 // _PAIRS
            with cgutils.for_range(b, i64(turns)) as turn:
                elapsed = b.add(b.mul(group.index, i64(turns)), turn.index)
                for panel in range(ISA.int_panels):
                    fetch(b, _offset(b, ahead, (panel_bytes, panel), (elapsed, pace)))
                for pair in range(_PAIRS):
                    k = b.add(b.mul(turn.index, i64(2 * _PAIRS)), i64(2 * pair))
                    packed = [read(b, _offset(b, start, (k, LANES)), lanes(i8, 2 * LANES)) for start in starts]
                    weights = [b.sext(values, lanes(i16, 2 * LANES)) for values in packed]
                    for row, panel in cells:
                        inputs = read(b, _offset(b, x, (x_stride, row), (group.index, GROUP), (k, 1)), i32)
                        b.store(
                            _add_pair_products(b, b.load(sums[row, panel]), inputs, weights[panel]), sums[row, panel]
                        )
            for row, panel in cells:
                scale = widen(b, BRAIN, b.gep(starts[panel], [i64(GROUP * LANES)]))
                exact = b.sitofp(b.load(sums[row, panel]), lanes(f32))
                b.store(multiply_add(b, exact, scale, b.load(totals[row, panel])), totals[row, panel])
        for row, panel in cells:
            scale = broadcast(b, b.load(_offset(b, scales, (scale_stride, row))))
            target = _offset(b, out, (out_stride, row), (i64(panel), LANES))
            write(b, target, b.fmul(b.load(totals[row, panel]), scale))

    _for_each_height(b, rows, ISA.int_rows, emit)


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
    """Add the products of four int8 in an int32 with each column's four weights, which are from 0 to 15.

    Without an instruction for that, a column keeps two int16 sums, which a block's products cannot overflow.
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


@primitive(types.void)
def int4_tile(b: Any, _: Any, *arguments: Value) -> None:
    """out[r] = x[r] @ panels, for `x` in blocks of int8 and `ISA.int_panels` neighbouring int4 panels.

        panel = block, block, ...                    16 columns of the matrix
        block = line * 4, then 16 bfloat16 scales    32 inputs
        line  = 4 bytes for each column              8 inputs: the first four in the low halves

    A weight is stored with 8 added, which a block of `x` takes off again: it ends with -8 times its sum.
    """
    rows, x, x_stride, panels, blocks, out, out_stride, ahead, pace = arguments
    panel_bytes, low = b.mul(blocks, i64(BLOCK_BYTES)), lanes(i8, 4 * LANES)([15] * 4 * LANES)

    def emit(height: int) -> None:
        cells = [(row, panel) for row in range(height) for panel in range(ISA.int_panels)]
        totals = {cell: cgutils.alloca_once_value(b, lanes(f32)(None)) for cell in cells}
        sums = {cell: cgutils.alloca_once(b, _PARTIAL) for cell in cells}
        with cgutils.for_range(b, blocks) as block:
            starts = [_offset(b, panels, (panel_bytes, p), (block.index, BLOCK_BYTES)) for p in range(ISA.int_panels)]
            inputs = [_offset(b, x, (x_stride, row), (block.index, BLOCK_WORDS)) for row in range(height)]
            for cell in cells:
                b.store(_PARTIAL(None), sums[cell])
            with cgutils.for_range(b, i64(BLOCK // 8)) as line:
                elapsed = b.add(b.mul(block.index, i64(BLOCK // 8)), line.index)
                for panel, start in enumerate(starts):
                    fetch(b, _offset(b, ahead, (panel_bytes, panel), (elapsed, pace)))
                    packed = read(b, _offset(b, start, (line.index, 4 * LANES)), lanes(i16, 2 * LANES))
                    for half, bits in enumerate((packed, b.lshr(packed, packed.type([4] * 2 * LANES)))):
                        weights = b.and_(b.bitcast(bits, low.type), low)
                        for row in range(height):
                            four = read(b, _offset(b, inputs[row], (line.index, 2), (i64(half), 1)), i32)
                            b.store(_add_four_products(b, b.load(sums[row, panel]), four, weights), sums[row, panel])
            for row, panel in cells:
                offset = broadcast(b, read(b, b.gep(inputs[row], [i64(BLOCK_WORDS - 1)]), i32))
                exact = b.load(sums[row, panel])
                exact = b.add(offset, exact) if _DOTS else _add_pair_products(b, offset, i32(0x10001), exact)
                scale = b.fmul(
                    widen(b, BRAIN, b.gep(starts[panel], [i64(BLOCK * LANES // 2)])),
                    broadcast(b, b.load(b.gep(inputs[row], [i64(BLOCK_WORDS - 2)]))),
                )
                total = totals[row, panel]
                b.store(multiply_add(b, b.sitofp(exact, lanes(f32)), scale, b.load(total)), total)
        for row, panel in cells:
            write(b, _offset(b, out, (out_stride, row), (i64(panel), LANES)), b.load(totals[row, panel]))

    _for_each_height(b, rows, ISA.int_rows, emit)
