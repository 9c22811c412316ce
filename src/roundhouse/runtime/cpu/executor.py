"""Runs a finished graph over one step's rows."""

from collections.abc import Mapping, Sequence

import numpy as np

from roundhouse.core import limits
from roundhouse.runtime.cpu import structs
from roundhouse.runtime.cpu.graph import Graph
from roundhouse.runtime.cpu.kernel_cache import KernelLibrary
from roundhouse.runtime.cpu.thread_pool import Job, ThreadPool
from roundhouse.weights.memory_map import address, reserve, round_up
from roundhouse.weights.quantize import LANES


class Executor:
    def __init__(self, library: KernelLibrary, graph: Graph) -> None:
        self._pool, self._graph = ThreadPool(library), graph
        self._scratch_stride = round_up(max(graph.scratch, library.isa.float_rows * limits.ADAPTER_RANK), LANES)
        self._scratch = reserve(0, np.float32)

    def run(self, ops: int, lists: Mapping[str, Sequence[int]], threads: int, first: int = 0) -> None:
        """So many ops from the `first`. `lists` are those that `structs.STEP` points to; one left out is empty."""
        if len(self._scratch) < threads * self._scratch_stride:
            self._scratch = reserve(threads * self._scratch_stride, np.float32)
        arrays = {name: np.array(values, np.int64) for name, values in lists.items()}
        arrays |= {"claimed": np.zeros(threads * ops, np.int64), "done": np.zeros(ops, np.int64)}
        fields = {name: address(array) for name, array in arrays.items()} | {
            "graph": address(self._graph.ops[first:]),
            "ops": ops,
            "threads": threads,
            "scratch": address(self._scratch),
            "scratch_stride": self._scratch_stride,
            "rows": len(lists["positions"]),
            "picked_rows": len(lists["picked"]),
            **{f"{name}s": len(lists.get(name, ())) // 3 for name in ("chunk", "run")},
            **{f"{name}s": len(lists.get(name, ())) // structs.TILE_FIELDS for name in ("tile", "window_tile")},
        }
        step = np.array([fields.get(name, 0) for name in structs.STEP.names or ()], np.int64)
        self._pool.run(Job(address(step), ops, (step, arrays, self._graph)), threads)
