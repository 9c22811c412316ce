"""Runs batches through a model's stages."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Footprint
from roundhouse.generation.memory_plan import MemoryPlan
from roundhouse.models.rwkv import Rwkv
from roundhouse.runtime.batch import Adapter, Batch, Chunk
from roundhouse.runtime.devices import gpu_memory_used
from roundhouse.runtime.stage import Draw, Logits, Sampling, Stage, StagePlan
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.lora import Lora, read_lora


class ModelRunner:
    def __init__(self, plan: MemoryPlan, host: Host) -> None:
        self.plan = plan
        self._stages = [_build(each, host) for each in plan.stages]
        self.backend = " -> ".join(stage.backend for stage in self._stages)
        self.samples = plan.stages[-1].triton or plan.stages[-1].resource != "ram"  # logits are slow to fetch

    def forward(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """The wanted logits of each chunk in turn, valid until the next call."""
        return self._stages[-1].forward(*self._up_to_last(chunks))

    def sample(self, chunks: Sequence[Chunk], draws: Sequence[Draw | None]) -> list[Logits | int]:
        """Where it `samples`: for each of those rows the token that its draw gives, or else its logits."""
        return cast(Sampling, self._stages[-1]).sample(*self._up_to_last(chunks), draws)

    def _up_to_last(self, chunks: Sequence[Chunk]) -> tuple[Batch, NDArray[np.float32] | None]:
        batch, hidden = Batch(chunks, paged=not self.plan.recurrent), None
        for stage in self._stages[:-1]:
            hidden = stage.forward(batch, hidden)
        return batch, hidden

    def attach(self, paths: Mapping[str, Path], digests: Mapping[str, str]) -> tuple[Adapter, Footprint]:
        """Safe while another thread runs steps."""
        plans, model = self.plan.stages, self.plan.model
        tensors = Checkpoint(paths, digests, model.plain_name)
        tuned = model.tuned(tensors) if isinstance(model, Rwkv) else {}
        lora: Lora = {}
        if "adapter_config.json" in paths:
            lora = read_lora(paths, tensors, (linear for plan in plans for linear in plan.adaptable()))
        elif not tuned or list(tensors):
            raise ModelError(
                "A .pth adapter must be an RWKV model's tuned state: blocks.N.att.time_state for each layer."
            )
        adapter, sizes = Adapter(hashlib.sha256(repr(sorted(digests.items())).encode()).digest()), Counter[str]()
        for plan, stage in zip(plans, self._stages, strict=True):
            sizes[plan.resource] += stage.attach(adapter, lora, tuned)
        return adapter, Footprint(dict(sizes))

    def summary(self, slot: int) -> NDArray[np.float32]:
        """An RWKV state as a vector."""
        assert isinstance(self.plan.model, Rwkv)
        name, arranged = self.plan.model.summary()
        return next(arranged(state) for stage in self._stages if (state := stage.state(slot, name)) is not None)

    def gpu_memory(self) -> dict[str, int]:
        return {gpu: gpu_memory_used(gpu) for gpu in self.plan.gpus}


def _build(plan: StagePlan, host: Host) -> Stage:
    if plan.segment.native:
        from roundhouse.runtime.cpu.stage import CpuStage

        return CpuStage(plan, host)
    if plan.triton and not plan.model.states(0):
        from roundhouse.runtime.cuda.stage import open_stage

        return open_stage(plan, host)
    from roundhouse.runtime.torch.stage import TorchStage

    return TorchStage(plan, host)
