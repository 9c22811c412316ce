"""Drafts from a smaller model with the same tokenizer. It has blocks of its own, and reads only when it is asked."""

import time
from collections.abc import Iterable
from dataclasses import replace

from roundhouse.generation.model_runner import ModelRunner
from roundhouse.generation.scheduling.scheduler import Scheduler
from roundhouse.generation.scheduling.sequence import Sequence
from roundhouse.generation.spec_decode.cost_model import CostModel
from roundhouse.runtime.batch import Chunk

_BELIEF, _HOPE = 8, 0.75  # the first estimate of how often it is right, and how many proposals that counts as
_MEMORY = 0.995  # of what was seen, for each step; so a draft model that was given up on is tried again in time


class DraftModel:
    def __init__(self, runner: ModelRunner, vocab_size: int) -> None:
        self._runner, self._vocab_size, self.costs = runner, vocab_size, CostModel()
        self._tried = self._right = 0.0
        self.reset()

    def reset(self) -> None:
        self._scheduler: Scheduler[Sequence] = self._runner.new_scheduler()
        self._shadows: dict[Sequence, Sequence] = {}

    def drop_caches(self) -> int:
        self.reset()
        return self._runner.drop_caches()

    @property
    def chance(self) -> float:
        """That a token is right, if those before it were."""
        return (self._right + _BELIEF * _HOPE) / (self._tried + _BELIEF)

    def age(self) -> None:
        self._tried, self._right = self._tried * _MEMORY, self._right * _MEMORY
        self.costs.fade()

    def score(self, drafted: int, accepted: int) -> None:
        self._tried, self._right = self._tried + min(drafted, accepted + 1), self._right + accepted

    def unread(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - (self._shadows[sequence].computed if sequence in self._shadows else 0)

    def forget(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if shadow := self._shadows.pop(sequence, None):
                self._scheduler.remove(shadow)

    def propose(self, sequences: list[Sequence], depth: int) -> dict[Sequence, list[int]]:
        """Nothing for a sequence that it has not caught up with: a long prompt is read over several steps."""
        self._follow([each for each in sequences if len(each.tokens) + depth <= self._runner.plan.context])
        work, proposals = self._scheduler.schedule(), dict[Sequence, list[int]]()
        caches = self._scheduler.caches
        for _ in range(depth):
            if not work:
                break
            began, chunks = time.perf_counter(), [chunk for _, chunk in work]
            tokens = self._runner.forward(chunks)[:, : self._vocab_size].argmax(1).tolist()
            self.costs.observe(sum(len(chunk.tokens) for chunk in chunks), time.perf_counter() - began)
            ready, work = [each for each in work if each[1].logits], list[tuple[Sequence, Chunk]]()
            for (shadow, chunk), token in zip(ready, tokens, strict=True):
                proposals.setdefault(shadow, []).append(token)
                count, following = (
                    len(proposals[shadow]),
                    replace(chunk, tokens=[token], start=chunk.end, state_source=None),
                )
                if self._scheduler.reserve(shadow, count) == count and (count > 1 or caches.fork(shadow, following)):
                    work.append((shadow, following))
        for shadow in proposals:
            caches.join(shadow, keep=False)
        return {sequence: proposals[shadow] for sequence, shadow in self._shadows.items() if shadow in proposals}

    def _follow(self, sequences: list[Sequence]) -> None:
        """Shadows hold confirmed tokens alone, so what was computed of a draft is simply written over."""
        self.forget([each for each in self._shadows if each not in sequences or not self.unread(each)])
        last = self._runner.plan.vocab_size - 1  # the two may pad their vocabularies to different sizes
        for sequence in sequences:
            shadow = self._shadows.get(sequence) or Sequence([], salt=sequence.root.hex())
            shadow.tokens += [min(token, last) for token in sequence.tokens[len(shadow.tokens) :]]
            shadow.unscored = len(shadow.tokens) - 1
            if sequence not in self._shadows:
                self._shadows[sequence] = shadow
                self._scheduler.add(shadow)
