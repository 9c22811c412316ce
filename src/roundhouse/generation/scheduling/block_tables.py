"""Each running sequence's blocks in one kind of KV cache: that of the layers with a window, or of those without."""

from itertools import takewhile

from roundhouse.generation.scheduling.block_pool import BlockPool
from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.runtime.cache import BLOCK_SIZE, blocks_for, first_block, most_window_blocks

DROPPED = -1  # in a table, for a block that its window has left behind


class BlockTables:
    def __init__(self, blocks: int, window: int | None, rows: int) -> None:
        """`rows` is the most tokens that one step computes of a sequence."""
        self.pool, self._window = BlockPool(blocks), window
        self._most = most_window_blocks(window, rows) if window else blocks
        self.tables: dict[Sequence, list[int]] = {}

    def reach(self, sequence: Sequence) -> int:
        """No more of its tokens than these can be in the prefix cache."""
        if self._window:
            return sequence.unscored // BLOCK_SIZE * BLOCK_SIZE
        return BLOCK_SIZE * sum(1 for _ in takewhile(self.pool.__contains__, sequence.reusable_hashes()))

    def can_resume(self, sequence: Sequence, length: int) -> bool:
        """For a length within its `reach`: whether all that the next token attends to is cached."""
        needed = range(first_block(length, self._window), length // BLOCK_SIZE) if self._window else range(0)
        return all(sequence.hash(index) in self.pool for index in reversed(needed))

    def admit(self, sequence: Sequence, length: int) -> bool:
        """Hold what is cached of its start, and say whether the rest of its tokens would fit."""
        first = first_block(length, self._window)
        shared = [self.pool.share(sequence.hash(index)) for index in range(first, length // BLOCK_SIZE)]
        self.tables[sequence] = [DROPPED] * first + shared
        needed = blocks_for(len(sequence.tokens)) - first
        return (min(needed, self._most) if self._window else needed) - len(shared) <= self.pool.available

    def slide(self, sequence: Sequence) -> None:
        """Let go of what lies before its window. That stays in the prefix cache until the blocks are needed."""
        table, stop = self.tables[sequence], first_block(sequence.computed, self._window)
        start = stop
        while start and table[start - 1] != DROPPED:
            start -= 1
        self.pool.release(table[start:stop])
        table[start:stop] = [DROPPED] * (stop - start)

    def capacity(self, sequence: Sequence) -> int:
        """The length to which it can grow if nobody gives way."""
        return BLOCK_SIZE * (len(self.tables[sequence]) + self.pool.available)

    def grow(self, sequence: Sequence, end: int) -> None:
        table = self.tables[sequence]
        table += [self.pool.take() for _ in range(len(table), blocks_for(end))]

    def publish(self, sequence: Sequence, end: int) -> None:
        """Put the blocks that its tokens up to `end` fill in the prefix cache."""
        for index in range(sequence.computed // BLOCK_SIZE, end // BLOCK_SIZE):
            self.pool.publish(self.tables[sequence][index], sequence.hash(index))

    def release(self, sequence: Sequence) -> None:
        self.pool.release([block for block in self.tables.pop(sequence) if block != DROPPED])

    def check(self) -> None:
        self.pool.check(block for table in self.tables.values() for block in table if block != DROPPED)
