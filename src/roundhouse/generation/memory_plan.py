"""Where a model's layers go and how much memory they and their caches will take, worked out before any is taken."""

import logging
import math
from bisect import bisect
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

from roundhouse.chat.gguf_settings import with_gguf_settings
from roundhouse.core import strategy
from roundhouse.core.engine import Host
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.events import Footprint
from roundhouse.core.formats.sizes import parse_size
from roundhouse.core.spec import LLAMA_SERVER_OPTIONS, ModelSpec
from roundhouse.core.system import machine
from roundhouse.core.system.extras import require
from roundhouse.generation.picture_encoder import kept_bytes
from roundhouse.models.registry import load_architecture
from roundhouse.models.vision.registry import read_tower
from roundhouse.models.vision.tower import Part, Tower
from roundhouse.runtime.cache import BLOCK_SIZE, CacheSizes, blocks_for, most_window_blocks
from roundhouse.runtime.devices import CUDA_CONTEXT_BYTES, default_strategy, gpu_capacity
from roundhouse.runtime.stage import StagePlan
from roundhouse.weights.json_config import Config, read_options
from roundhouse.weights.packed_weights import PackedWeights
from roundhouse.weights.parameters import Linear, Weight

MAX_RUNNING = 256  # sequences in one step
_DEFAULT_BLOCKS = blocks_for(32_768)  # in a KV cache, unless the model's context is longer
_BLOCKS_PER_STATE, _DEFAULT_STATES = 32, 64  # so a default KV cache comes with the default number of states
_WINDOW_SHARE = 4  # layers with a window cache a quarter as many tokens as the others, since they drop old ones
_FIRST_SIZES = CacheSizes(blocks_for(1024), blocks_for(1024), 2)  # of caches that are charged as they grow
_ROWS_PER_EXPERT = 16  # in a step, at which reading its weights no longer takes most of the time
_BUDGET_SHARE = 4  # by default, the caches of one model take at most a quarter of the budget
_LEAST_CACHE = 2**27  # or what its weights leave, unless that is less than this

# Private memory besides weights, as measured on Linux. The pool corrects it once the model is loaded.
_WORKER_BYTES, _TORCH_BYTES = 60 * 2**20, 200 * 2**20
_TOKENIZER_EXPANSION = 20
_SAMPLING_BYTES = 6000  # on a GPU, for each token of the vocabulary: the graphs' logits, and sorting some of them


