"""What a step's kernels read about it, in device memory that never moves."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from triton import next_power_of_2

from roundhouse.runtime.batch import BLOCK_SIZE, Adapter, Batch
from roundhouse.runtime.cuda.kernels import RUN
from roundhouse.runtime.rope import Rope, RopeTable
from roundhouse.runtime.stage import StagePlan

_GRAPHED = 256  # rows, beyond which launching the kernels one by one costs little beside running them
_PER_ROW = {"tokens": 1, "positions": 1, "slots": 1, "picked": 1, "tiles": 3, "runs": 3}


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


class Step:
    def __init__(self, plan: StagePlan, device: torch.device, dtype: torch.dtype) -> None:
        self._group = max((each.heads // each.num_kv_heads for each in plan.attentions()), default=1)
        self._tall = 64 if dtype.itemsize == 2 else 16  # queries in a prompt's tile, as shared memory allows
        self._graphed = min(_GRAPHED, next_power_of_2(plan.rows + 1) // 2)
        sizes = [plan.rows * count for count in _PER_ROW.values()]
        sizes.append(plan.sequences * min(plan.blocks, plan.model.context // BLOCK_SIZE + 1))
        self._host, self._fixed = np.zeros(sum(sizes), np.int64), sum(sizes[:-1])
        self._device = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        self._staged = dict(zip([*_PER_ROW, "blocks"], np.split(self._host, np.cumsum(sizes[:-1])), strict=True))
        self.lists = dict(zip(self._staged, torch.split(self._device, sizes), strict=True))
        self.hidden = torch.zeros(
            0 if plan.first else plan.rows, plan.model.embedding.hidden_size, device=device, dtype=dtype
        )
        self.angles = {rope: torch.zeros(plan.rows, rope.width, device=device) for rope in plan.model.ropes}
        self._tables: Mapping[Rope, RopeTable] = {rope: RopeTable(rope) for rope in self.angles}

    def load(
        self, batch: Batch, hidden: NDArray[np.float32] | None, tables: Mapping[Adapter, tuple[torch.Tensor, int]]
    ) -> Shape:
        """`tables` has each adapter's table, and its highest rank."""
        rows, tiles, blocks = len(batch.tokens), list[int](), list[int]()
        height, first = max(16 if rows <= self._graphed else self._tall, next_power_of_2(self._group)), 0
        for chunk in batch.chunks:
            stop, most = first + len(chunk.tokens), height // self._group
            for row in range(first, stop, most):
                tiles += (row, min(most, stop - row), len(blocks))
            blocks += chunk.blocks[: -(-chunk.end // BLOCK_SIZE)]
            first = stop
        runs = batch.adapter_runs(RUN.value, lambda adapter: tables[adapter][0].data_ptr())
        highest = max((tables[each.adapter][1] for each in batch.chunks if each.adapter), default=None)
        ranks = 0 if highest is None else max(RUN.value, next_power_of_2(highest))
        self._host[: self._fixed], self._staged["slots"][:] = 0, -1
        given = (batch.tokens, batch.positions, batch.slots, batch.picked, tiles, runs, blocks)
        for staged, values in zip(self._staged.values(), given, strict=True):
            staged[: len(values)] = values
        used = self._fixed + len(blocks)
        self._device[:used].copy_(torch.from_numpy(self._host[:used]))
        for rope, angles in self.angles.items():
            angles[:rows].copy_(torch.from_numpy(self._tables[rope].rows(batch)))
        if hidden is not None:
            self.hidden[:rows].copy_(torch.from_numpy(hidden))
        if rows > self._graphed:
            return Shape(rows, max(1, len(batch.picked)), len(tiles) // 3, height, len(runs) // 3, ranks, False)
        padded = next_power_of_2(rows)
        return Shape(padded, padded, padded, height, padded, ranks, True)
