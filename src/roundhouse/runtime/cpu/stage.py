"""A range of a model's layers on the `cpu` back end."""

from collections.abc import Sequence
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.engine import Host
from roundhouse.runtime.architecture import Floats, States
from roundhouse.runtime.batch import Adapter, Batch
from roundhouse.runtime.cache import STATES
from roundhouse.runtime.cpu.attention_tiles import cut_attention
from roundhouse.runtime.cpu.executor import Executor
from roundhouse.runtime.cpu.isa import choose
from roundhouse.runtime.cpu.kernel_cache import KernelLibrary
from roundhouse.runtime.cpu.lora import PackedAdapter
from roundhouse.runtime.cpu.recorder import PARTIALS_PER_ROW, Recorder
from roundhouse.runtime.rope import RopeTable
from roundhouse.runtime.stage import StagePlan
from roundhouse.weights.bfloat16 import widen
from roundhouse.weights.lora import Lora
from roundhouse.weights.memory_map import address, discard, reserve
from roundhouse.weights.packed_weights import PackedWeights
from roundhouse.weights.parameters import Embedding


class CpuStage:
    def __init__(self, plan: StagePlan, host: Host) -> None:
        self._plan, self._isa = plan, choose()
        self.backend = f"cpu ({self._isa.name})"
        self._weights = PackedWeights(plan.checkpoint, plan.weights(), plan.segment.quantization)
        self._weights.open(host)
        self._adapters: WeakKeyDictionary[Adapter, PackedAdapter] = WeakKeyDictionary()
        entries = plan.cache_sizes.states
        self._states = reserve(entries * plan.state_size, np.float32).reshape(entries, plan.state_size)
        self._initial: WeakKeyDictionary[Adapter, Floats] = WeakKeyDictionary()
        self._usual = plan.initial_state({})
        self._recorder = Recorder(plan, self._weights, {name: self._states[:, at] for name, at in plan.states.items()})
        self._graph = self._recorder.graph
        self._threads = host.threads
        self._record(host)

    def _record(self, host: Host) -> None:
        plan, head, ops, graph = self._plan, self._plan.model.head, self._recorder, self._graph
        inputs = list(map(graph.input, plan.input_widths))
        results = plan.run_layers(ops, inputs)
        if plan.last:
            hidden_states, self._hidden_ops = head.hidden_states(ops, results[0]), len(graph)
            results = [hidden_states, head.logits(ops, hidden_states)]
        library = KernelLibrary(self._isa, graph.kernels, host)
        graph.finish(library.addresses, *results)
        self._executor, self.layout = Executor(library, graph), library.key
        self._inputs, self._outputs = list(map(graph.view, inputs)), list(map(graph.view, results))
        self._angles = [(RopeTable(rope), graph.view(matrix)) for rope, matrix in ops.angles.items()]
        self._lookups = [(table, graph.view(matrix)) for table, matrix in ops.lookups.items()]
        self._givens = {index: graph.view(matrix) for index, matrix in ops.givens.items()}

    def attach(self, adapter: Adapter, lora: Lora, tuned: States) -> int:
        narrow = bool(self._plan.segment.quantization)
        self._adapters[adapter] = packed = PackedAdapter(lora, self._recorder.adaptable, narrow=narrow)
        self._initial[adapter] = self._plan.initial_state(tuned) if tuned else self._usual
        return packed.size + (self._usual.nbytes if tuned else 0)

    def embed(self, table: Embedding, ids: Sequence[int]) -> Floats:
        return widen(self._weights.mapped_rows(table, ids)) * table.scale

    def state(self, entry: int, name: str) -> Floats | None:
        return self._states[entry, self._plan.states[name]].copy() if name in self._plan.states else None

    def cached(self, kind: int, number: int) -> list[NDArray[Any]]:
        """Where a block or a state lies."""
        if kind == STATES:
            return [self._states[number]]
        caches = self._recorder.caches
        return [half[:, number] for cache, halves in caches.items() if bool(cache.window) == kind for half in halves]

    def drop_caches(self) -> None:
        for array in (self._states, *chain.from_iterable(self._recorder.caches.values())):
            discard(array)

    def forward(self, batch: Batch, hidden: Floats | None) -> Floats:
        rows = len(batch.tokens)
        self._load_inputs(batch, hidden)
        if self._plan.states:
            batch.copy_states(self._states, self._initial, self._usual)
        threads = self._threads()
        self._executor.run(self._ops_needed(batch), self._lists(batch, threads), threads)
        if not self._plan.last:
            return np.hstack([each[:rows] for each in self._outputs])
        return self._outputs[0 if batch.hidden_states else 1][: len(batch.picked)]

    def _ops_needed(self, batch: Batch) -> int:
        if self._plan.last and not batch.picked:
            return self._graph.caching_ops
        return self._hidden_ops if self._plan.last and batch.hidden_states else len(self._graph)

    def _load_inputs(self, batch: Batch, hidden: Floats | None) -> None:
        words = self._plan.model.embedding
        if hidden is not None:
            for view, part in zip(
                self._inputs, np.hsplit(hidden, np.cumsum(self._plan.input_widths[:-1])), strict=True
            ):
                view[: len(hidden)] = part
        else:
            if any(chunk.embeddings is None for chunk in batch.chunks):
                self._inputs[0][: len(batch.tokens)] = widen(self._weights.rows(words, batch.tokens)) * words.scale
            for chunk, rows in batch.rows():
                if chunk.embeddings is not None:
                    self._inputs[0][rows] = chunk.embeddings
        for words, view in self._lookups:
            view[: len(batch.tokens)] = widen(self._weights.rows(words, batch.tokens)) * words.scale
        for index, view in self._givens.items():
            view[: len(batch.tokens)] = batch.given(index, view.shape[1])
        for table, view in self._angles:
            view[: len(batch.tokens)] = table.rows(batch)

    def _lists(self, batch: Batch, threads: int) -> dict[str, list[int]]:
        """As `structs.STEP` describes them."""
        height = self._isa.float_rows
        lists = {"positions": batch.positions, "last_visible": batch.last_visible, "picked": batch.picked}
        lists["run"] = batch.adapter_runs(height, lambda adapter: address(self._adapters[adapter].table))
        for windowed, group in self._recorder.queries_per_kv_head.items():
            prefix = "window_" if windowed else ""
            lists[f"{prefix}tile"], lists[f"{prefix}partials"] = cut_attention(
                batch, group, self._plan.windows[windowed], threads, height, PARTIALS_PER_ROW * self._plan.rows
            )
            lists |= {f"{prefix}slots": batch.slots(windowed), f"{prefix}blocks": batch.tables(windowed)}
        if self._plan.states:
            triples = ((rows.start, len(chunk.tokens), chunk.state) for chunk, rows in batch.rows())
            lists["chunk"] = [number for triple in triples for number in triple]
        return lists
