"""Llama and the families that differ from it only in settings: SmolLM, Mistral and Qwen."""

from dataclasses import dataclass

from roundhouse.models.common.decoder import Decoder, DecoderConfig, sliding_layers
from roundhouse.models.common.layers import PreNormLayer
from roundhouse.models.common.rope_config import read_rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config


@dataclass(frozen=True)
class Family:
    """A family's class name, and what it assumes where its config is silent."""

    class_name: str
    context: int
    theta: float = 10_000
    tied: bool = False
    head_dim: int | None = None


FAMILIES = {
    "llama": Family("LlamaForCausalLM", 2048),
    "mistral": Family("MistralForCausalLM", 131_072),
    "qwen2": Family("Qwen2ForCausalLM", 32_768),
    "qwen3": Family("Qwen3ForCausalLM", 32_768, head_dim=128),
    "smollm3": Family("SmolLM3ForCausalLM", 32_768, theta=2_000_000, tied=True),
}


def read(config: Config, checkpoint: Checkpoint) -> Decoder:
    kind = config.get("model_type")
    family = FAMILIES[kind]
    config.only("architectures", [family.class_name], ["LLaMAForCausalLM"])
    config.only("auto_map", {})
    sizes, bias = DecoderConfig(config, family.head_dim), config.flag("attention_bias")
    rope = read_rope(config, sizes.head_dim, config.count("max_position_embeddings", family.context), family.theta)
    rotated = _rotated_layers(config, sizes.num_layers)

    def layer(index: int, window: int | None) -> PreNormLayer:
        attention = sizes.attention(
            index,
            rope if rotated[index] else None,
            window,
            qkv_bias=bias or kind == "qwen2",
            out_bias=bias,
            head_norms=kind == "qwen3",
        )
        return sizes.layer(index, attention, sizes.mlp(index, bias=config.flag("mlp_bias")))

    layers = [layer(*each) for each in enumerate(_windows(config, rotated))]
    return Decoder(sizes, layers, [rope], checkpoint, tied=config.flag("tie_word_embeddings", family.tied))


def _rotated_layers(config: Config, count: int) -> list[bool]:
    if config.get("model_type") != "smollm3":
        config.only("no_rope_layers")
        return [True] * count
    interval = config.count("no_rope_layer_interval", 4)
    flags = config.get("no_rope_layers", [(index + 1) % interval for index in range(count)])
    if not isinstance(flags, list) or len(flags) < count:
        raise config.wrong("no_rope_layers", f"a list of {count} flags")
    return [bool(flag) for flag in flags[:count]]  # despite the key's name, 1 means that the layer rotates


def _windows(config: Config, rotated: list[bool]) -> list[int | None]:
    """Each layer's sliding window. Every family says in its own way which layers have one."""
    kind, count = config.get("model_type"), len(rotated)
    if kind == "llama":
        config.only("sliding_window")
    enabled = kind in ("mistral", "smollm3") or config.flag("use_sliding_window")
    unset = config.values.get("sliding_window", None if kind in ("llama", "smollm3") else 4096) is None
    window = config.count("sliding_window", 4096) if enabled and not unset else None
    if kind == "mistral":
        sliding = [True] * count
    elif kind == "smollm3":
        sliding = [config.flag("use_sliding_window") and not rotates for rotates in rotated]
    else:
        sliding = [index >= config.count("max_window_layers", 28, least=0) for index in range(count)]
    return sliding_layers(config, sliding, window)
