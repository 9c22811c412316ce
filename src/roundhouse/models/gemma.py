"""Gemma 3. Of a checkpoint that can also see, this is the language model alone."""

import math
import re
from dataclasses import replace

from roundhouse.models.decoder import Decoder, Layer, Sizes, sliding_layers
from roundhouse.models.rope import read_rope
from roundhouse.runtime.rope import Rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Norm

# The official configs of the larger models leave these out.
_USUAL = {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4}


class Gemma(Decoder):
    outgrows_half = True

    @staticmethod
    def plain_name(name: str) -> str:
        """Each version of `transformers` saves the language model under a prefix of its own."""
        return name.replace("language_model.", "", 1)


def read(config: Config, checkpoint: Checkpoint) -> Decoder:
    config.only("architectures", ["Gemma3ForCausalLM"], ["Gemma3ForConditionalGeneration"])
    config.only("auto_map", {})
    config.only("quantization_config")
    text = Config(config.name, config.get("text_config", {}) if config.get("model_type") == "gemma3" else config.values)
    config = Config(config.name, {**_USUAL, **text.values, "hidden_act": None})  # which Gemma does not read
    checkpoint.forget([name for name in checkpoint if re.match(r"(model\.)?(vision_tower|multi_modal_proj)", name)])
    config.only("hidden_activation", "gelu_pytorch_tanh")
    sizes, bias = Sizes(config, head_dim=256), config.flag("attention_bias")
    local, full = _ropes(config, sizes.head_dim)
    pattern = config.count("sliding_window_pattern", 6)
    usual = [bool((index + 1) % pattern) for index in range(sizes.layers)]

    def layer(index: int, window: int | None) -> Layer:
        plain, prefix = (
            sizes.layer(index, local if window else full, window, (bias, bias, False)),
            f"model.layers.{index}",
        )
        return replace(
            plain,
            attention=replace(plain.attention, divisor=config.number("query_pre_attn_scalar", 256)),
            mlp_norm=sizes.norm(f"{prefix}.pre_feedforward_layernorm"),
            head_norms=sizes.head_norms(index),
            result_norms=(plain.mlp_norm, sizes.norm(f"{prefix}.post_feedforward_layernorm")),
            gelu=True,
        )

    layers = [layer(*each) for each in enumerate(sliding_layers(config, usual, config.count("sliding_window", 4096)))]
    model = Gemma(
        sizes, layers, full, checkpoint, config.flag("tie_word_embeddings", True), math.sqrt(sizes.hidden_size)
    )
    for weight in (each for slot in range(model.slots) for each in model.weights(slot)):
        if isinstance(weight, Norm) and (name := f"{weight.name}.weight") in checkpoint:
            _add_one(checkpoint, name)  # its norms are stored as differences from 1
    return model


def _add_one(checkpoint: Checkpoint, name: str) -> None:
    shape, stored = checkpoint.shape(name), checkpoint.take(name)
    checkpoint.define(name, shape, lambda: stored() + 1)


def _ropes(config: Config, width: int) -> tuple[Rope, Rope]:
    """For the layers with a window, and for those without."""
    by_layer = Config(f"{config.name}: rope_parameters", config.get("rope_parameters", {}))
    local = {"rope_parameters": by_layer.get("sliding_attention"), "rope_theta": config.get("rope_local_base_freq")}
    full = {**config.values, "rope_parameters": by_layer.get("full_attention")}
    by_layer.refuse_unread()
    context = config.count("max_position_embeddings", 131_072)
    return (
        read_rope(Config(config.name, local), width, context, 10_000),
        read_rope(Config(config.name, full), width, context, 1_000_000),
    )
