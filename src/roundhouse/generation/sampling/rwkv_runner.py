"""RWKV-Runner's own rules for the next token, for its routes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.requests import Sampling
from roundhouse.generation.sampling.sampler import Sampler, candidates
from roundhouse.runtime.stage import Logits

_NEVER_TWICE = "\uff0c\uff1a\uff1f\uff01"  # the wide comma, colon, question mark and exclamation mark
_SPARED = f'0123456789 \n!"#$%&()*+,-./:;<=>?@[\\]^_`{{|}}~{_NEVER_TWICE}\uff1b\u3002\u201c\u201d'
_WORLD_TOKENS = 65_536
_LINE, _BLANK_LINE = 187, 535  # in the tokenizer of the models before World


@dataclass(frozen=True)
class Marks:
    spared: frozenset[int]  # the prompt's are not counted by `global_penalty`
    never_twice: frozenset[int]  # in a row

    @classmethod
    def of(cls, encode: Callable[[str], Sequence[int]]) -> "Marks":
        """Only those that are one token."""
        single = {mark: tokens[0] for mark in _SPARED if len(tokens := encode(mark)) == 1}
        return cls(frozenset(single.values()), frozenset(single[mark] for mark in _NEVER_TWICE if mark in single))


def as_trained(prompt: list[int], vocab_size: int) -> list[int]:
    """Within a text a blank line is two tokens, and only at its end one, which the older models have hardly seen."""
    return [*prompt[:-1], _LINE, _LINE] if vocab_size < _WORLD_TOKENS and prompt[-1:] == [_BLANK_LINE] else prompt


class RunnerSampler(Sampler):
    def __init__(self, settings: Sampling, prompt: Sequence[int], choice: int, marks: Marks) -> None:
        super().__init__(replace(settings, global_penalty=False), prompt, choice)
        self._marks, self._last = marks, prompt[-1]
        self._uncounted = prompt if settings.global_penalty and self._counts is not None else ()

    def adjust(self, logits: Logits) -> Logits:
        logits = super().adjust(logits)
        if self._last in self._marks.never_twice:
            logits = logits.copy()
            logits[self._last] = -1e9
        return logits

    def take(self, token: int) -> int:
        """The prompt is counted only after the first token has been drawn."""
        for each in (each for each in self._uncounted if each not in self._marks.spared):
            self._count(each)
        self._uncounted, self._last = (), token
        return super().take(token)

    def candidates(self, logits: Logits) -> tuple[NDArray[np.intp], Logits]:
        """Top-p is a share of all the tokens, not of top-k's, and it keeps those that tie with its last."""
        tokens, _ = candidates(logits, replace(self._settings, top_k=0))
        tokens = np.flatnonzero(logits >= logits[tokens].min())
        weights = np.exp((logits[tokens] - logits.max()) / np.float32(self._settings.temperature or 1))
        best = np.argsort(-weights, kind="stable")[: self._settings.top_k] if self._settings.top_k else slice(None)
        return tokens[best], weights[best]
