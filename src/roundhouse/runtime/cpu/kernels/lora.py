"""Adds adapters' low-rank products to a matrix product. A task is a few rows of one adapter, for one projection."""

from roundhouse.runtime.cpu.kernels.float_tiles import float_tile
from roundhouse.runtime.cpu.kernels.rowwise import integers_of, row_of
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
def _low_rank(op: Record, factors: Record, top: int, rows: int, narrow: Pointer, down: Pointer, up: Pointer) -> None:
    x, out = row_of(op.x, op.x_stride, top), at(row_of(op.out, op.out_stride, top), factors.column)
    stride = factors.rank + -factors.rank % LANES
    for i in range(0, stride, LANES):
        panel = at(down, i * op.width)
        float_tile(rows, x, op.x_stride, panel, op.width, at(narrow, i), stride, False, at(panel, _LOOKAHEAD))
    for i in range(0, factors.outputs, LANES):
        panel = at(up, i * factors.rank)
        float_tile(rows, narrow, stride, panel, factors.rank, at(out, i), op.out_stride, True, at(panel, _LOOKAHEAD))


@kernel
def lora(op: Record, step: Record, task: int, scratch: Pointer) -> None:
    """Among experts, `y` is the routes, and each of the run's choices goes by itself."""
    run = at(int64s(step.run), 3 * (task // op.parts))
    for choice in range(max(1, run[1] * op.top_k)):
        entry, top, rows = op.part + task % op.parts, run[0], run[1]
        if op.top_k:
            route = at(integers_of(op.y, op.y_stride, top + choice // op.top_k), choice % op.top_k)
            entry, top, rows = entry + route[0] * op.parts, route[2 * op.top_k], 1
        factors = factors_at(run[2] + entry * _ENTRY_BYTES)
        if factors.rank and factors.bfloat16:
            _low_rank(op, factors, top, rows, scratch, brains(factors.down), brains(factors.up))
        elif factors.rank:
            _low_rank(op, factors, top, rows, scratch, floats(factors.down), floats(factors.up))
