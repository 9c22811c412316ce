"""Gemma 2 and 3."""

import math
from dataclasses import replace

from roundhouse.models.common.decoder import Decoder, DecoderConfig
from roundhouse.models.common.layers import SandwichLayer
from roundhouse.models.common.rope_config import read_rope
from roundhouse.runtime.rope import Rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

# The official configs of the larger models leave these out.
_USUAL = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True}
_TWO = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30, "max_position_embeddings": 8192}
_THREE = {"vocab_size": 262_208, "max_position_embeddings": 131_072}


class Gemma(Decoder):
    outgrows_half = True


def read(config: Config, checkpoint: Checkpoint) -> Decoder:
    config.only("auto_map", {})
    config.only("hidden_activation", "gelu_pytorch_tanh")
    two = config.get("model_type") == "gemma2"
    config = config.with_defaults(**_USUAL, **_TWO if two else _THREE)
    soft_cap = config.optional_number("attn_logit_softcapping") if two else None
    handled = ["hidden_act", "final_logit_softcapping", *["attn_logit_softcapping"] * two]  # it never reads the first
    sizes, bias = DecoderConfig(config.changed(**dict.fromkeys(handled))), config.flag("attention_bias")
    local, full = _ropes(config, sizes.head_dim, two)
    pattern = 2 if two else config.count("sliding_window_pattern", 6)
    settings = {"divisor": config.number("query_pre_attn_scalar", 256), "soft_cap": soft_cap}

    def layer(index: int, window: int | None) -> SandwichLayer:
        rope = local if window else full
        return SandwichLayer(
            mixer_norm=sizes.norm(index, "input_layernorm"),
            mixer=sizes.attention(index, rope, window, qkv_bias=bias, out_bias=bias, head_norms=not two, **settings),
            mixer_output_norm=sizes.norm(index, "post_attention_layernorm"),
            mlp_norm=sizes.norm(index, "pre_feedforward_layernorm"),
            mlp=replace(sizes.mlp(index), activation="gelu_tanh"),
            mlp_output_norm=sizes.norm(index, "post_feedforward_layernorm"),
        )

    windows = sizes.windows(lambda index: (index + 1) % pattern, config.count("sliding_window", 4096))
    layers, scale = [layer(*each) for each in enumerate(windows)], math.sqrt(sizes.hidden_size)
    final_cap = config.optional_number("final_logit_softcapping")
    model = Gemma(sizes, layers, [full, local], checkpoint, embedding_scale=scale, soft_cap=final_cap)
    model.add_one_to_norms(checkpoint)
    model.has_triton_kernels = not soft_cap
    return model


def _ropes(config: Config, head_dim: int, two: bool) -> tuple[Rope, Rope]:
    """For the layers with a window, and for those without."""
    context = config.count("max_position_embeddings")
    if two:
        return (read_rope(config, head_dim, context, 10_000),) * 2
    by_layer = config.section("rope_parameters")
    local = {"rope_parameters": by_layer.get("sliding_attention"), "rope_theta": config.get("rope_local_base_freq")}
    full = config.changed(rope_parameters=by_layer.get("full_attention"))
    by_layer.refuse_unread()
    return read_rope(Config(config.name, local), head_dim, context, 10_000), read_rope(full, head_dim, context, 1e6)
