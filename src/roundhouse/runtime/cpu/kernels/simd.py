"""Typed pointers, atomics and a 16-lane float vector for Numba code.

LLVM splits a vector over as many registers as the target needs. Nothing here may be reassociated, so a result
depends only on the order in which the source spells it out.
"""

import json
import operator
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import from_dtype, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from roundhouse.runtime.cpu.isa import Isa
from roundhouse.runtime.cpu.structs import FACTORS, OP, STEP
from roundhouse.weights.quantize import LANES

Pointer = Any
Record = Any
Vector = Any
Value = Any  # of LLVM's IR
Function = TypeVar("Function", bound=Callable[..., Any])

_TARGET = json.loads(os.environ["ROUNDHOUSE_KERNEL_TARGET"])
ISA, TRIPLE = Isa(**_TARGET["isa"]), _TARGET["triple"]
_NATIVE_HALF = "f16c" in ISA.features or TRIPLE.startswith(("aarch64", "arm64"))

i8, i16, i32, i64, f32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def kernel(function: Function) -> Function:
    """Compile with nothing that needs Numba's runtime: no allocation, no exceptions, no Python objects."""
    options = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, njit(**options)(function))


def primitive(result: Any) -> Callable[[Callable[..., Value]], Any]:
    """Turn `emit(builder, argument_types, *values)` into a function that kernels can call."""

    def define(emit: Callable[..., Value]) -> Any:
        def typer(_: Any, *arguments: Any) -> Any:
            def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Value:
                value = emit(builder, arguments, *cgutils.unpack_tuple(builder, packed[0]))
                return context.get_dummy_value() if value is None else value

            returned = result if isinstance(result, types.Type) else result(*arguments)
            return returned(types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(typer)

    return define


def lanes(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


def call(b: Any, name: str, result: Any, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)


def shuffle(b: Any, x: Value, indices: Any, y: Value = None) -> Value:
    return b.shuffle_vector(x, x if y is None else y, lanes(i32, len(indices))(list(indices)))


def broadcast(b: Any, x: Value, count: int = LANES) -> Value:
    return shuffle(b, b.insert_element(lanes(x.type, count)(ir.Undefined), x, i32(0)), [0] * count)


def constant(element: Any, value: float) -> Value:
    return lanes(element)([value] * LANES)


def read(b: Any, pointer: Value, kind: Any) -> Value:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1)


def write(b: Any, pointer: Value, value: Value) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)


def multiply_add(b: Any, x: Value, y: Value, z: Value) -> Value:
    return call(b, f"llvm.fmuladd.v{LANES}f32", lanes(f32), x, y, z)


def fetch(b: Any, pointer: Value) -> None:
    call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(pointer, i8.as_pointer()), i32(0), i32(3), i32(1))


# Types

VECTOR = type("FloatVector", (types.Type,), {})("vector")
register_model(type(VECTOR))(lambda manager, kind: models.PrimitiveModel(manager, kind, lanes(f32)))
HALF, BRAIN = (types.Integer(name, bitwidth=16, signed=False) for name in ("half", "brain"))


def _pointer_to(element: Any, stored: Any) -> Any:
    return primitive(types.CPointer(element))(lambda b, _, address: b.inttoptr(address, stored.as_pointer()))


def _record_of(dtype: Any) -> Any:
    stored = ir.ArrayType(i8, dtype.itemsize).as_pointer()
    return primitive(from_dtype(dtype))(lambda b, _, address: b.inttoptr(address, stored))


