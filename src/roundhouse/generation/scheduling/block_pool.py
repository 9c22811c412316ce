"""Who holds which KV block, and the prefix cache: full blocks found again by a hash of all tokens up to their end."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence


class BlockPool:
    def __init__(self, limit: Callable[[int], int]) -> None:
        """`limit` is told how many blocks are wanted in all, and says how many there may be."""
        self._limit = limit
        self._holders: list[int] = []  # by block; a block past its end has never been touched and takes no memory
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and held by nobody, oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    def available(self, wanted: int = 0) -> int:
        """It first tries to grow, so that so many can be taken with nothing evicted."""
        used = len(self._holders) - len(self._free)
        return self._limit(used + wanted) - used + len(self._idle)

    def take(self) -> int:
        if self._free:
            block = self._free.pop()
        elif len(self._holders) < self._limit(0):
            block = len(self._holders)
            self._holders.append(0)
        else:
            block, _ = self._idle.popitem(last=False)
            self.withdraw(block)
        self._holders[block] = 1
        return block

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_hash

    def share(self, key: bytes) -> int:
        """Hold a cached block."""
        block = self._by_hash[key]
        self._idle.pop(block, None)
        self._holders[block] += 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._by_hash and block not in self._hash_of:
            self._by_hash[key], self._hash_of[block] = block, key

    def restore(self, keys: Sequence[bytes], fill: Callable[[bytes, int], bool]) -> None:
        """Add the blocks of a prefix that are missing, for as long as there is room and they can be filled."""
        held = [self.share(key) for key in keys if key in self]
        missing = [key for key in keys if key not in self]
        for key in missing[: max(0, self.available(len(missing)))]:
            held.append(self.take())
            if not fill(key, held[-1]):
                break
            self.publish(held[-1], key)
        self.release(held)

    def withdraw(self, block: int) -> None:
        """Take it out of the prefix cache."""
        del self._by_hash[self._hash_of.pop(block)]

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that a prefix is evicted from its end, and its start stays usable
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._free.append(block)

    def check(self, held: Iterable[int]) -> None:
        """Assert that the books balance, given every block of every sequence."""
        counts = Counter(held)
        assert self._holders == [counts[block] for block in range(len(self._holders))]
        assert sorted([*counts, *self._free, *self._idle]) == list(range(len(self._holders)))
        assert self._by_hash == {key: block for block, key in self._hash_of.items()}
        assert all(block in self._hash_of for block in self._idle)
        assert not any(block in self._hash_of for block in self._free)
