"""The engine's loop: schedule, run, hand out the logits. One thread runs it, so only one enters the back ends."""

import time

from roundhouse.core.errors import RoundhouseError
from roundhouse.engines.text.generation import Choice, Generation
from roundhouse.engines.text.layout import MAX_RUNNING
from roundhouse.engines.text.runner import Runner
from roundhouse.engines.text.scheduler import Scheduler
from roundhouse.engines.text.slots import SlotScheduler


class Stepper:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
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
                rows = iter(self._runner.forward([chunk for _, chunk in work]))
                for choice, chunk in work:
                    logits = [next(rows) for _ in range(chunk.logits)]
                    if choice.generation not in self.open:
                        continue
                    try:
                        for position, row in enumerate(logits, chunk.end - chunk.logits):
                            choice.consume(row, position)
                    except RoundhouseError as error:
                        self._close(choice.generation).emit(error)
                    if choice.finished:
                        self._retire(choice)
        except Exception as error:
            # Pages were booked as filled that may not be, so the prefix cache goes too.
            for generation in self.open:
                generation.emit(error)
            self.open, self.scheduler = {}, self._new_scheduler()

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
        for choice in generation.choices:
            if not choice.finished:
                self.scheduler.remove(choice)
        return generation

    def _new_scheduler(self) -> Scheduler[Choice]:
        layout = self._runner.layout
        return (SlotScheduler if layout.recurrent else Scheduler)(layout.pages, layout.prefill, MAX_RUNNING)
