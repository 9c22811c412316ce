"""What a layer keeps of earlier tokens. Scheduling, the prefix cache and the memory plan follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

BLOCK_SIZE = 16  # tokens in a block of the KV cache


@dataclass(frozen=True)
class KVCache:
    """Keys and values, in blocks. With a `window`, only those of so many latest tokens are kept."""

    layer: int  # layers that give the same number share one cache
    num_kv_heads: int
    head_dim: int
    window: int | None = None


@dataclass(frozen=True)
class RecurrentState:
    """A fixed number of floats for each sequence, which cannot be wound back to an earlier token."""

    sizes: Mapping[str, int]  # by name


CacheSpec = KVCache | RecurrentState | None


STATES = 2  # as a kind of cache: its place in `CacheSizes`


class CacheSizes(NamedTuple):
    """A number for each kind of cache: how many units there are, or the bytes of one."""

    blocks: int = 0  # of the layers that attend to all tokens
    window_blocks: int = 0  # of those with a window
    states: int = 0

    def blocks_of(self, cache: KVCache) -> int:
        return self.window_blocks if cache.window else self.blocks

    def dot(self, other: "CacheSizes") -> int:
        return sum(mine * theirs for mine, theirs in zip(self, other, strict=True))


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def first_block(position: int, window: int | None) -> int:
    """The earliest that the token at `position` attends to."""
    return max(0, position + 1 - window) // BLOCK_SIZE if window else 0


def most_window_blocks(window: int, rows: int) -> int:
    """That one sequence holds while a step computes so many more of its tokens. Neither end need be aligned."""
    return (window + rows) // BLOCK_SIZE + 2
