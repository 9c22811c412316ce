"""Takes packs of examples forward and backward through a model, and adds up its adapter's gradient."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.engine import Host
from roundhouse.runtime.architecture import Floats
from roundhouse.runtime.cpu.executor import Executor
from roundhouse.runtime.cpu.graph import Matrix
from roundhouse.runtime.cpu.isa import choose
from roundhouse.runtime.cpu.kernel_cache import KernelLibrary
from roundhouse.runtime.cpu.structs import PACK_QUERIES, TILE_FIELDS
from roundhouse.runtime.cpu.training.tape import Tape
from roundhouse.runtime.cpu.training.trained_adapter import TrainedAdapter
from roundhouse.runtime.rope import RopeTable
from roundhouse.runtime.stage import StagePlan
from roundhouse.weights.bfloat16 import widen
from roundhouse.weights.memory_map import round_up
from roundhouse.weights.packed_weights import PackedWeights
from roundhouse.weights.quantize import LANES

HEAD_ROWS = 96  # the most whose logits are held at once
_RUN_ROWS = 24  # in a task of the adapter's products


class Rows(Protocol):
    """Examples end to end, after the start that they share."""

    @property
    def tokens(self) -> Sequence[int]: ...
    @property
    def positions(self) -> Sequence[int]: ...
    @property
    def owners(self) -> Sequence[int]: ...  # which example a token belongs to; -1 for all
    @property
    def rows(self) -> Sequence[int]: ...  # the tokens that predict a label
    @property
    def targets(self) -> Sequence[int]: ...


class Backprop:
    def __init__(
        self, plan: StagePlan, weights: PackedWeights, adapter: TrainedAdapter, labels: int, recomputed: int
    ) -> None:
        """For packs of up to the plan's `rows`, with up to so many `labels`. The activations of the first layers,
        so many of them, are `recomputed`. It takes no memory yet, and only if `weights` are open can it run."""
        self._model, self._weights, self._adapter = plan.model, weights, adapter
        self._body = body = Tape(replace(plan, rows=round_up(plan.rows, LANES)), weights, adapter)
        self._input = body.graph.input(width := plan.model.embedding.hidden_size)
        xs = plan.model.before_layers(body, self._input)
        for index, layer in enumerate(plan.layers):
            xs = body.recomputed(layer, xs) if index < recomputed else layer.forward(body, xs)
        self._hidden, self._given = xs[0], body.graph.input(width)
        body.graph.cut()
        body.gradients.give(self._hidden, self._given)
        body.backward()
        body.graph.prune(self._hidden)

        self._chunk = min(HEAD_ROWS, labels)
        self._head = head = Tape(replace(plan, rows=self._chunk), weights, adapter)
        self._labelled = head.graph.input(width)
        head.track(self._labelled)
        logits = plan.model.head.logits(head, plan.model.head.hidden_states(head, self._labelled))
        self._found, slopes = head.graph.new(2, False, 0), head.graph.new(logits.width, False, 0)
        head.graph.add("log_probability", logits, y=self._found, out=slopes)
        head.graph.cut()
        head.gradients.give(logits, slopes)
        head.backward()
        slope = head.gradients.take(self._labelled)
        assert slope
        self._slope: Matrix = slope
        self._label_bytes = 4 * width * labels

    def size(self) -> int:
        """The bytes that it would take for the largest pack. After this it cannot be opened."""
        self._finish(defaultdict(int))
        return self._body.graph.size + self._head.graph.size + self._label_bytes

    def _finish(self, addresses: dict[str, int]) -> None:
        self._body.graph.finish(addresses, self._hidden)
        self._head.graph.finish(addresses, self._found, self._slope)

    def open(self, host: Host) -> None:
        kernels = self._body.graph.kernels | self._head.graph.kernels | self._adapter.graph.kernels
        library, self._threads = KernelLibrary(choose(), kernels, host), host.threads
        self._finish(library.addresses)
        self._adapter.open(library)
        self._run_body, self._run_head = (Executor(library, each.graph).run for each in (self._body, self._head))
        self._ropes = [(RopeTable(rope), matrix) for rope, matrix in self._body.angles.items()]

    def forward(self, pack: Rows, *, for_backward: bool = True) -> NDArray[np.float64]:
        """The log-probability of each target.

        Its gradient for the row's hidden state is found at once, while the logits are there. Whatever the loss, that
        only has to be scaled.
        """
        self._load(pack)
        body, head = self._body.graph, self._head.graph
        self._run_body(body.cuts[0], self._lists, self._threads())
        self._rows, results = np.array(pack.rows), np.empty(len(pack.rows))
        self._slopes: Floats = np.empty((len(results), self._slope.width), np.float32)
        for first in range(0, len(results), self._chunk):
            chunk = slice(first, first + self._chunk)
            count, lists = len(self._rows[chunk]), {"positions": pack.rows[chunk], "picked": pack.targets[chunk]}
            head.view(self._labelled)[:count] = body.view(self._hidden)[self._rows[chunk]]
            self._run_head(len(head) if for_backward else head.cuts[0], lists, self._threads())
            logit, total = head.view(self._found)[:count].astype(np.float64).T
            results[chunk], self._slopes[chunk] = logit - np.log(total), head.view(self._slope)[:count]
        return results

    def backward(self, slopes: NDArray[np.float64]) -> None:
        """From the loss's slope in each of the log-probabilities that `forward` has just given."""
        body = self._body.graph
        given = body.view(self._given)[: len(self._lists["positions"])]
        given[:] = 0
        for row, slope, own in zip(self._rows, slopes.astype(np.float32), self._slopes, strict=True):
            given[row] += slope * own  # a shared row may have a label for each example
        self._run_body(len(body) - body.cuts[0], self._lists, self._threads(), body.cuts[0])

    def _load(self, pack: Rows) -> None:
        graph, count, positions = self._body.graph, len(pack.tokens), np.array(pack.positions)
        for table, matrix in ((self._model.embedding, self._input), *self._body.lookups.items()):
            graph.view(matrix)[:count] = widen(self._weights.rows(table, pack.tokens)) * table.scale
        for rope, matrix in self._ropes:
            graph.view(matrix)[:count] = angles = rope.at(positions, long=positions.max() >= self._model.short_context)
            if backward := self._body.backward_angles.get(matrix):
                graph.view(backward)[:count] = angles * np.repeat(np.array([1, -1], np.float32), matrix.width // 2)
        tiles, start, shared = list[int](), 0, list(pack.owners).count(-1)
        for owner, own in groupby(pack.owners):
            stop = start + len(list(own))
            for first in range(start, stop, PACK_QUERIES):
                tile = (first, min(PACK_QUERIES, stop - first), start, 0 if owner == -1 else shared)
                tiles += (*tile, *[0] * (TILE_FIELDS - len(tile)))
            start = stop
        runs = [each for first in range(0, count, _RUN_ROWS) for each in (first, min(_RUN_ROWS, count - first), 0)]
        self._lists: dict[str, Sequence[int]] = {"positions": pack.positions, "picked": [], "tile": tiles, "run": runs}
