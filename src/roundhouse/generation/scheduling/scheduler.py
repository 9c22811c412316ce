"""Decides which tokens each step computes: who is admitted, who decodes, who prefills how much, who is preempted."""

import math
from bisect import insort
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Generic, TypeVar

from roundhouse.generation.scheduling.allowance import Allowance
from roundhouse.generation.scheduling.cache_manager import CacheManager
from roundhouse.generation.scheduling.fair_queue import FairQueue, Holdings
from roundhouse.generation.scheduling.sequence import Sequence, Tile
from roundhouse.runtime.batch import Chunk

S = TypeVar("S", bound=Sequence)
Work = list[tuple[S, Chunk]]
Restore = Callable[[CacheManager, Sequence], None]  # adds to the prefix cache what a sequence could use

# What the budget is divided by.
_WHILE_DECODING = 2  # someone waits for this step's token, so it is kept shorter
_BULK_ALONE = 4  # a chat that arrives must wait for the step under way
_BULK_BESIDE_CHATS = 40  # only the few rows that a step carries for free while it waits for the weights
_CHOICES = 8  # of one request, that decode in every step
_ROOM = 256  # tokens of its answer, beside a prompt that other models must make room for
_RANK = attrgetter("rank")


@dataclass
class _Step(Generic[S]):
    restore: Restore | None
    chunks: dict[S, Chunk] = field(default_factory=dict)
    decoding: dict[S, None] = field(default_factory=dict)  # whose row is not out of the budget
    refused: dict[str, int] = field(default_factory=dict)  # by key, the length of a prompt that had no room
    admits: bool = True
    is_overrun: bool = False  # by a bidirectional tile


