"""The rotary position embedding that a config asks for."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import ModelError
from roundhouse.runtime.rope import Rope
from roundhouse.weights.json_config import Config

# What `transformers` passes over in a rope's settings: other types' keys, and other engines'.
_WITHOUT_EFFECT = (
    *("factor", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    *("finetuned", "truncate", "attn_factor", "extrapolation_factor", "max_position_embeddings"),
)
_SECTIONS = {
    **{kind: [24, 20, 20] for kind in ("qwen3_vl_text", "qwen3_vl_moe_text")},
    **{kind: [11, 11, 10] for kind in ("qwen3_5_text", "qwen3_5_moe_text")},
}


def read_rope(config: Config, head_dim: int, context: int, default_theta: float, *, partial: bool = False) -> Rope:
    """Read `rope_parameters`, or the older `rope_theta` and `rope_scaling`. Some families turn a `partial` head."""
    settings, model = rope_settings(config), config.get("model_type", "")
    kind = settings.get("rope_type", settings.get("type", "default"))
    theta = settings.number("rope_theta", config.number("rope_theta", default_theta))
    for each in () if partial or kind == "proportional" else (config, settings):
        each.only("partial_rotary_factor", 1)
    share = settings.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    rotary_dim = head_dim if kind == "proportional" else int(head_dim * share)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ModelError(f"{config.name}: partial_rotary_factor must leave an even number of a head's values.")
    trained = config.count(
        "original_max_position_embeddings", settings.count("original_max_position_embeddings", context)
    )
    frequencies = theta ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
    turns = trained * frequencies / (2 * math.pi)  # full rotations within the context it was first trained on
    magnitude, short, long = 1.0, None, np.zeros(0)
    match kind:
        case "default":
            pass
        case "dynamic":
            settings.number("factor")  # takes effect only past max_position_embeddings, where the context ends
        case "linear":
            frequencies /= settings.number("factor")
        case "proportional":
            frequencies[int(share * head_dim // 2) :] = 0
            frequencies /= settings.number("factor", 1)
        case "llama3":
            low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
            kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
            frequencies *= kept + (1 - kept) / settings.number("factor")
        case "longrope" | "su" | "yarn" if model == "phi3":
            factor = max(1, settings.number("factor", context / trained))
            magnitude = settings.number("attention_factor", math.sqrt(1 + math.log(factor) / math.log(max(2, trained))))
            short, long = trained, frequencies / _factors(settings, "long_factor", rotary_dim // 2)
            frequencies /= _factors(settings, "short_factor", rotary_dim // 2)
        case "yarn":
            factor = settings.number("factor", context / trained)
            stretched = _yarn_ramp(settings, rotary_dim, theta, trained)
            frequencies *= 1 - stretched + stretched / factor
            magnitude = settings.number("attention_factor", _yarn_magnitude(settings, factor))
            context = max(context, int(trained * factor))
        case _:
            known = "linear, dynamic, proportional, llama3, yarn and Phi's longrope"
            raise ModelError(f"{settings.name} has the type {kind!r}; Roundhouse implements {known}.")
    if settings.get("divisors"):  # which is how a GGUF file has the types llama3 and proportional
        frequencies /= _factors(settings, "divisors", rotary_dim // 2)
    scales_queries = model == "ministral3" and settings.get("llama_4_scaling_beta")
    axes = _axes(settings, _SECTIONS[model], rotary_dim // 2) if model in _SECTIONS else ()
    settings.refuse_unread([*_WITHOUT_EFFECT, *["mrope_section", "mrope_interleaved"] * (partial or bool(axes))])
    rope = Rope(
        tuple(frequencies.tolist()), magnitude, context, head_dim, short or context, tuple(long.tolist()), axes=axes
    )
    return replace(rope, growth=(settings.number("llama_4_scaling_beta"), trained)) if scales_queries else rope


def _axes(settings: Config, usual: list[int], count: int) -> tuple[int, ...]:
    """Time, height and width take turns, until the last two have had their shares."""
    sections = settings.counts("mrope_section", 3, least=0) if settings.get("mrope_section") else usual
    return tuple(index % 3 if index < 3 * sections[index % 3] else 0 for index in range(count))


def rope_settings(config: Config) -> Config:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rope_of(config: Config, layer_type: str, head_dim: int, usual: Mapping[str, Any]) -> Rope:
    """In a family whose `rope_parameters` are listed by the type of layer."""
    settings = {"rope_parameters": config.section("rope_parameters").get(layer_type, usual)}
    context = config.count("max_position_embeddings")
    return read_rope(Config(f"{config.name}: {layer_type}", settings), head_dim, context, usual["rope_theta"])


def _factors(settings: Config, key: str, count: int) -> list[float]:
    values = settings.get(key)
    if not isinstance(values, list) or len(values) != count:
        raise settings.wrong(key, f"a list of {count} numbers")
    return [Config(settings.name, {key: value}).number(key) for value in values]


def _yarn_ramp(settings: Config, rotary_dim: int, theta: float, trained: int) -> NDArray[np.float64]:
    """How far each frequency is interpolated: not at all if it turns often, wholly if it turns seldom."""

    def index_with(turns: float) -> float:
        return rotary_dim * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(theta))

    first, last = index_with(settings.number("beta_fast", 32)), index_with(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    return np.clip((np.arange(rotary_dim // 2) - first) / ((last - first) or 0.001), 0, 1)


def _yarn_magnitude(settings: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if all([settings.get("mscale"), settings.get("mscale_all_dim")]):
        return (1 + growth * settings.number("mscale")) / (1 + growth * settings.number("mscale_all_dim"))
    return 1 + growth
