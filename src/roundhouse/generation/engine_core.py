"""The engine's loop: schedule, run the model, sample. One thread runs it, so only one enters the back ends."""

import logging
import time
from collections.abc import Iterable

from roundhouse.core.errors import NoRoom
from roundhouse.generation.disk_cache import DiskCache
from roundhouse.generation.model_runner import ModelRunner
from roundhouse.generation.request_state import Choice, RequestState
from roundhouse.generation.scheduling.scheduler import Scheduler, Work
from roundhouse.generation.spec_decode.proposer import Proposer
from roundhouse.runtime.batch import Chunk
from roundhouse.runtime.stage import Logits

log = logging.getLogger(__name__)

_ROOM_SECONDS = 0.05  # between two calls for memory that other models are still freeing


class EngineCore:
    def __init__(self, runner: ModelRunner, proposer: Proposer | None = None, disk: DiskCache | None = None) -> None:
        self._disk = disk
        self._runner, self._proposer, self._draft_model = runner, proposer, proposer.model if proposer else None
        self.scheduler: Scheduler[Choice] = runner.new_scheduler()
        self.open: dict[RequestState, None] = {}

    def add(self, generation: RequestState) -> None:
        self.open[generation] = None
        for choice in generation.choices:
            self.scheduler.add(choice)

    def step(self) -> None:
        try:
            self._sweep()
            self._encode_pictures()
            if work := self.scheduler.schedule(self._disk.restore if self._disk else None):
                self._run(work)
            elif self.scheduler.running and self._runner.pictures:
                self._runner.pictures.wait()
            elif self.scheduler.waiting:
                self._wait_for_room()
        except Exception as error:  # in the books that all requests share, so none of them can go on
            for generation in self.open:
                generation.emit(error)
            self.open, self.scheduler = {}, self._runner.new_scheduler()
            if self._draft_model:
                self._draft_model.reset()

    def drop_caches(self) -> int:
        """Unless a request is open. Returns the bytes that the budget gets back."""
        if self.open:
            return 0
        freed, self.scheduler = self._runner.drop_caches(), self._runner.new_scheduler()
        return freed + (self._draft_model.drop_caches() if self._draft_model else 0)

    def _encode_pictures(self) -> None:
        for choice, error in self._runner.pictures.advance(self.scheduler.running) if self._runner.pictures else ():
            if choice.generation in self.open:
                self._close(choice.generation).emit(error)

    def _wait_for_room(self) -> None:
        try:
            if not self.scheduler.make_room():
                time.sleep(_ROOM_SECONDS)
        except NoRoom as error:
            self._close(self.scheduler.waiting[0].generation).emit(error)

    def _run(self, work: Work[Choice]) -> None:
        for choice, chunk in work:
            choice.generation.start()
            if choice.tiles and self._runner.pictures:
                self._runner.pictures.fill(choice, chunk)
        if self._disk:
            self._disk.save_states(work)
        drafted, began = self._add_drafts(work), time.perf_counter()
        try:
            results = iter(self._forward(work))
        except Exception as error:
            self._fail_step(work, error)
            return
        if self._proposer:
            self._proposer.costs.observe(sum(len(chunk.tokens) for _, chunk in work), time.perf_counter() - began)
        if self._disk:
            self._disk.save_blocks(self.scheduler.caches, (choice for choice, _ in work))
        for choice, chunk in work:
            rows = [next(results) for _ in range(chunk.logits)]
            if choice.generation in self.open:
                try:
                    self._consume(choice, chunk, rows, drafted.get(choice, 0))
                except Exception as error:
                    self._close(choice.generation).emit(error)
                else:
                    self._retire_if_finished(choice)

    def _forward(self, work: Work[Choice]) -> Iterable[Logits | int]:
        chunks = [chunk for _, chunk in work]
        if not self._runner.samples:
            return self._runner.forward(chunks)
        rows = [choice.sampling_row(at) for choice, chunk in work for at in range(chunk.end - chunk.logits, chunk.end)]
        return self._runner.sample(chunks, rows)

    def _fail_step(self, work: Work[Choice], error: Exception) -> None:
        """Only the requests whose chunks also fail by themselves end, or if none does, the last. The rest run again."""
        failures, generations = {}, list(dict.fromkeys(choice.generation for choice, _ in work))
        for generation in generations if len(generations) > 1 else ():
            try:
                self._forward([each for each in work if each[0].generation is generation])
            except Exception as own:
                failures[generation] = own
        self.scheduler.undo(work)
        for generation, cause in (failures or {max(generations, key=lambda each: each.choices[0].rank): error}).items():
            self._close(generation).emit(cause)

    def _add_drafts(self, work: Work[Choice]) -> dict[Choice, int]:
        """Only to steps without a prompt in them, and never for bulk work, which must keep its steps short."""
        if not self._proposer or any(len(chunk.tokens) > 1 or chunk.state_source is not None for _, chunk in work):
            return {}
        ready = {
            each: chunk for each, chunk in work if chunk.end == len(each.tokens) and each.left > 1 and not each.bulk
        }
        try:
            drafts = self._proposer.propose(list(ready), len(work), self._runner.plan.prefill)
        except Exception:  # no answer depends on a draft
            log.exception("Speculative decoding failed, and is off until the model is loaded again")
            self._proposer = self._draft_model = None
            return {}
        counts = {}
        for choice, draft in drafts.items():
            chunk = ready[choice]
            if (count := self.scheduler.reserve(choice, len(draft))) and self.scheduler.caches.fork(choice, chunk):
                chunk.tokens, chunk.logits, counts[choice] = (
                    [*chunk.tokens, *draft[:count]],
                    chunk.logits + count,
                    count,
                )
        return counts

    def _consume(self, choice: Choice, chunk: Chunk, rows: list[Logits | int], drafted: int) -> None:
        """The rows after a rejected token are of a text that did not come about."""
        draft, accepted = chunk.tokens[len(chunk.tokens) - drafted :], 0
        for position, row in enumerate(rows, chunk.end - chunk.logits):
            choice.consume(row, position)
            if drafted and (choice.finished or accepted == drafted or choice.tokens[-1] != draft[accepted]):
                break
            accepted += bool(drafted)
        if drafted and self._proposer:
            self.scheduler.confirm(choice, drafted, accepted)
            self._proposer.score(drafted, accepted)
            choice.drafted, choice.accepted = choice.drafted + drafted, choice.accepted + accepted

    def _sweep(self) -> None:
        now = time.monotonic()
        for generation in list(self.open):
            if generation.cancelled:
                self._close(generation)
            elif generation.deadline is not None and now >= generation.deadline:
                self._end_at_deadline(generation)

    def _end_at_deadline(self, generation: RequestState) -> None:
        for choice in [each for each in generation.choices if not each.finished]:
            try:
                choice.finish("deadline")
            except Exception as error:
                self._close(generation).emit(error)
                return
            self._retire_if_finished(choice)

    def _retire_if_finished(self, choice: Choice) -> None:
        if choice.finished:
            self.scheduler.remove(choice)
            if not choice.generation.unfinished:
                self._close(choice.generation).emit(choice.generation.usage())

    def _close(self, generation: RequestState) -> RequestState:
        del self.open[generation]
        if self._draft_model:
            self._draft_model.forget(generation.choices)
        for choice in generation.choices:
            if not choice.finished:
                self.scheduler.remove(choice)
        return generation
