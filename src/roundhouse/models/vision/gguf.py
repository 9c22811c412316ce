"""A tower in a GGUF file: llama.cpp keeps it in a projector beside the model, and Ollama in the model's own file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from roundhouse.core.errors import ModelError
from roundhouse.core.formats.gguf_header import OLLAMA_TOWERS, gguf_names, projector_name, read_gguf
from roundhouse.runtime.architecture import Architecture
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

_PROJECTORS = {"idefics3": "idefics3", "gemma3": "gemma3", "qwen3vl_merger": "qwen3_vl", "gemma4v": "gemma4"}
_SIZES = {
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "block_count": ["num_hidden_layers", "depth"],
    "attention.head_count": ["num_attention_heads", "num_heads"],
    "attention.layer_norm_epsilon": ["layer_norm_eps", "rms_norm_eps"],
    **{each: [each] for each in ("image_size", "patch_size", "spatial_merge_size", "deepstack_visual_indexes")},
}


def gguf_tower(
    paths: Mapping[str, Path], digests: Mapping[str, str], model: Architecture
) -> tuple[Config, Config, Checkpoint] | None:
    """The model's config and its processor's, as `transformers` would have them, and the tensors."""
    if name := projector_name(paths):
        checkpoint = Checkpoint({"tower.gguf": paths[name]}, {"tower.gguf": digests[name]})
        checkpoint.files = {name: digests[name]}
        keys = _keys(checkpoint, name)
        if keys.get("projection_dim") != model.embedding.hidden_size:
            raise ModelError(f"{name} is for another model.")
        kind = str(keys.get("projector_type"))
        return *_configs(_PROJECTORS.get(kind, kind), keys, model), checkpoint
    if not (names := gguf_names(paths)) or not (header := read_gguf(paths[names[0]], names[0])).has_tower:
        return None
    checkpoint = Checkpoint(paths, digests)
    checkpoint.is_quantized_gguf = False  # Ollama leaves most of a tower in 16 bits, whatever the model has
    keys = _keys(checkpoint, header.name)
    if up := header.tensors.get("v.blk.0.mlp.linear_fc1.weight"):  # for Qwen's, no key says its size
        keys = keys.with_defaults(feed_forward_length=up.shape[0])
    return *_configs(OLLAMA_TOWERS.get(header.architecture, header.architecture), keys, model), checkpoint


def _keys(checkpoint: Checkpoint, name: str) -> Config:
    """Without their prefixes. A model's own file has the same keys for its language model, which are left out."""
    assert checkpoint.gguf
    given, own = checkpoint.gguf.short_values, checkpoint.gguf.architecture
    prefixes = ["clip.", "clip.vision.", f"{own}.mm.", f"{own}.vision."]
    return Config(
        name, {key.removeprefix(each): given[key] for each in prefixes for key in given if key.startswith(each)}
    )


def _configs(kind: str, keys: Config, model: Architecture) -> tuple[Config, Config]:
    """What the file does not say is as the family's own processor has it."""
    vision = {own: keys.get(key) for key, names in _SIZES.items() for own in names if keys.get(key)}
    side, merge = keys.count("image_size", 224), keys.count("projector.scale_factor", 4)
    whole: dict[str, Any] = {"model_type": kind, "vision_config": vision, "scale_factor": merge}
    whole["mm_tokens_per_image"] = keys.get("tokens_per_image") or (side // keys.count("patch_size") // merge) ** 2
    if len(model.input_weights()) == 1:  # of Gemma 4, the models without an embedding for each layer
        whole["text_config"] = {"use_bidirectional_attention": "vision"}
    processor = {key: keys.get(key) or None for key in ("image_mean", "image_std")}
    processor |= {"min_pixels": keys.get("shortest_edge") or 256**2, "max_pixels": keys.get("longest_edge") or 4096**2}
    processor["size"] = {"longest_edge": keys.count("preproc_image_size", 4 * side)}
    return Config(keys.name, whole), Config(keys.name, processor | {"max_image_size": {"longest_edge": side}})
