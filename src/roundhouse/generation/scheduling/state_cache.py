"""The scheduler for recurrent models. A sequence holds one slot of state, and slots that nobody holds are the cache.

A state cannot be wound back, so one is kept wherever a later prompt is likely to go on from: just before a prompt's
last token, at an answer's end, and where a prompt parts from an earlier one.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from roundhouse.generation.scheduling.scheduler import S, Scheduler, Sequence
from roundhouse.runtime.batch import BLOCK_SIZE, INITIAL, Chunk

_SEEN = 2**16  # starts of prompts that are remembered, a block at a time


@dataclass
class _Course:
    source: int | None  # the slot to copy from before its next chunk
    stops: list[int]  # the lengths, still ahead, at which it leaves a snapshot


class StateScheduler(Scheduler[S]):
    def __init__(self, slots: int, prefill: int, max_running: int) -> None:
        super().__init__(0, prefill, min(slots, max_running))
        self._free = list(reversed(range(slots)))
        self._snapshots: OrderedDict[tuple[int, bytes], int] = OrderedDict()  # by length and hash, oldest first
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._courses: dict[S, _Course] = {}

    def check(self, slots: int) -> None:
        held = [sequence.blocks[0] for sequence in self.running]
        assert sorted([*held, *self._free, *self._snapshots.values()]) == list(range(slots))

    def _has_room(self, sequence: S, end: int) -> bool:
        return True

    def _place(self, sequence: S, position: int) -> bool:
        if not self._make_room(position, 0):
            return False
        lengths = sorted({length for length, _ in self._snapshots if length <= sequence.unscored})
        found = [key for key in _keys(sequence, lengths) if key in self._snapshots]
        source, sequence.computed = (self._snapshots[found[-1]], found[-1][0]) if found else (INITIAL, 0)
        if found:
            self._snapshots.move_to_end(found[-1])
        sequence.blocks = [self._take()]  # which may be the source itself, if no other is left
        self._courses[sequence] = _Course(source, self._stops(sequence) if sequence.cached is None else [])
        return True

    def _stops(self, sequence: S) -> list[int]:
        hashes = list(sequence.reusable_hashes())
        shared = BLOCK_SIZE * len(list(takewhile(self._seen.__contains__, hashes)))
        for key in hashes:
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > _SEEN:
            self._seen.popitem(last=False)
        last = len(sequence.tokens) - 1
        worth = {shared} if sequence.computed + BLOCK_SIZE <= shared <= last - BLOCK_SIZE else set()
        return sorted(worth | {last} if last >= sequence.computed + BLOCK_SIZE else worth)

    def _advance(self, sequence: S, end: int) -> Chunk:
        course, start = self._courses[sequence], sequence.computed
        if course.stops and course.stops[0] == start:
            del course.stops[0]
            if self._free or self._snapshots:
                [course.source], sequence.blocks = sequence.blocks, [self._take()]
                self._keep(sequence, course.source)
        sequence.computed = end = min([end, *course.stops[:1]])
        logits = max(0, end - sequence.unscored)
        sequence.unscored += logits
        source, course.source = course.source, None
        return Chunk(sequence.tokens[start:end], start, sequence.blocks, logits, sequence.adapter, source)

    def _release(self, sequence: S) -> None:
        if sequence.blocks:
            del self._courses[sequence]
            self._keep(sequence, sequence.blocks[0])
        sequence.blocks, sequence.computed = [], 0

    def _keep(self, sequence: S, slot: int) -> None:
        [key] = _keys(sequence, [sequence.computed])
        if self._snapshots.setdefault(key, slot) != slot:
            self._free.append(slot)

    def _take(self) -> int:
        return self._free.pop() if self._free else self._snapshots.popitem(last=False)[1]


def _keys(sequence: Sequence, lengths: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    digest, done = hashlib.sha256(sequence.root), 0
    for length in lengths:
        digest.update(array("I", sequence.tokens[done:length]).tobytes())
        yield (done := length), digest.digest()
