"""Who holds which KV page, and the prefix cache: full pages found again by a hash of all tokens up to their end."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def chain(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(parent + array("I", tokens).tobytes()).digest()


class Pages:
    def __init__(self, total: int) -> None:
        self.total = total
        self._holders: list[int] = []  # by page; a page past its end has never been touched and takes no memory
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and held by nobody, oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.total - len(self._holders) + len(self._free) + len(self._idle)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif len(self._holders) < self.total:
            page = len(self._holders)
            self._holders.append(0)
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hash_of.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, hashes: Iterable[bytes]) -> list[int]:
        """Hold the longest cached run of these pages."""
        pages = []
        for key in hashes:
            if (page := self._by_hash.get(key)) is None:
                break
            self._idle.pop(page, None)
            self._holders[page] += 1
            pages.append(page)
        return pages

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._by_hash:
            self._by_hash[key], self._hash_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a prefix is evicted from its end, and its start stays usable
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._hash_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def check(self, held: Iterable[int]) -> None:
        """Assert that the books balance, given every page of every sequence."""
        counts = Counter(held)
        assert self._holders == [counts[page] for page in range(len(self._holders))]
        assert sorted([*counts, *self._free, *self._idle]) == list(range(len(self._holders)))
        assert self._by_hash == {key: page for page, key in self._hash_of.items()}
        assert all(page in self._hash_of for page in self._idle)
        assert not any(page in self._hash_of for page in self._free)
