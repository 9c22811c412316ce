"""Adds adapters' low-rank products to a matrix product. A task is a few rows of one adapter, for one projection."""

from roundhouse.runtime.cpu.kernels.float_tiles import float_tile
from roundhouse.runtime.cpu.kernels.rowwise import row_of
from roundhouse.runtime.cpu.kernels.simd import (
    Pointer,
    Record,
    at,
    brains,
    factors_at,
    floats,
    int64s,
    kernel,
)
from roundhouse.runtime.cpu.structs import FACTORS
from roundhouse.weights.quantize import LANES

_ENTRY_BYTES = FACTORS.itemsize
_LOOKAHEAD = 1024  # elements


@kernel
def _low_rank(op: Record, factors: Record, run: Pointer, narrow: Pointer, down: Pointer, up: Pointer) -> None:
    x, out = row_of(op.x, op.x_stride, run[0]), at(row_of(op.out, op.out_stride, run[0]), factors.column)
    rows, stride = run[1], factors.rank + -factors.rank % LANES
    for i in range(0, stride, LANES):
        panel = at(down, i * op.width)
        float_tile(rows, x, op.x_stride, panel, op.width, at(narrow, i), stride, False, at(panel, _LOOKAHEAD))
    for i in range(0, factors.outputs, LANES):
        panel = at(up, i * factors.rank)
        float_tile(rows, narrow, stride, panel, factors.rank, at(out, i), op.out_stride, True, at(panel, _LOOKAHEAD))


@kernel
def lora(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    run = at(int64s(step.run), 3 * (task // op.parts))
    factors = factors_at(run[2] + (op.part + task % op.parts) * _ENTRY_BYTES)
    if factors.rank == 0:
        return
    if not factors.bfloat16:
        _low_rank(op, factors, run, scratch, floats(factors.down), floats(factors.up))
    else:
        _low_rank(op, factors, run, scratch, brains(factors.down), brains(factors.up))
