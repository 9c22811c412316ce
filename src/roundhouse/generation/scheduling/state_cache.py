"""Recurrent states. A running sequence holds one entry, and those that nobody holds are snapshots: the prefix cache.

A state cannot be wound back, so one is kept wherever a later prompt is likely to go on from:

- after the first message, which is the system prompt and the tools;
- where a prompt parts from an earlier one;
- after the last message, since a template may drop the reasoning that follows, or else just before the prompt's end;
- at the answer's end.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.runtime.batch import INITIAL
from roundhouse.runtime.cache import BLOCK_SIZE

_SEEN = 2**16  # starts of prompts that are remembered, a block at a time
_GAP = 2 * BLOCK_SIZE  # beside a KV cache, where states are large, the fewest tokens that a snapshot must save


@dataclass
class _Running:
    source: int | None  # the entry to copy from before the sequence's next chunk
    snapshots: list[int]  # the lengths, still ahead, at which it leaves one
    fork: int | None = None  # the entry in which its drafted tokens run


class StateCache:
    def __init__(self, limit: Callable[[int], int], alignment: int) -> None:
        """Beside a KV cache, many sequences can share a snapshot only at a block's end: that is the `alignment`."""
        self._limit, self._alignment, self._used, self._free = limit, alignment, 0, list[int]()
        self._snapshots: OrderedDict[tuple[int, bytes], int] = OrderedDict()  # by length and hash, oldest first
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._running: dict[Sequence, _Running] = {}

    def available(self, wanted: int = 0) -> int:
        """It first tries to grow, so that so many can be taken with nothing evicted."""
        used = self._used - len(self._free)
        return self._limit(used + wanted) - used + len(self._evictable())

    def cached_lengths(self, sequence: Sequence, most: int) -> list[int]:
        """Those of its starts that have a snapshot, the longest first."""
        lengths = sorted({length for length, _ in self._snapshots if length <= most}, reverse=True)
        return [length for length in lengths if _key(sequence, length) in self._snapshots]

    def admit(self, sequence: Sequence) -> None:
        """It goes on from its `computed` tokens. A snapshot that nobody else could use becomes its own."""
        key, source = _key(sequence, sequence.computed), None
        if sequence.computed % self._alignment:
            sequence.state = self._snapshots.pop(key)
        else:
            source = self._snapshots[key] if sequence.computed else INITIAL
            if sequence.computed:
                self._snapshots.move_to_end(key)
            sequence.state = self._take()  # which may be the source itself, if no other is left
        self._running[sequence] = _Running(source, self._plan_snapshots(sequence) if sequence.cached is None else [])

    def restore(self, sequence: Sequence, length: int, fill: Callable[[bytes, int], bool]) -> None:
        """Add a snapshot of its start, if there is room and it can be filled."""
        if (key := _key(sequence, length)) not in self._snapshots and self.available(1):
            if fill(key[1], entry := self._take()):
                self._snapshots[key] = entry
            else:
                self._free.append(entry)

    def advance(self, sequence: Sequence, end: int) -> tuple[int, int | None]:
        """Where its next chunk must end at the latest, and the entry that is copied to its own first."""
        running = self._running[sequence]
        if running.snapshots and running.snapshots[0] == sequence.computed:
            del running.snapshots[0]
            if self.available(1):
                running.source, sequence.state = sequence.state, self._take()
                self._keep(sequence, running.source)
        source, running.source = running.source, None
        return min([end, *running.snapshots[:1]]), source

    def fork(self, sequence: Sequence) -> int | None:
        """An entry in which it can go on without changing its own, if one can be had."""
        if self.available(1):
            self._running[sequence].fork = self._take()
        return self._running[sequence].fork

    def join(self, sequence: Sequence, *, keep: bool) -> None:
        if (fork := self._running[sequence].fork) is not None:
            self._free.append(sequence.state if keep else fork)
            sequence.state, self._running[sequence].fork = fork if keep else sequence.state, None

    def release(self, sequence: Sequence) -> bool:
        """Whether its state was kept."""
        running = self._running.pop(sequence)
        if kept := running.source is None and running.fork is None:
            self._keep(sequence, sequence.state)
        else:
            self._free += [each for each in (sequence.state, running.fork) if each is not None]
        return kept

    def check(self) -> None:
        held = [entry for each, own in self._running.items() for entry in (each.state, own.fork) if entry is not None]
        assert sorted([*held, *self._free, *self._snapshots.values()]) == list(range(self._used))

    def _plan_snapshots(self, sequence: Sequence) -> list[int]:
        hashes = list(sequence.reusable_hashes())
        shared = BLOCK_SIZE * len(list(takewhile(self._seen.__contains__, hashes)))
        for key in hashes:
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > _SEEN:
            self._seen.popitem(last=False)
        turns = [length for length, token in enumerate(sequence.tokens[:-1], 1) if token in sequence.turn_ends]
        gap, planned = BLOCK_SIZE if self._alignment == 1 else _GAP, [sequence.computed]
        for length in sorted([*turns[:1], shared, *turns[-1:], len(sequence.tokens) - 1]):
            if (aligned := length - length % self._alignment) >= planned[-1] + gap:
                planned.append(aligned)
        return planned[1:]

    def _keep(self, sequence: Sequence, entry: int) -> None:
        if self._snapshots.setdefault(_key(sequence, sequence.computed), entry) != entry:
            self._free.append(entry)

    def _evictable(self) -> list[tuple[int, bytes]]:
        """A sequence may wait for steps between its admission and the copy of its source."""
        awaited = {each.source for each in self._running.values()}
        return [key for key, entry in self._snapshots.items() if entry not in awaited]

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if self._used < self._limit(0):
            self._used += 1
            return self._used - 1
        return self._snapshots.pop(self._evictable()[0])


def _key(sequence: Sequence, length: int) -> tuple[int, bytes]:
    return length, sequence.hash_of_first(length)
