"""Where a model's layers go and how much memory they will take, worked out before any is taken."""

import math
import platform
import shutil
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec

from roundhouse.core import machine, strategy
from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Footprint
from roundhouse.core.extras import require
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.text.architectures import read_architecture
from roundhouse.engines.text.backends.cpu.packing import PackedWeights
from roundhouse.engines.text.batch import PAGE
from roundhouse.engines.text.checkpoint import Checkpoint
from roundhouse.engines.text.config import Config
from roundhouse.engines.text.ops import Linear
from roundhouse.engines.text.stage import StagePlan

MAX_RUNNING = 256  # sequences in one step
_DEFAULT_TOKENS = 32_768  # in the KV cache, unless the model's context is longer

# Private memory besides weights, as measured on Linux. The pool corrects it once the model is loaded.
_WORKER_BYTES, _TORCH_BYTES, CUDA_CONTEXT_BYTES = 60 * 2**20, 200 * 2**20, 512 * 2**20
_TOKENIZER_EXPANSION = 20


class Layout:
    def __init__(self, spec: ModelSpec, host: Host) -> None:
        self.paths = host.locate(spec.files)
        checkpoint = Checkpoint(self.paths, spec.files)
        model = read_architecture(Config.load(self.paths, "config.json", required=True), checkpoint)
        self.strategy, self.reason = (spec.strategy, "asked for") if spec.strategy else default_strategy()
        placed = strategy.place(strategy.parse(self.strategy), model.slots)
        plans = [_checked(StagePlan(model, checkpoint, segment, slots)) for segment, slots in placed]
        self.gpus = {plan.resource: _capacity(plan.resource) for plan in plans if plan.resource != "ram"}

        page_bytes = Counter[str]()
        for plan in plans:
            page_bytes[plan.resource] += plan.page_bytes
        if spec.kv_cache:
            self.pages = spec.kv_cache // page_bytes.total()
        else:
            budget = {gpu: machine.default_budget(size) for gpu, size in self.gpus.items()} | dict(host.budget)
            affordable = min(budget[resource] // 4 // size for resource, size in (+page_bytes).items())
            self.pages = min(math.ceil(max(model.context, _DEFAULT_TOKENS) / PAGE), max(1, affordable))
        if self.pages < 1:
            raise ModelError(f"The KV cache needs at least {page_bytes.total()} bytes, for one page of {PAGE} tokens.")
        self.context = min(model.context, self.pages * PAGE)
        self.vocabulary = model.embedding.tokens
        # A CPU is at full speed well below 128 rows, and a longer step only delays everyone's next token.
        self.prefill = 128 if any(plan.segment.device.endswith("cpu") for plan in plans) else 1024
        self.plans = [replace(plan, rows=self.prefill + MAX_RUNNING, pages=self.pages) for plan in plans]

    def footprint(self) -> Footprint:
        tokenizer = self.paths["tokenizer.json"].stat().st_size if "tokenizer.json" in self.paths else 0
        private = Counter({"ram": _WORKER_BYTES + _TOKENIZER_EXPANSION * tokenizer})
        growth, shared = Counter(dict.fromkeys(self.gpus, CUDA_CONTEXT_BYTES)), {}
        if not all(plan.native for plan in self.plans):
            private["ram"] += _TORCH_BYTES
        for plan in self.plans:
            if plan.native:
                packed = PackedWeights(plan.checkpoint, plan.weights(), plan.segment.quantization == "i8")
                shared[packed.key] = packed.size
            else:
                tensors = dict(tensor for weight in plan.weights() for tensor in weight.tensors())
                private[plan.resource] += plan.kv_element * sum(map(math.prod, tensors.values()))
            widths = {(each.inputs, each.outputs) for each in plan.weights() if isinstance(each, Linear)}
            growth[plan.resource] += plan.pages * plan.page_bytes + 4 * plan.rows * sum(map(sum, widths))
        return Footprint(dict(private), dict(growth), shared, self.gpus)


def default_strategy() -> tuple[str, str]:
    # Importing PyTorch takes seconds, so it is asked only where a GPU is likely.
    if not (shutil.which("nvidia-smi") or (platform.system(), platform.machine()) == ("Darwin", "arm64")):
        return "cpu fp32i8", "no GPU was found"
    if not find_spec("torch"):
        return "cpu fp32i8", "the GPU needs the torch extra"
    from roundhouse.engines.text.backends.pytorch import best_gpu

    gpu = best_gpu()
    return (gpu, "a GPU was found") if gpu else ("cpu fp32i8", "PyTorch finds no GPU")


def _checked(plan: StagePlan) -> StagePlan:
    if not plan.native:
        segment = plan.segment
        name = f"The strategy '{segment.device} {segment.dtype}{segment.quantization or ''}'"
        if segment.quantization:
            raise ModelError(f"{name} is not implemented: 8-bit weights run only as 'cpu fp32i8'.")
        require("torch", "torch", name)
    return plan


def _capacity(gpu: str) -> int:
    from roundhouse.engines.text.backends.pytorch import gpu_capacity

    return gpu_capacity(gpu)
