"""Exact sums of integer products, in the best instructions that the target has."""

from collections.abc import Callable, Sequence
from functools import partial

from llvmlite import ir

from roundhouse.runtime.cpu.kernels.simd import ISA, Value, broadcast, call, i8, i16, i32, lanes, shuffle
from roundhouse.weights.quantize import LANES

SIGNED_DOTS = "dotprod" in ISA.features  # Arm's takes two signed operands, and x86's an unsigned one
DOTS = bool({"dotprod", "avx512vnni", "avxvnni"} & set(ISA.features)) or ISA.plain_dots  # four products to an int32
PAIRS = lanes(i16, 2 * LANES)
# Numba also compiles for its own host, which may not know the instruction. So the build gives this name its meaning.
ARM_DOT = "roundhouse.sdot"
ONES = 0x10001  # as a pair
_REGISTERS = 1 if "avx512bw" in ISA.features else 2  # that a vector takes on x86


def _by_register(b: Value, count: int, emit: Callable[..., Value], *vectors: Value) -> Value:
    """Cut the vectors into `count` pieces for an instruction of one register's width, and join its results."""
    results = []
    for index in range(count):
        sizes = [vector.type.count // count for vector in vectors]
        pieces = (shuffle(b, v, range(index * n, (index + 1) * n)) for v, n in zip(vectors, sizes, strict=True))
        results.append(emit(*pieces))
    while len(results) > 1:
        results = [shuffle(b, x, range(2 * x.type.count), y) for x, y in zip(results[::2], results[1::2], strict=True)]
    return results[0]


def _x86(b: Value, avx512: str, avx2: str, result: Value, *vectors: Value) -> Value:
    name, piece = avx512 if _REGISTERS == 1 else avx2, lanes(result.element, result.count // _REGISTERS)
    return _by_register(b, _REGISTERS, partial(call, b, f"llvm.x86.{name}", piece), *vectors)


def _pinned(b: Value, x: Value) -> Value:
    """Has LLVM compute it just here. It would gather a sum's terms first, and run out of registers."""
    return _by_register(
        b, _REGISTERS, lambda each: b.asm(ir.FunctionType(each.type, [each.type]), "", "=v,0", [each], True), x
    )


def _add_neighbours(b: Value, x: Value) -> Value:
    return b.add(*(shuffle(b, x, range(first, x.type.count, 2)) for first in (0, 1)))


def pair_products(b: Value, pair: Value, weights: Value) -> Value:
    """pair[0] * weights[2c] + pair[1] * weights[2c + 1], for two int16 in an int32, or for a pair for each c."""
    x = b.bitcast(broadcast(b, pair) if pair.type == i32 else pair, PAIRS)
    if "avx2" in ISA.features:  # with VNNI, LLVM fuses this and a following addition into vpdpwssd
        return _x86(b, "avx512.pmaddw.d.512", "avx2.pmadd.wd", lanes(i32), x, weights)
    return _add_neighbours(b, b.mul(b.sext(x, lanes(i32, 2 * LANES)), b.sext(weights, lanes(i32, 2 * LANES))))


def add_four_products(b: Value, sums: Value, four: Value, weights: Value, *, unsigned: bool) -> Value:
    """Add the products of four int8 in an int32 with each column's four weights: `unsigned`, or with 128 added.

    Without `DOTS` the sums may be `PAIRS`, for a column's first two and its last two products. They wrap around.
    """
    x = b.bitcast(broadcast(b, four), lanes(i8, 4 * LANES))
    if SIGNED_DOTS:
        signed = weights if unsigned else b.xor(weights, weights.type([-128] * 4 * LANES))
        return _by_register(b, 4, partial(call, b, ARM_DOT, lanes(i32, 4)), sums, signed, x)
    if DOTS and not ISA.plain_dots:
        return _pinned(b, _x86(b, "avx512.vpdpbusd.512", "avx512.vpdpbusd.256", lanes(i32), sums, weights, x))
    if "avx2" in ISA.features:
        pairs = _x86(b, "avx512.pmaddubs.w.512", "avx2.pmadd.ub.sw", lanes(i16, 2 * LANES), weights, x)
    else:
        pairs = _add_neighbours(b, b.mul(b.sext(x, lanes(i16, 4 * LANES)), b.zext(weights, lanes(i16, 4 * LANES))))
    sums = b.add(sums, pair_products(b, i32(ONES), pairs) if sums.type != PAIRS else pairs)
    return _pinned(b, sums) if "avx2" in ISA.features else sums


def look_up(b: Value, table: Sequence[int], codes: Value) -> Value:
    """Each of 64 codes in a table of 16 bytes."""
    if "avx2" in ISA.features:
        return _x86(b, "avx512.pshuf.b.512", "avx2.pshuf.b", codes.type, codes.type([*table] * 4), codes)

    def one_by_one(piece: Value) -> Value:  # which LLVM knows as Arm's table lookup
        found = lanes(i8)(None)
        for lane in map(i32, range(LANES)):
            found = b.insert_element(found, b.extract_element(lanes(i8)(table), b.extract_element(piece, lane)), lane)
        return found

    return _by_register(b, 4, one_by_one, codes)
