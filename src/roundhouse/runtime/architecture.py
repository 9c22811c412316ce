"""What a family of models gives the runtime: an embedding, layers and a head, written against `Ops`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from roundhouse.runtime.cache import CacheSpec, RecurrentState
from roundhouse.runtime.ops import Ops, T, normalized
from roundhouse.runtime.rope import Rope
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.parameters import Embedding, Linear, Norm, Weight

Floats = NDArray[np.float32]
States = Mapping[str, Floats]


class Layer(Protocol):
    @property
    def cache(self) -> CacheSpec: ...

    def weights(self) -> Sequence[Weight]: ...

    def forward(self, ops: Ops[T], xs: Sequence[T]) -> Sequence[T]:
        """The first of `xs` is the hidden states. The others are whatever else the model's layers hand on."""


@dataclass(frozen=True)
class Head:
    norm: Norm | None = None
    projection: Linear | None = None  # without it, a model gives only hidden states
    scale: float = 1  # of the logits
    soft_cap: float | None = None

    def weights(self) -> list[Weight]:
        return [each for each in (self.norm, self.projection) if each]

    def hidden_states(self, ops: Ops[T], x: T) -> T:
        x = ops.pick(x)
        return normalized(ops, x, self.norm) if self.norm else x

    def logits(self, ops: Ops[T], hidden_states: T) -> T:
        if not self.projection:
            return hidden_states
        [logits] = ops.linear(ops.scale(hidden_states, self.scale), self.projection)
        return ops.soft_cap(logits, self.soft_cap) if self.soft_cap else logits


@dataclass(frozen=True)
class ChatDefaults:
    """For a family whose files may say nothing of how it reads text."""

    tokenizer: Literal["tokenizer.json", "rwkv"] = "tokenizer.json"
    template: str | None = None
    end_tokens: Sequence[int] = ()
    turn_starts: Sequence[str] = ()  # if it ends its turn by beginning the next one


class Architecture:
    """A family sets what differs from these defaults."""

    short_context = 2**62  # a sequence of more tokens than this is rotated by other angles, from its start
    ropes: Collection[Rope] = ()
    queries_per_kv_head = 1  # the most in any layer
    experts = (1, 1)  # that a layer has, and how many of them a token goes through
    initial_states: States = MappingProxyType({})  # those that do not begin as zeros
    outgrows_half = False  # its activations are known to exceed float16
    stays_in_float32 = False  # between its matrix products, whatever their type
    has_triton_kernels = True
    chat_defaults = ChatDefaults()
    details: Mapping[str, Any] = MappingProxyType({})  # for `ModelInfo`
    state_vector: tuple[str, Callable[[Floats], Floats]] | None = None  # the state that embeds a text, and how

    def __init__(self, embedding: Embedding, layers: Sequence[Layer], head: Head, context: int) -> None:
        self.embedding, self.layers, self.head, self.context = embedding, layers, head, context

    @property
    def is_recurrent(self) -> bool:
        """In any of its layers."""
        return any(isinstance(layer.cache, RecurrentState) for layer in self.layers)

    def input_weights(self) -> list[Weight]:
        return [self.embedding]

    def weights(self) -> list[Weight]:
        layers = (weight for layer in self.layers for weight in layer.weights())
        return [*self.input_weights(), *layers, *self.head.weights()]

    def before_layers(self, ops: Ops[T], embeddings: T) -> Sequence[T]:
        return [embeddings]

    def carried(self, layer: int) -> list[int]:
        """The widths of the matrices that this layer, which is not the first, is handed."""
        return [self.embedding.hidden_size]

    def tensor_name(self, name: str) -> str:
        """Its own name for a tensor of the model or of an adapter, however a file spells it."""
        return name

    def tuned_states(self, tensors: Checkpoint) -> States:
        """Take from an adapter's tensors the initial states that it has."""
        return {}
