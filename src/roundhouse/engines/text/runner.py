"""Places a model on back ends as its strategy says, and runs batches through them."""

import platform
import shutil
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from roundhouse.core import machine, strategy
from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.core.extras import require
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.text.architectures import read_architecture
from roundhouse.engines.text.batch import PAGE, Batch, Chunk
from roundhouse.engines.text.checkpoint import Checkpoint
from roundhouse.engines.text.config import Config
from roundhouse.engines.text.stage import Stage, StagePlan

MAX_RUNNING = 256  # sequences in one step
_DEFAULT_TOKENS = 32_768  # in the KV cache, unless the model's context is longer


class Runner:
    def __init__(self, spec: ModelSpec, host: Host) -> None:
        checkpoint = Checkpoint(host.paths, spec.files)
        model = read_architecture(Config.load(host.paths, "config.json", required=True), checkpoint)
        self.strategy = spec.strategy or default_strategy()
        placed = strategy.place(strategy.parse(self.strategy), model.slots)
        plans = [StagePlan(model, checkpoint, segment, slots) for segment, slots in placed]

        page_bytes = sum(plan.page_bytes for plan in plans)
        wanted = -(-max(model.context, _DEFAULT_TOKENS) // PAGE) * page_bytes
        self.pages = (spec.kv_cache or min(wanted, machine.memory() // 4)) // page_bytes
        if self.pages < 1:
            raise ModelError(f"The KV cache needs at least {page_bytes} bytes, for one page of {PAGE} tokens.")
        self.context = min(model.context, self.pages * PAGE)
        self.vocabulary = model.embedding.tokens
        # A CPU is at full speed well below 128 rows, and a longer step only delays everyone's next token.
        self.prefill = 128 if any(plan.segment.device.endswith("cpu") for plan in plans) else 1024
        rows = self.prefill + MAX_RUNNING
        self._stages = [_build(replace(plan, rows=rows, pages=self.pages), host) for plan in plans]
        self.backend = " -> ".join(stage.backend for stage in self._stages)

    def forward(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """The wanted logits of each chunk in turn, valid until the next call."""
        batch, result = Batch(chunks), None
        for stage in self._stages:
            result = stage.forward(batch, result)
        assert result is not None
        return result


def default_strategy() -> str:
    # Importing PyTorch takes seconds, so it is asked only where a GPU is likely.
    likely = shutil.which("nvidia-smi") or (platform.system(), platform.machine()) == ("Darwin", "arm64")
    if likely and find_spec("torch"):
        from roundhouse.engines.text.backends.pytorch import best_gpu

        return best_gpu() or "cpu fp32i8"
    return "cpu fp32i8"


def _build(plan: StagePlan, host: Host) -> Stage:
    segment = plan.segment
    if (segment.device, segment.dtype) == ("cpu", "fp32"):
        from roundhouse.engines.text.backends.cpu.stage import CpuStage

        return CpuStage(plan, host)
    name = f"The strategy '{segment.device} {segment.dtype}{segment.quantization or ''}'"
    if segment.quantization:
        raise ModelError(f"{name} is not implemented: 8-bit weights run only as 'cpu fp32i8'.")
    require("torch", "torch", name)
    from roundhouse.engines.text.backends.pytorch import TorchStage

    return TorchStage(plan, host)
