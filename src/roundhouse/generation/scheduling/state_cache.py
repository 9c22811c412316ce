"""Recurrent states. A running sequence holds one entry, and those that nobody holds are snapshots: the prefix cache.

A state cannot be wound back, so one is kept wherever a later prompt is likely to go on from: just before a prompt's
last token, at an answer's end, and where a prompt parts from an earlier one.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.runtime.batch import INITIAL
from roundhouse.runtime.cache import BLOCK_SIZE

_SEEN = 2**16  # starts of prompts that are remembered, a block at a time


@dataclass
class _Pending:
    source: int | None  # the entry to copy from before the sequence's next chunk
    snapshots: list[int]  # the lengths, still ahead, at which it leaves one


class StateCache:
    def __init__(self, entries: int, alignment: int) -> None:
        """A snapshot's length is a multiple of `alignment`: beside a KV cache, it is of use only at a block's end."""
        self._entries, self._alignment, self._free = entries, alignment, list(reversed(range(entries)))
        self._snapshots: OrderedDict[tuple[int, bytes], int] = OrderedDict()  # by length and hash, oldest first
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._running: dict[Sequence, _Pending] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._snapshots)

    def cached_lengths(self, sequence: Sequence, most: int) -> list[int]:
        """Those of its starts that have a snapshot, the longest first."""
        lengths = sorted({length for length, _ in self._snapshots if length <= most})
        return [key[0] for key in _keys(sequence, lengths) if key in self._snapshots][::-1]

    def admit(self, sequence: Sequence) -> None:
        """It goes on from its `computed` tokens."""
        source = INITIAL
        for key in _keys(sequence, [sequence.computed] if sequence.computed else []):
            self._snapshots.move_to_end(key)
            source = self._snapshots[key]
        sequence.state = self._take()  # which may be the source itself, if no other is left
        self._running[sequence] = _Pending(source, self._plan_snapshots(sequence) if sequence.cached is None else [])

    def advance(self, sequence: Sequence, end: int) -> tuple[int, int | None]:
        """Where its next chunk must end at the latest, and the entry that is copied to its own first."""
        pending = self._running[sequence]
        if pending.snapshots and pending.snapshots[0] == sequence.computed:
            del pending.snapshots[0]
            if self.available:
                pending.source, sequence.state = sequence.state, self._take()
                self._keep(sequence, pending.source)
        source, pending.source = pending.source, None
        return min([end, *pending.snapshots[:1]]), source

    def release(self, sequence: Sequence) -> None:
        if self._running.pop(sequence).source is None and sequence.computed % self._alignment == 0:
            self._keep(sequence, sequence.state)
        else:
            self._free.append(sequence.state)

    def check(self) -> None:
        held = [sequence.state for sequence in self._running]
        assert sorted([*held, *self._free, *self._snapshots.values()]) == list(range(self._entries))

    def _plan_snapshots(self, sequence: Sequence) -> list[int]:
        hashes = list(sequence.reusable_hashes())
        shared = BLOCK_SIZE * len(list(takewhile(self._seen.__contains__, hashes)))
        for key in hashes:
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > _SEEN:
            self._seen.popitem(last=False)
        last = (len(sequence.tokens) - 1) // self._alignment * self._alignment
        worth = {shared} if sequence.computed + BLOCK_SIZE <= shared <= last - BLOCK_SIZE else set()
        return sorted(worth | {last} if last >= sequence.computed + BLOCK_SIZE else worth)

    def _keep(self, sequence: Sequence, entry: int) -> None:
        [key] = _keys(sequence, [sequence.computed])
        if self._snapshots.setdefault(key, entry) != entry:
            self._free.append(entry)

    def _take(self) -> int:
        return self._free.pop() if self._free else self._snapshots.popitem(last=False)[1]


def _keys(sequence: Sequence, lengths: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    digest, done = hashlib.sha256(sequence.root), 0
    for length in lengths:
        digest.update(array("I", sequence.tokens[done:length]).tobytes())
        yield (done := length), digest.digest()
