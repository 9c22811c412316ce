"""How much of its caches a model may fill so far. The memory budget is charged for that alone."""

import time
from collections.abc import Callable

from roundhouse.runtime.cache import CacheSizes

_STEP_BYTES, _STEP_SHARE = 2**24, 8  # a cache grows by at least so much, and by an eighth, so that it asks seldom
_RETRY_SECONDS = 1  # after a refusal


class Allowance:
    def __init__(
        self,
        most: CacheSizes,
        least: CacheSizes | None = None,
        unit_bytes: CacheSizes = CacheSizes(),  # noqa: B008 (it is a tuple)
        grow: Callable[[int, bool], bool] = lambda *_: True,
    ) -> None:
        """`grow` is the `Host`'s."""
        self.most, self._least, self._unit_bytes, self._grow = most, least or most, unit_bytes, grow
        self.sizes, self._retry_at = self._least, 0.0

    def limit(self, kind: int, wanted: int = 0) -> int:
        """The units that one kind of cache may have, after asking for so many."""
        if (size := self.sizes[kind]) < min(wanted, self.most[kind]) and time.monotonic() >= self._retry_at:
            step = max(size // _STEP_SHARE, _STEP_BYTES // max(1, self._unit_bytes[kind]))
            if not self._ask(CacheSizes(*(max(wanted, size + step) * (each == kind) for each in range(3))), False):
                self._retry_at = time.monotonic() + _RETRY_SECONDS
        return self.sizes[kind]

    def insist(self, needed: CacheSizes) -> bool:
        """For a sequence that does not fit even alone. False while other models make room, and `NoRoom` if none can."""
        return self._ask(needed, True)

    def give_back(self) -> int:
        """Once the caches are empty. Returns the bytes."""
        freed, self.sizes = self.sizes.dot(self._unit_bytes) - self._least.dot(self._unit_bytes), self._least
        return freed

    def _ask(self, wanted: CacheSizes, needed: bool) -> bool:
        sizes = CacheSizes(*map(max, self.sizes, map(min, wanted, self.most)))
        more = sizes.dot(self._unit_bytes) - self.sizes.dot(self._unit_bytes)
        if more and not self._grow(more, needed):
            return False
        self.sizes = sizes
        return True
