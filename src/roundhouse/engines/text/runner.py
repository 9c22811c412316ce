"""Runs batches through a model's stages."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Footprint
from roundhouse.engines.text.architectures import rwkv_names
from roundhouse.engines.text.architectures.rwkv import Rwkv
from roundhouse.engines.text.batch import Adapter, Batch, Chunk
from roundhouse.engines.text.checkpoint import Checkpoint
from roundhouse.engines.text.layout import Layout
from roundhouse.engines.text.lora import Lora, read_lora
from roundhouse.engines.text.stage import Stage, StagePlan


class Runner:
    def __init__(self, layout: Layout, host: Host) -> None:
        self.layout = layout
        self._stages = [_build(plan, host) for plan in layout.plans]
        self.backend = " -> ".join(stage.backend for stage in self._stages)

    def forward(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """The wanted logits of each chunk in turn, valid until the next call."""
        batch, result = Batch(chunks, paged=not self.layout.recurrent), None
        for stage in self._stages:
            result = stage.forward(batch, result)
        assert result is not None
        return result

    def attach(self, paths: Mapping[str, Path], digests: Mapping[str, str]) -> tuple[Adapter, Footprint]:
        """Safe while another thread runs steps."""
        plans, model = self.layout.plans, self.layout.model
        tensors = Checkpoint(paths, digests, rwkv_names.official if isinstance(model, Rwkv) else str)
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
        assert isinstance(self.layout.model, Rwkv)
        name, arranged = self.layout.model.summary()
        return next(arranged(state) for stage in self._stages if (state := stage.state(slot, name)) is not None)

    def gpu_memory(self) -> dict[str, int]:
        if not self.layout.gpus:
            return {}
        from roundhouse.engines.text.backends.pytorch import gpu_memory_used

        return {gpu: gpu_memory_used(gpu) for gpu in self.layout.gpus}


def _build(plan: StagePlan, host: Host) -> Stage:
    if plan.native:
        from roundhouse.engines.text.backends.cpu.stage import CpuStage

        return CpuStage(plan, host)
    from roundhouse.engines.text.backends.pytorch import TorchStage

    return TorchStage(plan, host)
