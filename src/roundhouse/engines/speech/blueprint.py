"""The `whisper` engine: transcription and translation."""

from contextlib import ExitStack, aclosing
from typing import Self

from roundhouse.core import callers
from roundhouse.core.engine import Events, Host
from roundhouse.core.events import ModelInfo
from roundhouse.core.fairness import Turns, to_the_end
from roundhouse.core.requests import Request
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.extras import require
from roundhouse.core.tasks import Transcribe
from roundhouse.engines.pretrained import Pretrained
from roundhouse.engines.worker_thread import WorkerThread
from roundhouse.weights.json_config import read_options

_RUNNING = 4  # recordings that take turns, so that a short one does not wait for an hour-long one


class Transcriber:
    info: ModelInfo

    def __init__(self, spec: ModelSpec, host: Host) -> None:
        read_options(spec)
        self._pretrained = pretrained = Pretrained(spec, host, "speech")
        require("av", "speech", "Reading audio")
        width, layers = pretrained.config.count("d_model"), pretrained.config.count("decoder_layers")
        keys_and_values = 2 * layers * (1500 + 448) * width * pretrained.element
        self.footprint = pretrained.footprint(_RUNNING * keys_and_values + 200 * 2**20)
        self._thread, self._running = WorkerThread(host.working), Turns(_RUNNING)

    def load(self) -> Self:
        from roundhouse.engines.speech.whisper import Whisper

        self._whisper = Whisper(self._pretrained)
        self.info = self._pretrained.info(0, "transcribe")
        return self

    async def run(self, request: Request) -> Events:
        from roundhouse.engines.speech.audio import decoded

        assert isinstance(request, Transcribe)
        async with self._running.turn(callers.current.get().owner):
            with ExitStack() as files:
                samples, damaged = await to_the_end(files.enter_context, decoded(request.audio, self._whisper.rate))
                async with aclosing(
                    self._thread.iterate(self._whisper.transcribe(request, samples, damaged))
                ) as events:
                    async for event in events:
                        yield event
