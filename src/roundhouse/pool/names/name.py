"""A name: its stored record, and what is happening to it right now."""

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import Cancelled, Conflict, ModelError, NotFound, RoundhouseError
from roundhouse.core.events import Progress
from roundhouse.core.fairness import Capacity
from roundhouse.core.spec import ModelSpec
from roundhouse.pool.names.changes import Expected
from roundhouse.pool.names.trial import Trial
from roundhouse.pool.settings import Settings
from roundhouse.store.instance import NameRecord, Version

_GOLDEN = (math.sqrt(5) - 1) / 2


def settings_of(record: NameRecord | None) -> Settings:
    return Settings(**{**record.settings, **record.serving[0].spec.behaviour}) if record else Settings()


class Name:
    def __init__(self, name: str, record: NameRecord | None, max_queue: int) -> None:
        self.name = name
        self.record = record
        self.lock = asyncio.Lock()  # orders changes, first come first served
        self.changes = 0  # under way or waiting for the lock
        self.incoming: ModelSpec | None = None
        self.outgoing: tuple[ModelSpec, Callable[[], float]] | None = None  # of a rolling swap, with its share
        self.progress: Progress | None = None
        self.error: RoundhouseError | None = None  # of the last change
        self.failures: deque[dict[str, Any]] = deque(maxlen=limits.FAILURES)  # of requests; never written anywhere
        self.queue = Capacity(max_queue, "requests")  # the open ones
        self.reason = ""  # of the change under way, for its history
        self.required = False  # named at start, so readiness waits for it
        self.has_served = False
        self.asked = self.turn = 0  # the numbers of the latest change, and of the one under way
        self.changer: asyncio.Task[Any] | None = None  # of that one
        self._cancelled = 0  # changes up to this number
        self._wait: asyncio.Timeout | None = None
        self._draws = 0
        self._trial: Trial | None = None
        self._settings: tuple[NameRecord | None, Settings] = None, Settings()

    @property
    def settings(self) -> Settings:
        """With the behaviour of its version; during a split, of the settled one."""
        if (record := self.record) is not self._settings[0]:
            self._settings = record, settings_of(record)
        return self._settings[1]

    @property
    def serving(self) -> tuple[Version, ...]:
        return self.record.serving if self.record else ()

    @property
    def trial(self) -> Trial | None:
        """During a split."""
        versions = tuple(each.spec.version for each in self.serving)
        if not self._trial or self._trial.versions != versions:
            self._trial = Trial(versions) if len(versions) == 2 else None
        return self._trial

    def check_serves(self, expected: Expected) -> None:
        versions = [each.spec.version for each in self.serving]
        if expected is None or (expected in versions if isinstance(expected, str) else expected == versions):
            return
        serves = f"the version {' and '.join(versions)}" if versions else "no version"
        if not expected:
            raise Conflict(f"{self.name} already serves {serves}. Nothing was changed.", "expect")
        raise Conflict(f"{self.name} serves {serves}, not {expected!r:.40}. Nothing was changed.", "expect")

    @property
    def is_cancellable(self) -> bool:
        return self._wait is not None

    def cancel(self) -> None:
        """Each change that was asked for until now fails, if it is or comes to be in a `cancellable` block."""
        self._cancelled = self.asked
        if self._wait and not self._wait.expired():
            self._wait.reschedule(0)

    def check_wanted(self) -> None:
        if self.turn <= self._cancelled:
            raise Cancelled(f"The change to {self.name} was cancelled.") from None

    @contextlib.asynccontextmanager
    async def cancellable(self) -> AsyncIterator[None]:
        """For the slow parts of a change, which leave nothing half made when they are broken off."""
        if asyncio.current_task() is not self.changer:  # a dry run
            yield
            return
        self.check_wanted()
        try:
            async with asyncio.timeout(None) as self._wait:
                yield
        except TimeoutError:
            self.check_wanted()
            raise
        finally:
            self._wait = None

    def draw(self) -> float:
        """Numbers that fill [0, 1) evenly from the start, so that a split holds over few requests too."""
        self._draws += 1
        return self._draws * _GOLDEN % 1

    def route(self, draw: float) -> ModelSpec | None:
        """None while the first version is on its way."""
        if self.outgoing and draw < self.outgoing[1]():
            return self.outgoing[0]
        if self.record:
            return self.serving[-1 if self.record.split is None or draw < self.record.split else 0].spec
        if self.changes:
            return None
        if self.error:  # which may name the server's folders
            raise ModelError(f"The model {self.name!r} failed to load. The server's log says why.", "model")
        raise NotFound(f"The model {self.name!r} was removed.", "model")

    def version(self, version: str) -> Version:
        versions = {each.spec.version: each for each in self.record.kept} if self.record else {}
        if version not in versions:
            raise NotFound(f"The model {self.name!r} has no version {version!r:.40}.", "model")
        return versions[version]
