"""LFM2, dense or with experts, and LFM3. Most of their mixers are short, gated convolutions; the rest attend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from roundhouse.models.common.decoder import Decoder, DecoderConfig, read_convolution
from roundhouse.models.common.layers import Mixer, Mlp, PreNormLayer, SandwichLayer, SelfAttention
from roundhouse.models.common.rope_config import read_rope, read_rope_of
from roundhouse.runtime.cache import RecurrentState
from roundhouse.runtime.ops import Convolution, Ops, T
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.memory_map import round_up
from roundhouse.weights.parameters import Linear, Vector, Weight

FAMILIES = ("lfm2", "lfm2_moe", "lfm3")
_ROPES: dict[str, dict[str, Any]] = {  # LFM3's
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_theta": 10_000},
}


@dataclass(frozen=True)
class ShortConvolution:
    inputs: Linear
    convolution: Convolution
    out: Linear

    @property
    def cache(self) -> RecurrentState:
        return RecurrentState(self.convolution.state)

    def weights(self) -> Sequence[Weight]:
        return [self.inputs, self.convolution.kernel, self.out]

    def forward(self, ops: Ops[T], x: T) -> T:
        before, after, x = ops.split(ops.linear(x, self.inputs)[0], [self.out.inputs] * 3)
        return ops.linear(ops.multiply(after, ops.convolve(ops.multiply(before, x), self.convolution)), self.out)[0]


@dataclass(frozen=True)
class GatedAttention(SelfAttention):
    """A fourth projection gates each head's result."""

    def forward(self, ops: Ops[T], x: T) -> T:
        query, key, value, gate = ops.linear(x, self.qkv)
        return ops.linear(ops.multiply(self.attend(ops, query, key, value), ops.activate(gate, "sigmoid")), self.out)[0]


class Lfm(Decoder):
    spellings: ClassVar = {
        r"attn\.gate_proj": "attn.g_proj",
        r"attn\.out_proj": "attn.o_proj",
        r"\.([qk])_layernorm": r".\1_norm",
        r"\.embedding_norm": ".norm",
        **{rf"\.w{number}\.": f".{name}_proj." for number, name in enumerate(["gate", "down", "up"], 1)},
    }


def read(config: Config, checkpoint: Checkpoint) -> Decoder:
    three, tied = (
        config.get("model_type") == "lfm3",
        config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
    )
    config.only("attention_bias", False)
    config = config.changed(rms_norm_eps=config.number("norm_eps", 1e-5), tie_word_embeddings=tied)
    sizes = DecoderConfig(config := config.with_defaults(max_position_embeddings=128_000))
    attending = config.counts("full_attn_idxs", least=0) if config.get("full_attn_idxs") else range(sizes.num_layers)
    usual = ["full_attention" if index in attending else "conv" for index in range(sizes.num_layers)]
    types = sizes.layer_types(usual, "conv", "full_attention", *["sliding_attention"] * three)
    if three:
        ropes = {kind: read_rope_of(config, kind, sizes.head_dim, each) for kind, each in _ROPES.items()}
    else:
        ropes = {"full_attention": read_rope(config, sizes.head_dim, config.count("max_position_embeddings"), 1e6)}

    def mixer(index: int, kind: str) -> Mixer:
        if kind == "conv":
            return _convolution(sizes, checkpoint, index, config.count("conv_L_cache", 7 if three else 3, least=2))
        window = config.count("sliding_window", 256) if kind == "sliding_attention" else None
        plain = sizes.attention(index, ropes[kind], window, head_norms=True)
        if not (three and config.flag("use_attention_gate", True)):
            return plain
        parts = (*plain.qkv.parts, (f"model.layers.{index}.self_attn.g_proj", sizes.num_heads))
        return replace(GatedAttention(**vars(plain)), qkv=replace(plain.qkv, parts=parts))

    def layer(index: int, kind: str) -> PreNormLayer:
        parts = (
            sizes.norm(index, "operator_norm"),
            mixer(index, kind),
            sizes.norm(index, "ffn_norm"),
            _mlp(sizes, index),
        )
        if three and config.flag("use_sandwich_norm", True):
            return SandwichLayer(*parts, sizes.norm(index, "post_operator_norm"), sizes.norm(index, "post_ffn_norm"))
        return PreNormLayer(*parts)

    model = Lfm(sizes, [layer(*each) for each in enumerate(types)], list(ropes.values()), checkpoint)
    model.has_triton_kernels = False
    return model


def _convolution(sizes: DecoderConfig, checkpoint: Checkpoint, index: int, taps: int) -> ShortConvolution:
    prefix, size, bias = f"model.layers.{index}.conv", sizes.hidden_size, sizes.config.flag("conv_bias")
    return ShortConvolution(
        Linear(size, ((f"{prefix}.in_proj", 3 * size),), bias, keeps_6_bits=True),
        read_convolution(checkpoint, f"{prefix}.conv", [size], taps, bias=bias)[0],
        Linear(size, ((f"{prefix}.out_proj", size),), bias),
    )


def _mlp(sizes: DecoderConfig, index: int) -> Mlp:
    config, kind = sizes.config, sizes.config.get("model_type")
    if kind == "lfm2_moe" and index >= config.count("num_dense_layers", 2, least=0):
        bias = Vector(f"model.layers.{index}.feed_forward.expert_bias", config.count("num_experts"))
        size, normalized = config.count("moe_intermediate_size"), config.flag("norm_topk_prob", True)
        mixture = sizes.mixture(index, "feed_forward.gate", size, "feed_forward.experts")
        biased = bias if config.flag("use_expert_bias", True) else None
        routing = replace(mixture.routing, normalized=normalized, sigmoid=True, bias=biased)
        return replace(mixture, routing=routing, scale=config.number("routed_scaling_factor", 1))
    size = config.count("block_ff_dim" if kind == "lfm2" and config.get("block_ff_dim") else "intermediate_size")
    if kind == "lfm2" and config.flag("block_auto_adjust_ff_dim", True):
        size = 2 * size // 3
        if factor := config.optional_number("block_ffn_dim_multiplier", 1):
            size = round_up(int(factor * size), config.count("block_multiple_of", 256))
    return sizes.mlp(index, "feed_forward", size)
