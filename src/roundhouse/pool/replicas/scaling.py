"""How many replicas a model's queue calls for."""

import math
from dataclasses import dataclass

from roundhouse.pool.settings import Settings

_BURST_SECONDS = 1  # a queue that is gone sooner than this is not worth a replica


@dataclass
class Bounds:
    least: int = 1
    most: int = 1
    target_load: float = math.inf  # open requests for each replica
    cooldown: float = 0

    def widen(self, settings: Settings) -> None:
        """Names that share a base share its replicas, and each gets at least what it asks for."""
        self.least = max(self.least, settings.workers)
        self.most = max(self.most, settings.workers, settings.max_workers or 0)
        if settings.max_workers:
            self.target_load = min(self.target_load, settings.target_load)
            self.cooldown = max(self.cooldown, settings.cooldown)


class Scale:
    """It rises once the queue has been too long for a second, and falls to the most that a whole cooldown needed."""

    def __init__(self) -> None:
        self.count = 1
        self._enough_at = self._needed_at = -math.inf
        self._peak = 0  # since all were needed

    def hold(self, count: int, now: float) -> None:
        self.count, self._enough_at, self._needed_at, self._peak = count, now, now, 0

    def update(self, bounds: Bounds, load: int, now: float) -> int:
        called_for = min(bounds.most, max(bounds.least, math.ceil(load / bounds.target_load)))
        self.count = min(bounds.most, max(bounds.least, self.count))
        if called_for >= self.count:
            self._needed_at, self._peak = now, 0
        if called_for <= self.count or self._enough_at < 0:
            self._enough_at = now
        if called_for < self.count:
            self._peak = max(self._peak, called_for)
        if now - self._enough_at >= _BURST_SECONDS:
            self.hold(called_for, now)
        elif called_for < self.count and now - self._needed_at >= bounds.cooldown:
            self.hold(self._peak, now)
        return self.count