floats, halves, brains = _pointer_to(types.float32, f32), _pointer_to(HALF, i16), _pointer_to(BRAIN, i16)
int8s, int64s = _pointer_to(types.int8, i8), _pointer_to(types.int64, i64)
int32s = _pointer_to(types.int32, i32)
op_at, step_at, factors_at = _record_of(OP), _record_of(STEP), _record_of(FACTORS)
at = primitive(lambda pointer, _: pointer)(lambda b, _, pointer, offset: b.gep(pointer, [offset]))
as_integers = primitive(types.CPointer(types.int32))(lambda b, _, pointer: b.bitcast(pointer, i32.as_pointer()))
as_int16s = primitive(types.CPointer(types.int16))(lambda b, _, pointer: b.bitcast(pointer, i16.as_pointer()))
as_bytes = primitive(types.CPointer(types.int8))(lambda b, _, pointer: b.bitcast(pointer, i8.as_pointer()))
as_floats = primitive(types.CPointer(types.float32))(lambda b, _, pointer: b.bitcast(pointer, f32.as_pointer()))
prefetch = primitive(types.void)(lambda b, _, pointer: fetch(b, pointer))
TASK = (from_dtype(OP), from_dtype(STEP), types.int64, types.CPointer(types.float32))  # what a kernel takes


@primitive(types.void)
def run_task(b: Any, _: Any, address: Value, *arguments: Value) -> None:
    b.call(
        b.inttoptr(address, ir.FunctionType(ir.VoidType(), [each.type for each in arguments]).as_pointer()), arguments
    )


# Loads and stores, which convert from and to the pointer's element


def widen(b: Any, element: Any, pointer: Value) -> Value:
    if element == types.float32:
        return read(b, pointer, lanes(f32))
    if element == HALF and _NATIVE_HALF:
        return b.fpext(read(b, pointer, lanes(ir.HalfType())), lanes(f32))
    bits = b.shl(b.zext(read(b, pointer, lanes(i16)), lanes(i32)), constant(i32, 16))
    if element == BRAIN:
        return b.bitcast(bits, lanes(f32))
    # Move a half's exponent and fraction to a float's places, then correct the exponent's bias.
    moved = b.and_(b.ashr(bits, constant(i32, 3)), constant(i32, 0x8FFFE000))
    return b.fmul(b.bitcast(moved, lanes(f32)), constant(f32, 2.0**112))


def _narrow(b: Any, element: Any, x: Value) -> Value:
    if element == types.float32:
        return x
    return b.trunc(nearest(b, x), lanes(ir.IntType(element.bitwidth)))


@primitive(VECTOR)
def load(b: Any, kinds: Any, pointer: Value, offset: Value) -> Value:
    return widen(b, kinds[0].dtype, b.gep(pointer, [offset]))


@primitive(types.void)
def store(b: Any, kinds: Any, pointer: Value, offset: Value, x: Value) -> None:
    write(b, b.gep(pointer, [offset]), _narrow(b, kinds[0].dtype, x))


@primitive(types.void)
def scatter(b: Any, kinds: Any, pointer: Value, offset: Value, x: Value, together: Value, stride: Value) -> None:
    """Store the lanes in clusters of so many `together`, which begin `stride` apart."""
    stored = _narrow(b, kinds[0].dtype, x)
    for lane in range(LANES):
        place = b.add(b.mul(b.udiv(i64(lane), together), stride), b.urem(i64(lane), together))
        write(b, b.gep(pointer, [b.add(offset, place)]), b.extract_element(stored, i32(lane)))


# Arithmetic


