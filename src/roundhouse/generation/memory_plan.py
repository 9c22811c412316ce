"""Where a model's layers go and how much memory they will take, worked out before any is taken."""

import logging
import math
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec

from roundhouse.core import strategy
from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Footprint
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system import machine
from roundhouse.core.system.extras import require
from roundhouse.generation.loader import load_architecture
from roundhouse.models.rwkv import Rwkv
from roundhouse.runtime.batch import BLOCK_SIZE
from roundhouse.runtime.devices import CUDA_CONTEXT_BYTES, default_strategy, gpu_capacity
from roundhouse.runtime.stage import StagePlan
from roundhouse.weights.json_config import read_options
from roundhouse.weights.packed_file import PackedWeights
from roundhouse.weights.parameters import Linear

MAX_RUNNING = 256  # sequences in one step
_DEFAULT_TOKENS = 32_768  # in the KV cache, unless the model's context is longer
_DEFAULT_STATES = 64

# Private memory besides weights, as measured on Linux. The pool corrects it once the model is loaded.
_WORKER_BYTES, _TORCH_BYTES = 60 * 2**20, 200 * 2**20
_TOKENIZER_EXPANSION = 20
_SAMPLING_BYTES = 6000  # on a GPU, for each token of the vocabulary: the graphs' logits, and sorting some of them


class MemoryPlan:
    def __init__(self, spec: ModelSpec, host: Host, tokens: int | None = None) -> None:
        """`tokens` sizes the KV cache in place of the spec."""
        options = read_options(spec, "custom_cuda", "speculate")
        self.paths = host.locate(spec.files)
        model, checkpoint = load_architecture(self.paths, spec.files)
        self.model, self.recurrent = model, bool(model.states(0))
        self.strategy, self.reason = (spec.strategy, "asked for") if spec.strategy else default_strategy()
        if not spec.strategy and model.outgrows_half:
            self.strategy = self.strategy.replace("fp16", "bf16")
        placed = strategy.place(strategy.parse(self.strategy), model.slots)
        plans = [_checked(StagePlan(model, checkpoint, segment, slots)) for segment, slots in placed]
        self.gpus = {plan.resource: gpu_capacity(plan.resource) for plan in plans if plan.resource != "ram"}

        block_bytes = Counter[str]()
        for plan in plans:
            block_bytes[plan.resource] += plan.block_bytes
        if tokens:
            self.blocks = tokens // BLOCK_SIZE
        elif spec.kv_cache:
            self.blocks = spec.kv_cache // block_bytes.total()
        else:
            budget = {gpu: machine.default_budget(size) for gpu, size in self.gpus.items()} | dict(host.budget)
            affordable = min(budget[resource] // 4 // size for resource, size in (+block_bytes).items())
            usual = _DEFAULT_STATES if self.recurrent else math.ceil(max(model.context, _DEFAULT_TOKENS) / BLOCK_SIZE)
            self.blocks = min(usual, max(1, affordable))
        if self.blocks < 1:
            unit = "sequence's state" if self.recurrent else f"block of {BLOCK_SIZE} tokens"
            raise ModelError(f"The KV cache needs at least {block_bytes.total()} bytes, for one {unit}.")
        self.context = model.context if self.recurrent else min(model.context, self.blocks * BLOCK_SIZE)
        self.vocabulary = model.embedding.num_embeddings
        # A CPU is at full speed well below 128 rows, and a longer step only delays everyone's next token.
        self.prefill = 128 if any(plan.segment.device.endswith("cpu") for plan in plans) else 1024
        self.stages = [
            replace(plan, rows=self.prefill + MAX_RUNNING, sequences=MAX_RUNNING, blocks=self.blocks) for plan in plans
        ]
        self.speculates = options.flag("speculate", True) and not self.recurrent  # a state cannot be wound back
        self._choose_triton(options.flag("custom_cuda") if options.get("custom_cuda") is not None else None)

    def _choose_triton(self, asked: bool | None) -> None:
        """Transformers use its kernels wherever they can, and RWKV when it is asked to."""
        usual = not self.recurrent and bool(self.gpus) and bool(find_spec("triton"))
        if (usual if asked is None else asked) and not (isinstance(self.model, Rwkv) and self.model.version == 4):
            self.stages = [replace(plan, triton=plan.suits_triton) for plan in self.stages]
        if asked and not any(plan.triton for plan in self.stages):
            logging.warning("customCuda does not apply: it is for transformers and RWKV 5 to 7 on a CUDA device.")
        elif asked and not find_spec("triton"):
            raise ModelError("customCuda needs Triton, which comes with PyTorch's CUDA builds for Linux.")

    def footprint(self, *, alone: bool = True) -> Footprint:
        """A model that is not `alone` in its worker shares the libraries and the tokenizer."""
        private, growth, shared = Counter[str](), Counter[str](), {}
        if alone:
            tokenizer = self.paths["tokenizer.json"].stat().st_size if "tokenizer.json" in self.paths else 0
            torch = 0 if all(plan.segment.native for plan in self.stages) else _TORCH_BYTES
            private["ram"] = _WORKER_BYTES + _TOKENIZER_EXPANSION * tokenizer + torch
            growth.update(dict.fromkeys(self.gpus, CUDA_CONTEXT_BYTES))
        for plan in self.stages:
            if plan.segment.native:
                packed = PackedWeights(plan.checkpoint, plan.weights(), plan.segment.quantization)
                shared[packed.key] = packed.size
            else:
                sizes = [
                    (math.prod(shape), 17 / 16 if plan.is_quantized(weight, name) else plan.segment.element)
                    for name, (weight, shape) in plan.tensors().items()
                ]
                private["ram" if plan.segment.streamed else plan.resource] += int(sum(map(math.prod, sizes)))
                if plan.segment.streamed or plan.segment.quantization:  # one matrix at a time, as it is used
                    growth[plan.resource] += 6 * max(count for count, _ in sizes)
            widths = {(each.inputs, each.outputs) for each in plan.weights() if isinstance(each, Linear)}
            (private if plan.triton else growth)[plan.resource] += plan.blocks * plan.block_bytes  # taken as it loads
            growth[plan.resource] += 4 * plan.rows * sum(map(sum, widths))
        if (head := self.stages[-1].resource) != "ram":
            growth[head] += _SAMPLING_BYTES * self.vocabulary
        return Footprint(dict(private), dict(growth), shared, self.gpus)


def _checked(plan: StagePlan) -> StagePlan:
    if not plan.segment.native:
        name = f"The strategy '{plan.segment.name}'"
        if plan.segment.device == "dml":
            raise ModelError(f"{name} needs DirectML, which Roundhouse does not implement. Use cpu or cuda.")
        require("torch", "torch", name)
    return plan
