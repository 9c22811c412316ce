"""Llama and the families that differ from it only in settings: SmolLM, Mistral, Ministral and Qwen."""

from typing import Any

from roundhouse.models.common.decoder import Decoder, DecoderConfig
from roundhouse.models.common.layers import PreNormLayer
from roundhouse.models.common.rope_config import read_rope, rope_settings
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

_MISTRAL = {"max_position_embeddings": 131_072, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32_768, "sliding_window": 4096}
FAMILIES: dict[str, dict[str, Any]] = {  # what each assumes where its config is silent
    "llama": {"max_position_embeddings": 2048},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": {"max_position_embeddings": 262_144, "head_dim": 128, "rms_norm_eps": 1e-5},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_vl_text": {"max_position_embeddings": 128_000, "head_dim": 128, "rope_theta": 500_000},
    "smollm3": {"max_position_embeddings": 32_768, "rope_theta": 2_000_000, "tie_word_embeddings": True},
}


def read(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**FAMILIES[kind := config.get("model_type")])
    config.only("auto_map", {})
    if kind == "ministral3" and not rope_settings(config).values:
        raise config.wrong("rope_parameters", "given")
    sizes, bias = DecoderConfig(config), config.flag("attention_bias")
    rope = read_rope(config, sizes.head_dim, config.count("max_position_embeddings"), 10_000)
    rotated = _rotated_layers(config, sizes.num_layers)

    def layer(index: int, window: int | None) -> PreNormLayer:
        attention = sizes.attention(
            index,
            rope if rotated[index] else None,
            window,
            qkv_bias=bias or kind == "qwen2",
            out_bias=bias,
            head_norms=kind.startswith("qwen3"),
        )
        return sizes.layer(index, attention, sizes.mlp(index, bias=config.flag("mlp_bias")))

    return Decoder(sizes, [layer(*each) for each in enumerate(_windows(sizes, rotated))], [rope], checkpoint)


def _rotated_layers(config: Config, count: int) -> list[bool]:
    if config.get("model_type") != "smollm3":
        config.only("no_rope_layers")
        return [True] * count
    interval = config.count("no_rope_layer_interval", 4)
    flags = config.get("no_rope_layers", [(index + 1) % interval for index in range(count)])
    if not isinstance(flags, list) or len(flags) < count:
        raise config.wrong("no_rope_layers", f"a list of {count} flags")
    return [bool(flag) for flag in flags[:count]]  # despite the key's name, 1 means that the layer rotates


def _windows(sizes: DecoderConfig, rotated: list[bool]) -> list[int | None]:
    """Each layer's sliding window. Every family says in its own way which layers have one."""
    config, kind = sizes.config, sizes.config.get("model_type")
    if kind == "llama":
        config.only("sliding_window")
    enabled = config.get("sliding_window") and (not kind.startswith("qwen") or config.flag("use_sliding_window"))
    window = config.count("sliding_window") if enabled else None
    if kind == "smollm3":
        return sizes.windows(lambda index: config.flag("use_sliding_window") and not rotated[index], window)
    first = config.count("max_window_layers", 28, least=0) if kind.startswith("qwen") else 0
    return sizes.windows(lambda index: index >= first, window)
