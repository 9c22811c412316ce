"""An adapter's files, in any of their formats, held against its base."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from roundhouse.core.errors import ModelError
from roundhouse.models.gguf.tensors import translate_adapter
from roundhouse.runtime.architecture import Architecture, States
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.lora import Lora, read_lora
from roundhouse.weights.parameters import Linear


def read_adapter(
    paths: Mapping[str, Path],
    digests: Mapping[str, str],
    model: Architecture,
    base: Checkpoint,
    linears: Iterable[Linear],
) -> tuple[Lora, States]:
    tensors = Checkpoint(paths, digests)
    config = translate_adapter(tensors, base) if tensors.gguf else Config.load(paths, "adapter_config.json")
    tensors.rename(model.tensor_name)
    tuned = model.tuned_states(tensors)
    if tensors.gguf or "adapter_config.json" in paths:
        return read_lora(config, tensors, linears), tuned
    if not tuned or list(tensors):
        raise ModelError("A .pth adapter must be an RWKV model's tuned state: blocks.N.att.time_state for each layer.")
    return {}, tuned