class MemoryPlan:
    def __init__(self, spec: ModelSpec, host: Host, blocks: int | None = None) -> None:
        """`blocks` sizes the KV cache in place of the spec."""
        model, checkpoint = load_architecture(paths := host.locate(spec.files), spec.files)
        known = (
            "custom_cuda",
            "speculate",
            "disk_cache",
            "vision",
            "picture_tokens",
            *LLAMA_SERVER_OPTIONS * bool(checkpoint.gguf),
        )
        options = read_options(spec, *known)
        model.context = min(model.context, spec.context or options.count("context", model.context))
        self._host = host
        self.paths = with_gguf_settings(paths, spec.files, host.cache)
        self.model, self.vocab_size = model, model.embedding.num_embeddings
        self.tower: Tower | None = None
        self.why_blind = ""  # if it has a tower that does not run
        if not blocks:
            self._find_tower(spec, options)
        self.whole = self.tower.tokens if self.tower and self.tower.bidirectional else 0  # rows that go in one chunk
        if spec.strategy:
            self.strategy, self.reason = spec.strategy, "asked for"
        elif checkpoint.gguf:
            self.strategy, self.reason = "cpu fp32" + "i8" * checkpoint.is_quantized_gguf, "the file sets the precision"
        else:
            self.strategy, self.reason = default_strategy(outgrows_half=model.outgrows_half)
        placed = strategy.place(strategy.parse(self.strategy), len(model.layers) + 1)
        self.stages = [_checked(StagePlan(model, checkpoint, segment, span)) for segment, span in placed]
        parts: list[Part] = [self.tower.encoder, self.tower.projector] if self.tower else []
        self.tower_stages = [self._tower_stage(each) for each in parts]
        self.gpus = {each.resource: gpu_capacity(each.resource) for each in self.stages if each.resource != "ram"}
        # A CPU is at full speed well below 128 rows, and a longer step only delays everyone's next token.
        # But each expert gets only a share of the rows.
        on_cpu, (experts, chosen) = any(each.segment.device.endswith("cpu") for each in self.stages), model.experts
        self.prefill = min(512, max(128, _ROWS_PER_EXPERT * experts // chosen)) if on_cpu else 1024
        self.window = max(each.windows.get(True) or 0 for each in self.stages) or None
        self.unit_bytes = CacheSizes(*map(sum, zip(*(each.unit_bytes for each in self.stages), strict=True)))
        self._one_window = most_window_blocks(self.window or 0, max(self.prefill, self.whole))

        self.cache_sizes = self._scaled(blocks) if blocks else self._size_caches(spec, host)
        self.first_sizes = self.cache_sizes  # which the budget is charged for from the start
        if not spec.kv_cache and all(each.segment.native for each in self.stages):
            self.first_sizes = CacheSizes(*map(min, self.cache_sizes, _FIRST_SIZES))
        self.context = min(model.context, self._longest_sequence())
        sizes = {"rows": self.prefill + MAX_RUNNING + self.whole, "sequences": MAX_RUNNING, "context": self.context}
        self.stages = [replace(each, cache_sizes=self.cache_sizes, **sizes) for each in self.stages]  # type: ignore[arg-type]
        self.speculates = options.flag("speculate", True)
        self.disk_cache = self._size_disk_cache(options.get("disk_cache"))
        self._choose_triton(options.flag("custom_cuda") if options.get("custom_cuda") is not None else None)

    def _find_tower(self, spec: ModelSpec, options: Config) -> None:
        """Without it the model still reads text, and says why it refuses a picture."""
        tokens = options.count("picture_tokens", most=2**14) if options.get("picture_tokens") is not None else None
        if not options.flag("vision", True):
            self.why_blind = "Its option vision is false."
            return
        try:
            self.tower = read_tower(self.paths, spec.files, self.model, tokens)
        except ModelError as error:
            self.why_blind = f"Its vision tower does not run here. {error.message}"
            logging.warning(self.why_blind)

    def _tower_stage(self, part: Part) -> StagePlan:
        """As the model's first layers run, but with no fewer than 8 bits."""
        assert self.tower
        segment, rows = self.stages[0].segment, part.context
        narrow = segment.quantization and (segment.native or not self.tower.checkpoint.gguf)
        segment = replace(segment, quantization="i8" if narrow else None)
        caches = CacheSizes(blocks_for(rows))
        return StagePlan(part, self.tower.checkpoint, segment, range(len(part.layers)), rows, 1, rows, caches)

    def _scaled(self, count: int) -> CacheSizes:
        """`count` is the blocks of the largest KV cache, or without any, the states."""
        has = self.unit_bytes
        if not (has.blocks or has.window_blocks):
            return CacheSizes(states=count)
        window_blocks = min(count, max(count // _WINDOW_SHARE, self._one_window)) if has.blocks else count
        states = min(_DEFAULT_STATES, 1 + count // _BLOCKS_PER_STATE)
        return CacheSizes(
            *(size if unit else 0 for size, unit in zip((count, window_blocks, states), has, strict=True))
        )

    def _size_caches(self, spec: ModelSpec, host: Host) -> CacheSizes:
        if size := spec.kv_cache:
            if not (count := self._most(size, lambda sizes: sizes.dot(self.unit_bytes) <= size)):
                unit = f"block of {BLOCK_SIZE} tokens" if any(self.unit_bytes[:2]) else "sequence's state"
                least = self._scaled(1).dot(self.unit_bytes)
                raise ModelError(f"The KV cache needs at least {least} bytes, for one {unit}.")
            return self._scaled(count)
        budget = {gpu: machine.default_budget(size) for gpu, size in self.gpus.items()} | dict(host.budget)
        others = self._without_caches(alone=True)
        rest = Counter(others.private) + Counter(others.growth) + Counter(ram=sum(others.shared.values()))
        room = {name: size // _BUDGET_SHARE for name, size in budget.items()}
        room |= {name: min(room[name], max(budget[name] - size, _LEAST_CACHE)) for name, size in rest.items()}

        def is_affordable(sizes: CacheSizes) -> bool:
            needed = Counter[str]()
            for each in self.stages:
                needed[each.resource] += sizes.dot(each.unit_bytes)
            return all(size <= room[resource] for resource, size in (+needed).items())

        if self.unit_bytes.blocks:
            count = max(_DEFAULT_BLOCKS, blocks_for(self.model.context))
        else:
            count = max(_DEFAULT_BLOCKS, _WINDOW_SHARE * self._one_window) if self.window else _DEFAULT_STATES
        wanted = self._scaled(count)
        if self.window:  # a crowd of short sequences drops nothing
            wanted = wanted._replace(window_blocks=max(wanted.window_blocks, _DEFAULT_BLOCKS))
        return wanted if is_affordable(wanted) else self._scaled(max(1, self._most(count, is_affordable)))

    def _most(self, limit: int, fits: Callable[[CacheSizes], bool]) -> int:
        return bisect(range(1, limit + 1), False, key=lambda count: not fits(self._scaled(count)))

    def _longest_sequence(self) -> int:
        """Once a whole window fits, layers that have one set no limit."""
        blocks, window_blocks, _ = self.cache_sizes
        limits = (blocks, window_blocks if window_blocks < self._one_window else 0)
        return min((count * BLOCK_SIZE for count in limits if count), default=self.model.context)

    def _size_disk_cache(self, asked: object) -> int:
        if asked is None or asked is False:
            return 0
        if not all(each.segment.native for each in self.stages):
            raise ModelError(f"The option disk_cache needs the cpu back end, and the strategy is '{self.strategy}'.")
        try:
            return parse_size("options.disk_cache", asked)
        except InvalidRequest as error:
            raise ModelError(error.message) from None

    def _choose_triton(self, asked: bool | None) -> None:
        """Transformers use its kernels wherever they can, and recurrent models when they are asked to."""
        usual = not self.model.is_recurrent and bool(self.gpus) and bool(find_spec("triton"))
        if (usual if asked is None else asked) and self.model.has_triton_kernels:
            self.stages = [replace(each, triton=each.suits_triton) for each in self.stages]
        if asked and not any(each.triton for each in self.stages):
            logging.warning("customCuda does not apply: it is for transformers and RWKV 5 to 7 on a CUDA device.")
        elif asked and not find_spec("triton"):
            raise ModelError("customCuda needs Triton, which comes with PyTorch's CUDA builds for Linux.")

    def footprint(self, *, alone: bool = True) -> Footprint:
        """A model that is not `alone` in its worker shares the libraries and the tokenizer."""
        rest = self._without_caches(alone=alone)
        private, growth = Counter(rest.private), Counter(rest.growth)
        for plan in self.stages:  # Triton's caches are taken as it loads
            (private if plan.triton else growth)[plan.resource] += self.first_sizes.dot(plan.unit_bytes)
        return replace(rest, private=dict(private), growth=dict(growth))

    def _without_caches(self, *, alone: bool) -> Footprint:
        private, growth, shared = Counter[str](), Counter[str](), {}
        if alone:
            tokenizer = self.paths["tokenizer.json"].stat().st_size if "tokenizer.json" in self.paths else 0
            torch = 0 if all(plan.segment.native for plan in self.stages) else _TORCH_BYTES
            private["ram"] = _WORKER_BYTES + _TOKENIZER_EXPANSION * tokenizer + torch
            growth.update(dict.fromkeys(self.gpus, CUDA_CONTEXT_BYTES))
        if tower := self.tower:
            encoder = self.tower_stages[0]
            growth["ram"] += kept_bytes(tower) + tower.table_bytes + 8 * encoder.rows * (1 + tower.depth) * tower.size
            growth[encoder.resource] += encoder.cache_sizes.dot(encoder.unit_bytes)
        for plan in (*self.stages, *self.tower_stages):
            if plan.segment.native:
                packed = PackedWeights(plan.checkpoint, plan.weights(), plan.segment.quantization)
                if packed.is_in_memory(self._host):
                    private["ram"] += packed.resident
                else:
                    shared[packed.key] = packed.resident
            else:
                sizes = [
                    (math.prod(shape), _element(plan, weight, name)) for name, (weight, shape) in plan.tensors().items()
                ]
                private["ram" if plan.segment.streamed else plan.resource] += int(sum(map(math.prod, sizes)))
                if plan.segment.streamed or plan.segment.quantization:  # one matrix at a time, as it is used
                    growth[plan.resource] += 6 * max(count for count, _ in sizes)
            linears = (each for each in plan.weights() if isinstance(each, Linear))
            widths = {(each.inputs, each.outputs, self.model.experts[1] if each.experts else 1) for each in linears}
            floats = sum((inputs + outputs) * rows for inputs, outputs, rows in widths)
            growth[plan.resource] += 4 * (plan.rows or self.prefill + MAX_RUNNING + self.whole) * floats
        if (head := self.stages[-1].resource) != "ram":
            growth[head] += _SAMPLING_BYTES * self.vocab_size
        return Footprint(dict(private), dict(growth), shared, self.gpus)


def _element(plan: StagePlan, weight: Weight, name: str) -> float:
    """Bytes for each of a tensor's values, on the `torch` back end."""
    if plan.checkpoint.mxfp4(name):
        return 17 / 32
    return 17 / 16 if plan.is_quantized(weight, name) else plan.segment.element


def _checked(plan: StagePlan) -> StagePlan:
    if not plan.segment.native:
        name = f"The strategy '{plan.segment.name}'"
        if plan.segment.device == "dml":
            raise ModelError(f"{name} needs DirectML, which Roundhouse does not implement. Use cpu or cuda.")
        if plan.segment.quantization and plan.checkpoint.is_quantized_gguf:
            raise ModelError(f"{name} would quantise the file's weights a second time. Leave out the i8.")
        require("torch", "torch", name)
    return plan
