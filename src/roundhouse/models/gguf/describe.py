"""The keys and tensors that a GGUF file would have for a model that was read from safetensors."""

import math
import re
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from roundhouse.core.errors import ModelError
from roundhouse.models.common.layers import GatedMlp, MixtureOfExperts, PreNormLayer, SelfAttention
from roundhouse.models.common.rope_config import rope_settings
from roundhouse.models.gguf.config import GRANITE_SCALES
from roundhouse.models.gguf.names import names_of
from roundhouse.runtime.architecture import Architecture, Floats
from roundhouse.runtime.rope import Rope
from roundhouse.weights.json_config import Config

ARCHITECTURES = {  # by `model_type`
    **dict.fromkeys(["llama", "mistral", "mixtral"], "llama"),
    **{each: each for each in ("smollm3", "qwen2", "qwen3", "olmoe", "phi3", "gemma2", "granite", "granitemoe")},
    **dict.fromkeys(["gemma3", "gemma3_text"], "gemma3"),
    "qwen3_moe": "qwen3moe",
}
OTHER_WAY = "Export it to a folder, and give that to llama.cpp's converter."


@dataclass(frozen=True)
class Description:
    values: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    tables: dict[str, Floats]  # further tensors, which follow from the config


def describe(model: Architecture, config: Config) -> Description:
    if not (architecture := ARCHITECTURES.get(kind := str(config.get("model_type", "rwkv")))):
        raise ModelError(f"Roundhouse cannot write a model of the type {kind} as GGUF. {OTHER_WAY}")
    config, layer = config.section("text_config") if config.get("text_config") else config, model.layers[-1]
    assert isinstance(layer, PreNormLayer) and isinstance(layer.mixer, SelfAttention) and model.head.norm
    attention, mlp = layer.mixer.attention, layer.mlp.experts if isinstance(layer.mlp, MixtureOfExperts) else layer.mlp
    assert isinstance(mlp, GatedMlp)
    mixers = [
        each.mixer for each in model.layers if isinstance(each, PreNormLayer) and isinstance(each.mixer, SelfAttention)
    ]
    windows, size = [each.attention.cache.window for each in mixers], attention.cache.head_dim
    rope = next(each.rope for each in sorted(mixers, key=lambda each: bool(each.attention.cache.window)) if each.rope)
    keys, tables = _rope(rope, config, architecture)
    keys |= {
        "context_length": model.context,
        "embedding_length": model.embedding.hidden_size,
        "block_count": len(model.layers),
        "vocab_size": model.embedding.num_embeddings,
        "feed_forward_length": mlp.down.inputs,
        "attention.head_count": attention.num_heads,
        "attention.head_count_kv": attention.cache.num_kv_heads,
        **dict.fromkeys(["attention.key_length", "attention.value_length"], size),
        "attention.layer_norm_rms_epsilon": float(model.head.norm.epsilon),
        "attention.sliding_window": max(filter(None, windows), default=0 if architecture == "phi3" else None),
        "attn_logit_softcapping": attention.soft_cap,
        "final_logit_softcapping": model.head.soft_cap,
    }
    if isinstance(layer.mlp, MixtureOfExperts):
        keys |= {"expert_count": model.experts[0], "expert_used_count": model.experts[1]}
        if architecture == "qwen3moe":
            keys["expert_feed_forward_length"] = mlp.down.inputs
            keys["feed_forward_length"] = config.count("intermediate_size", mlp.down.inputs)
    if architecture == "smollm3":
        keys["attention.rope_pattern"] = [bool(each.rope) for each in mixers]
    if architecture == "gemma3" and windows[0] and (local := mixers[0].rope):
        keys["rope.freq_base_swa"] = _theta(local)
    if architecture.startswith("granite"):
        keys |= {key: config.number(name, 1) for key, name in GRANITE_SCALES.items()}
    values = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return Description({"general.architecture": architecture} | values, _shapes(model, architecture), tables)


def _rope(rope: Rope, config: Config, architecture: str) -> tuple[dict[str, Any], dict[str, Floats]]:
    settings = rope_settings(config)
    settings = settings.section("full_attention") if settings.get("full_attention") else settings
    kind, count = settings.get("rope_type", settings.get("type")), len(rope.frequencies)
    theta = settings.get("rope_theta") or config.get("rope_theta") or _theta(rope)
    trained = config.get("original_max_position_embeddings") or settings.get("original_max_position_embeddings")
    keys, tables = {"rope.freq_base": float(theta), "rope.dimension_count": 2 * count}, {}
    plain = float(theta) ** -(np.arange(count) / count)
    if kind == "llama3":
        tables = {"rope_freqs.weight": plain / rope.frequencies}
    elif architecture == "phi3":
        keys["rope.scaling.original_context_length"] = trained or rope.context
        for each in ("long", "short") if settings.get("long_factor") else ():
            tables[f"rope_factors_{each}.weight"] = np.array(settings.get(f"{each}_factor"))
            keys["rope.scaling.attn_factor"] = float(rope.magnitude)
    elif kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": settings.number("factor")}
        keys["rope.scaling.original_context_length"] = trained
    return keys, {name: each.astype(np.float32) for name, each in tables.items()}


def _theta(rope: Rope) -> float:
    """Of one that is not scaled, or all by one factor."""
    return float(round((rope.frequencies[0] / rope.frequencies[1]) ** len(rope.frequencies), 3))


def _shapes(model: Architecture, architecture: str) -> dict[str, tuple[int, ...]]:
    inner, outer = (
        {own: name for name, own in reversed(names_of(architecture, in_layer=each).items())} for each in (True, False)
    )
    shapes = {}
    for own, shape in (tensor for weight in model.weights() for tensor in weight.tensors()):
        match = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.*)\.(weight|bias)", own)
        stem, stacked = re.subn(r"experts\.\d+", "experts.{}", match[2] if match else own)
        if not (match and (name := (inner if match[1] else outer).get(stem))):
            raise ModelError(f"Roundhouse cannot write the tensor {own} as GGUF. {OTHER_WAY}")
        shapes[f"blk.{match[1]}." * bool(match[1]) + f"{name}.{match[3]}"] = (*[model.experts[0]] * stacked, *shape)
    return shapes


def computes_alike(one: Architecture, other: Architecture) -> bool:
    """Given the same weights. A file has its numbers in float32, and GGUF lacks keys for some settings."""
    parts: list[Any] = [(model.embedding, *model.layers, model.head) for model in (one, other)]
    return _are_close(*(list(map(astuple, each)) for each in parts))


def _are_close(one: Any, other: Any) -> bool:
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_are_close, one, other))
    numbers = isinstance(one, int | float) and isinstance(other, int | float)
    return math.isclose(one, other, rel_tol=1e-5) if numbers else bool(one == other)
