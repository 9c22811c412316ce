"""One sequence of tokens, and how far it has been computed."""

import hashlib
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from roundhouse.runtime.batch import Adapter
from roundhouse.runtime.cache import BLOCK_SIZE


@dataclass(frozen=True)
class Tile:
    """The tokens that stand for a picture, or for one part of it."""

    start: int
    stop: int
    digest: bytes
    bidirectional: bool  # so they are computed in one chunk
    across: int  # tokens in each of its rows
    picture: bytes = field(repr=False)
    index: int  # among that picture's tiles


class Sequence:
    def __init__(
        self,
        tokens: list[int],
        *,
        score_from: int | None = None,
        bulk: bool = False,
        adapter: Adapter | None = None,
        salt: str = "",
        turn_ends: Collection[int] = (),
        owner: str = "",
        request: object = None,
        tiles: Collection[Tile] = (),
    ) -> None:
        self.tokens, self.bulk, self.adapter = tokens, bulk, adapter
        self.tiles = list(tiles)
        self.owner, self.request = owner, request or self  # among which steps are shared
        self.rank = bulk, 0  # the second is the order of arrival
        self.expected = 0  # tokens that the prefix cache had when it arrived
        self.turn_ends = turn_ends  # the tokens that end a message
        self.unscored = len(tokens) - 1 if score_from is None else score_from  # the first position that needs logits
        self.computed = 0  # tokens that the caches have seen
        self.cached: int | None = None  # tokens that the prefix cache had when it first ran
        self.state = 0  # its entry in the state cache, while it runs
        self.long = False
        self.root = hashlib.sha256(repr((adapter and adapter.digest, salt)).encode()).digest()  # of its hashes
        self._hashes = [self.root]  # then one for each block

    @property
    def is_decoding(self) -> bool:
        return self.computed + 1 == len(self.tokens)

    @property
    def lacking(self) -> int:
        """About how many rows it needs for its next token."""
        return len(self.tokens) - (self.computed or self.expected)

    def follows(self, other: "Sequence") -> bool:
        """Whether it can reuse the block that the other is about to compute."""
        block = other.computed // BLOCK_SIZE
        reach = min(self.unscored, len(other.tokens)) // BLOCK_SIZE
        return block < reach and self.root == other.root and self.hash(block) == other.hash(block)

    def lengthen(self) -> None:
        """From now on it is rotated by the angles for long sequences, so it shares no cache with a short one."""
        self.long, self.root = True, hashlib.sha256(self.root).digest()
        self._hashes = [self.root]

    def hash(self, block: int) -> bytes:
        """Of all tokens up to that block's end."""
        for index in range(len(self._hashes) - 1, block + 1):
            self._hashes.append(self._chained(self._hashes[-1], index * BLOCK_SIZE, (index + 1) * BLOCK_SIZE))
        return self._hashes[block + 1]

    def hash_of_first(self, length: int) -> bytes:
        whole, rest = divmod(length, BLOCK_SIZE)
        before = self.hash(whole - 1)
        return self._chained(before, length - rest, length) if rest else before

    def _chained(self, before: bytes, start: int, stop: int) -> bytes:
        """A tile's tokens are all alike, so its digest and its place count in the block where it begins."""
        tiles = (repr((each.start, each.digest)).encode() for each in self.tiles if start <= each.start < stop)
        return hashlib.sha256(b"".join([before, array("I", self.tokens[start:stop]).tobytes(), *tiles])).digest()

    def tiles_between(self, start: int, stop: int) -> list[Tile]:
        return [each for each in self.tiles if each.start < stop and start < each.stop]

    def reusable_hashes(self) -> Iterator[bytes]:
        return map(self.hash, range(self.unscored // BLOCK_SIZE))
