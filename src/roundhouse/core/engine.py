"""The one call shape, and what an engine is given when it loads."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from roundhouse.core.errors import WrongTask
from roundhouse.core.events import Event, Footprint, ModelInfo, Progress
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


def _no_folder(_: Mapping[str, str]) -> Path:
    raise NotImplementedError("This host cannot lay files out in a folder.")


@dataclass(frozen=True)
class Host:
    """What the surrounding process offers an engine."""

    locate: Callable[[Mapping[str, str]], Mapping[str, Path]]  # from files' digests to where they lie here
    cache: Path  # for what can be made again; `derived/<digest>` in it is removed together with that file
    budget: Mapping[str, int]  # bytes for all models together, by resource
    report: Report
    threads: Callable[[], int]  # the cores granted right now
    call: Callable[[str, Request], Events]  # runs a request on another model, by name
    working: Callable[[], AbstractContextManager[None]]  # wraps each step; one that never ends means a hung worker
    folder: Callable[[Mapping[str, str]], Path] = _no_folder  # the same files in a folder, under their own names
    replica: int = 0  # the lowest number that no other worker of this model had when this one started
    cores: int = 1  # the most that can be granted, for a library whose threads are fixed when it loads
    loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.get_running_loop  # on which `run` is called
    # As `locate`, but it also finds damage that the file system has not noted, by hashing the files anew.
    reread: Callable[[Mapping[str, str]], object] = lambda _: None
    # Asks the budget for so many more bytes of RAM, from any thread but the loop's. If they are also needed, other
    # models make room, so that asking again succeeds; where none can, it raises `NoRoom`.
    grow: Callable[[int, bool], bool] = lambda *_: True


class Blueprint(Protocol):
    """A model that has been checked and sized, but has taken no memory yet."""

    @property
    def footprint(self) -> Footprint: ...

    def load(self) -> Engine: ...


Planner = Callable[[ModelSpec, Host], Blueprint]
"""What an entry point in the group `roundhouse.engines` names. It and `load` run in a thread, and may block."""

INNER_TASKS = ("adapt", "inspect", "tokenize")  # which are not what a model is for
_TASKS = {
    "generate": "chat and completions",
    "embed": "embeddings",
    "rerank": "reranking",
    "classify": "classification",
    "transcribe": "transcription",
    "speak": "speech",
    "draw": "pictures",
    "call": "calls with named values (/predict)",
    "adapt": "adapters",
    "tokenize": "tokenizing",
}


def purposes(tasks: Iterable[str]) -> str:
    return " and for ".join(_TASKS.get(each, each) for each in tasks if each not in INNER_TASKS)


def check_task(info: ModelInfo, task: str) -> None:
    if info.tasks and task not in info.tasks:
        raise WrongTask(f"This model is for {purposes(info.tasks)}, not for {_TASKS.get(task, task)}.", "model")
