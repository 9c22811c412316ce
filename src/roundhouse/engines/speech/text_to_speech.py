"""The `piper` engine: speech from text."""

import json
from collections.abc import Generator, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from roundhouse.core import limits
from roundhouse.core.engine import Events, Host
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.events import Accepted, Event, ModelInfo, Sound
from roundhouse.core.requests import Request
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system import sandbox
from roundhouse.core.system.extras import require
from roundhouse.core.tasks import Speak
from roundhouse.engines.onnx.session import Session
from roundhouse.engines.worker_thread import WorkerThread
from roundhouse.weights.json_config import read_options

_BREATH = 400  # phonemes at a time: memory grows with the square of a sentence's length


class Voice:
    info: ModelInfo

    def __init__(self, spec: ModelSpec, host: Host) -> None:
        read_options(spec)
        for module in ("piper", "av"):
            require(module, "voice", "A Piper voice")
        from piper import PiperConfig

        self._session, self._thread = Session(spec, host), WorkerThread(host.working)
        self.footprint = self._session.footprint
        try:
            self._config = PiperConfig.from_dict(json.loads(self._session.path.with_suffix(".onnx.json").read_bytes()))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{self._session.path.name}.json is not a Piper voice's config: {error!r:.100}.") from None
        if self._config.phoneme_type.value not in ("espeak", "text"):  # the others download further models
            raise ModelError(f"The voice's phoneme_type {self._config.phoneme_type.value!r} is not implemented.")

    def load(self) -> Self:
        from piper import PiperVoice

        self._voice = PiperVoice(session=self._session.open(), config=self._config)
        self.info = self._session.info("speak")
        list(self._speak(Speak("Hi.")))
        return self

    async def run(self, request: Request) -> Events:
        assert isinstance(request, Speak)
        async with aclosing(self._thread.iterate(self._speak(request))) as events:
            async for event in events:
                yield event

    def _speak(self, request: Speak) -> Generator[Event | None, None, None]:
        from roundhouse.engines.speech.audio import encode

        speaker, text = self._speaker(request.voice), request.text.replace("\0", " ")  # which would end it for eSpeak
        crashed = InvalidRequest("input has something that eSpeak cannot read.", "input")
        sentences = sandbox.call(
            partial(_phonemes, self._config, text), limits.MEDIA_SECONDS, limits.MEDIA_BYTES, crashed
        )
        breaths = [breath for sentence in sentences for breath in _breaths(sentence)]
        if not breaths:
            raise InvalidRequest("input has nothing that this voice can say.", "input")
        yield Accepted()
        sounds = (self._sound(breath, speaker, request.speed) for breath in breaths)
        for data in encode(sounds, self._config.sample_rate, request.format):
            yield Sound(data) if data else None

    def _speaker(self, name: str | None) -> int | None:
        """OpenAI's clients must send a voice, so a model with one speaker takes any name."""
        speakers = self._config.speaker_id_map
        if self._config.num_speakers <= 1 or not speakers or name is None:
            return None
        if name not in speakers:
            raise InvalidRequest(f"There is no voice {name!r:.80}. There are: {', '.join(speakers):.500}.", "voice")
        return int(speakers[name])

    def _sound(self, phonemes: list[str], speaker: int | None, speed: float) -> NDArray[np.float32]:
        from piper import SynthesisConfig

        settings = SynthesisConfig(speaker_id=speaker, length_scale=self._config.length_scale / speed)
        sound = np.asarray(
            self._voice.phoneme_ids_to_audio(self._voice.phonemes_to_ids(phonemes), settings), np.float32
        )
        return sound * np.float32(0.95 / max(float(np.abs(sound).max()), 0.05))


def _phonemes(config: Any, text: str) -> list[list[str]]:
    from piper import PiperVoice

    return list(PiperVoice(session=None, config=config).phonemize(text))


def _breaths(phonemes: list[str]) -> Iterator[list[str]]:
    while len(phonemes) > _BREATH:
        end = next((index for index in range(_BREATH, _BREATH // 2, -1) if phonemes[index] == " "), _BREATH)
        yield phonemes[:end]
        phonemes = phonemes[end:]
    if phonemes:
        yield phonemes
