"""A model that `transformers` runs: where it goes, what it will take, and loading it without running its code."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError, RoundhouseError
from roundhouse.core.events import Footprint, ModelInfo, Progress
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.extras import require
from roundhouse.engines.options import chosen_segment, unquantized
from roundhouse.runtime.devices import CUDA_CONTEXT_BYTES, gpu_capacity, gpu_memory_used
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

_LIBRARY_BYTES = 400 * 2**20  # PyTorch and transformers, once imported
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Placement:
    """The device and number type of a model that PyTorch runs, which is imported here only to size a GPU."""

    def __init__(self, spec: ModelSpec, host: Host, model_type: object = None) -> None:
        self._host, self._engine = host, spec.engine
        segment, reason = chosen_segment(spec, model_type)
        self.strategy, self.reason = unquantized(segment, reason)
        self.device, self.dtype = segment.device.removeprefix("torch-"), _DTYPES[segment.dtype]
        self.element, self.resource = segment.element, segment.resource
        self.folder = host.folder(spec.files)
        # A config can name kernels and other models on the hub, which the library would fetch and run.
        os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", HF_HUB_DISABLE_PROGRESS_BARS="1")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

    def sized(self, weights: int, growth: int) -> Footprint:
        private = Counter({"ram": _LIBRARY_BYTES}) + Counter({self.resource: weights})
        if self.resource == "ram":
            return Footprint(dict(private), {"ram": growth})
        capacity = {self.resource: gpu_capacity(self.resource)}
        return Footprint(dict(private), {self.resource: growth + CUDA_CONTEXT_BYTES}, {}, capacity)

    def use_granted_cores(self) -> None:
        """In the thread that is about to compute: OpenMP keeps the number for each."""
        import torch

        if torch.get_num_threads() != (threads := self._host.threads()):
            torch.set_num_threads(threads)

    def info(self, context: int, *tasks: str, chat: bool = False) -> ModelInfo:
        used = {} if self.resource == "ram" else {self.resource: gpu_memory_used(self.resource)}
        return ModelInfo(self._engine, self.strategy, f"torch ({self.device})", context, chat, self.reason, used, tasks)


class Pretrained(Placement):
    def __init__(self, spec: ModelSpec, host: Host) -> None:
        self.paths = host.locate(spec.files)
        self.config = Config.load(self.paths, "config.json", required=True)
        checkpoint = Checkpoint(self.paths, spec.files)
        for module in ("torch", "transformers"):
            require(module, "transformers", f"A model of the type {self.config.get('model_type')!r:.60}")
        super().__init__(spec, host, self.config.get("model_type"))
        self._weights = self.element * sum(math.prod(checkpoint.shape(name)) for name in checkpoint)

    def footprint(self, growth: int) -> Footprint:
        return self.sized(self._weights, growth)

    def part(self, auto_class: str) -> Any:
        """A tokenizer, processor or config."""
        with explained("transformers"):
            import transformers

            return getattr(transformers, auto_class).from_pretrained(self.folder, trust_remote_code=False)

    def model(self, auto_class: str, may_lack: tuple[str, ...] = ()) -> Any:
        self._host.report(Progress("Loading weights", 0, 1))
        with explained("transformers"):
            import torch
            import transformers

            model, report = getattr(transformers, auto_class).from_pretrained(
                self.folder,
                dtype=getattr(torch, self.dtype),
                trust_remote_code=False,
                use_safetensors=True,
                output_loading_info=True,
            )
            # The library would fill these with random numbers.
            if missing := sorted(name for name in report["missing_keys"] if not name.startswith(may_lack)):
                raise ModelError(f"The weights lack the tensor {missing[0]}, which config.json calls for.")
            for tensor in model.parameters():  # mapped weights would escape the pool's measurement of private memory
                tensor.data = tensor.data.to(self.device, copy=True)
            model.to(self.device).eval().requires_grad_(False)
        self._host.report(Progress("Loading weights", 1, 1))
        return model


@contextmanager
def explained(library: str) -> Iterator[None]:
    try:
        yield
    except RoundhouseError:
        raise
    except Exception as error:  # the library raises all kinds
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            raise ModelError("The model needs code from its own repository, which Roundhouse never runs.") from None
        raise ModelError(f"{library} cannot load the model: {cause:.400}") from None
