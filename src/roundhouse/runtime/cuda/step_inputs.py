"""What a step's kernels read about it, in device memory that never moves."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from triton import next_power_of_2

from roundhouse.runtime.batch import Adapter, Batch
from roundhouse.runtime.cache import blocks_for
from roundhouse.runtime.cuda.kernels import RUN
from roundhouse.runtime.rope import Rope, RopeTable
from roundhouse.runtime.stage import StagePlan

_GRAPHED = 256  # rows, beyond which launching the kernels one by one costs little beside running them
_PER_ROW = {"tokens": 1, "positions": 1, "last_visible": 1, "picked": 1, "tiles": 3, "runs": 3}


@dataclass(frozen=True)
class Shape:
    """All that the launches of a step depend on. A small step is padded, so that few shapes cover them all."""

    rows: int
    picked: int
    tiles: int
    height: int  # of a tile, in queries
    runs: int
    ranks: int  # 0 without adapters
    graphed: bool
    embedded: bool  # its rows are in `hidden`, and are not looked up by their tokens
    hidden_states: bool


class StepInputs:
    def __init__(self, plan: StagePlan, group: int, device: torch.device, dtype: torch.dtype) -> None:
        """`group` is the most queries for one kv head."""
        self._group, self._kinds = group, list(plan.windows)
        self._tall = 64 if dtype.itemsize == 2 else 16  # queries in a prompt's tile, as shared memory allows
        self.graphed = min(_GRAPHED, next_power_of_2(plan.rows + 1) // 2)
        sizes = {name: plan.rows * count for name, count in _PER_ROW.items()}
        sizes |= {list_name("slots", windowed): plan.rows for windowed in self._kinds}
        self._host = np.zeros(sum(sizes.values()), np.int64)
        self._device = torch.zeros(len(self._host), dtype=torch.int64, device=device)
        self._staged = dict(zip(sizes, np.split(self._host, np.cumsum(list(sizes.values()))[:-1]), strict=True))
        self.lists = dict(zip(sizes, torch.split(self._device, list(sizes.values())), strict=True))
        for windowed in self._kinds:
            size = plan.sequences * blocks_for(plan.context)
            self.lists[list_name("blocks", windowed)] = torch.zeros(size, dtype=torch.int64, device=device)
        self.hidden = torch.zeros(plan.rows, plan.model.embedding.hidden_size, device=device, dtype=dtype)
        self.angles = {rope: torch.zeros(plan.rows, rope.rotary_dim, device=device) for rope in plan.model.ropes}
        self._tables: Mapping[Rope, RopeTable] = {rope: RopeTable(rope) for rope in self.angles}

    def load(
        self, batch: Batch, hidden: torch.Tensor | None, tables: Mapping[Adapter, tuple[torch.Tensor, int]]
    ) -> Shape:
        """`tables` has each adapter's table, and its highest rank."""
        rows = len(batch.tokens)
        height = max(16 if rows <= self.graphed else self._tall, next_power_of_2(self._group))
        tiles = batch.attention_tiles(1, height // self._group)
        runs = batch.adapter_runs(RUN.value, lambda adapter: tables[adapter][0].data_ptr())
        highest = max((tables[each.adapter][1] for each in batch.chunks if each.adapter), default=None)
        ranks = 0 if highest is None else padded_rank(highest)
        self._host[:] = 0
        given = (batch.tokens, batch.positions, batch.last_visible, batch.picked, tiles, runs)
        for name, values in zip(_PER_ROW, given, strict=True):
            self._staged[name][: len(values)] = values
        for windowed in self._kinds:
            slots, blocks = self._staged[list_name("slots", windowed)], np.array(batch.tables(windowed), np.int64)
            slots[:rows], slots[rows:] = batch.slots(windowed), -1
            self.lists[list_name("blocks", windowed)][: len(blocks)].copy_(torch.from_numpy(blocks))
        self._device.copy_(torch.from_numpy(self._host))
        for rope, angles in self.angles.items():
            angles[:rows].copy_(torch.from_numpy(self._tables[rope].rows(batch)))
        if hidden is not None:
            self.hidden[:rows].copy_(hidden)
        ends = (hidden is not None, batch.hidden_states)
        if rows > self.graphed:
            return Shape(rows, max(1, len(batch.picked)), len(tiles) // 3, height, len(runs) // 3, ranks, False, *ends)
        padded = next_power_of_2(rows)
        return Shape(padded, padded, padded, height, padded, ranks, True, *ends)


def padded_rank(rank: int) -> int:
    return int(max(RUN.value, next_power_of_2(rank)))


def list_name(name: str, windowed: bool) -> str:
    return f"window_{name}" if windowed else name