def _larger(b: Any, x: Value, y: Value) -> Value:
    """Gives `y` if either is NaN, as does `_smaller`."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _smaller(b: Any, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


def nearest(b: Any, x: Value) -> Value:
    """Round to int32: adding 1.5 * 2**23 leaves the integer in the low bits."""
    return b.sub(b.bitcast(b.fadd(x, constant(f32, 1.5 * 2**23)), lanes(i32)), constant(i32, 0x4B400000))


def _fold(combine: Callable[[Any, Value, Value], Value]) -> Any:
    def emit(b: Any, _: Any, x: Value) -> Value:
        while (half := x.type.count // 2) > 0:
            x = combine(b, shuffle(b, x, range(half)), shuffle(b, x, range(half, 2 * half)))
        return b.extract_element(x, i32(0))

    return primitive(types.float32)(emit)


def _define_operator(python: Any, instruction: str) -> None:
    apply = primitive(VECTOR)(lambda b, _, x, y: getattr(b, instruction)(x, y))
    overload(python)(lambda x, y: (lambda x, y: apply(x, y)) if x == y == VECTOR else None)


for _python, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_operator(getattr(operator, _python), _instruction)

splat = primitive(VECTOR)(lambda b, _, x: broadcast(b, x if x.type == f32 else b.fptrunc(x, f32)))
fma = primitive(VECTOR)(lambda b, _, x, y, z: multiply_add(b, x, y, z))
larger = primitive(VECTOR)(lambda b, _, x, y: _larger(b, x, y))
smaller = primitive(VECTOR)(lambda b, _, x, y: _smaller(b, x, y))
absolute = primitive(VECTOR)(lambda b, _, x: call(b, f"llvm.fabs.v{LANES}f32", lanes(f32), x))
sqrt = primitive(types.float64)(lambda b, _, x: call(b, "llvm.sqrt.f64", x.type, x))
root = primitive(VECTOR)(lambda b, _, x: call(b, f"llvm.sqrt.v{LANES}f32", lanes(f32), x))
rounded = primitive(VECTOR)(lambda b, _, x: b.sitofp(nearest(b, x), lanes(f32)))
lane_sum = _fold(lambda b, x, y: b.fadd(x, y))
first_lane = primitive(types.float32)(lambda b, _, x: b.extract_element(x, i32(0)))
lane_max = _fold(_larger)


def swap_lanes(distance: int) -> Any:
    return primitive(VECTOR)(lambda b, _, x: shuffle(b, x, [lane ^ distance for lane in range(LANES)]))


@primitive(VECTOR)
def hadamard(b: Any, _: Any, x: Value) -> Value:
    """Times Sylvester's matrix of ones and minus ones."""
    for distance in (1, 2, 4, 8):
        signs = lanes(f32)([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        x = multiply_add(b, x, signs, shuffle(b, x, [lane ^ distance for lane in range(LANES)]))
    return x


@primitive(VECTOR)
def within(b: Any, _: Any, x: Value, first: Value, stop: Value, other: Value) -> Value:
    """Lanes `first` to `stop` of `x`, and the rest of `other`."""
    index = lanes(i32)(list(range(LANES)))
    first, stop = (broadcast(b, b.trunc(bound, i32)) for bound in (first, stop))
    return b.select(b.and_(b.icmp_signed(">=", index, first), b.icmp_signed("<", index, stop)), x, other)


@primitive(VECTOR)
def unless_above(b: Any, _: Any, x: Value, y: Value, limit: Value) -> Value:
    """`x`, but 0 where `y` is above the limit."""
    return b.select(b.fcmp_ordered(">", y, limit), constant(f32, 0), x)


@primitive(VECTOR)
def exp(b: Any, _: Any, x: Value) -> Value:
    """2**n times a Taylor series in the remainder. Exactly 0 below -60, so that no denormal slows later products."""
    vanishes = b.fcmp_ordered("<", x, constant(f32, -60))
    x = _smaller(b, constant(f32, 87), _larger(b, constant(f32, -60), x))
    n = nearest(b, b.fmul(x, constant(f32, 1.4426950408889634)))
    for part in (0.693145751953125, 1.4286068203094172e-6):  # ln 2, split so that the first product is exact
        x = multiply_add(b, b.sitofp(n, lanes(f32)), constant(f32, -part), x)
    series = constant(f32, 1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = multiply_add(b, series, x, constant(f32, 1 / factorial))
    power = b.bitcast(b.shl(b.add(n, constant(i32, 127)), constant(i32, 23)), lanes(f32))
    return b.select(vanishes, constant(f32, 0), b.fmul(series, power))


# Threads

fetch_add = primitive(types.int64)(lambda b, _, pointer, n: b.atomic_rmw("add", pointer, n, "acq_rel"))
observe = primitive(types.int64)(lambda b, _, pointer: b.load_atomic(pointer, "acquire", 8))


@primitive(types.void)
def pause(b: Any, _: Any) -> None:
    if TRIPLE.startswith("x86_64"):
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
