"""Whisper over a recording of any length, by the method of its paper (Radford et al., 2022, section 4.5).

Each window of 30 seconds starts where the last finished sentence ended. Earlier text is not fed back, since one
mistake would then repeat itself. Everything is a generator that yields after each token, so that it can be cancelled.
"""

import os
import zlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from transformers import WhisperTimeStampLogitsProcessor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.events import Event, Heard, Segment, Usage
from roundhouse.core.tasks import Transcribe
from roundhouse.engines.pretrained import Pretrained

_TICK = 0.02  # seconds from one timestamp token to the next
_REPETITIVE, _UNSURE, _SILENT = 2.4, -1.0, 0.6  # the paper's thresholds
_INAUDIBLE = 8  # of 32,768. Whisper hears words in such silence.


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
    def __init__(self, pretrained: Pretrained) -> None:
        self._pretrained, self._model = pretrained, pretrained.model("AutoModelForSpeechSeq2Seq")
        self._features, self._tokenizer = pretrained.part("AutoFeatureExtractor"), pretrained.part("AutoTokenizer")
        self._settings = settings = self._model.generation_config
        if getattr(settings, "no_timestamps_token_id", None) is None:
            raise ModelError("generation_config.json lacks no_timestamps_token_id. Copy the file from the base model.")
        self._first_time = settings.no_timestamps_token_id + 1
        known = getattr(settings, "lang_to_id", {}) if getattr(settings, "is_multilingual", False) else {}
        self._languages: dict[str, int] = {name.strip("<|>"): token for name, token in known.items()}
        self.rate, self._window = self._features.sampling_rate, self._features.n_samples
        self._longest = self._model.config.max_target_positions // 2

    def transcribe(self, request: Transcribe, samples: IO[bytes], damaged: bool) -> Generator[Event | None, None, None]:
        language, start, count = self._language(request), 0, 0
        total, prefix = samples.seek(0, os.SEEK_END) // 2, None
        while start < total:
            size, heard = min(self._window, total - start), self._listen(samples, start)
            yield None
            if heard is None:
                start += size
                continue
            if prefix is None:
                language = language or self._detect(heard)
                prefix = self._prefix(request, language)
                yield Heard(LANGUAGES.get(language, language), total / self.rate, damaged)
            for temperature in [request.temperature] if request.temperature else [0.0, 0.2, 0.4, 0.6, 0.8, 1.0]:
                if (attempt := (yield from self._decode(heard, prefix, temperature))).usable:
                    break
            spans, done = ([], None) if attempt.silent else cut(attempt.tokens, self._first_time, start + size == total)
            yield from (self._segment(span, attempt, start, size) for span in spans if self._text(span[2]).strip())
            count += len(attempt.tokens)
            start += min(size, round((done or 0) * _TICK * self.rate) or size)
        if prefix is None:
            yield Heard(LANGUAGES.get(language or "", ""), total / self.rate, damaged)
        yield Usage(0, count, 0, 0)

    def _language(self, request: Transcribe) -> str | None:
        asked = "" if (request.language or "").lower() == "auto" else (request.language or "").lower()
        code = TO_LANGUAGE_CODE.get(asked, asked.replace("_", "-").partition("-")[0])
        if not self._languages and request.translate:
            raise InvalidRequest("This model knows only English, so it cannot translate.", "model")
        if asked and code not in (self._languages or ["en"]):
            raise InvalidRequest(
                f"The model does not know the language {asked!r:.40}. Give a code, such as en.", "language"
            )
        return code or (None if self._languages else "en")

    def _listen(self, samples: IO[bytes], start: int) -> Any:
        samples.seek(2 * start)
        sound = np.frombuffer(samples.read(2 * self._window), np.int16).astype(np.float32)
        if np.abs(sound).max() <= _INAUDIBLE:
            return None
        self._pretrained.use_granted_cores()
        features = self._features(sound / 32768, sampling_rate=self.rate, return_tensors="pt").input_features
        return self._model.get_encoder()(features.to(self._model.device, self._model.dtype))

    def _step(self, heard: Any, tokens: Sequence[int], cache: Any) -> tuple[torch.Tensor, Any]:
        self._pretrained.use_granted_cores()
        ids = torch.tensor([tokens], device=self._model.device)
        result = self._model(encoder_outputs=heard, decoder_input_ids=ids, past_key_values=cache, use_cache=True)
        return result.logits[0].float().cpu(), result.past_key_values

    def _detect(self, heard: Any) -> str:
        logits = self._step(heard, [self._settings.decoder_start_token_id], None)[0][0]
        return max(self._languages, key=lambda code: float(logits[self._languages[code]]))

    def _prefix(self, request: Transcribe, language: str) -> list[int]:
        settings, before = self._settings, []
        if request.prompt:
            words = self._tokenizer.encode(
                f" {request.prompt.strip()}", add_special_tokens=False, split_special_tokens=True
            )
            words = [token for token in words if token < settings.eos_token_id]
            before = [self._tokenizer.convert_tokens_to_ids("<|startofprev|>"), *words[4 - self._longest :]]
        task = "translate" if request.translate else "transcribe"
        after = [self._languages[language], settings.task_to_id[task]] if self._languages else []
        return [*before, settings.decoder_start_token_id, *after]

    def _decode(self, heard: Any, prefix: list[int], temperature: float) -> Generator[None, None, _Attempt]:
        settings, tokens, total = self._settings, list(prefix), 0.0
        rules, random = WhisperTimeStampLogitsProcessor(settings, len(prefix)), torch.Generator().manual_seed(0)
        logits, cache = self._step(heard, prefix, None)
        no_speech = settings.no_timestamps_token_id - 1
        silence = float(logits[prefix.index(settings.decoder_start_token_id)].softmax(0)[no_speech])
        logits[-1, settings.begin_suppress_tokens or []] = -torch.inf
        for _ in range(self._longest):
            logits[-1, settings.suppress_tokens or []] = -torch.inf
            logits[-1, settings.eos_token_id + 1 : self._first_time] = -torch.inf
            scores = rules(torch.tensor([tokens]), logits[-1:])[0]
            if temperature > 1e-5:
                token = int(torch.multinomial((scores / temperature).softmax(0), 1, generator=random))
            else:
                token = int(scores.argmax())
            total += float(scores.log_softmax(0)[token])
            if token == settings.eos_token_id:
                break
            tokens.append(token)
            yield None
            logits, cache = self._step(heard, [token], cache)
        said = tokens[len(prefix) :]
        text = self._text(said).encode()
        return _Attempt(said, temperature, total / (len(said) + 1), len(text) / len(zlib.compress(text)), silence)

    def _text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode([token for token in tokens if token < self._settings.eos_token_id]))

    def _segment(self, span: tuple[int, int | None, list[int]], attempt: _Attempt, start: int, size: int) -> Segment:
        first, last, tokens = span
        offset, length = start / self.rate, size / self.rate
        times = (round(offset + min(length, length if tick is None else tick * _TICK), 3) for tick in (first, last))
        facts = (attempt.temperature, attempt.logprob, attempt.compression, attempt.silence)
        return Segment(next(times), next(times), self._text(tokens), tokens, offset, *facts)


def cut(
    tokens: Sequence[int], first_time: int, last: bool
) -> tuple[list[tuple[int, int | None, list[int]]], int | None]:
    """A window's sentences as (start, end, tokens), and the tick from which it must be heard again, if any.

    A sentence lies between two timestamps. One that was begun and not ended runs on into the next window.
    """
    spans: list[tuple[int, int | None, list[int]]] = []
    begun, words = None, list[int]()
    for token in tokens:
        if token < first_time:
            words.append(token)
        elif words:
            spans.append((begun or 0, token - first_time, words))
            begun, words = None, []
        else:
            begun = token - first_time
    if words and (last or not spans):
        return [*spans, (begun or 0, None, words)], None
    return spans, spans[-1][1] if spans and (words or begun is not None) else None
