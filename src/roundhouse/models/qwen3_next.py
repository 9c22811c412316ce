"""Qwen3-Next and Qwen3.5, dense or with experts. Most of their mixers are gated delta nets; the rest attend."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from roundhouse.models.common.decoder import Decoder, DecoderConfig, read_convolution
from roundhouse.models.common.layers import Mixer, Mlp, SelfAttention
from roundhouse.models.common.rope_config import read_rope
from roundhouse.runtime.cache import RecurrentState
from roundhouse.runtime.ops import Convolution, DeltaRule, Ops, T
from roundhouse.runtime.rope import Rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Linear, Norm, Vector, Weight

FAMILIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")


@dataclass(frozen=True)
class GatedAttention(SelfAttention):
    """Each head's query is followed by a gate for its result."""

    def forward(self, ops: Ops[T], x: T) -> T:
        both, key, value = ops.linear(x, self.qkv)
        query, gate = ops.split_heads(both, [self.cache.head_dim] * 2)
        return ops.linear(ops.multiply(self.attend(ops, query, key, value), ops.activate(gate, "sigmoid")), self.out)[0]


@dataclass(frozen=True)
class GatedDeltaNet:
    inputs: Linear
    convolutions: Sequence[Convolution]  # of the queries, keys and values
    rule: DeltaRule
    norm: Norm
    out: Linear

    @property
    def cache(self) -> RecurrentState:
        return RecurrentState(ChainMap(self.rule.state, *(each.state for each in self.convolutions)))

    def weights(self) -> Sequence[Weight]:
        return [self.inputs, *(each.kernel for each in self.convolutions), self.rule.settings, self.norm, self.out]

    def forward(self, ops: Ops[T], x: T) -> T:
        projected, rule = ops.linear(x, self.inputs), self.rule
        if len(projected) == 2:  # Qwen3-Next keeps all that is for one key head together
            group = rule.value_heads // rule.key_heads
            *qkv, gate = ops.split_heads(projected[0], [rule.key_dim] * 2 + [group * rule.value_dim] * 2)
            rate, time_step = ops.split_heads(projected[1], [group] * 2)
        else:
            joined, gate, rate, time_step = projected
            qkv = list(ops.split(joined, [each.width for each in self.convolutions]))
        convolved = list(map(ops.convolve, qkv, self.convolutions))
        query, key, value = (ops.activate(each, "silu") for each in convolved)
        recalled = ops.rms_norm(ops.delta_rule(rule, query, key, value, rate, time_step), self.norm)
        return ops.linear(ops.swiglu(gate, recalled), self.out)[0]


def read(config: Config, checkpoint: Checkpoint) -> Decoder:
    config.only("attn_output_gate", True)
    config = config.with_defaults(head_dim=256, partial_rotary_factor=0.25)
    sizes, interval = DecoderConfig(config), config.count("full_attention_interval", 4)
    rope = read_rope(config, sizes.head_dim, config.count("max_position_embeddings", 32_768), 10_000, partial=True)
    known = ("full_attention", "linear_attention")
    types = sizes.layer_types([known[bool((index + 1) % interval)] for index in range(sizes.num_layers)], *known)

    def mixer(index: int) -> Mixer:
        return _attention(sizes, index, rope) if types[index] == known[0] else _delta_net(sizes, checkpoint, index)

    layers = [sizes.layer(index, mixer(index), _mlp(sizes, index)) for index in range(sizes.num_layers)]
    model = Decoder(sizes, layers, [rope], checkpoint)
    model.add_one_to_norms(checkpoint, but=("linear_attn.norm",))
    model.has_triton_kernels = False
    return model


def _attention(sizes: DecoderConfig, index: int, rope: Rope) -> GatedAttention:
    bias = sizes.config.flag("attention_bias")
    plain = sizes.attention(index, rope, None, qkv_bias=bias, out_bias=bias, head_norms=True)
    (name, queries), *others = plain.qkv.parts
    return replace(GatedAttention(**vars(plain)), qkv=replace(plain.qkv, parts=((name, 2 * queries), *others)))


def _delta_net(sizes: DecoderConfig, checkpoint: Checkpoint, index: int) -> GatedDeltaNet:
    config, prefix = sizes.config, f"model.layers.{index}.linear_attn"
    key_heads, heads = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    key_dim, value_dim = config.count("linear_key_head_dim", 128), config.count("linear_value_head_dim", 128)
    if heads % key_heads:
        raise config.wrong("linear_num_value_heads", "a multiple of linear_num_key_heads")
    widths, settings = [key_heads * key_dim] * 2 + [values := heads * value_dim], Vector(f"{prefix}.rule", 2 * heads)
    sources = {f"{prefix}.{name}": (heads,) for name in ("A_log", "dt_bias")}
    checkpoint.derive(settings.name, (2 * heads,), sources, lambda log, bias: np.concatenate([np.exp(log), bias]))
    parts = {"qkv": sum(widths), "z": values, "b": heads, "a": heads}
    if config.get("model_type") == "qwen3_next":
        parts = {"qkvz": sum(widths) + values, "ba": 2 * heads}
    named = tuple((f"{prefix}.in_proj_{name}", outputs) for name, outputs in parts.items())
    return GatedDeltaNet(
        Linear(sizes.hidden_size, named, keeps_6_bits=True),
        read_convolution(checkpoint, f"{prefix}.conv1d", widths, config.count("linear_conv_kernel_dim", 4, least=2)),
        DeltaRule(settings, key_heads, key_dim, heads, value_dim),
        sizes.norm(index, "linear_attn.norm", value_dim),
        Linear(values, ((f"{prefix}.out_proj", sizes.hidden_size),)),
    )


def _mlp(sizes: DecoderConfig, index: int) -> Mlp:
    config, kind = sizes.config, sizes.config.get("model_type")
    if kind == "qwen3_5_text" or (kind == "qwen3_next" and not (config.get("num_experts") and sizes.is_sparse(index))):
        return sizes.mlp(index)
    normalized = kind != "qwen3_next" or config.flag("norm_topk_prob", True)
    mixture = sizes.mixture(index, "mlp.gate", config.count("moe_intermediate_size"), normalized=normalized)
    router = replace(mixture.router, parts=(*mixture.router.parts, (f"model.layers.{index}.mlp.shared_expert_gate", 1)))
    shared = sizes.mlp(index, "mlp.shared_expert", config.count("shared_expert_intermediate_size"))
    return replace(mixture, router=router, shared=shared)
