"""Granite, dense or with experts: Llama's layer with its embeddings, scores, residuals and logits scaled."""

from dataclasses import replace
from typing import ClassVar

from roundhouse.models.common.decoder import Decoder, DecoderConfig
from roundhouse.models.common.layers import GatedMlp, Mlp, PreNormLayer
from roundhouse.models.common.rope_config import read_rope, rope_settings
from roundhouse.runtime.rope import Rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Linear

FAMILIES = ("granite", "granitemoe", "granitemoeshared", "granitemoehybrid", "granite_swa", "granitemoe_swa")


class Granite(Decoder):
    spellings: ClassVar = {
        r"moe\.input_linear\.weight": "moe.experts.gate_up_proj",
        r"moe\.output_linear\.weight": "moe.experts.down_proj",
        r"\.router\.layer\.": ".router.",
    }


def read(config: Config, checkpoint: Checkpoint) -> Decoder:
    kind = config.get("model_type")
    config = config.with_defaults(tie_word_embeddings=kind == "granite_swa")
    sizes, bias, has_sinks = DecoderConfig(config), config.flag("attention_bias"), kind.endswith("_swa")
    if has_sinks:
        windows = sizes.windows(lambda index: index % 4, config.count("sliding_window", 128))
    else:  # Granite 4's dense models have the hybrids' type, with no Mamba layer
        usual = ["mamba" if kind == "granitemoehybrid" else "attention"] * sizes.num_layers
        windows = [None for _ in sizes.layer_types(usual, "attention", "full_attention")]
    rope = read_rope(config, sizes.head_dim, config.count("max_position_embeddings", 2048), 10_000)
    ropes, divisor = _ropes(sizes, rope), config.number("attention_multiplier", 1) ** -2

    def layer(index: int, window: int | None) -> PreNormLayer:
        sinks = sizes.sinks(index) if has_sinks else None
        attention = sizes.attention(
            index, ropes[index], window, qkv_bias=bias, out_bias=bias, divisor=divisor, sinks=sinks
        )
        made = sizes.layer(index, attention, _mlp(sizes, index, joined=not checkpoint.gguf))
        return replace(made, residual_scale=config.number("residual_multiplier", 1))

    layers, scale = [layer(*each) for each in enumerate(windows)], config.number("embedding_multiplier", 1)
    head = 1 / config.number("logits_scaling", 1)
    model = Granite(sizes, layers, [rope, *filter(None, ropes)], checkpoint, embedding_scale=scale, scale=head)
    model.has_triton_kernels &= not has_sinks
    return model


def _ropes(sizes: DecoderConfig, usual: Rope) -> list[Rope | None]:
    """Each layer's."""
    config = sizes.config
    if config.get("model_type") == "granitemoehybrid" and config.get("position_embedding_type") != "rope":
        return [None] * sizes.num_layers
    if (thetas := config.get("layer_rope_theta")) is None:
        return [usual] * sizes.num_layers
    if not isinstance(thetas, list) or len(thetas) != sizes.num_layers:
        raise config.wrong("layer_rope_theta", f"a list of {sizes.num_layers} numbers")

    def with_theta(theta: object) -> Rope:
        changed = config.changed(rope_scaling={**rope_settings(config).values, "rope_theta": theta})
        return read_rope(changed, sizes.head_dim, usual.context, 10_000)

    return [with_theta(theta) if theta else None for theta in thetas]


def _mlp(sizes: DecoderConfig, index: int, *, joined: bool) -> Mlp:
    config, prefix, shared = sizes.config, f"model.layers.{index}.shared_mlp", None
    if "moe" not in config.get("model_type"):
        return sizes.mlp(index, bias=config.flag("mlp_bias"))
    if size := config.count("shared_intermediate_size", 0, least=0):
        gate_up = Linear(sizes.hidden_size, ((f"{prefix}.input_linear", 2 * size),))
        shared = GatedMlp(gate_up, Linear(size, ((f"{prefix}.output_linear", sizes.hidden_size),)))
        shared = shared if joined else sizes.mlp(index, "shared_mlp", size)
    if shared and not config.get("num_local_experts"):
        return shared
    mixture = sizes.mixture(index, "block_sparse_moe.router", 0, "block_sparse_moe.experts")
    return replace(mixture, shared=shared)
