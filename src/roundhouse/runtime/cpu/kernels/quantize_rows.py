"""Rounds activations to 8 bits, within the bounds that `weights/quantize.py` explains."""

from numba import float64

from roundhouse.runtime.cpu.kernels.products import DOTS, SIGNED_DOTS
from roundhouse.runtime.cpu.kernels.rowwise import row_of, rows_of
from roundhouse.runtime.cpu.kernels.simd import (
    Pointer,
    Record,
    Vector,
    absolute,
    as_int16s,
    first_lane,
    floats,
    fma,
    hadamard,
    int8s,
    int32s,
    kernel,
    lane_max,
    lane_sum,
    larger,
    load,
    rounded,
    splat,
    sqrt,
    store,
    swap_lanes,
)
from roundhouse.runtime.cpu.structs import GROUP_WORDS
from roundhouse.weights.quantize import GROUP, LANES, NORM, RUN, SUMS, WIDE_STARTS

swap_neighbours, swap_pairs, swap_fours, swap_eights = map(swap_lanes, (1, 2, 4, 8))


@kernel
def _reach(x: Vector) -> Vector:
    return larger(absolute(x), absolute(x + swap_neighbours(x)))


@kernel
def _by_sum(x: Vector) -> Vector:
    """In each lane, the total of those whose products share an int16 sum with it."""
    x = x + swap_eights(x)
    x = x + swap_fours(x)
    return x + swap_neighbours(x)


@kernel
def quantize_int8(op: Record, step: Record, row: int, scratch: Pointer) -> None:
    """Write a row as groups: see `GROUP_WORDS`. `part` says to rotate them first, and `parts` what they bring."""
    x, zero = row_of(op.x, op.x_stride, row), splat(0.0)
    wide = op.parts == WIDE_STARTS or (DOTS and op.parts != SUMS)
    for i in range(0, op.width, GROUP):
        a, b = load(x, i), load(x, i + LANES) if i + LANES < op.width else zero
        c = load(x, i + 2 * LANES) if i + 2 * LANES < op.width else zero
        d = load(x, i + 3 * LANES) if i + 3 * LANES < op.width else zero
        if op.part:
            a, b, c, d = (
                hadamard(a + b + (c + d)),
                hadamard(a - b + (c - d)),
                hadamard(a + b - (c + d)),
                hadamard(a - b - (c - d)),
            )
        peak = lane_max(larger(larger(_reach(a), _reach(b)), larger(_reach(c), _reach(d))))
        first, second = _by_sum(fma(a, a, b * b)), _by_sum(fma(c, c, d * d))
        scale = max(peak / 127.0, sqrt(float64(lane_max(larger(first, second)))) / NORM, 1e-18)
        factor, group = splat(1.0 / scale), op.out + 4 * GROUP_WORDS * (i // GROUP * rows_of(op, step) + row)
        for run, low, high in ((0, a * factor, b * factor), (1, c * factor, d * factor)):
            store(int8s(group), run * RUN, low)
            store(int8s(group), run * RUN + LANES, high)
            if op.parts == SUMS:
                one, other = int(lane_sum(rounded(low))), int(lane_sum(rounded(high)))
                as_int16s(int32s(group))[GROUP // 2 + 4 + run] = one + other
            else:
                sums = _by_sum(rounded(low) + rounded(high)) * splat(0.0 if SIGNED_DOTS else -128.0)
                one, other = int(first_lane(sums)), int(first_lane(swap_pairs(sums)))
            int32s(group)[GROUP // 4 + run] = one + other if wide else one & 0xFFFF | other << 16
        if wide:
            int32s(group)[GROUP // 4 + 2] = int32s(group)[GROUP // 4] + int32s(group)[GROUP // 4 + 1]
        poison = (first + second) * zero  # NaN if any input is not finite, which integers would hide
        floats(group)[GROUP_WORDS - 1] = scale + first_lane(poison + swap_pairs(poison))
