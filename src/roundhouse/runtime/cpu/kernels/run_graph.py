"""The entry point: every thread of the pool walks the graph, and they share each op's tasks.

A thread first takes tasks from its own stretch, which keeps its reads sequential, and then from the others'. An op
ends when its tasks are done, not when all threads arrive, so a thread that is late or descheduled holds nobody up.
"""

from roundhouse.runtime.cpu import kernel_table, structs
from roundhouse.runtime.cpu.kernels.linear import task_columns
from roundhouse.runtime.cpu.kernels.rowwise import row_of, rows_of
from roundhouse.runtime.cpu.kernels.simd import (
    Record,
    at,
    fetch_add,
    int64s,
    kernel,
    observe,
    op_at,
    pause,
    run_task,
    step_at,
)
from roundhouse.weights.quantize import COLUMNS

_OP_BYTES = structs.OP.itemsize
_SPINS = 20_000  # up to a millisecond


@kernel
def _count_tasks(op: Record, step: Record) -> int:
    units = rows_of(op, step)
    if units and (op.split == kernel_table.PANELS or op.split == kernel_table.INTEGER_PANELS):
        units = op.span // task_columns(op, units)
    elif op.split == kernel_table.EXPERT_PANELS:
        units = min(units, op.experts) * (op.span // COLUMNS)
    elif op.split == kernel_table.WHOLE:
        units = 1
    elif op.split == kernel_table.ATTENTION_TILES:
        units = step.window_tiles if op.windowed else step.tiles
    elif op.split == kernel_table.CHUNKS:
        units = step.chunks
    elif op.split == kernel_table.ADAPTER_RUNS:
        units = step.runs
    tasks: int = units * op.repeat
    return tasks


@kernel
def run_graph(address: int, thread: int, start: int) -> int:
    """Work from op `start` on. Return the op at which waiting grew too long, or the graph's length."""
    step = step_at(address)
    scratch = row_of(step.scratch, step.scratch_stride, thread)
    for index in range(start, step.ops):
        op = op_at(step.graph + index * _OP_BYTES)
        tasks, done = _count_tasks(op, step) if op.chain else 0, at(int64s(step.done), index)
        for turn in range(step.threads):
            if observe(done) == tasks:
                break
            owner = (thread + turn) % step.threads
            first, stop = tasks * owner // step.threads, tasks * (owner + 1) // step.threads
            claimed, finished = at(int64s(step.claimed), owner * step.ops + index), 0
            while first < stop and first + observe(claimed) < stop:
                task = first + fetch_add(claimed, 1)
                if task < stop:
                    for link in range(index, index + op.chain):
                        linked = op_at(step.graph + link * _OP_BYTES)
                        run_task(linked.kernel, linked, step, task, scratch)
                    finished += 1
            if finished:
                fetch_add(done, finished)
        spins = 0
        while observe(done) < tasks:
            spins += 1
            if spins > _SPINS:
                return index
            pause()
    length: int = step.ops
    return length
