"""Decides which tokens each step computes: who is admitted, who decodes, who prefills how much, who is preempted."""

from bisect import bisect_right, insort_left, insort_right
from collections.abc import Callable
from operator import attrgetter
from typing import Generic, TypeVar

from roundhouse.generation.scheduling.allowance import Allowance
from roundhouse.generation.scheduling.cache_manager import CacheManager
from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.runtime.batch import Chunk

S = TypeVar("S", bound=Sequence)
Work = list[tuple[S, Chunk]]
Restore = Callable[[CacheManager, Sequence], None]  # adds to the prefix cache what a sequence could use

# What the prefill budget is divided by.
_WHILE_DECODING = 2  # someone waits for this step's token, so it is kept shorter
_BULK_ALONE = 4  # a chat that arrives must wait for the step under way
_BULK_BESIDE_CHATS = 40  # only the few rows that a step carries for free while it waits for the weights
_ROOM = 256  # tokens of its answer, beside a prompt that other models must make room for
_RANK = attrgetter("bulk")


class Scheduler(Generic[S]):
    """First come, first served, with bulk work behind the rest.

    A step gives each running sequence one token, and shares out a budget of `prefill` more.
    """

    def __init__(
        self,
        allowance: Allowance,
        prefill: int,
        max_running: int,
        window: int | None = None,
        short_context: int = 2**62,
    ) -> None:
        self._allowance, self._window, self._short_context = allowance, window, short_context
        self._budget, self._max_running = prefill, max_running
        self.caches = CacheManager(allowance, window, prefill)
        self.waiting: list[S] = []
        self.running: list[S] = []

    def add(self, sequence: S) -> None:
        insort_right(self.waiting, sequence, key=_RANK)

    def remove(self, sequence: S) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.caches.release(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self, restore: Restore | None = None) -> Work[S]:
        """The next step, booked as done: the caller must run it, or `undo` it."""
        work: Work[S] = []
        chatting = any(each.is_decoding and not each.bulk for each in self.running)
        budget = self._budget // _WHILE_DECODING if chatting else self._budget
        for sequence in list(self.running):
            if self._has_outgrown_short_context(sequence):
                self._preempt(sequence)
            else:
                self.caches.slide(sequence)
        while (budget and self._admit(work, restore)) or len(work) < len(self.running):
            sequence = self.running[len(work)]
            if sequence.bulk and (budget := self._bulk_budget(budget, work)) < 0:
                break
            extra = min(budget, len(sequence.tokens) - sequence.computed - 1)
            if chunk := self._decode(sequence) if sequence.is_decoding else self._prefill(sequence, extra):
                work.append((sequence, chunk))
                budget -= len(chunk.tokens) - 1
            else:
                self._preempt(self.running[-1])
                budget = 0
        return work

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
        self.caches = CacheManager(self._allowance, self._window, self._budget)

    def _bulk_budget(self, budget: int, work: Work[S]) -> int:
        """What is left for one more bulk sequence. Beside chats, even its first token counts."""
        if not (work and work[-1][0].bulk):
            budget = min(budget, max(1, self._budget // (_BULK_BESIDE_CHATS if work else _BULK_ALONE)))
        return budget - 1 if work and not work[0][0].bulk else budget

    def _admit(self, work: Work[S], restore: Restore | None) -> bool:
        """Start the first waiting sequence, if it belongs next among the running, and fits."""
        position = len(work)
        if not self.waiting or position != bisect_right(self.running, self.waiting[0].bulk, key=_RANK):
            return False
        sequence = self.waiting[0]
        if self._has_outgrown_short_context(sequence):
            sequence.lengthen()
        if restore:
            if any(chunk.copied_state is not None for _, chunk in work):  # which a restored state might replace
                return False
            restore(self.caches, sequence)
        while len(self.running) >= self._max_running or not self.caches.admit(sequence):
            if position == len(self.running):  # only those that rank behind it give way
                return False
            self._preempt(self.running[-1])
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self.running.insert(position, self.waiting.pop(0))
        return True

    def _decode(self, sequence: S) -> Chunk | None:
        """Its latest token. None if the cache is full."""
        return self._prefill(sequence, 0)

    def _prefill(self, sequence: S, extra: int) -> Chunk | None:
        """Its next token that is not computed, and so many more. None if the cache is full."""
        end = sequence.computed + 1 + extra
        if self.caches.fit(sequence, end) < end:
            return None
        chunk = self.caches.next_chunk(sequence, end)
        sequence.unscored += chunk.logits
        return chunk

    def _preempt(self, sequence: S) -> None:
        """It is computed again later, mostly from the prefix cache."""
        self.remove(sequence)
        insort_left(self.waiting, sequence, key=_RANK)

    def _has_outgrown_short_context(self, sequence: S) -> bool:
        return len(sequence.tokens) > self._short_context and not sequence.long
