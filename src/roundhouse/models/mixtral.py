"""Llama's layer with experts for its MLP: Mixtral, OLMoE, and Qwen3 MoE, which is also Qwen3-VL's."""

from dataclasses import replace
from typing import Any, ClassVar

from roundhouse.models.common.decoder import Decoder, DecoderConfig
from roundhouse.models.common.layers import PreNormLayer
from roundhouse.models.common.rope_config import read_rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

FAMILIES: dict[str, dict[str, Any]] = {  # what each assumes where its config is silent
    "mixtral": {"max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    "qwen3_moe": {"max_position_embeddings": 32_768, "sliding_window": 4096},
    "qwen3_vl_moe_text": {"max_position_embeddings": 128_000, "rope_theta": 500_000},
    "olmoe": {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
}


class Mixtral(Decoder):
    spellings: ClassVar = {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }


def read(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**FAMILIES[kind := config.get("model_type")])
    sizes, bias = DecoderConfig(config), config.flag("attention_bias")
    rope = read_rope(config, sizes.head_dim, config.count("max_position_embeddings"), 10_000)
    slides = config.get("sliding_window") and (kind == "mixtral" or config.flag("use_sliding_window"))
    window = config.count("sliding_window") if slides else None
    size = config.count("moe_intermediate_size" if kind.startswith("qwen") else "intermediate_size")
    normalized = kind in ("mixtral", "qwen3_vl_moe_text") or config.flag("norm_topk_prob")

    def layer(index: int) -> PreNormLayer:
        attention = sizes.attention(index, rope, window, qkv_bias=bias, out_bias=bias, head_norms=kind != "mixtral")
        if kind == "olmoe" and attention.head_norms:  # whose norms span all heads
            (query, key), ((_, queries), (_, keys), _) = attention.head_norms, attention.qkv.parts
            attention = replace(attention, head_norms=(replace(query, size=queries), replace(key, size=keys)))
        sparse = sizes.is_sparse(index)
        mlp = sizes.mixture(index, "mlp.gate", size, normalized=normalized) if sparse else sizes.mlp(index)
        return sizes.layer(index, attention, mlp)

    return (Mixtral if kind == "mixtral" else Decoder)(
        sizes, list(map(layer, range(sizes.num_layers))), [rope], checkpoint
    )
