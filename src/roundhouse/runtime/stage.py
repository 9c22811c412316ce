"""A stage runs a range of a model's layers on one back end, and owns their caches."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.strategy import Segment
from roundhouse.runtime.architecture import Architecture, Floats, Layer, States
from roundhouse.runtime.batch import Adapter, Batch
from roundhouse.runtime.cache import BLOCK_SIZE, CacheSizes, KVCache, RecurrentState
from roundhouse.runtime.ops import Ops, T
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.lora import Lora
from roundhouse.weights.parameters import Embedding, Linear, Weight

Logits = Floats


class SamplingRow(NamedTuple):
    """All that sampling one token takes besides its logits, so that a GPU can do it."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    uniform: float


@dataclass(frozen=True)
class StagePlan:
    model: Architecture
    checkpoint: Checkpoint
    segment: Segment
    span: range  # of the model's layers, after which its head counts as one more
    rows: int = 0  # the most tokens in one step
    sequences: int = 0  # and the most chunks
    context: int = 0  # the most tokens in one sequence
    cache_sizes: CacheSizes = CacheSizes()  # noqa: RUF009 (it is a tuple)
    triton: bool = False
    float32_cache: bool = False  # even beside quantised weights

    @property
    def first(self) -> bool:
        return self.span.start == 0

    @property
    def last(self) -> bool:
        return self.span.stop > len(self.model.layers)

    @property
    def layers(self) -> Sequence[Layer]:
        return self.model.layers[self.span.start : self.span.stop]

    def run_layers(self, ops: Ops[T], xs: Sequence[T]) -> Sequence[T]:
        xs = self.model.before_layers(ops, xs[0]) if self.first else xs
        for layer in self.layers:
            xs = layer.forward(ops, xs)
        return xs

    @property
    def input_widths(self) -> list[int]:
        return [self.model.embedding.hidden_size] if self.first else self.model.carried(self.span.start)

    @property
    def resource(self) -> str:
        return self.segment.resource

    @property
    def suits_triton(self) -> bool:
        """Triton's interpreter runs its kernels on the CPU, for tests."""
        interpreted = self.segment.device == "torch-cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        return (self.resource != "ram" or interpreted) and (not self.segment.streamed or self.model.is_recurrent)

    @cached_property
    def kv_caches(self) -> list[KVCache]:
        return list(dict.fromkeys(each.cache for each in self.layers if isinstance(each.cache, KVCache)))

    @cached_property
    def windows(self) -> dict[bool, int | None]:
        """By whether it has a window, each kind of KV cache that is here, with its widest."""
        ordered = sorted(self.kv_caches, key=lambda each: each.window or 0)
        return {bool(each.window): each.window for each in ordered}

    @property
    def int16_cache(self) -> bool:
        return bool(self.segment.quantization) and self.segment.native and not self.float32_cache

    def head_block_bytes(self, cache: KVCache) -> int:
        """Of one head's keys in a block, or its values. In int16, each token has a scale."""
        return BLOCK_SIZE * (2 * cache.head_dim + 4 if self.int16_cache else self.segment.element * cache.head_dim)

    @property
    def unit_bytes(self) -> CacheSizes:
        """Of one block of each kind, and of one state."""
        blocks = [0, 0]
        for each in self.kv_caches:
            blocks[bool(each.window)] += 2 * each.num_kv_heads * self.head_block_bytes(each)
        return CacheSizes(blocks[False], blocks[True], 4 * self.state_size)

    @cached_property
    def states(self) -> dict[str, slice]:
        """Where each lies in an entry of the state cache."""
        caches = (each.cache for each in self.layers if isinstance(each.cache, RecurrentState))
        sizes = {name: size for cache in caches for name, size in cache.sizes.items()}
        return dict(zip(sizes, starmap(slice, pairwise(accumulate(sizes.values(), initial=0))), strict=True))

    @property
    def state_size(self) -> int:
        return max((each.stop for each in self.states.values()), default=0)

    def initial_state(self, tuned: States) -> Floats:
        state = np.zeros(self.state_size, np.float32)
        for name, values in {**self.model.initial_states, **tuned}.items():
            if name in self.states:
                state[self.states[name]] = values
        return state

    def tensors(self) -> dict[str, tuple[Weight, tuple[int, ...]]]:
        """A tied matrix is listed as the embedding, which is never quantised."""
        return {name: (weight, shape) for weight in reversed(self.weights()) for name, shape in weight.tensors()}

    def is_quantized(self, weight: Weight, name: str) -> bool:
        matrix = isinstance(weight, Linear) and not weight.exact and name.endswith(".weight")
        return matrix and bool(self.segment.quantization)

    def weights(self) -> list[Weight]:
        return [
            *(self.model.input_weights() if self.first else ()),
            *(weight for layer in self.layers for weight in layer.weights()),
            *(self.model.head.weights() if self.last else ()),
        ]

    def adaptable(self) -> list[Linear]:
        """The projections that an adapter may change: all but the head."""
        return [each for each in self.weights() if isinstance(each, Linear) and each is not self.model.head.projection]


class Stage(Protocol):
    backend: str

    def attach(self, adapter: Adapter, lora: Lora, tuned: States) -> int:
        """Take this stage's share of an adapter's weights, and return the bytes that it needs."""

    def embed(self, table: Embedding, ids: Sequence[int]) -> Floats:
        """Of a first stage: rows from which a chunk's `embeddings` can be made."""

    def state(self, entry: int, name: str) -> Floats | None:
        """A copy of that part of an entry in the state cache, if this stage has it."""

    def drop_caches(self) -> None:
        """Their contents are no longer needed."""

    def forward(self, batch: Batch, hidden: Floats | None) -> Floats:
        """From the result of the stage before. A last stage gives only the picked rows. Valid until the next call."""


class SamplingStage(Protocol):
    """A last stage that can sample where its logits are."""

    def sample(self, batch: Batch, hidden: Floats | None, rows: Sequence[SamplingRow | None]) -> list[Logits | int]: ...


class HostStage(Protocol):
    """A stage whose caches lie in this process's memory."""

    layout: str  # changes with that of a block or a state

    def cached(self, kind: int, number: int) -> list[NDArray[Any]]: ...
