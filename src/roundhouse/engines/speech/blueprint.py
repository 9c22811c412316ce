"""The `whisper` engine: transcription and translation. Windows share batches, within a recording and across them."""

import math
import os
from collections import Counter
from contextlib import ExitStack
from typing import Self

import numpy as np

from roundhouse.core import callers
from roundhouse.core.engine import Events, Host
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Footprint, Heard, ModelInfo, Usage
from roundhouse.core.fairness import Turns, to_the_end
from roundhouse.core.requests import Request
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.extras import require
from roundhouse.core.tasks import Transcribe
from roundhouse.engines.batching import Batcher
from roundhouse.engines.options import only_segment
from roundhouse.engines.speech.conversion import converted, read_tokenizer
from roundhouse.engines.speech.languages import NAMES
from roundhouse.runtime.devices import CUDA_CONTEXT_BYTES, default_strategy, gpu_capacity
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import read_options

_RUNNING = 16  # recordings that take turns, so that a short one does not wait for an hour-long one
_READING = 2  # of them, that are decoded or searched for speech at once
_LIBRARY_BYTES, _RECORDING_BYTES = 220 * 2**20, 16 * 2**20
_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Transcriber:
    info: ModelInfo

    def __init__(self, spec: ModelSpec, host: Host) -> None:
        options = read_options(spec, "batch_size", "speech_threshold")
        self._limit, self._threshold = options.count("batch_size", 8, most=64), options.get("speech_threshold", 0.4)
        if type(self._threshold) not in (int, float) or not 0 <= self._threshold < 1:
            raise options.wrong("speech_threshold", "from 0 to under 1")
        require("faster_whisper", "speech", "Whisper")
        self._spec, self._host, self._paths = spec, host, host.locate(spec.files)
        self._tokenizer = read_tokenizer(self._paths)
        usual, self._reason = ("", "asked for") if spec.strategy else default_strategy()
        segment = only_segment(spec, usual)
        self._gpu, self._int8 = (
            segment.gpu,
            bool(segment.quantization) or not (spec.strategy or usual.startswith("cuda")),
        )
        self._dtype = "fp32" if self._gpu is None else segment.dtype
        self._device = "cpu" if self._gpu is None else segment.device
        if "model.bin" in self._paths:  # which is usually in float16
            count = self._paths["model.bin"].stat().st_size // 2
        else:
            count = sum(map(math.prod, map((checkpoint := Checkpoint(self._paths, spec.files)).shape, checkpoint)))
        # For each window of a batch, the decoder's keys and values, which go by the model's size; and one encoding.
        working = self._limit * 20 * count**0.833 + 1500 * 1500 * 100
        private, growth = Counter(ram=_LIBRARY_BYTES), Counter(ram=_RUNNING * _RECORDING_BYTES)
        private[segment.resource] += count if self._int8 else count * (4 if self._dtype == "fp32" else 2)
        growth[segment.resource] += int(working) + CUDA_CONTEXT_BYTES * (self._gpu is not None)
        capacity = {} if self._gpu is None else {segment.resource: gpu_capacity(segment.resource)}
        self.footprint = Footprint(dict(private), dict(growth), {}, capacity)
        self._running, self._reading = Turns(_RUNNING), Turns(_READING)

    def load(self) -> Self:
        import ctranslate2

        from roundhouse.engines.speech.whisper import Listen, Whisper
        from roundhouse.engines.speech.windows import RATE, Window

        files, host = self._spec.files, self._host
        folder = host.folder(files) if "model.bin" in files else converted(self._paths, files, host, int8=self._int8)
        try:
            model = ctranslate2.models.Whisper(
                str(folder),
                self._device.partition(":")[0],
                device_index=self._gpu or 0,
                compute_type="int8_" * self._int8 + _TYPES[self._dtype],
                intra_threads=host.cores,
            )
            self._whisper = Whisper(model, self._tokenizer)
            # Shows a misfit at once.
            self._whisper.hear(
                [Listen(Window(0, np.zeros(RATE, np.float32), []), Transcribe(b"0", timed=False), "en", [])]
            )
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise ModelError(f"CTranslate2 cannot run the model: {error!s:.400}") from None
        self._batcher = Batcher(self._whisper.hear, host.working, self._limit)
        strategy, backend = f"{self._device} {self._dtype}{'i8' * self._int8}", f"ctranslate2 ({self._device})"
        self.info = ModelInfo("whisper", strategy, backend, 0, False, self._reason, {}, ("transcribe",))
        return self

    async def run(self, request: Request) -> Events:
        from roundhouse.engines.speech.audio import decoded
        from roundhouse.engines.speech.whisper import Listen
        from roundhouse.engines.speech.windows import RATE, Window, windows_from

        assert isinstance(request, Transcribe)
        language, before = self._whisper.language(request), self._whisper.prompt(request.prompt)
        owner, group = callers.current.get().owner, (len(before), request.temperature)
        async with self._running.turn(owner):
            with ExitStack() as files:
                async with self._reading.turn(owner):
                    samples, damaged = await to_the_end(files.enter_context, decoded(request.audio, RATE))
                total, position, count = samples.seek(0, os.SEEK_END) // 2, 0, 0
                windows, is_begun = list[Window](), False
                while windows or position < total:
                    while len(windows) < self._limit and position < total:
                        async with self._reading.turn(owner):
                            more, position = await to_the_end(windows_from, samples, position, total, self._threshold)
                        windows += more
                    # The first goes alone, since it decides the language.
                    taken = [
                        Listen(each, request, language, before) for each in windows[: self._limit if language else 1]
                    ]
                    del windows[: len(taken)]
                    results = await self._batcher.run(taken, group=group, bulk=request.bulk) if taken else []
                    for language, segments in results:
                        if not is_begun:
                            yield Heard(NAMES[language], total / RATE, damaged)
                        is_begun, count = True, count + sum(len(each.tokens) for each in segments)
                        for segment in segments:
                            yield segment
        if not is_begun:
            yield Heard(NAMES.get(language or "", ""), total / RATE, damaged)
        yield Usage(0, count, 0, 0)
