"""Gemma 4. Its last layers may reuse earlier ones' keys and values, and each may have an embedding of its own.

After the hidden states, layers hand on those embeddings, and the keys and values that will be reused.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from roundhouse.models.common.decoder import Decoder, DecoderConfig
from roundhouse.models.common.layers import MixtureOfExperts
from roundhouse.models.common.rope_config import read_rope_of
from roundhouse.runtime.cache import KVCache
from roundhouse.runtime.ops import Ops, T
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config
from roundhouse.weights.parameters import Embedding, Linear, Norm, Vector, Weight

_USUAL = {"head_dim": 256, "tie_word_embeddings": True, "max_position_embeddings": 131_072}
_SLIDING_ROPE = {"rope_theta": 10_000}
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


class Gemma4(Decoder):
    outgrows_half = True

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        config.only("hidden_activation", "gelu_pytorch_tanh")
        config.only("use_bidirectional_attention", "vision")
        unified, soft_cap = "unified" in config.get("model_type"), config.optional_number("final_logit_softcapping")
        config = config.with_defaults(**_USUAL, hidden_size_per_layer_input=0 if unified else 256)
        handled = ("hidden_act", "final_logit_softcapping", "use_bidirectional_attention", "per_layer_config")
        sizes = DecoderConfig(config.changed(**dict.fromkeys(handled)))
        hidden, count = sizes.hidden_size, sizes.num_layers
        windows = sizes.windows(lambda index: (index + 1) % 6, config.count("sliding_window", 1024 if unified else 512))
        windows[-1], self._own = None, config.count("hidden_size_per_layer_input", least=0)
        unshared = count - config.count("num_kv_shared_layers", 0, least=0, most=count - 1)
        owners = {bool(window): index for index, window in enumerate(windows[:unshared])}
        if len(owners) < len(set(map(bool, windows))):
            raise config.wrong("num_kv_shared_layers", "so few that each type of layer has one to share with")
        self._layers: list[_Layer] = []
        for index, window in enumerate(windows):
            layer = _Layer(_sizes_of(sizes, config, index, window), checkpoint, index, window, self._own)
            if index >= unshared:
                owner = self._layers[owners[bool(window)]]
                layer.reuse(owner, 1 + bool(self._own) + 2 * sorted(owners.values()).index(owners[bool(window)]))
            layer.hands_on = unshared < count and index in owners.values()
            self._layers.append(layer)
        self._table = Embedding("model.embed_tokens_per_layer", sizes.vocab_size, count * self._own, self._own**0.5)
        self._projection = Linear(hidden, (("model.per_layer_model_projection", count * self._own),), keeps_6_bits=True)
        self._norm = Norm("model.per_layer_projection_norm", self._own, sizes.rms_norm_eps)
        ropes = [self._layers[-1].rope]
        super().__init__(sizes, self._layers, ropes, checkpoint, embedding_scale=hidden**0.5, soft_cap=soft_cap)
        self.has_triton_kernels = False
        unused = (re.match(r"model\.layers\.(\d+)\.self_attn\.[kv]_", name) for name in checkpoint)
        checkpoint.forget([match.string for match in unused if match and int(match[1]) >= unshared])

    def input_weights(self) -> list[Weight]:
        return [self.embedding, self._table, self._projection, self._norm] if self._own else [self.embedding]

    def before_layers(self, ops: Ops[T], embeddings: T) -> Sequence[T]:
        if not self._own:
            return [embeddings]
        projected = ops.scale(ops.linear(embeddings, self._projection)[0], self.embedding.hidden_size**-0.5)
        return [embeddings, ops.scale(ops.add(ops.rms_norm(projected, self._norm), ops.lookup(self._table)), 0.5**0.5)]

    def carried(self, layer: int) -> list[int]:
        shared = [each.cache.num_kv_heads * each.cache.head_dim for each in self._layers[:layer] if each.hands_on]
        own = [self._table.hidden_size] if self._own else []
        return [self.embedding.hidden_size, *own, *(width for width in shared for _ in "kv")]


def _sizes_of(sizes: DecoderConfig, config: Config, index: int, window: int | None) -> DecoderConfig:
    """Layers that attend to everything have heads of their own."""
    changes = {}
    if (listed := config.section("per_layer_config")).values:
        own = listed.section(next((key for key in listed.values if key.isdigit() and int(key) == index), ""))
        changes = {key: own.get(key) for key in ("head_dim", "num_key_value_heads") if own.get(key)}
        own.refuse_unread()
    elif not window and "per_layer_config" not in config.values:
        changes = {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            changes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return DecoderConfig(sizes.config.changed(**changes))


@dataclass(frozen=True)
class _Experts:
    """They run beside the MLP. The router has a norm of its own."""

    mixture: MixtureOfExperts
    norms: tuple[Norm, Norm, Norm, Norm]  # of the MLP's result, the router's input, the experts' input and result

    def forward(self, ops: Ops[T], x: T, dense: T) -> T:
        mixed = self.mixture.forward(ops, ops.rms_norm(x, self.norms[2]), ops.rms_norm(x, self.norms[1]))
        return ops.add(ops.rms_norm(dense, self.norms[0]), ops.rms_norm(mixed, self.norms[3]))


class _Layer:
    hands_on = False  # its keys and values

    def __init__(self, sizes: DecoderConfig, checkpoint: Checkpoint, index: int, window: int | None, own: int) -> None:
        config, prefix, hidden = sizes.config, f"model.layers.{index}", sizes.hidden_size
        self._sizes, self._index, self._own_size, bias = sizes, index, own, config.flag("attention_bias")
        kind, usual = ("sliding_attention", _SLIDING_ROPE) if window else ("full_attention", _FULL_ROPE)
        self.rope, self._reused = read_rope_of(config, kind, sizes.head_dim, usual), 0
        made = sizes.attention(
            index, None, window, qkv_bias=bias, out_bias=bias, divisor=1, ahead=None if window else 0
        )
        parts = made.qkv.parts[: 2 if config.flag("attention_k_eq_v") and not window else 3]
        self._qkv, self._out, self._attention = replace(made.qkv, parts=parts), made.out, made.attention
        self._head_norms = [sizes.norm(index, f"self_attn.{name}_norm", sizes.head_dim) for name in "qkv"]
        checkpoint.define(f"{prefix}.self_attn.v_norm.weight", (sizes.head_dim,), lambda: np.ones(sizes.head_dim, "f4"))
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        self._norms = [sizes.norm(index, f"{name}_layernorm") for name in names]
        self._mlp, self._experts = replace(sizes.mlp(index), activation="gelu_tanh"), None
        if config.flag("enable_moe_block"):
            self._experts = _read_experts(sizes, checkpoint, index)
        self._own = (
            Linear(hidden, ((f"{prefix}.per_layer_input_gate", own),)),
            Linear(own, ((f"{prefix}.per_layer_projection", hidden),)),
            sizes.norm(index, "post_per_layer_input_norm"),
        )
        self._scalar = Vector(f"{prefix}.layer_scalar", 1)

    def reuse(self, owner: "_Layer", place: int) -> None:
        """Take the keys and values that lie at this place among what it is handed."""
        self._attention, self._reused = replace(self._attention, cache=owner.cache), place
        self._qkv, self._head_norms = replace(self._qkv, parts=self._qkv.parts[:1]), self._head_norms[:1]
        if self._sizes.config.flag("use_double_wide_mlp"):
            self._mlp = replace(self._sizes.mlp(self._index, size=2 * self._mlp.down.inputs), activation="gelu_tanh")

    @property
    def cache(self) -> KVCache:
        return self._attention.cache

    def weights(self) -> Sequence[Weight]:
        experts = [*self._experts.norms, *self._experts.mixture.weights()] if self._experts else []
        own = self._own if self._own_size else ()
        return [
            *self._norms,
            *self._head_norms,
            self._qkv,
            self._out,
            *self._mlp.weights(),
            *experts,
            *own,
            self._scalar,
        ]

    def forward(self, ops: Ops[T], xs: Sequence[T]) -> Sequence[T]:
        x, *rest = xs
        query, *projected = ops.linear(ops.rms_norm(x, self._norms[0]), self._qkv)
        query, pair = ops.rope(ops.rms_norm(query, self._head_norms[0]), self.rope), xs[self._reused : self._reused + 2]
        if projected:
            key = ops.rope(ops.rms_norm(projected[0], self._head_norms[1]), self.rope)
            pair = [key, ops.rms_norm(projected[-1], self._head_norms[2])]
        mixed = ops.linear(ops.attend(query, pair[0], pair[1], self._attention), self._out)[0]
        x = ops.add(x, ops.rms_norm(mixed, self._norms[1]))
        output = self._mlp.forward(ops, ops.rms_norm(x, self._norms[2]))
        output = self._experts.forward(ops, x, output) if self._experts else output
        x = ops.add(x, ops.rms_norm(output, self._norms[3]))
        if self._own_size:
            own = ops.split(rest[0], [self._own_size] * self._sizes.num_layers)[self._index]
            gated = ops.geglu(ops.linear(x, self._own[0])[0], own)
            x = ops.add(x, ops.rms_norm(ops.linear(gated, self._own[1])[0], self._own[2]))
        return [ops.multiply(x, ops.constant(self._scalar)), *rest, *(pair if self.hands_on else ())]


def _read_experts(sizes: DecoderConfig, checkpoint: Checkpoint, index: int) -> _Experts:
    router, shape = f"model.layers.{index}.router", (sizes.hidden_size,)
    checkpoint.derive(f"{router}.weight", shape, {f"{router}.scale": shape}, lambda scale: scale / shape[0] ** 0.5)
    scales = Vector(f"{router}.per_expert_scale", sizes.config.count("num_experts"))
    mixture = sizes.mixture(index, "router.proj", sizes.config.count("moe_intermediate_size"), "experts", scales=scales)
    names = ("post_feedforward_layernorm_1", "router", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
    dense, routed, before, after = (sizes.norm(index, name) for name in names)
    return _Experts(
        replace(mixture, experts=replace(mixture.experts, activation="gelu_tanh")), (dense, routed, before, after)
    )
