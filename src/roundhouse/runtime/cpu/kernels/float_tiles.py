"""The register tiles for floats, which all matrix work goes through but that of `integer_tiles.py`.

A tile keeps a few rows of output in registers and walks the inner dimension once, in order. Each output is
therefore the same chain of operations whichever rows share its tile, which makes logits independent of the batch.

Given a panel of int32, a tile takes each word of it and of `x` as a pair of int16, and sums their products exactly.
"""

from collections.abc import Callable, Sequence
from typing import Any

from numba import types
from numba.core import cgutils

from roundhouse.runtime.cpu.kernels.products import pair_products
from roundhouse.runtime.cpu.kernels.simd import (
    ISA,
    Value,
    broadcast,
    f32,
    fetch,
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
from roundhouse.weights.quantize import LANES


def for_each_height(b: Any, rows: Value, most: int, emit: Callable[[int], None]) -> None:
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


def offset(b: Any, pointer: Value, *terms: tuple[Value, Value | int]) -> Value:
    for index, stride in terms:
        pointer = b.gep(pointer, [b.mul(index, i64(stride) if isinstance(stride, int) else stride)])
    return pointer


def _float_tile(b: Any, element: Any, arguments: Sequence[Value], walk: Callable[[Callable[..., None]], None]) -> None:
    """`walk` emits code that hands each stretch of the inner dimension to the function that it is given."""
    rows, x, x_stride, out, out_stride, resume = arguments
    paired = element == types.int32

    def emit(height: int) -> None:
        outs = [offset(b, out, (out_stride, row)) for row in range(height)]
        sums = [cgutils.alloca_once_value(b, lanes(i32 if paired else f32)(None)) for _ in outs]

        def stretch(first: Value, panel: Value, depth: Value, ahead: Value) -> None:
            with cgutils.for_range(b, depth) as loop:
                fetch(b, offset(b, ahead, (loop.index, LANES)))
                source = offset(b, panel, (loop.index, LANES))
                column = read(b, source, lanes(i16, 2 * LANES)) if paired else widen(b, element, source)
                for row, total in enumerate(sums):
                    factor = offset(b, x, (x_stride, row), (first, 1), (loop.index, 1))
                    if paired:
                        b.store(b.add(b.load(total), pair_products(b, read(b, factor, i32), column)), total)
                    else:
                        b.store(multiply_add(b, broadcast(b, b.load(factor)), column, b.load(total)), total)

        if not paired:
            with b.if_then(resume):
                for total, target in zip(sums, outs, strict=True):
                    b.store(read(b, target, lanes(f32)), total)
        walk(stretch)
        for total, target in zip(sums, outs, strict=True):
            write(b, target, b.sitofp(b.load(total), lanes(f32)) if paired else b.load(total))

    for_each_height(b, rows, ISA.float_rows, emit)


@primitive(types.void)
def float_tile(b: Any, kinds: Any, *arguments: Value) -> None:
    """out[r, :16] = (out[r, :16] if resume else 0) + x[r, :depth] @ panel[:depth, :16], prefetching from `ahead`."""
    rows, x, x_stride, panel, depth, out, out_stride, resume, ahead = arguments
    common = (rows, x, x_stride, out, out_stride, resume)
    _float_tile(b, kinds[3].dtype, common, lambda stretch: stretch(i64(0), panel, depth, ahead))


@primitive(types.void)
def paged_tile(b: Any, kinds: Any, *arguments: Value) -> None:
    """The same for a panel that lies in pieces of one `length`, at `base` plus `size` times each of `blocks`.

    With each piece it prefetches the one that `later_base` and `later_blocks` give in its place.
    """
    rows, x, x_stride, base, blocks, size, length, depth, out, out_stride, later_base, later_blocks = arguments

    def walk(stretch: Callable[..., None]) -> None:
        with cgutils.for_range_slice(b, i64(0), depth, length) as (first, index):
            own, later = (
                offset(b, start, (b.load(b.gep(listed, [index])), size))
                for start, listed in ((base, blocks), (later_base, later_blocks))
            )
            left = b.sub(depth, first)
            stretch(first, own, b.select(b.icmp_signed("<", left, length), left, length), later)

    _float_tile(b, kinds[3].dtype, (rows, x, x_stride, out, out_stride, cgutils.false_bit), walk)


@primitive(types.void)
def strided_tile(b: Any, _: Any, *arguments: Value) -> None:
    """As `float_tile`, for matrices that are not packed: `x` moves on by `x_step`, and the panel by `panel_step`."""
    rows, x, x_stride, x_step, panel, panel_step, depth, out, out_stride, resume = arguments

    def emit(height: int) -> None:
        outs = [offset(b, out, (out_stride, row)) for row in range(height)]
        sums = [cgutils.alloca_once_value(b, lanes(f32)(None)) for _ in outs]
        with b.if_then(resume):
            for total, target in zip(sums, outs, strict=True):
                b.store(read(b, target, lanes(f32)), total)
        with cgutils.for_range(b, depth) as loop:
            column = read(b, offset(b, panel, (loop.index, panel_step)), lanes(f32))
            for row, total in enumerate(sums):
                factor = b.load(offset(b, x, (x_stride, row), (loop.index, x_step)))
                b.store(multiply_add(b, broadcast(b, factor), column, b.load(total)), total)
        for total, target in zip(sums, outs, strict=True):
            write(b, target, b.load(total))

    for_each_height(b, rows, ISA.float_rows, emit)
