"""Runs batches through a model's stages."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from numpy.typing import NDArray

from roundhouse.core.engine import Host
from roundhouse.core.events import Footprint
from roundhouse.generation.memory_plan import MAX_RUNNING, MemoryPlan
from roundhouse.generation.picture_encoder import PictureEncoder
from roundhouse.generation.scheduling.allowance import Allowance
from roundhouse.generation.scheduling.scheduler import Scheduler
from roundhouse.models.adapters import read_adapter
from roundhouse.runtime.architecture import Floats
from roundhouse.runtime.batch import INITIAL, Adapter, Batch, Chunk
from roundhouse.runtime.devices import gpu_memory_used
from roundhouse.runtime.stage import HostStage, Logits, SamplingRow, SamplingStage, Stage, StagePlan


class ModelRunner:
    def __init__(self, plan: MemoryPlan, host: Host) -> None:
        self.plan = plan
        self._stages = [_build(each, host) for each in plan.stages]
        self.allowance = Allowance(plan.cache_sizes, plan.first_sizes, plan.unit_bytes, host.grow)
        self.backend = " -> ".join(stage.backend for stage in self._stages)
        self.samples = plan.stages[-1].triton or plan.stages[-1].resource != "ram"  # logits are slow to fetch
        self.pictures = plan.tower and PictureEncoder(
            plan.tower, [_build(each, host) for each in plan.tower_stages], self.embed, host
        )

    def new_scheduler(self) -> Scheduler[Any]:
        plan = self.plan
        return Scheduler(
            self.allowance,
            plan.prefill,
            MAX_RUNNING,
            plan.window,
            plan.model.short_context,
            is_encoded=self.pictures.has if self.pictures else bool,
            whole=plan.whole,
        )

    def drop_caches(self) -> int:
        """Its scheduler is of no use afterwards. Returns the bytes that the budget gets back."""
        for stage in self._stages:
            stage.drop_caches()
        return self.allowance.give_back()

    def forward(self, chunks: Sequence[Chunk], *, hidden_states: bool = False) -> Floats:
        """The wanted logits of each chunk in turn, or their `hidden_states`. Valid until the next call."""
        batch = Batch(chunks, hidden_states=hidden_states)
        return self._stages[-1].forward(batch, self._up_to_last(batch))

    def sample(self, chunks: Sequence[Chunk], rows: Sequence[SamplingRow | None]) -> list[Logits | int]:
        """Where it `samples`: for each of those rows its token, or without a `SamplingRow` its logits."""
        batch = Batch(chunks)
        return cast(SamplingStage, self._stages[-1]).sample(batch, self._up_to_last(batch), rows)

    def _up_to_last(self, batch: Batch) -> Floats | None:
        hidden = None
        for stage in self._stages[:-1]:
            hidden = stage.forward(batch, hidden)
        return hidden

    def embed(self, tokens: Sequence[int]) -> Floats:
        """What the model would take for these tokens, to be mixed with other rows in a chunk's `embeddings`."""
        return self._stages[0].embed(self.plan.model.embedding, tokens)

    def attach(self, paths: Mapping[str, Path], digests: Mapping[str, str]) -> tuple[Adapter, Footprint]:
        """Safe while another thread runs steps."""
        plans = self.plan.stages
        linears = (linear for plan in plans for linear in plan.adaptable())
        lora, tuned = read_adapter(paths, digests, self.plan.model, plans[0].checkpoint, linears)
        adapter, sizes = Adapter(hashlib.sha256(repr(sorted(digests.items())).encode()).digest()), Counter[str]()
        for plan, stage in zip(plans, self._stages, strict=True):
            sizes[plan.resource] += stage.attach(adapter, lora, tuned)
        return adapter, Footprint(dict(sizes))

    def state_vector(self, entry: int) -> Floats:
        """An entry of the state cache as the embedding of its text."""
        assert self.plan.model.state_vector
        name, arranged = self.plan.model.state_vector
        return next(arranged(state) for stage in self._stages if (state := stage.state(entry, name)) is not None)

    def cached(self, kind: int, number: int) -> list[NDArray[Any]]:
        """On the `cpu` back end: where a block or a state lies."""
        return [part for stage in self._stages for part in cast(HostStage, stage).cached(kind, number)]

    def fingerprint(self) -> bytes:
        """Of how it computes and lays out its caches, which this writes over. Any change shows in the logits' bits."""
        logits = self.forward([Chunk([0, 1][: self.plan.context], 0, [0], 1, state_source=INITIAL)])
        return logits.tobytes() + "".join(cast(HostStage, stage).layout for stage in self._stages).encode()

    def gpu_memory(self) -> dict[str, int]:
        return {gpu: gpu_memory_used(gpu) for gpu in self.plan.gpus}


def _build(plan: StagePlan, host: Host) -> Stage:
    if plan.segment.native:
        from roundhouse.runtime.cpu.stage import CpuStage

        return CpuStage(plan, host)
    if plan.triton and not plan.model.is_recurrent:
        from roundhouse.runtime.cuda.stage import open_stage

        return open_stage(plan, host)
    from roundhouse.runtime.torch.stage import TorchStage

    return TorchStage(plan, host)
