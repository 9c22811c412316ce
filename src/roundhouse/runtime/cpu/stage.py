"""A range of a model's slots on the `cpu` back end."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.runtime.batch import BLOCK_SIZE, Adapter, Batch
from roundhouse.runtime.cpu import structs
from roundhouse.runtime.cpu.executor import Executor
from roundhouse.runtime.cpu.graph import Graph, Matrix
from roundhouse.runtime.cpu.isa import Isa, choose
from roundhouse.runtime.cpu.kernel_cache import Library
from roundhouse.runtime.cpu.lora import PackedAdapter
from roundhouse.runtime.rope import RopeTable
from roundhouse.runtime.stage import StagePlan, States
from roundhouse.weights.bfloat16 import widen
from roundhouse.weights.lora import Lora
from roundhouse.weights.memory_map import address, reserve
from roundhouse.weights.packed_file import PackedWeights


class CpuStage:
    def __init__(self, plan: StagePlan, host: Host, isa: Isa | None = None) -> None:
        model, quantization = plan.model, plan.segment.quantization
        self._isa = isa or choose()
        self.backend = f"cpu ({self._isa.name})"
        library = Library(self._isa, host.cache, host.report)
        weights = PackedWeights(plan.checkpoint, plan.weights(), quantization)
        weights.open(host)
        self._adapters: WeakKeyDictionary[Adapter, PackedAdapter] = WeakKeyDictionary()
        self._weights = weights

        self._plan, self._states = (
            plan,
            reserve(plan.blocks * plan.state_size, np.float32).reshape(plan.blocks, plan.state_size),
        )
        self._initial: WeakKeyDictionary[Adapter, NDArray[np.float32]] = WeakKeyDictionary()
        self._usual = plan.initial_state({})
        views = {name: self._states[:, part] for name, part in plan.states.items()}
        self._graph = graph = Graph(weights, plan.rows, plan.blocks, np.dtype(f"float{8 * plan.kv_element}"), views)
        inputs = [graph.input(model.embedding.hidden_size) for _ in range(1 if plan.first else model.carried)]
        results: Sequence[Matrix] = inputs
        for slot in plan.slots:
            results = model.forward(graph, slot, results)
        graph.finish(*results)
        # If no logits are wanted, nothing reads what the last layer makes of its keys and values.
        stores = np.flatnonzero(graph.ops["kind"] == structs.STORE)
        self._unpicked = int(stores[-1]) + 1 if plan.last and len(stores) else None
        self._inputs, self._outputs = list(map(graph.view, inputs)), list(map(graph.view, results))
        self._angles = [(RopeTable(rope), graph.view(matrix)) for rope, matrix in graph.angles.items()]

        attentions = plan.attentions()
        groups = {attention.heads // attention.num_kv_heads for attention in attentions} or {1}
        if len(groups) > 1:
            raise ModelError("The cpu back end needs the same number of queries for each kv head in every layer.")
        self._group = groups.pop()
        head_dim = max((attention.head_dim for attention in attentions), default=0)
        longest = min(model.context, plan.blocks * BLOCK_SIZE)
        self._executor = Executor(library, graph, host.threads, head_dim, longest)

    def attach(self, adapter: Adapter, lora: Lora, tuned: States) -> int:
        self._adapters[adapter] = packed = PackedAdapter(
            lora, self._graph.adaptable, narrow=bool(self._plan.segment.quantization)
        )
        self._initial[adapter] = self._plan.initial_state(tuned) if tuned else self._usual
        return packed.size + (self._usual.nbytes if tuned else 0)

    def state(self, slot: int, name: str) -> NDArray[np.float32] | None:
        return self._states[slot, self._plan.states[name]].copy() if name in self._plan.states else None

    def forward(self, batch: Batch, hidden: NDArray[np.float32] | None) -> NDArray[np.float32]:
        rows, words = len(batch.tokens), self._plan.model.embedding
        given = widen(self._weights.rows(words, batch.tokens)) * words.scale if hidden is None else hidden
        for view, part in zip(self._inputs, np.hsplit(given, len(self._inputs)), strict=True):
            view[:rows] = part
        for table, view in self._angles:
            view[:rows] = table.rows(batch)
        blocks, tiles = ([], self._prepare_states(batch)) if self._plan.model.states(0) else self._tiles(batch)
        lists = {"positions": batch.positions, "slots": batch.slots, "picked": batch.picked, "blocks": blocks}
        runs = batch.adapter_runs(self._isa.float_rows, lambda adapter: address(self._adapters[adapter].table))
        self._executor.play(rows, None if batch.picked else self._unpicked, tile=tiles, run=runs, **lists)
        return (
            self._outputs[0][: len(batch.picked)]
            if self._plan.last
            else np.hstack([each[:rows] for each in self._outputs])
        )

    def _prepare_states(self, batch: Batch) -> list[int]:
        """The chunks, listed as `kernels/recurrent.py` reads them."""
        chunks, row = list[int](), 0
        batch.copy_states(self._states, self._initial, self._usual)
        for chunk in batch.chunks:
            chunks += (row, len(chunk.tokens), chunk.blocks[0])
            row += len(chunk.tokens)
        return chunks

    def _tiles(self, batch: Batch) -> tuple[list[int], list[int]]:
        """Cut each chunk's queries into attention tiles, in the form that `structs.STEP` describes."""
        blocks: list[int] = []
        tiles: list[int] = []
        start, height = 0, self._isa.float_rows
        for chunk in batch.chunks:
            stop = start + len(chunk.tokens) * self._group
            for first in range(start, stop, height):
                tiles += (first, min(height, stop - first), len(blocks))
            blocks += chunk.blocks
            start = stop
        return blocks, tiles
