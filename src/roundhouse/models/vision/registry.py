"""Finds a model's tower: among its safetensors, or in the GGUF file that goes with it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roundhouse.core.errors import ModelError
from roundhouse.core.formats.gguf_header import projector_name
from roundhouse.models.vision.gemma4 import Gemma4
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
    **dict.fromkeys(["qwen3_vl", "qwen3_5", "qwen3_5_moe"], Qwen3),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
}
_PROJECTORS = {"idefics3": "idefics3", "gemma3": "gemma3", "qwen3vl_merger": "qwen3_vl", "gemma4v": "gemma4"}
_SIZES = {
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "block_count": ["num_hidden_layers", "depth"],
    "attention.head_count": ["num_attention_heads", "num_heads"],
    "attention.layer_norm_epsilon": ["layer_norm_eps", "rms_norm_eps"],
    **{each: [each] for each in ("image_size", "patch_size", "spatial_merge_size")},
}


def read_tower(
    paths: Mapping[str, Path], digests: Mapping[str, str], model: Architecture, tokens: int | None
) -> Tower | None:
    """`tokens` is the most for a picture, in a family where that can be chosen. It fits the `model` to its tower."""
    if name := projector_name(paths):
        checkpoint = Checkpoint({"tower.gguf": paths[name]}, {"tower.gguf": digests[name]})
        checkpoint.files = {name: digests[name]}
        whole, processor = _translated(checkpoint, name, model)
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


def _translated(checkpoint: Checkpoint, name: str, model: Architecture) -> tuple[Config, Config]:
    """Its keys as the configs of `transformers`. What it does not say is as the family's own processor has it."""
    assert checkpoint.gguf
    given = checkpoint.gguf.short_values
    keys = Config(name, {key.removeprefix("clip.").removeprefix("vision."): each for key, each in given.items()})
    kind = str(given.get("clip.vision.projector_type") or given.get("clip.projector_type"))
    if keys.get("projection_dim") != model.embedding.hidden_size:
        raise ModelError(f"{name} is for another model.")
    vision = {own: keys.get(key) for key, names in _SIZES.items() for own in names if keys.get(key)}
    side, merge = keys.count("image_size"), keys.count("projector.scale_factor", 4)
    whole: dict[str, Any] = {"model_type": _PROJECTORS.get(kind, kind), "vision_config": vision, "scale_factor": merge}
    whole["mm_tokens_per_image"] = (side // keys.count("patch_size") // merge) ** 2
    if len(model.input_weights()) == 1:  # of Gemma 4, the models without an embedding for each layer
        whole["text_config"] = {"use_bidirectional_attention": "vision"}
    size = {"longest_edge": keys.count("preproc_image_size", 4 * side), "shortest_edge": 256**2}
    processor = {key: keys.get(key) for key in ("image_mean", "image_std")}
    processor |= {"size": size, "max_image_size": {"longest_edge": side}, "max_pixels": 4096**2}
    return Config(name, whole), Config(name, processor)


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
