"""Models in a Python program, with no server."""

import asyncio
import os
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, aclosing
from dataclasses import dataclass, fields
from functools import cache
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from roundhouse.core import strategy as strategies
from roundhouse.core.calls.translation import GENERATE_OPTIONS, generate_fields
from roundhouse.core.engine import Report
from roundhouse.core.errors import Unavailable
from roundhouse.core.events import Delta, Event, Finish, Progress, Usage
from roundhouse.core.messages import Message, read_messages
from roundhouse.core.requests import Attach, Generate, Request
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system import machine
from roundhouse.store.database import Database
from roundhouse.store.files.holds import Hold
from roundhouse.store.home import Home
from roundhouse.store.resolving import sources
from roundhouse.workers.process import Worker

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Completion:
    """What `Model.chat` and `Model.generate` return once they have yielded all their text."""

    text: str
    reasoning: str  # what a thinking model wrote before its answer, which is not yielded
    finish_reason: str  # "end", "stop", "length" or "deadline"
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    truncated_tokens: int
    reasoning_tokens: int


def load(
    source: str | os.PathLike[str],
    *,
    adapter: str | os.PathLike[str] | None = None,
    strategy: str | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> "Model":
    """Load a Hugging Face id or a folder in a worker process. `progress` is called with (task, done, total)."""

    def report(event: Progress) -> None:
        if progress:
            progress(event.task, event.done, event.total)

    if strategy is not None:
        strategies.parse(strategy)
    with Hold(Database(Home.find())) as hold:
        found = sources.resolve(hold, os.fspath(source), None if adapter is None else os.fspath(adapter), report)
        spec = ModelSpec(found.engine, found.files, strategy, adapter=found.adapter, url=found.url, origin=found.origin)
        return start(spec, hold.database, report)


def start(spec: ModelSpec, database: Database, report: Report) -> "Model":
    starting = _submit(_start(spec, database, report))
    try:
        return Model(starting.result(), spec)
    finally:
        starting.cancel()


class Model:
    """A loaded model; `load` makes one. Threads may share it, and their calls are batched."""

    def __init__(self, worker: Worker, spec: ModelSpec) -> None:
        self._worker, self._spec, self._owner = worker, spec, os.getpid()
        self._adapter = spec.version if spec.adapter else None
        self._stop = weakref.finalize(self, _stop, worker, self._owner)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._worker.info.context

    def chat(self, messages: str | Sequence[Mapping[str, str]], **options: Any) -> Generator[str, None, Completion]:
        """Yield the answer in pieces. A plain string is one user message. Closing or dropping it cancels the work."""
        conversation = [Message("user", [messages])] if isinstance(messages, str) else read_messages(messages)
        return self._stream(Generate(messages=conversation, adapter=self._adapter, **_settings(options)))

    def generate(self, prompt: str | Sequence[int], **options: Any) -> Generator[str, None, Completion]:
        """Like `chat`, but continue text or token ids as they are, with no template."""
        return self._stream(Generate(prompts=[prompt], adapter=self._adapter, **_settings(options)))

    def close(self) -> None:
        """End the worker and free its memory. Dropping the model does so too."""
        if stopping := self._stop():
            stopping.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, request: Generate) -> Generator[str, None, Completion]:
        if os.getpid() != self._owner:
            raise Unavailable("A model cannot be used after a fork. Load it in the process that uses it.")
        events: SimpleQueue[Event | None] = SimpleQueue()
        pump = _submit(_pump(self._worker, self._spec.applied_to(request), events.put))
        pump.add_done_callback(lambda _: events.put(None))
        pieces, thoughts, reason = [], [], ""
        try:
            while event := events.get():
                if isinstance(event, Delta):
                    pieces.append(event.text)
                    thoughts.append(event.reasoning)
                    if event.text:
                        yield event.text
                elif isinstance(event, Finish):
                    reason = event.reason
                elif isinstance(event, Usage):
                    names = (field.name for field in fields(Completion) if field.name.endswith("_tokens"))
                    counts = {name: getattr(event, name) for name in names}
            pump.result()
        finally:
            pump.cancel()
        return Completion(text="".join(pieces), reasoning="".join(thoughts), finish_reason=reason, **counts)


def _settings(options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(options.keys() - GENERATE_OPTIONS):
        raise TypeError(f"Unknown option {unknown[0]!r}. There are: {', '.join(GENERATE_OPTIONS)}.")
    return generate_fields(options)


async def _start(spec: ModelSpec, database: Database, report: Report) -> Worker:
    with ExitStack() as stack:
        stack.enter_context(Hold(database)).keep(spec.digests)
        worker = await Worker.plan(spec.base, database.home, {"ram": machine.default_budget(machine.memory())})
        holding = stack.pop_all()
    worker.exited.add_done_callback(lambda _: holding.close())
    try:
        worker.grant(machine.cores())
        await worker.load(report)
        if spec.adapter:
            await _pump(worker, Attach(spec.version, spec.adapter), lambda _: None)
    except BaseException:
        await worker.stop()
        raise
    return worker


async def _pump(worker: Worker, request: Request, put: Callable[[Event], None]) -> None:
    async with aclosing(worker.run(request)) as events:
        async for event in events:
            put(event)


def _stop(worker: Worker, owner: int) -> Future[None] | None:
    return _submit(worker.stop()) if os.getpid() == owner and not sys.is_finalizing() else None


_starting_loop = threading.RLock()  # a dropped model may be collected while it is held


def _submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    with _starting_loop:
        loop = _loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(work, loop)


@cache
def _loop(_pid: int) -> asyncio.AbstractEventLoop:
    """One loop talks to all workers. It never ends, since they die with the thread that started them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="roundhouse", daemon=True).start()
    return loop
