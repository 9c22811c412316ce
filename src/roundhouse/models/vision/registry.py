"""Finds a model's tower: among its safetensors, or in a GGUF file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from roundhouse.core.errors import ModelError
from roundhouse.models.vision.gemma4 import Gemma4
from roundhouse.models.vision.gguf import gguf_tower
from roundhouse.models.vision.qwen import Qwen3
from roundhouse.models.vision.siglip import Gemma3, Idefics3
from roundhouse.models.vision.tower import Tower
from roundhouse.runtime.architecture import Architecture, Layer
from roundhouse.runtime.cache import CacheSpec
from roundhouse.runtime.ops import Ops, T
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Weight

TOWERS: dict[str, Callable[[Config, Config, Checkpoint, int], Tower]] = {
    **dict.fromkeys(["idefics3", "smolvlm"], Idefics3),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], Qwen3),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
}


def read_tower(
    paths: Mapping[str, Path], digests: Mapping[str, str], model: Architecture, tokens: int | None
) -> Tower | None:
    """`tokens` is the most for a picture, in a family where that can be chosen. It fits the `model` to its tower."""
    if found := gguf_tower(paths, digests, model):
        whole, processor, checkpoint = found
    elif (whole := Config.load(paths, "config.json")).get("vision_config"):
        checkpoint, processor = Checkpoint(paths, digests), Config.load(paths, "preprocessor_config.json")
        if (joint := Config.load(paths, "processor_config.json").section("image_processor")).values:
            processor = joint
        if not processor.values:
            raise ModelError("It has no preprocessor_config.json.")
    else:
        return None
    if (kind := str(whole.get("model_type"))) not in TOWERS:
        raise ModelError(f"The text engine lacks the vision tower of {kind:.80}.")
    processor = processor.changed(picture_tokens=tokens)
    tower = TOWERS[kind](whole, processor, checkpoint, width := model.embedding.hidden_size)
    if isinstance(tower, Qwen3) and not all(rope.axes for rope in model.ropes):
        raise ModelError("The language model has no positions for Qwen's pictures.")
    layers = enumerate(model.layers, 1)
    model.layers = [_Deepened(each, index, width) if index < tower.depth else each for index, each in layers]
    model.has_triton_kernels &= tower.depth == 1
    return tower


@dataclass(frozen=True)
class _Deepened:
    """After this layer of the language model, a picture's tokens get more of what the tower has found."""

    layer: Layer
    index: int
    width: int

    @property
    def cache(self) -> CacheSpec:
        return self.layer.cache

    def weights(self) -> Sequence[Weight]:
        return self.layer.weights()

    def forward(self, ops: Ops[T], xs: Sequence[T]) -> Sequence[T]:
        x, *rest = self.layer.forward(ops, xs)
        return [ops.add(x, ops.given(self.index, self.width)), *rest]
