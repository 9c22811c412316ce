"""The entry point: every thread of the team walks the graph, and they share each op's tasks.

A thread first takes tasks from its own stretch, which keeps its reads sequential, and then from the others'. An op
ends when its tasks are done, not when all threads arrive, so a thread that is late or descheduled holds nobody up.
"""

from roundhouse.runtime.cpu import structs
from roundhouse.runtime.cpu.kernels import rows, rwkv
from roundhouse.runtime.cpu.kernels.attention import attend, store_row
from roundhouse.runtime.cpu.kernels.linear import linear, task_columns
from roundhouse.runtime.cpu.kernels.lora import lora
from roundhouse.runtime.cpu.kernels.simd import (
    Record,
    at,
    fetch_add,
    floats,
    halves,
    int64s,
    kernel,
    observe,
    op_at,
    pause,
    step_at,
)
from roundhouse.weights import formats

_OP_BYTES = structs.OP.itemsize
_SPINS = 20_000  # up to a millisecond


@kernel
def _count_tasks(op: Record, step: Record, height: int) -> int:
    tasks: int = height
    if op.kind == structs.LINEAR and height:
        tasks = op.span // task_columns(op, height)
    elif op.kind == structs.ATTEND:
        tasks = step.tiles * op.num_kv_heads
    elif op.kind == structs.SHIFT:
        tasks = step.tiles
    elif op.kind == structs.RECUR:
        tasks = step.tiles * (op.width // op.span)
    elif op.kind == structs.LORA:
        tasks = step.runs * op.parts
    return tasks


@kernel
def _run_task(op: Record, step: Record, height: int, task: int, thread: int) -> None:
    scratch = rows.row_of(step.scratch, step.scratch_stride, thread)
    if op.kind == structs.LINEAR:
        linear(op, height, task)
    elif op.kind == structs.LORA:
        lora(op, step, task, scratch)
    elif op.kind == structs.ATTEND:
        if op.storage == formats.FLOAT32:
            attend(op, step, task, scratch, floats(op.keys), floats(op.values))
        else:
            attend(op, step, task, scratch, halves(op.keys), halves(op.values))
    elif op.kind == structs.STORE:
        if op.storage == formats.FLOAT32:
            store_row(op, step, task, floats(op.keys), floats(op.values))
        else:
            store_row(op, step, task, halves(op.keys), halves(op.values))
    elif op.kind == structs.QUANTIZE:
        if op.storage == formats.INT8:
            rows.quantize(op, task)
        else:
            rows.quantize_groups(op, task)
    elif op.kind == structs.GEGLU:
        rows.geglu(op, task)
    elif op.kind == structs.NORM:
        rows.norm(op, task)
    elif op.kind == structs.LAYER_NORM:
        rows.layer_norm(op, task)
    elif op.kind == structs.GELU:
        rows.gelu(op, task)
    elif op.kind == structs.APPLY:
        rwkv.apply(op, task)
    elif op.kind == structs.BLEND:
        rwkv.blend(op, task)
    elif op.kind == structs.SHIFT:
        rwkv.shift(op, step, task)
    elif op.kind == structs.RECUR:
        rwkv.recur(op, step, task, scratch)
    elif op.kind == structs.ADD:
        rows.add(op, task)
    elif op.kind == structs.SWIGLU:
        rows.swiglu(op, task)
    elif op.kind == structs.ROPE:
        rows.rope(op, task)
    elif op.kind == structs.PICK:
        rows.pick(op, step, task)


@kernel
def replay(address: int, thread: int, start: int) -> int:
    """Work from op `start` on. Return the op at which waiting grew too long, or the graph's length."""
    step = step_at(address)
    for index in range(start, step.ops):
        op = op_at(step.graph + index * _OP_BYTES)
        height = step.picked_rows if op.picked else step.rows
        tasks, done = _count_tasks(op, step, height) if op.chain else 0, at(int64s(step.done), index)
        for turn in range(step.threads):
            if observe(done) == tasks:
                break
            owner = (thread + turn) % step.threads
            first, stop = tasks * owner // step.threads, tasks * (owner + 1) // step.threads
            claimed, finished = at(int64s(step.claimed), owner * step.ops + index), 0
            while first + observe(claimed) < stop:
                task = first + fetch_add(claimed, 1)
                if task < stop:
                    for link in range(index, index + op.chain):
                        _run_task(op_at(step.graph + link * _OP_BYTES), step, height, task, thread)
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
