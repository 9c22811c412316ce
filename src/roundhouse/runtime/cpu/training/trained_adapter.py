"""A LoRA adapter while it is trained: its factors, their gradients, and AdamW's moments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from roundhouse.runtime.architecture import Architecture, Floats
from roundhouse.runtime.cpu.executor import Executor
from roundhouse.runtime.cpu.graph import Graph
from roundhouse.runtime.cpu.kernel_cache import KernelLibrary
from roundhouse.runtime.cpu.structs import FACTOR_COLUMNS
from roundhouse.weights.lora import Lora
from roundhouse.weights.memory_map import address, reserve, round_up
from roundhouse.weights.parameters import Linear
from roundhouse.weights.quantize import LANES

_SUMMED = 2**14  # squares in one task
_BETAS = 0.9, 0.999  # as the kernel has them
_LONGEST_GRADIENT = 1.0


def trainable(model: Architecture) -> list[Linear]:
    """Every projection in the layers, but for routers and routed experts."""
    linears = (each for layer in model.layers for each in layer.weights() if isinstance(each, Linear))
    return [each for each in linears if not (each.exact or each.experts)]


@dataclass(frozen=True)
class Factor:
    """As [rank][width], whichever of the two it is."""

    values: Floats
    gradient: Floats
    transposed: Floats

    @property
    def stride(self) -> int:
        return self.values.strides[0] // 4

    @property
    def tasks(self) -> int:
        return len(range(0, self.values.shape[1], FACTOR_COLUMNS))


class TrainedAdapter:
    def __init__(self, linears: Sequence[Linear], rank: int, alpha: float) -> None:
        self.rank, self.scale, self.padded_rank = rank, alpha / rank, round_up(rank, LANES)
        parts = {name: (linear.inputs, outputs) for linear in linears for name, outputs in linear.parts}
        widths = [width for pair in parts.values() for width in pair]
        strides = [width | LANES for width in widths]  # so that a factor's rows do not compete for one set of the cache
        count = round_up(rank * sum(strides), _SUMMED) + _SUMMED // 16
        self.state = reserve(4 * count, np.float32).reshape(4, count)  # the values, the gradient, and the two moments
        transposed, factors = reserve(self.padded_rank * sum(widths), np.float32), []
        starts = zip(accumulate(strides, initial=0), accumulate(widths, initial=0), strict=True)
        for width, stride, (start, row) in zip(widths, strides, starts, strict=False):
            values, gradient = self.state[:2, rank * start : rank * (start + stride)].reshape(2, rank, -1)[..., :width]
            factors.append(Factor(values, gradient, transposed.reshape(-1, self.padded_rank)[row : row + width]))
        self.factors = dict(zip(parts, zip(factors[::2], factors[1::2], strict=True), strict=True))  # down, and up
        self.size = self.state.nbytes + transposed.nbytes
        self._squares, self._settings = np.zeros(count // _SUMMED, np.float32), np.zeros(3, np.float32)
        self.graph = self._record(factors)

    def _record(self, factors: Sequence[Factor]) -> Graph:
        graph, state = Graph(1), {"weight": address(self._settings), "head_stride": self.state.shape[1]}
        sums = {"keys": address(self.state[1]), "values": address(self._squares), "span": _SUMMED}
        graph.add("sum_squares", graph.fixed(0, 0), repeat=len(self._squares), **sums)
        for each in factors:
            own = {"keys": address(each.values), "values": address(each.transposed), "part": each.stride}
            graph.add("adam", graph.fixed(0, each.values.shape[1]), repeat=each.tasks, span=self.rank, **own, **state)
        return graph

    def open(self, library: KernelLibrary) -> None:
        self.graph.finish(library.addresses)
        self._executor = Executor(library, self.graph)

    def begin(self, seed: int, earlier: Lora) -> None:
        """As PEFT does, so that it changes nothing at first; or from an `earlier` adapter of no higher rank."""
        rng = np.random.default_rng(seed)
        for name, (down, up) in self.factors.items():
            down.values[:] = rng.uniform(-1, 1, down.values.shape) / math.sqrt(down.values.shape[1])
            if found := earlier.get(name):
                down.values[: found.rank], up.values[: found.rank] = found.down(), found.up().T / self.scale
        self._transpose()

    def restore(self, saved: Mapping[str, Floats]) -> None:
        self.state[0], self.state[2], self.state[3] = saved["values"], saved["first"], saved["second"]
        self._transpose()

    def saved(self) -> dict[str, Floats]:
        return {"values": self.state[0], "first": self.state[2], "second": self.state[3]}

    def _transpose(self) -> None:
        for pair in self.factors.values():
            for each in pair:
                each.transposed[:, : self.rank] = each.values.T

    def step(self, number: int, rate: float, threads: int) -> float:
        """Returns the gradient's length before it was clipped. If that is not finite, nothing has changed."""
        no_rows: dict[str, list[int]] = {"positions": [], "picked": []}
        self._executor.run(1, no_rows, threads)
        if math.isfinite(length := math.sqrt(self._squares.sum(dtype=np.float64))):
            first, second = (1 - each**number for each in _BETAS)
            self._settings[:] = min(1, _LONGEST_GRADIENT / (length + 1e-6)), rate / first, 1 / math.sqrt(second)
            self._executor.run(len(self.graph) - 1, no_rows, threads, 1)
        return length
