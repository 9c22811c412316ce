"""Whisper on CTranslate2, a batch of windows at a time.

It writes no timestamps, since with them it leaves out a window's last sentence for the next one. Times come from
aligning the text with the sound, by the attention between them.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import ctranslate2
import numpy as np
import tokenizers
from faster_whisper.feature_extractor import FeatureExtractor
from faster_whisper.tokenizer import Tokenizer

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.events import Segment
from roundhouse.core.tasks import Transcribe
from roundhouse.engines.speech.languages import CODES, NAMES
from roundhouse.engines.speech.sentences import Word, sentences_of, words_of
from roundhouse.engines.speech.windows import RATE, WINDOW, Window

_REPETITIVE, _UNSURE, _SILENT = 2.4, -1.0, 0.6  # the thresholds of its paper (Radford et al., 2022, section 4.5)
_RETRIES = (0.2, 0.4, 0.6, 0.8, 1.0)  # temperatures
_POSITIONS, _PROMPT_TOKENS = 448, 220
_HOP, _TICK = 160, 0.02  # samples in a frame of the spectrogram, and seconds in one of the encoder


@dataclass(frozen=True)
class Listen:
    window: Window
    request: Transcribe
    language: str | None
    before: Sequence[int]  # the prompt's tokens


@dataclass(frozen=True)
class _Attempt:
    tokens: list[int]
    temperature: float
    logprob: float
    compression: float
    silence: float

    @property
    def silent(self) -> bool:
        return self.silence > _SILENT and self.logprob < _UNSURE

    @property
    def usable(self) -> bool:
        return self.silent or (self.compression <= _REPETITIVE and self.logprob >= _UNSURE)


class Whisper:
    def __init__(self, model: Any, tokenizer: tokenizers.Tokenizer) -> None:
        self._model, self._tokenizer, self._features = model, tokenizer, FeatureExtractor(model.n_mels)
        self._plain, tokenizer.encode_special_tokens = Tokenizer(tokenizer, False), True
        self._special = list(range(self._plain.eot + 1, self._plain.no_timestamps + 1))

    def language(self, request: Transcribe) -> str | None:
        """None if it is to be detected."""
        asked = "" if (request.language or "").lower() == "auto" else (request.language or "").lower()
        code, knows_more = CODES.get(asked, asked.replace("_", "-").partition("-")[0]), self._model.is_multilingual
        if request.translate and not knows_more:
            raise InvalidRequest("This model knows only English, so it cannot translate.", "model")
        if asked and code != "en" and not (knows_more and code in NAMES and self._tokenizer.token_to_id(f"<|{code}|>")):
            raise InvalidRequest(
                f"The model does not know the language {asked!r:.40}. Give a code, such as en.", "language"
            )
        return code or (None if knows_more else "en")

    def prompt(self, text: str | None) -> list[int]:
        words = (
            [token for token in self._plain.encode(f" {text.strip()[-20_000:]}") if token < self._plain.eot]
            if text
            else []
        )
        return [self._plain.sot_prev, *words[-_PROMPT_TOKENS:]] if words else []

    def hear(self, batch: list[Listen]) -> list[tuple[str, list[Segment]]]:
        """Each window's language and sentences. They all have one temperature, and prompts of one length."""
        heard = np.concatenate([self._encoded(each.window) for each in batch])
        languages = [each.language for each in batch]
        if unknown := [index for index, each in enumerate(languages) if not each]:
            for index, found in zip(unknown, self._model.detect_language(_view(heard[unknown])), strict=True):
                languages[index] = found[0][0].strip("<|>")
        readers = [
            Tokenizer(
                self._tokenizer,
                self._model.is_multilingual,
                "translate" if each.request.translate else "transcribe",
                code,
            )
            for each, code in zip(batch, languages, strict=True)
        ]
        prompts = [
            [*each.before, *own.sot_sequence, own.no_timestamps] for each, own in zip(batch, readers, strict=True)
        ]
        attempts, open_, asked = dict[int, _Attempt](), list(range(len(batch))), batch[0].request.temperature
        for temperature in [asked] if asked else [0.0, *_RETRIES]:
            attempts |= zip(open_, self._decode(heard[open_], [prompts[at] for at in open_], temperature), strict=True)
            if not (open_ := [index for index in open_ if not attempts[index].usable]):
                break
        return [
            (own.language_code, self._segments(each, own, attempts[index], heard[index : index + 1]))
            for index, (each, own) in enumerate(zip(batch, readers, strict=True))
        ]

    def _encoded(self, window: Window) -> Any:
        """One at a time: its 1,500 rows keep the cores busy, and more would only take memory."""
        features = self._features(np.pad(window.sound, (0, WINDOW - len(window.sound))), padding=0)
        encoded = self._model.encode(_view(features[None].astype(np.float32)))
        return np.array(encoded.to(ctranslate2.DataType.float32).to_device(ctranslate2.Device.cpu))

    def _decode(self, heard: Any, prompts: list[list[int]], temperature: float) -> list[_Attempt]:
        sampling = {"sampling_topk": 0, "sampling_temperature": temperature} if temperature > 1e-5 else {}
        results = self._model.generate(
            _view(heard),
            prompts,
            beam_size=1,
            max_length=2 * (_POSITIONS - len(prompts[0])),  # it generates half as many
            return_scores=True,
            return_no_speech_prob=True,
            suppress_tokens=[-1, *self._special],
            **sampling,
        )
        attempts = []
        for result in results:
            tokens = [token for token in result.sequences_ids[0] if token < self._plain.eot]
            text, count = self._plain.decode(tokens).encode(), len(result.sequences_ids[0])
            logprob, compression = result.scores[0] * count / (count + 1), len(text) / len(zlib.compress(text))
            attempts.append(_Attempt(tokens, temperature, logprob, compression, result.no_speech_prob))
        return attempts

    def _segments(self, listen: Listen, reader: Tokenizer, attempt: _Attempt, heard: Any) -> list[Segment]:
        window, text = listen.window, reader.decode(attempt.tokens)
        if attempt.silent or not text.strip():
            return []
        start, facts = window.start, (attempt.temperature, attempt.logprob, attempt.compression, attempt.silence)
        whole = Segment(start, start + len(window.sound) / RATE, text, attempt.tokens, start, *facts)
        if not listen.request.timed:
            return [whole]
        segments = []
        for words in sentences_of(words_of(self._aligned(reader, attempt.tokens, heard, window), window.pauses)):
            timed = [(each.text, round(start + each.start, 2), round(start + each.end, 2)) for each in words]
            said = {
                "text": "".join(each.text for each in words),
                "tokens": [it for each in words for it in each.tokens],
            }
            segments.append(replace(whole, start=timed[0][1], end=timed[-1][2], words=timed, **said))  # type: ignore[arg-type]
        return segments

    def _aligned(self, reader: Tokenizer, tokens: list[int], heard: Any, window: Window) -> list[Word]:
        frames = max(16, len(window.sound) // _HOP)
        [result] = self._model.align(_view(heard), reader.sot_sequence, [tokens], frames)
        starts = {token: frame * _TICK for token, frame in reversed(result.alignments)}
        texts, groups = reader.split_to_word_tokens(tokens)
        end = len(window.sound) / RATE
        times = [min(end, starts.get(index, end)) for index in accumulate(map(len, groups), initial=0)]
        return list(map(Word, texts, groups, times, times[1:]))


def _view(array: Any) -> Any:
    return ctranslate2.StorageView.from_array(np.ascontiguousarray(array))
