"""Runs a finished graph over one step's rows."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from roundhouse.core import limits
from roundhouse.runtime.cpu import structs
from roundhouse.runtime.cpu.graph import Graph
from roundhouse.runtime.cpu.kernel_cache import Library
from roundhouse.runtime.cpu.thread_pool import Job, ThreadPool
from roundhouse.weights.formats import LANES
from roundhouse.weights.memory_map import address, reserve, round_up


class Executor:
    def __init__(self, library: Library, graph: Graph, threads: Callable[[], int], head_dim: int, longest: int) -> None:
        """`longest` is the most tokens that one query attends to."""
        self._pool, self._graph, self._threads = ThreadPool(library), graph, threads
        scores = max(round_up(longest, LANES) + LANES, limits.ADAPTER_RANK)
        self._scratch_stride = library.isa.float_rows * (2 * head_dim + scores) + LANES
        self._scratch = reserve(0, np.float32)

    def play(self, rows: int, ops: int | None = None, **lists: ArrayLike) -> None:
        """All ops, or the first few. `lists` are the arrays that `structs.STEP` points to; one left out is empty."""
        threads, ops = self._threads(), ops or len(self._graph.ops)
        if len(self._scratch) < threads * self._scratch_stride:
            self._scratch = reserve(threads * self._scratch_stride, np.float32)
        arrays = {
            name: np.array(values, np.int64) for name, values in ({"picked": (), "tile": (), "run": ()} | lists).items()
        }
        arrays |= {"claimed": np.zeros(threads * ops, np.int64), "done": np.zeros(ops, np.int64)}
        fields = {name: address(array) for name, array in arrays.items()} | {
            "graph": address(self._graph.ops),
            "ops": ops,
            "threads": threads,
            "scratch": address(self._scratch),
            "scratch_stride": self._scratch_stride,
            "rows": rows,
            "picked_rows": len(arrays["picked"]),
            "tiles": arrays["tile"].size // 3,
            "runs": arrays["run"].size // 3,
        }
        step = np.array([fields.get(name, 0) for name in structs.STEP.names or ()], np.int64)
        self._pool.run(Job(address(step), ops, (step, arrays, self._graph)), threads)
