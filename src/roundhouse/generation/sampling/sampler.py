"""From logits to a token: bias, penalties, temperature, top-k, top-p, min-p, in that order."""

import hashlib
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import ModelError
from roundhouse.core.requests import Sampling
from roundhouse.runtime.stage import Logits, SamplingRow


class Sampler:
    """One choice's picker. Its randomness is a function of seed, choice and position, so no traffic can shift it."""

    def __init__(self, settings: Sampling, prompt: Sequence[int], choice: int) -> None:
        self._settings, self._choice, self._position = settings, choice, 0
        self._window = window = None if settings.repeat_last_n == -1 else settings.repeat_last_n
        # Each token so far, with its latest position.
        self._seen: dict[int, int] | None = None
        if settings.repetition_penalty not in (None, 1) and window != 0:
            self._seen = dict(zip(prompt, range(-len(prompt), 0), strict=True))
        self._counted: deque[int] = deque()  # only with a window
        self._counts: dict[int, float] | None = None  # all times `_scale`, so that a decay need not touch each
        self._scale = 1.0
        if (settings.presence_penalty or settings.frequency_penalty) and window != 0:
            self._counts = {}
            for token in prompt if settings.global_penalty else ():
                self._count(token)

    def sampling_row(self, ahead: int) -> SamplingRow | None:
        """For the token after so many more. None if the logits must be adjusted first."""
        settings = self._settings
        if settings.logit_bias or settings.temperature_last or self._seen is not None or self._counts is not None:
            return None
        top_p = 1 if settings.top_p is None else settings.top_p
        return SamplingRow(
            settings.temperature or 0, settings.top_k or 0, top_p, settings.min_p or 0, self._uniform(ahead)
        )

    def pick(self, logits: Logits | int, allowed: NDArray[np.bool_] | None = None) -> int:
        """A token in place of the logits has been drawn already."""
        if isinstance(logits, int):
            return self.take(logits)
        logits, among = self.adjust(logits), None
        if allowed is not None:
            among = np.flatnonzero(allowed[: len(logits)])
            logits = logits[among]
        token = int(logits.argmax())  # which finds any NaN first
        if not np.isfinite(logits[token]):
            raise ModelError("The model's logits are not finite. With a 16-bit strategy, try fp32 or bf16.")
        if self._settings.temperature:
            tokens, weights = self.candidates(logits)
            totals = weights.cumsum(dtype=np.float64)
            token = int(tokens[totals.searchsorted(self._uniform() * totals[-1], "right")])
        return self.take(token if among is None else int(among[token]))

    def candidates(self, logits: Logits) -> tuple[NDArray[np.intp], Logits]:
        return candidates(logits, self._settings)

    def take(self, token: int) -> int:
        """As the next one, however it was chosen."""
        self._position += 1
        if self._seen is not None:
            self._seen[token] = self._position - 1
        if self._counts is not None:
            self._count(token)
        return token

    def _count(self, token: int) -> None:
        assert self._counts is not None
        if (decay := self._settings.penalty_decay) is not None:
            self._scale /= max(decay, 1e-20)
        if self._scale > 1e12:
            self._counts, self._scale = {each: count / self._scale for each, count in self._counts.items()}, 1.0
        self._counts[token] = self._counts.get(token, 0) + self._scale
        if self._window:
            self._counted.append(token)
            if len(self._counted) > self._window:
                oldest = self._counted.popleft()
                self._counts[oldest] -= self._scale * (1 if decay is None else decay) ** self._window
                if oldest not in self._counted:
                    del self._counts[oldest]

    def adjust(self, logits: Logits) -> Logits:
        """The repetition penalty counts the prompt too; presence and frequency count only the answer."""
        settings = self._settings
        if settings.logit_bias or self._seen or self._counts:
            logits = logits.copy()
        if settings.logit_bias:
            logits[list(settings.logit_bias)] += list(settings.logit_bias.values())
        if self._seen and (penalty := settings.repetition_penalty):
            seen = np.fromiter(self._seen, np.intp)
            if self._window:
                seen = seen[np.fromiter(self._seen.values(), np.intp) >= self._position - self._window]
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32) / np.float32(self._scale)
            logits[list(self._counts)] -= (settings.presence_penalty or 0) + (settings.frequency_penalty or 0) * counts
        return logits

    def _uniform(self, ahead: int = 0) -> float:
        key = hashlib.sha256(f"{self._settings.seed} {self._choice} {self._position + ahead}".encode()).digest()
        return int.from_bytes(key[:6]) / 2**48


def candidates(logits: Logits, settings: Sampling) -> tuple[NDArray[np.intp], Logits]:
    """The tokens that may be drawn, with weights relative to the likeliest. The vocabulary is never sorted whole."""
    top_k = settings.top_k or 0
    floor = np.partition(logits, -top_k)[-top_k] if 0 < top_k < len(logits) else None
    tokens = np.arange(len(logits)) if floor is None else np.flatnonzero(logits >= floor)
    kept = logits if floor is None else logits[tokens]
    temperature = max(settings.temperature or 0, 1e-20)
    weights = np.exp((kept - kept.max()) / np.float32(1 if settings.temperature_last else temperature))
    if settings.top_p is not None and settings.top_p < 1:
        total = float(weights.sum())
        # Tokens below this weight add up to less than the mass that top-p leaves out.
        likely = np.flatnonzero(weights >= min(1, (1 - settings.top_p) * total / len(weights)))
        order = likely[np.argsort(-weights[likely], kind="stable")]
        order = order[: weights[order].cumsum(dtype=np.float64).searchsorted(settings.top_p * total) + 1]
        tokens, weights = tokens[order], weights[order]
    if settings.min_p:
        strong = weights >= settings.min_p
        tokens, weights = tokens[strong], weights[strong]
    return tokens, weights ** np.float32(1 / temperature) if settings.temperature_last else weights


def score(logits: Logits, token: int, top: int) -> list[tuple[int, float]]:
    """The model's own log-probabilities, before any setting: of `token`, then of the `top` likeliest."""
    shifted = logits - logits.max()
    normalizer = float(np.log(np.exp(shifted).sum()))
    if not np.isfinite(normalizer):
        raise ModelError("The model's logits are not finite.")
    top = min(top, len(logits))
    best = np.argpartition(logits, -top)[-top:].tolist() if top else []
    best.sort(key=lambda each: (-logits[each], each))
    return [(each, float(shifted[each]) - normalizer) for each in (token, *best)]
