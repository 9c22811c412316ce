"""A range of a model's slots on the `cpu` back end."""

from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.engines.text.backends.cpu.adapters import PackedAdapter
from roundhouse.engines.text.backends.cpu.isa import Isa, choose
from roundhouse.engines.text.backends.cpu.library import Library
from roundhouse.engines.text.backends.cpu.memory import address
from roundhouse.engines.text.backends.cpu.packing import PackedWeights
from roundhouse.engines.text.backends.cpu.player import Player
from roundhouse.engines.text.backends.cpu.tape import Tape
from roundhouse.engines.text.batch import PAGE, Adapter, Batch
from roundhouse.engines.text.floats import widen
from roundhouse.engines.text.lora import Lora
from roundhouse.engines.text.rope import RopeTable
from roundhouse.engines.text.stage import StagePlan


class CpuStage:
    def __init__(self, plan: StagePlan, host: Host, isa: Isa | None = None) -> None:
        model, int8 = plan.model, plan.segment.quantization == "i8"
        self._isa = isa or choose()
        self.backend = f"cpu ({self._isa.name})"
        library = Library(self._isa, host.cache, host.report)
        weights = PackedWeights(plan.checkpoint, plan.weights(), int8)
        weights.open(host.cache, host.report)
        self._int8 = int8
        self._adapters: WeakKeyDictionary[Adapter, PackedAdapter] = WeakKeyDictionary()
        self._table = weights.table(model.embedding) if plan.first else None

        self._tape = tape = Tape(weights, plan.rows, plan.pages, np.dtype(f"float{8 * plan.kv_element}"))
        x = result = tape.embed(model.embedding) if plan.first else tape.input(model.embedding.width)
        for slot in plan.slots:
            result = model.forward(tape, slot, result)
        tape.finish(result)
        self._input, self._output, self._last = tape.view(x), tape.view(result), plan.last
        self._angles = [(RopeTable(rope), tape.view(matrix)) for rope, matrix in tape.angles.items()]

        attentions = plan.attentions()
        groups = {attention.heads // attention.kv_heads for attention in attentions} or {1}
        if len(groups) > 1:
            raise ModelError("The cpu back end needs the same number of queries for each kv head in every layer.")
        self._group = groups.pop()
        head_width = max((attention.head_width for attention in attentions), default=0)
        longest = min(model.context, plan.pages * PAGE)
        self._player = Player(library, tape, host.threads, head_width, longest)

    def attach(self, adapter: Adapter, lora: Lora) -> int:
        self._adapters[adapter] = packed = PackedAdapter(lora, self._tape.adaptable, narrow=self._int8)
        return packed.size

    def forward(self, batch: Batch, hidden: NDArray[np.float32] | None) -> NDArray[np.float32]:
        rows = len(batch.tokens)
        self._input[:rows] = hidden if self._table is None else widen(self._table[batch.tokens])
        for table, view in self._angles:
            view[:rows] = table.rows(batch.positions)
        pages, tiles = self._tiles(batch)
        lists = {"positions": batch.positions, "slots": batch.slots, "picked": batch.picked, "pages": pages}
        self._player.play(rows, tile=tiles, run=self._runs(batch), **lists)
        return self._output[: len(batch.picked) if self._last else rows]

    def _runs(self, batch: Batch) -> list[int]:
        runs: list[int] = []
        height = self._isa.float_rows
        for adapter, rows in batch.adapted():
            table = address(self._adapters[adapter].table)
            for first in rows[::height]:
                runs += (first, min(height, rows.stop - first), table)
        return runs

    def _tiles(self, batch: Batch) -> tuple[list[int], list[int]]:
        """Cut each chunk's queries into attention tiles, in the form that `records.STEP` describes."""
        pages: list[int] = []
        tiles: list[int] = []
        start, height = 0, self._isa.float_rows
        for chunk in batch.chunks:
            stop = start + len(chunk.tokens) * self._group
            for first in range(start, stop, height):
                tiles += (first, min(height, stop - first), len(pages))
            pages += chunk.pages
            start = stop
        return pages, tiles