class Scheduler(Generic[S]):
    """A step gives each decoding request its next token, and shares out a budget of `prefill` more rows fairly.

    Bulk work gets what is left, first come, first served.
    """

    def __init__(
        self,
        allowance: Allowance,
        prefill: int,
        max_running: int,
        window: int | None = None,
        short_context: int = 2**62,
        *,
        is_encoded: Callable[[Tile], bool] = bool,
        whole: int = 0,
    ) -> None:
        """`whole` is the most tokens of a bidirectional tile. One in each step may pass the budget."""
        self._is_encoded, self._longest_chunk = is_encoded, max(prefill, whole)
        self._allowance, self._window, self._short_context = allowance, window, short_context
        self._budget, self._max_running = prefill, max_running
        self.caches = CacheManager(allowance, window, self._longest_chunk)
        self.waiting: list[S] = []  # both by their rank
        self.running: list[S] = []
        self._admitted, self._queue, self._arrivals = set[S](), FairQueue[S](), count()

    def add(self, sequence: S) -> None:
        sequence.rank = sequence.bulk, next(self._arrivals)
        insort(self.waiting, sequence, key=_RANK)
        if not sequence.bulk:
            sequence.expected = self.caches.longest_hit(sequence)
            self._queue.add(sequence)

    def remove(self, sequence: S) -> None:
        self._release(sequence) if sequence in self._admitted else self.waiting.remove(sequence)
        if not sequence.bulk:
            self._queue.remove(sequence)

    def schedule(self, restore: Restore | None = None) -> Work[S]:
        """The next step, booked as done: the caller must run it, or `undo` it."""
        step, choices = _Step[S](restore), Counter[object]()
        self._make_room_for_next_tokens()
        # Shorter prompts overtake one that does not fit, but only until those that came before it have ended.
        if self.waiting and (not self.running or self.waiting[0].rank < self.running[0].rank):
            step.admits = self._admit(self.waiting[0], step)
        for sequence in (each for each in self.running if each.is_decoding and not each.bulk):
            choices[sequence.request] += 1
            if choices[sequence.request] <= _CHOICES:
                step.decoding[sequence] = None
        budget = self._budget // _WHILE_DECODING if choices and self._queue.requests > 1 else self._budget
        left = self._queue.share(budget, partial(self._offer, step))
        for sequence in step.decoding:
            step.chunks[sequence] = self._chunk(sequence, self._end(sequence, 1, step))
        self._add_bulk(step, left)
        return list(step.chunks.items())

    def reserve(self, sequence: S, drafted: int) -> int:
        """Blocks for up to so many tokens after those scheduled, if nobody has to give way. Returns how many fit."""
        end = self.caches.fit(sequence, sequence.computed + drafted)
        end = end if sequence.long else min(end, self._short_context)
        self.caches.grow(sequence, end)
        return end - sequence.computed

    def confirm(self, sequence: S, drafted: int, accepted: int) -> None:
        """So many drafted tokens were right, and are among its tokens now. What the others left is written over.

        A state has seen the wrong ones too. So the one from before the step is kept, and sees the right ones again.
        """
        self.caches.join(sequence, keep=accepted == drafted)
        if accepted < drafted and self._allowance.most.states:
            sequence.computed -= 1
        else:
            self.caches.book(sequence, sequence.computed + accepted)
        sequence.unscored += accepted

    def make_room(self) -> bool:
        """After a step with no work: have the caches grow for the first that waits. See `Allowance.insist`."""
        return self._allowance.insist(self.caches.needed_for(len(self.waiting[0].tokens) + _ROOM))

    def undo(self, work: Work[S]) -> None:
        """After a step that failed. It may have left anything in the caches, so all that runs is computed again."""
        for sequence, chunk in work:
            if chunk.logits:
                sequence.unscored = chunk.end - chunk.logits
        for sequence in reversed(list(self.running)):
            self._preempt(sequence)
        self.caches = CacheManager(self._allowance, self._window, self._longest_chunk)

    def _make_room_for_next_tokens(self) -> None:
        """The oldest is the last to give way, so it always ends."""
        for sequence in list(self.running):
            if self._has_outgrown_short_context(sequence):
                self._preempt(sequence)
            else:
                self.caches.slide(sequence)
        for sequence in list(self.running):
            while sequence in self._admitted and not self.caches.grow_by_one(sequence):
                self._preempt(Holdings(self.running).first_to_yield(self.running[1:]) or sequence)

    def _add_bulk(self, step: _Step[S], left: int) -> None:
        """Beside chats, even a sequence's first row counts."""
        alone = not step.chunks
        left = min(left, max(1, self._budget // (_BULK_ALONE if alone else _BULK_BESIDE_CHATS)))
        for sequence in [each for each in (*self.running, *self.waiting) if each.bulk]:
            if left or (alone and sequence in self._admitted):
                left -= max(0, self._offer(step, sequence, left + alone) - alone)

    def _offer(self, step: _Step[S], sequence: S, rows: int) -> int:
        if sequence in step.chunks or sequence in step.decoding:
            return 0
        if sequence not in self._admitted and not self._may_start(sequence, step):
            return 0
        if (end := self._end(sequence, rows, step)) == sequence.computed:
            return 0
        step.chunks[sequence] = chunk = self._chunk(sequence, end)
        return min(rows, len(chunk.tokens))

    def _may_start(self, sequence: S, step: _Step[S]) -> bool:
        """It waits for a start that another is computing, and behind a prompt of about its size that had no room."""
        if not step.admits or 2 * len(sequence.tokens) > step.refused.get(sequence.owner, math.inf):
            return False
        prompts = (each for each in self.running if not each.is_decoding and each.bulk <= sequence.bulk)
        if any(each.computed < len(each.tokens) and sequence.follows(each) for each in prompts):
            return False
        if not (admitted := self._admit(sequence, step)):
            step.refused[sequence.owner] = len(sequence.tokens)
        return admitted

    def _admit(self, sequence: S, step: _Step[S]) -> bool:
        """Start it if it fits, or if those who have more than their share can make room."""
        if self._has_outgrown_short_context(sequence):
            sequence.lengthen()
        if step.restore:
            if any(each.copied_state is not None for each in step.chunks.values()):  # which a restored one may replace
                return False
            step.restore(self.caches, sequence)
        while len(self.running) >= self._max_running or not self.caches.admit(sequence):
            holdings = Holdings(self.running)
            others = (each for at, each in enumerate(self.running) if (at or each.bulk) and each not in step.chunks)
            if not (victim := holdings.first_to_yield(each for each in others if holdings.must_yield(each, sequence))):
                return False
            step.decoding.pop(victim, None)
            self._preempt(victim)
        self.caches.grow_by_one(sequence)
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self.waiting.remove(sequence)
        self._admitted.add(sequence)
        insort(self.running, sequence, key=_RANK)
        return True

    def _end(self, sequence: S, rows: int, step: _Step[S]) -> int:
        """After up to so many of its tokens that are not computed. There is room for the first."""
        start = sequence.computed
        end = self.caches.fit(sequence, min(len(sequence.tokens), start + rows))
        for tile in sequence.tiles_between(start, end) if end > start else ():
            if not self._is_encoded(tile):
                return max(start, tile.start)
            if tile.bidirectional and end < tile.stop:
                if tile.start > start or step.is_overrun or self.caches.fit(sequence, tile.stop) < tile.stop:
                    return max(start, tile.start)
                step.is_overrun = True
                return tile.stop
        return end

    def _chunk(self, sequence: S, end: int) -> Chunk:
        chunk = self.caches.next_chunk(sequence, end)
        sequence.unscored += chunk.logits
        return chunk

    def _preempt(self, sequence: S) -> None:
        """It is computed again later, mostly from the prefix cache."""
        sequence.expected = sequence.computed
        self._release(sequence)
        insort(self.waiting, sequence, key=_RANK)

    def _release(self, sequence: S) -> None:
        self.running.remove(sequence)
        self._admitted.remove(sequence)
        self.caches.release(sequence)

    def _has_outgrown_short_context(self, sequence: S) -> bool:
        return len(sequence.tokens) > self._short_context and not sequence.long
