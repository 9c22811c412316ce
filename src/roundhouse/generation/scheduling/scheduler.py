"""Decides which tokens each step computes. Prefill, decoding and cache hits are one case: catch a sequence up."""

import hashlib
from bisect import bisect_right, insort_left, insort_right
from collections.abc import Iterator
from operator import attrgetter
from typing import Generic, TypeVar

from roundhouse.generation.scheduling.block_pool import BlockPool, chain
from roundhouse.runtime.batch import BLOCK_SIZE, Adapter, Chunk


class Sequence:
    def __init__(
        self,
        tokens: list[int],
        *,
        score_from: int | None = None,
        bulk: bool = False,
        adapter: Adapter | None = None,
        salt: str = "",
    ) -> None:
        self.tokens, self.bulk, self.adapter = tokens, bulk, adapter
        self.unscored = (
            len(tokens) - 1 if score_from is None else score_from
        )  # the first position whose logits are still needed
        self.computed = 0  # tokens whose keys and values are in `blocks`
        self.blocks: list[int] = []
        self.cached: int | None = None  # tokens that the prefix cache had when it first ran
        self.root = hashlib.sha256(
            repr((adapter and adapter.digest, salt)).encode()
        ).digest()  # shares no cache with another
        self.long = False
        self._hashes = [self.root]  # then one for each block

    def lengthen(self) -> None:
        """From now on it is rotated by the angles for long sequences, so its blocks are not those of a short one."""
        self.long, self._hashes = True, [chain(self.root, [])]

    def hash(self, block: int) -> bytes:
        for index in range(len(self._hashes) - 1, block + 1):
            self._hashes.append(chain(self._hashes[-1], self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]))
        return self._hashes[block + 1]

    def reusable_hashes(self) -> Iterator[bytes]:
        return map(self.hash, range(self.unscored // BLOCK_SIZE))


S = TypeVar("S", bound=Sequence)
_RANK = attrgetter("bulk")


class Scheduler(Generic[S]):
    """First come, first served, with bulk work behind the rest.

    A step gives each running sequence one token, and shares out `prefill` more: half as many while an answer waits
    for its next token.
    """

    def __init__(self, blocks: int, prefill: int, max_running: int, short: int = 2**62) -> None:
        self.blocks, self._short = BlockPool(blocks), short
        self.waiting: list[S] = []
        self.running: list[S] = []
        self._prefill, self._max_running = prefill, max_running

    def add(self, sequence: S) -> None:
        insort_right(self.waiting, sequence, key=_RANK)

    def remove(self, sequence: S) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[tuple[S, Chunk]]:
        """The next step, booked as done: the caller must run it, or throw this scheduler away."""
        work: list[tuple[S, Chunk]] = []
        talking = any(each.computed + 1 == len(each.tokens) and not each.bulk for each in self.running)
        budget = self._prefill // 2 if talking else self._prefill
        for sequence in [each for each in self.running if len(each.tokens) > self._short and not each.long]:
            self._requeue(sequence)
        while (budget and self._admit(len(work))) or len(work) < len(self.running):
            sequence = self.running[len(work)]
            if sequence.bulk and not (work and work[-1][0].bulk):
                # Beside chats, bulk work gets the few rows that a memory-bound step carries for free. Alone, it
                # keeps its steps short, since a chat that arrives must wait for the one under way.
                budget = min(budget, max(1, self._prefill // (40 if work else 4)))
            beside_chats = sequence.bulk and bool(work) and not work[0][0].bulk
            if beside_chats and (budget := budget - 1) < 0:
                break
            end = min(len(sequence.tokens), sequence.computed + 1 + budget)
            if not self._has_room(sequence, end):
                self._requeue(self.running[-1])
                budget = 0
                continue
            budget -= end - sequence.computed - 1
            work.append((sequence, self._advance(sequence, end)))
        return work

    def reserve(self, sequence: S, guesses: int) -> int:
        """BlockPool for up to so many tokens after those scheduled, if nobody has to give way. Returns how many fit."""
        end = min(sequence.computed + guesses, BLOCK_SIZE * (len(sequence.blocks) + self.blocks.available))
        end = end if sequence.long else min(end, self._short)
        sequence.blocks += [self.blocks.take() for _ in range(len(sequence.blocks), _blocks_for(end))]
        return end - sequence.computed

    def confirm(self, sequence: S, guesses: int) -> None:
        """So many of them were right, and are among its tokens now. What the others left is written over."""
        self._book(sequence, sequence.computed + guesses)
        sequence.unscored += guesses

    def _has_room(self, sequence: S, end: int) -> bool:
        return _blocks_for(end) - len(sequence.blocks) <= self.blocks.available

    def _admit(self, position: int) -> bool:
        """Start the first waiting sequence, if it belongs at this position among the running, and fits."""
        if not self.waiting or position != bisect_right(self.running, self.waiting[0].bulk, key=_RANK):
            return False
        sequence = self.waiting[0]
        if len(sequence.tokens) > self._short and not sequence.long:
            sequence.lengthen()
        if not self._place(sequence, position):
            return False
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self.running.insert(position, self.waiting.pop(0))
        return True

    def _place(self, sequence: S, position: int) -> bool:
        """Give it whatever of its start is cached, if there is room for all of it."""
        shared = self.blocks.share(sequence.reusable_hashes())
        if not self._make_room(position, _blocks_for(len(sequence.tokens)) - len(shared)):
            self.blocks.release(shared)
            return False
        sequence.blocks, sequence.computed = shared, len(shared) * BLOCK_SIZE
        return True

    def _make_room(self, position: int, blocks: int) -> bool:
        """Only those that rank behind this position give way."""
        while blocks > self.blocks.available or len(self.running) >= self._max_running:
            if position == len(self.running):
                return False
            self._requeue(self.running[-1])
        return True

    def _requeue(self, sequence: S) -> None:
        """It is computed again later, mostly from the prefix cache."""
        self.running.remove(sequence)
        self._release(sequence)
        insort_left(self.waiting, sequence, key=_RANK)

    def _advance(self, sequence: S, end: int) -> Chunk:
        start = sequence.computed
        sequence.blocks += [self.blocks.take() for _ in range(len(sequence.blocks), _blocks_for(end))]
        # Each layer stores all of a step's keys before any query reads them, so a block can be shared
        # in the very step that fills it: requests that arrive together compute their common prefix once.
        self._book(sequence, end)
        logits = max(0, end - sequence.unscored)
        sequence.unscored += logits
        return Chunk(sequence.tokens[start:end], start, sequence.blocks, logits, sequence.adapter, long=sequence.long)

    def _book(self, sequence: S, end: int) -> None:
        for index in range(sequence.computed // BLOCK_SIZE, end // BLOCK_SIZE):
            self.blocks.publish(sequence.blocks[index], sequence.hash(index))
        sequence.computed = end

    def _release(self, sequence: S) -> None:
        self.blocks.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0


def _blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
