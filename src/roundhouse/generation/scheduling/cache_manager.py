"""All of a model's caches as one. A sequence holds a part of each kind that the model's layers declare."""

from collections.abc import Iterable

from roundhouse.generation.scheduling.block_tables import BlockTables
from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.generation.scheduling.state_cache import StateCache
from roundhouse.runtime.batch import Chunk
from roundhouse.runtime.cache import BLOCK_SIZE, CacheSizes


class CacheManager:
    def __init__(self, sizes: CacheSizes, window: int | None, rows: int) -> None:
        self._full = BlockTables(sizes.blocks, None, rows) if sizes.blocks else None
        self._windowed = BlockTables(sizes.window_blocks, window, rows) if sizes.window_blocks else None
        self._kv = [each for each in (self._full, self._windowed) if each]
        self._states = StateCache(sizes.states, BLOCK_SIZE if self._kv else 1) if sizes.states else None

    @property
    def available(self) -> CacheSizes:
        """What no running sequence holds."""
        blocks, window_blocks = (each.pool.available if each else 0 for each in (self._full, self._windowed))
        return CacheSizes(blocks, window_blocks, self._states.available if self._states else 0)

    def admit(self, sequence: Sequence) -> bool:
        """Give it whatever of its start is cached, if there is room for all of it."""
        if self._states and not self._states.available:
            return False
        length = self._longest_hit(sequence)
        fits = [each.admit(sequence, length) for each in self._kv]
        if not all(fits):
            for each in self._kv:
                each.release(sequence)
            return False
        sequence.computed = length
        if self._states:
            self._states.admit(sequence)
        return True

    def _longest_hit(self, sequence: Sequence) -> int:
        """A prefix is reusable only if every kind of cache has it."""
        most = min((each.reach(sequence) for each in self._kv), default=sequence.unscored)
        lengths: Iterable[int] = range(most, 0, -BLOCK_SIZE)
        if self._states:
            lengths = self._states.cached_lengths(sequence, most)
        return next((length for length in lengths if all(each.can_resume(sequence, length) for each in self._kv)), 0)

    def slide(self, sequence: Sequence) -> None:
        """Only once its last chunk has run."""
        if self._windowed:
            self._windowed.slide(sequence)

    def fit(self, sequence: Sequence, end: int) -> int:
        """How far towards `end` it can grow if nobody gives way."""
        for each in self._kv:
            end = min(end, each.capacity(sequence))
        return end

    def grow(self, sequence: Sequence, end: int) -> None:
        for each in self._kv:
            each.grow(sequence, end)

    def book(self, sequence: Sequence, end: int) -> None:
        """Count its tokens up to `end` as computed."""
        for each in self._kv:
            each.publish(sequence, end)
        sequence.computed = end

    def next_chunk(self, sequence: Sequence, end: int) -> Chunk:
        """Booked as computed. It ends earlier where a snapshot of the state is due."""
        start, source = sequence.computed, None
        if self._states:
            end, source = self._states.advance(sequence, end)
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

    def release(self, sequence: Sequence) -> None:
        for each in self._kv:
            each.release(sequence)
        if self._states:
            self._states.release(sequence)
        sequence.computed = 0

    def check(self) -> None:
        """Assert that the books balance."""
        for each in self._kv:
            each.check()
        if self._states:
            self._states.check()
