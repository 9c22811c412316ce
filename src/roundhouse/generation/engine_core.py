"""The engine's loop: schedule, run, hand out the logits. One thread runs it, so only one enters the back ends."""

import time
from collections.abc import Iterable

from roundhouse.core.errors import RoundhouseError
from roundhouse.generation.memory_plan import MAX_RUNNING
from roundhouse.generation.model_runner import ModelRunner
from roundhouse.generation.request_state import Choice, Generation
from roundhouse.generation.scheduling.scheduler import Scheduler
from roundhouse.generation.scheduling.state_cache import StateScheduler
from roundhouse.generation.spec_decode.proposer import Proposer
from roundhouse.runtime.batch import Chunk
from roundhouse.runtime.stage import Logits


class EngineCore:
    def __init__(self, runner: ModelRunner, proposer: Proposer | None = None) -> None:
        self._runner, self._proposer, self._draft_model = runner, proposer, proposer.model if proposer else None
        self.scheduler = self._new_scheduler()
        self.open: dict[Generation, None] = {}

    def add(self, generation: Generation) -> None:
        self.open[generation] = None
        for choice in generation.choices:
            self.scheduler.add(choice)

    def step(self) -> None:
        try:
            self._sweep()
            if work := self.scheduler.schedule():
                self._run(work)
        except Exception as error:
            # BlockPool were booked as filled that may not be, so the prefix cache goes too.
            for generation in self.open:
                generation.emit(error)
            self.open, self.scheduler = {}, self._new_scheduler()
            if self._draft_model:
                self._draft_model.reset()

    def _run(self, work: list[tuple[Choice, Chunk]]) -> None:
        drafted, chunks = self._add_drafts(work), [chunk for _, chunk in work]
        began, results = time.perf_counter(), iter(self._forward(work))
        if self._proposer:
            self._proposer.costs.observe(sum(len(chunk.tokens) for chunk in chunks), time.perf_counter() - began)
        for choice, chunk in work:
            rows = [next(results) for _ in range(chunk.logits)]
            if choice.generation not in self.open:
                continue
            try:
                self._hand_out(choice, chunk, rows, drafted.get(choice, 0))
            except RoundhouseError as error:
                self._close(choice.generation).emit(error)
            if choice.finished:
                self._retire(choice)

    def _forward(self, work: list[tuple[Choice, Chunk]]) -> Iterable[Logits | int]:
        chunks = [chunk for _, chunk in work]
        if not self._runner.samples:
            return self._runner.forward(chunks)
        draws = [choice.draw(at) for choice, chunk in work for at in range(chunk.end - chunk.logits, chunk.end)]
        return self._runner.sample(chunks, draws)

    def _add_drafts(self, work: list[tuple[Choice, Chunk]]) -> dict[Choice, int]:
        """Only to steps without a prompt in them, and never for bulk work, which must keep its steps short."""
        if not self._proposer or any(len(chunk.tokens) > 1 for _, chunk in work):
            return {}
        ready = {
            each: chunk for each, chunk in work if chunk.end == len(each.tokens) and each.left > 1 and not each.bulk
        }
        counts = {}
        for choice, draft in self._proposer.propose(list(ready), len(work), self._runner.plan.prefill).items():
            counts[choice] = self.scheduler.reserve(choice, len(draft))
            ready[choice].tokens = [*ready[choice].tokens, *draft[: counts[choice]]]
            ready[choice].logits += counts[choice]
        return counts

    def _hand_out(self, choice: Choice, chunk: Chunk, rows: list[Logits | int], drafted: int) -> None:
        """The rows after a wrong guess are of a text that did not come about."""
        guesses, accepted = chunk.tokens[len(chunk.tokens) - drafted :], 0
        for position, row in enumerate(rows, chunk.end - chunk.logits):
            choice.consume(row, position)
            if drafted and (choice.finished or accepted == drafted or choice.tokens[-1] != guesses[accepted]):
                break
            accepted += bool(drafted)
        if drafted and self._proposer:
            self.scheduler.confirm(choice, accepted)
            self._proposer.score(drafted, accepted)
            choice.drafted, choice.accepted = choice.drafted + drafted, choice.accepted + accepted

    def _sweep(self) -> None:
        now = time.monotonic()
        for generation in list(self.open):
            if generation.cancelled:
                self._close(generation)
            elif generation.deadline is not None and now >= generation.deadline:
                for choice in generation.choices:
                    if not choice.finished:
                        choice.finish("deadline")
                        self._retire(choice)

    def _retire(self, choice: Choice) -> None:
        self.scheduler.remove(choice)
        if not choice.generation.unfinished:
            self._close(choice.generation).emit(choice.generation.usage())

    def _close(self, generation: Generation) -> Generation:
        del self.open[generation]
        if self._draft_model:
            self._draft_model.forget(generation.choices)
        for choice in generation.choices:
            if not choice.finished:
                self.scheduler.remove(choice)
        return generation

    def _new_scheduler(self) -> Scheduler[Choice]:
        plan = self._runner.plan
        if plan.recurrent:
            return StateScheduler(plan.blocks, plan.prefill, MAX_RUNNING)
        return Scheduler(plan.blocks, plan.prefill, MAX_RUNNING, plan.model.short)
