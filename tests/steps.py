"""The text engine's loop without its thread, so that a test takes the steps."""

import time

from roundhouse.core.requests import Stops
from roundhouse.generation.disk_cache import open_disk_cache
from roundhouse.generation.engine_core import EngineCore
from roundhouse.generation.inputs.input_processor import load_input_processor
from roundhouse.generation.request_state import RequestState
from tests.checkpoints import host_for, open_runner

ENDLESS = Stops(ignore_eos=True)


class Bench:
    def __init__(self, folder, cache, proposer=None, strategy="cpu fp32i8", **options):
        self.runner = open_runner(folder, cache, strategy, **options)
        host, files = host_for(folder, cache)
        disk = open_disk_cache(self.runner, files, host) if self.runner.plan.disk_cache else None
        self.core, self.steps = EngineCore(self.runner, proposer, disk), 0
        self._processor = load_input_processor(self.runner.plan.paths, self.runner.plan.model)

    def add(self, request):
        events, plan = [], self.runner.plan
        processed = self._processor.prepare(request, plan.vocab_size, plan.context)
        generation = RequestState(processed, self._processor.tokenizer, time.monotonic(), events.append)
        self.core.add(generation)
        return generation, events

    def finish(self):
        while self.core.open:
            self.core.step()
            self.steps += 1
            self.core.scheduler.caches.check()
        assert self.core.scheduler.caches.available == self.runner.allowance.sizes


def answer(events):
    """Everything but the order of the choices and the count of cached tokens; log-probabilities to the last bit."""
    *rest, usage = events
    return sorted(rest, key=lambda event: event.choice), usage.prompt_tokens, usage.completion_tokens
