"""The parts that layers are made of. A layer is a mixer, which looks across tokens, and an MLP, which does not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Protocol

from roundhouse.runtime.cache import CacheSpec, KVCache
from roundhouse.runtime.ops import Activation, Attention, Ops, Routing, T, normalized
from roundhouse.runtime.rope import Rope
from roundhouse.weights.parameters import Linear, Norm, Weight


class Mlp(Protocol):
    def weights(self) -> Sequence[Weight]: ...

    def forward(self, ops: Ops[T], x: T) -> T: ...


class Mixer(Mlp, Protocol):
    @property
    def cache(self) -> CacheSpec: ...


@dataclass(frozen=True)
class SelfAttention:
    qkv: Linear
    out: Linear
    attention: Attention
    rope: Rope | None = None  # its `growth` is for the queries alone
    head_norms: tuple[Norm, Norm] | None = None  # of the queries and the keys

    @property
    def cache(self) -> KVCache:
        return self.attention.cache

    def weights(self) -> Sequence[Weight]:
        return [*(self.head_norms or ()), self.qkv, self.out, *filter(None, [self.attention.sinks])]

    def forward(self, ops: Ops[T], x: T) -> T:
        kv_size = self.cache.num_kv_heads * self.cache.head_dim
        query, key, value = _project(ops, x, self.qkv, [self.out.inputs, kv_size, kv_size])
        return ops.linear(self.attend(ops, query, key, value), self.out)[0]

    def attend(self, ops: Ops[T], query: T, key: T, value: T) -> T:
        if self.head_norms:
            query, key = ops.rms_norm(query, self.head_norms[0]), ops.rms_norm(key, self.head_norms[1])
        if self.rope:
            query, key = ops.rope(query, self.rope), ops.rope(key, self.rope.without_growth)
        return ops.attend(query, key, value, self.attention)


@dataclass(frozen=True)
class GatedMlp:
    gate_up: Linear
    down: Linear
    activation: Literal["silu", "gelu", "gelu_tanh"] = "silu"

    def weights(self) -> Sequence[Weight]:
        return [self.gate_up, self.down]

    def forward(self, ops: Ops[T], x: T) -> T:
        gate, up = _project(ops, x, self.gate_up, [self.down.inputs] * 2)
        return ops.linear(self.gate(ops, gate, up), self.down)[0]

    def gate(self, ops: Ops[T], gate: T, up: T) -> T:
        if self.activation == "gelu":
            return ops.multiply(ops.activate(gate, "gelu"), up)
        return (ops.swiglu if self.activation == "silu" else ops.geglu)(gate, up)


@dataclass(frozen=True)
class MixtureOfExperts:
    router: Linear  # a second part, if it has one, is the shared expert's gate
    routing: Routing
    experts: GatedMlp
    shared: Mlp | None = None  # an expert that every token has
    scale: float = 1

    def weights(self) -> Sequence[Weight]:
        vectors = filter(None, [self.routing.bias, self.routing.scales])
        return [self.router, *vectors, *self.experts.weights(), *(self.shared.weights() if self.shared else ())]

    def forward(self, ops: Ops[T], x: T, routed_by: T | None = None) -> T:
        logits, *gate = ops.linear(x if routed_by is None else routed_by, self.router)
        mixed = ops.scale(ops.experts(x, logits, self.routing, partial(self.experts.forward, ops)), self.scale)
        if not self.shared:
            return mixed
        shared = self.shared.forward(ops, x)
        return ops.add(mixed, ops.multiply(shared, ops.activate(gate[0], "sigmoid")) if gate else shared)


@dataclass(frozen=True)
class PlainMlp:
    up: Linear
    down: Linear
    activation: Activation

    def weights(self) -> Sequence[Weight]:
        return [self.up, self.down]

    def forward(self, ops: Ops[T], x: T) -> T:
        return ops.linear(ops.activate(ops.linear(x, self.up)[0], self.activation), self.down)[0]


@dataclass(frozen=True)
class PreNormLayer:
    """As Llama has it. A family that joins the two in another way overrides `forward`."""

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Mlp
    residual_scale: float = field(default=1, kw_only=True)

    @property
    def cache(self) -> CacheSpec:
        return self.mixer.cache

    def weights(self) -> Sequence[Weight]:
        return [self.mixer_norm, self.mlp_norm, *self.mixer.weights(), *self.mlp.weights()]

    def forward(self, ops: Ops[T], xs: Sequence[T]) -> Sequence[T]:
        mixed = self.mixer.forward(ops, normalized(ops, xs[0], self.mixer_norm))
        x = ops.add(xs[0], ops.scale(mixed, self.residual_scale))
        return [ops.add(x, ops.scale(self.mlp.forward(ops, normalized(ops, x, self.mlp_norm)), self.residual_scale))]


@dataclass(frozen=True)
class SandwichLayer(PreNormLayer):
    """It also normalises what the mixer and the MLP give."""

    mixer_output_norm: Norm
    mlp_output_norm: Norm

    def weights(self) -> Sequence[Weight]:
        return [self.mixer_output_norm, self.mlp_output_norm, *super().weights()]

    def forward(self, ops: Ops[T], xs: Sequence[T]) -> Sequence[T]:
        mixed = self.mixer.forward(ops, ops.rms_norm(xs[0], self.mixer_norm))
        x = ops.add(xs[0], ops.rms_norm(mixed, self.mixer_output_norm))
        output = self.mlp.forward(ops, ops.rms_norm(x, self.mlp_norm))
        return [ops.add(x, ops.rms_norm(output, self.mlp_output_norm))]


def _project(ops: Ops[T], x: T, linear: Linear, sizes: Sequence[int]) -> Sequence[T]:
    """A checkpoint stores such projections one by one, or as a single tensor."""
    results = ops.linear(x, linear)
    return results if len(results) > 1 else ops.split(results[0], sizes)
