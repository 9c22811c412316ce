"""The text engine as an `Engine`: requests come from the event loop, and steps run in a thread of their own."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, aclosing
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

from roundhouse.core import callers, limits
from roundhouse.core.engine import Events, Host
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.events import Delta, Event, Footprint, Logprob, ModelInfo, Scored, Usage, Vectors
from roundhouse.core.fairness import Capacity
from roundhouse.core.formats.arrays import Array
from roundhouse.core.requests import Attach, Detach, DropCaches, Generate, Request, Score, Tokenize
from roundhouse.core.tasks import Embed
from roundhouse.generation.engine_core import EngineCore
from roundhouse.generation.inputs.input_processor import InputProcessor
from roundhouse.generation.inputs.lanes import Lanes
from roundhouse.generation.inputs.training_labels import segments_of
from roundhouse.generation.model_runner import ModelRunner
from roundhouse.generation.request_state import Choice, RequestState

Mailbox = asyncio.Queue[Event | Exception]


class TextEngine:
    def __init__(self, processor: InputProcessor, runner: ModelRunner, host: Host, core: EngineCore) -> None:
        plan, chat, model = runner.plan, processor.chat.available, runner.plan.model
        tasks = ("generate", *["embed"] * bool(model.state_vector), "adapt", "tokenize")
        self.info = ModelInfo(
            "text",
            plan.strategy,
            runner.backend,
            plan.context,
            chat,
            plan.reason,
            runner.gpu_memory(),
            tasks,
            dict(model.details),
            processor.abilities,
        )
        self._runner, self._host, self._core = runner, host, core
        self._processors: dict[str | None, InputProcessor] = {
            None: processor
        }  # by adapter, which may bring its own template
        self._lanes = Lanes()
        self._choices = Capacity(limits.OPEN_SEQUENCES, "choices")
        self._tokens = Capacity(limits.OPEN_TOKENS, "tokens of prompts")
        self._inbox: SimpleQueue[RequestState | Future[int]] = SimpleQueue()
        self._outbox: list[tuple[Mailbox, Event | Exception]] = []
        self._thread: threading.Thread | None = None

    def run(self, request: Request) -> Events:
        if isinstance(request, Score):
            return self._score(request)
        if isinstance(request, Generate):
            return self._generate(request)
        if isinstance(request, Embed):
            return self._embed(request)
        if isinstance(request, Tokenize):
            return self._tokenize(request)
        if isinstance(request, DropCaches):
            return self._drop_caches()
        assert isinstance(request, Attach | Detach)
        return self._adapt(request)

    async def _tokenize(self, request: Tokenize) -> Events:
        processor, plan = self._processors[request.adapter], self._runner.plan
        yield await self._lanes.run(request, partial(processor.tokenize, request, plan.vocab_size, plan.context))

    async def _embed(self, request: Embed) -> Events:
        """A part of RWKV's state after each text, at unit length."""
        for name in ("dimensions", "prompt_name"):
            if getattr(request, name):
                raise InvalidRequest(f"An RWKV model's vector is its state, which has no {name}.", name)
        prompts = [each if isinstance(each, str) else each.ids for each in request.inputs]
        if len(prompts) > limits.CHOICES:
            raise InvalidRequest(f"An RWKV model embeds up to {limits.CHOICES} texts at a time.", "input")
        reading = Generate(
            prompts=prompts,
            max_tokens=0,
            echo=True,
            truncate_prompt_tokens=request.truncate,
            bulk=request.bulk,
            adapter=request.adapter,
        )
        rows: list[Any] = [None] * len(prompts)
        cuts = [0] * len(prompts)

        def keep(choice: Choice) -> None:
            index = choice.generation.choices.index(choice)
            state = self._runner.state_vector(choice.state)
            rows[index] = (state / max(float(np.linalg.norm(state)), 1e-12)).astype("<f4").tobytes()
            cuts[index] = choice.generation.processed.prompts[index].truncated

        async with aclosing(self._generate(reading, keep)) as events:
            [usage] = [event async for event in events if isinstance(event, Usage)]
        yield Vectors(Array("float32", (len(rows), len(rows[0]) // 4), b"".join(rows)), cuts)
        yield usage

    async def _score(self, request: Score) -> Events:
        processor, scores = self._processors[request.adapter], list[Logprob]()
        for segment in await asyncio.to_thread(segments_of, request.example, processor, self.info.context):
            scoring = Generate(
                prompts=[segment.tokens],
                max_tokens=0,
                echo=True,
                top_logprobs=0,
                score_from=segment.labels[0] - 1,
                bulk=True,
                adapter=request.adapter,
            )
            async with aclosing(self._generate(scoring)) as events:
                [delta] = [event async for event in events if isinstance(event, Delta)]
            scores += [delta.logprobs[label - len(segment.tokens)] for label in segment.labels]
        yield Scored(-sum(each.logprob or 0 for each in scores), len(scores))

    async def _adapt(self, request: Attach | Detach) -> Events:
        if isinstance(request, Attach):
            self._processors[request.key], footprint = await asyncio.to_thread(self._attach, request)
            yield footprint
        else:
            self._processors.pop(request.key, None)

    async def _drop_caches(self) -> Events:
        self._inbox.put(freed := Future[int]())
        yield Footprint({"ram": await asyncio.wrap_future(freed)})

    def _attach(self, request: Attach) -> tuple[InputProcessor, Footprint]:
        paths = self._host.locate(request.files)
        adapter, footprint = self._runner.attach(paths, request.files)
        return self._processors[None].adapted(adapter, paths), footprint

    async def _generate(self, request: Generate, ending: Callable[[Choice], None] = lambda _: None) -> Events:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, args=[asyncio.get_running_loop()], daemon=True)
            self._thread.start()
        mailbox, owner, arrived = Mailbox(), callers.current.get().owner, time.monotonic()
        processor, plan = self._processors[request.adapter], self._runner.plan
        with ExitStack() as held:
            held.enter_context(self._choices.taken(owner, request.choices))
            processed = await self._lanes.run(
                request, partial(processor.prepare, request, plan.vocab_size, plan.context)
            )
            held.enter_context(self._tokens.taken(owner, request.n * processed.accepted().prompt_tokens))
            state = partial(RequestState, processed, processor.tokenizer, arrived, partial(self._post, mailbox))
            generation = state() if request.choices == 1 else await asyncio.to_thread(state)
            held.callback(setattr, generation, "cancelled", True)
            generation.ending = ending
            mailbox.put_nowait(generation.usage()) if request.only_count else self._inbox.put(generation)
            event: Event | Exception = processed.accepted()
            while not isinstance(event, Exception):
                yield event
                if isinstance(event, Usage):
                    return
                event = await mailbox.get()
            raise event

    def _post(self, mailbox: Mailbox, event: Event | Exception) -> None:
        self._outbox.append((mailbox, event))

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            while not (self._core.open and self._inbox.empty()):
                if isinstance(item := self._inbox.get(), RequestState):
                    self._core.add(item)
                elif item.set_running_or_notify_cancel():
                    item.set_result(self._core.drop_caches())
            with self._host.working():
                self._core.step()
            if self._outbox:  # the loop is woken once for a whole step
                outbox, self._outbox = self._outbox, []
                loop.call_soon_threadsafe(_deliver, outbox)


def _deliver(outbox: list[tuple[Mailbox, Event | Exception]]) -> None:
    for mailbox, event in outbox:
        mailbox.put_nowait(event)
