"""All of a model's caches as one. A sequence holds a part of each kind that the model's layers declare."""

from collections.abc import Iterable
from functools import partial

from roundhouse.generation.scheduling.allowance import Allowance
from roundhouse.generation.scheduling.block_tables import BlockTables
from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.generation.scheduling.state_cache import StateCache
from roundhouse.runtime.batch import Chunk
from roundhouse.runtime.cache import BLOCK_SIZE, CacheSizes


class CacheManager:
    def __init__(self, allowance: Allowance, window: int | None, rows: int) -> None:
        has, (blocks, window_blocks, states) = allowance.most, (partial(allowance.limit, kind) for kind in range(3))
        self._full = BlockTables(blocks, None, rows) if has.blocks else None
        self._windowed = BlockTables(window_blocks, window, rows) if has.window_blocks else None
        self.kv = {kind: each for kind, each in enumerate((self._full, self._windowed)) if each}
        self.states = StateCache(states, BLOCK_SIZE if self.kv else 1) if has.states else None

    @property
    def available(self) -> CacheSizes:
        """What no running sequence holds."""
        blocks, window_blocks = (each.pool.available() if each else 0 for each in (self._full, self._windowed))
        return CacheSizes(blocks, window_blocks, self.states.available() if self.states else 0)

    def needed_for(self, tokens: int) -> CacheSizes:
        """By one sequence of that length."""
        blocks, window_blocks = (each.most_held(tokens) if each else 0 for each in (self._full, self._windowed))
        return CacheSizes(blocks, window_blocks, bool(self.states))

    def admit(self, sequence: Sequence) -> bool:
        """Give it whatever of its start is cached, if there is room for all of it."""
        length = self.longest_hit(sequence)
        takes_over = bool(self.kv and length % BLOCK_SIZE)  # another sequence's last block and state
        if self.states and not takes_over and not self.states.available(1):
            return False
        fits = [each.admit(sequence, length) for each in self.kv.values()]
        if not all(fits):
            for each in self.kv.values():
                each.release(sequence)
            return False
        sequence.computed = length
        for each in self.kv.values() if takes_over else ():
            each.claim_end(sequence)
        if self.states:
            self.states.admit(sequence)
        return True

    def longest_hit(self, sequence: Sequence) -> int:
        """A prefix is reusable only if every kind of cache has it."""
        most = min((each.reach(sequence) for each in self.kv.values()), default=sequence.unscored)
        lengths: Iterable[int] = range(most, 0, -BLOCK_SIZE)
        if self.states:
            lengths = self.states.cached_lengths(sequence, min(most + BLOCK_SIZE - 1, sequence.unscored))
        return next(
            (length for length in lengths if all(each.can_resume(sequence, length) for each in self.kv.values())), 0
        )

    def slide(self, sequence: Sequence) -> None:
        """Only once its last chunk has run."""
        if self._windowed:
            self._windowed.slide(sequence)

    def fit(self, sequence: Sequence, end: int) -> int:
        """How far towards `end` it can grow if nobody gives way."""
        for each in self.kv.values():
            end = each.fit(sequence, end)
        return end

    def grow(self, sequence: Sequence, end: int) -> None:
        for each in self.kv.values():
            each.grow(sequence, end)

    def grow_by_one(self, sequence: Sequence) -> bool:
        """Whether it now has room for its next token."""
        if fits := self.fit(sequence, end := sequence.computed + 1) == end:
            self.grow(sequence, end)
        return fits

    def book(self, sequence: Sequence, end: int) -> None:
        """Count its tokens up to `end` as computed."""
        for each in self.kv.values():
            each.publish(sequence, end)
        sequence.computed = end

    def next_chunk(self, sequence: Sequence, end: int) -> Chunk:
        """Booked as computed. It ends earlier where a snapshot of the state is due."""
        start, source = sequence.computed, None
        if self.states:
            end, source = self.states.advance(sequence, end)
        self.grow(sequence, end)
        # Each layer stores all of a step's keys before any query reads them, so a block can be shared
        # in the very step that fills it: requests that arrive together compute their common prefix once.
        self.book(sequence, end)
        return Chunk(
            sequence.tokens[start:end],
            start,
            self._full.tables[sequence] if self._full else (),
            logits=max(0, end - sequence.unscored),
            adapter=sequence.adapter,
            long=sequence.long,
            window_blocks=self._windowed.tables[sequence] if self._windowed else None,
            state=sequence.state,
            state_source=source,
        )

    def fork(self, sequence: Sequence, chunk: Chunk) -> bool:
        """Have a chunk that may prove wrong run on a copy of the state, until `join`. False if there is no room."""
        if self.states:
            if (fork := self.states.fork(sequence)) is None:
                return False
            chunk.state, chunk.state_source = fork, sequence.state
        return True

    def join(self, sequence: Sequence, *, keep: bool) -> None:
        if self.states:
            self.states.join(sequence, keep=keep)

    def release(self, sequence: Sequence) -> None:
        has_snapshot = self.states and self.states.release(sequence)
        for each in self.kv.values():
            if has_snapshot and sequence.computed % BLOCK_SIZE:
                each.publish_end(sequence)
            each.release(sequence)
        sequence.computed = 0

    def check(self) -> None:
        """Assert that the books balance."""
        for each in self.kv.values():
            each.check()
        if self.states:
            self.states.check()
