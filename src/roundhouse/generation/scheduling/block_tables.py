"""Each running sequence's blocks in one kind of KV cache: that of the layers with a window, or of those without."""

from collections.abc import Callable
from itertools import takewhile

from roundhouse.generation.scheduling.block_pool import BlockPool
from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.runtime.cache import BLOCK_SIZE, blocks_for, first_block, most_window_blocks

DROPPED = -1  # in a table, for a block that its window has left behind


class BlockTables:
    def __init__(self, limit: Callable[[int], int], window: int | None, rows: int) -> None:
        """`rows` is the most tokens that one step computes of a sequence."""
        self.pool, self.window, self._rows = BlockPool(limit), window, rows
        self.tables: dict[Sequence, list[int]] = {}

    def most_held(self, tokens: int) -> int:
        """The blocks that a sequence holds at once while so many of its tokens are computed."""
        return min(blocks_for(tokens), most_window_blocks(self.window, self._rows) if self.window else tokens)

    def reach(self, sequence: Sequence) -> int:
        """No more of its tokens than these can be in whole blocks of the prefix cache."""
        if self.window:
            return sequence.unscored // BLOCK_SIZE * BLOCK_SIZE
        return BLOCK_SIZE * sum(1 for _ in takewhile(self.pool.__contains__, sequence.reusable_hashes()))

    def visible(self, length: int) -> range:
        """The whole blocks that the token after so many sees."""
        return range(first_block(length, self.window), length // BLOCK_SIZE)

    def can_resume(self, sequence: Sequence, length: int) -> bool:
        """For a length in the block after its `reach`, or before: whether all that the next token sees is cached."""
        needed = self.visible(length) if self.window else range(0)
        has_end = length % BLOCK_SIZE == 0 or sequence.hash_of_first(length) in self.pool
        return has_end and all(sequence.hash(index) in self.pool for index in reversed(needed))

    def admit(self, sequence: Sequence, length: int) -> bool:
        """Hold what is cached of its start, and say whether the rest would fit beside the others' prompts."""
        first = first_block(length, self.window)
        promised = sum(self._still_needed(each, each.computed) for each in self.tables if not each.is_decoding)
        ends = (min(length, (index + 1) * BLOCK_SIZE) for index in range(first, blocks_for(length)))
        shared = [self.pool.share(sequence.hash_of_first(end)) for end in ends]
        self.tables[sequence] = [DROPPED] * first + shared
        needed = promised + self._still_needed(sequence, length)
        return needed <= self.pool.available(needed)

    def _still_needed(self, sequence: Sequence, computed: int) -> int:
        first = first_block(computed, self.window)
        return max(0, self.most_held(len(sequence.tokens) - first * BLOCK_SIZE) - len(self.tables[sequence]) + first)

    def slide(self, sequence: Sequence) -> None:
        """Let go of what lies before its window. That stays in the prefix cache until the blocks are needed."""
        table, stop = self.tables[sequence], first_block(sequence.computed, self.window)
        start = stop
        while start and table[start - 1] != DROPPED:
            start -= 1
        self.pool.release(table[start:stop])
        table[start:stop] = [DROPPED] * (stop - start)

    def fit(self, sequence: Sequence, end: int) -> int:
        """How far towards `end` it can grow if nobody gives way."""
        held = len(self.tables[sequence])
        return min(end, BLOCK_SIZE * (held + self.pool.available(blocks_for(end) - held)))

    def grow(self, sequence: Sequence, end: int) -> None:
        table = self.tables[sequence]
        table += [self.pool.take() for _ in range(len(table), blocks_for(end))]

    def publish(self, sequence: Sequence, end: int) -> None:
        """Put the blocks that its tokens up to `end` fill in the prefix cache."""
        for index in range(sequence.computed // BLOCK_SIZE, end // BLOCK_SIZE):
            self.pool.publish(self.tables[sequence][index], sequence.hash(index))

    def publish_end(self, sequence: Sequence) -> None:
        """Its last block, which is not full, for the one sequence that goes on from just there."""
        if (block := self.tables[sequence][sequence.computed // BLOCK_SIZE]) != DROPPED:
            self.pool.publish(block, sequence.hash_of_first(sequence.computed))

    def claim_end(self, sequence: Sequence) -> None:
        self.pool.withdraw(self.tables[sequence][-1])

    def release(self, sequence: Sequence) -> None:
        self.pool.release([block for block in self.tables.pop(sequence) if block != DROPPED])

    def check(self) -> None:
        self.pool.check(block for table in self.tables.values() for block in table if block != DROPPED)
