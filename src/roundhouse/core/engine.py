"""The one call shape, and what an engine is given when it loads."""

from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from roundhouse.core.events import Event, ModelInfo, Progress
from roundhouse.core.requests import Request
from roundhouse.core.spec import ModelSpec

Events = AsyncGenerator[Event, None]
Report = Callable[[Progress], None]


class Engine(Protocol):
    """Turns requests into events, many at once."""

    @property
    def info(self) -> ModelInfo: ...

    def run(self, request: Request) -> Events:
        """Yield the request's events, or raise a `RoundhouseError`. Closing the stream cancels the work."""


@dataclass(frozen=True)
class Host:
    """What the surrounding process offers an engine."""

    paths: Mapping[str, Path]  # where each file of the spec lies on this machine
    cache: Path  # a folder for what can be made again
    report: Report
    threads: Callable[[], int]  # the cores granted right now
    call: Callable[[str, Request], Events]  # runs a request on another model, by name


Loader = Callable[[ModelSpec, Host], Engine]
"""What an entry point in the group `roundhouse.engines` names. It is called in a thread, and may block."""
