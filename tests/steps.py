"""The text engine's loop without its thread, so that a test takes the steps."""

import time

from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.requests import Stops
from roundhouse.generation.engine_core import Stepper
from roundhouse.generation.inputs.input_processor import Intake
from roundhouse.generation.request_state import Generation
from tests.checkpoints import open_runner

ENDLESS = Stops(ignore_eos=True)


class Bench:
    def __init__(self, folder, cache, drafter=None, strategy="cpu fp32i8", **options):
        self.runner = open_runner(folder, cache, strategy, **options)
        self.stepper, paths = Stepper(self.runner, drafter), self.runner.layout.paths
        self.steps = 0
        self._intake = Intake(paths, Tokenizer(paths))

    def add(self, request):
        events, layout = [], self.runner.layout
        order = self._intake.prepare(request, layout.vocabulary, layout.context)
        generation = Generation(order, self._intake.tokenizer, time.monotonic(), events.append)
        self.stepper.add(generation)
        return generation, events

    def finish(self):
        while self.stepper.open:
            self.stepper.step()
            self.steps += 1
            scheduler = self.stepper.scheduler
            scheduler.pages.check(page for sequence in scheduler.running for page in sequence.pages)
        assert self.stepper.scheduler.pages.available == self.runner.layout.pages


def answer(events):
    """Everything but the order of the choices and the count of cached tokens; log-probabilities to the last bit."""
    *rest, usage = events
    return sorted(rest, key=lambda event: event.choice), usage.prompt_tokens, usage.completion_tokens
