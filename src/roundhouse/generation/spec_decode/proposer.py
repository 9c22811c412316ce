"""Decides which proposals a step carries: those that raise the tokens that it is expected to give in a second.

A drafted token is kept only if the sampler picks that very token anyway, so none of this can change an answer.
"""

from collections import defaultdict
from itertools import takewhile
from weakref import WeakKeyDictionary

from roundhouse.generation.request_state import Choice
from roundhouse.generation.spec_decode.cost_model import CostModel
from roundhouse.generation.spec_decode.draft_model import DraftModel
from roundhouse.generation.spec_decode.ngram import NgramProposer

_LONGEST, _LONGEST_FROM_MODEL = 24, 8
_MARGIN = 1.03  # a gain below this may be an error of the estimates
_LEAST_CHANCE = 0.15  # a row that a step reads for free still has its attention and its logits
_HORIZON = 256  # tokens over which the draft model must earn back the time to read a prompt

Drafts = dict[Choice, list[int]]


class Proposer:
    def __init__(self, model: DraftModel | None = None, *, replays: bool = False) -> None:
        """A model that is recurrent `replays` the right tokens of a draft that was not all right."""
        self.costs, self.model, self._replays = CostModel(), model, replays
        self._ngrams: WeakKeyDictionary[Choice, NgramProposer] = WeakKeyDictionary()
        self._from_model = False

    def propose(self, choices: list[Choice], rows: int, room: int) -> Drafts:
        """For the choices that are about to pick a token, in a step of `rows` that has `room` for more."""
        if not choices:
            return {}
        plain = rows / self.costs.seconds(rows)
        drafts, rate = self._from_ngrams(choices, rows, room, plain)
        self._from_model = False
        if self.model:
            self.model.age()
            model_rate, depth = self._best_depth(self.model, choices, rows, room)
            if model_rate > _MARGIN * rate:
                proposals = self.model.propose(list(choices), depth)
                if found := {each: proposals[each][: each.left - 1] for each in choices if each in proposals}:
                    drafts, self._from_model = found, True
        return drafts

    def score(self, drafted: int, accepted: int) -> None:
        if self.model and self._from_model:
            self.model.score(drafted, accepted)

    def _seconds(self, rows: int, drafted: int, expected: float, all_right: float) -> float:
        """Of a step with drafts, and of what it may add to the next."""
        seconds = self.costs.seconds
        replay = seconds(rows + round(expected)) - seconds(rows) if self._replays else 0
        return seconds(rows + drafted) + (1 - all_right) * replay

    def _from_ngrams(self, choices: list[Choice], rows: int, room: int, plain: float) -> tuple[Drafts, float]:
        seconds, drafts = self.costs.seconds, defaultdict[Choice, list[int]](list)
        least = max(_LEAST_CHANCE, plain * (seconds(rows + 1) - seconds(rows)))  # the chance at which one more row pays
        if least > 0.95:  # a crowd keeps the arithmetic busy by itself
            return {}, plain
        proposals: list[tuple[float, Choice, int]] = []
        for choice in choices:
            ngrams = self._ngrams.get(choice) or self._ngrams.setdefault(choice, NgramProposer())
            likely = takewhile(
                lambda each: each[1] > least, ngrams.propose(choice.tokens, min(_LONGEST, choice.left - 1))
            )
            proposals += [(chance, choice, token) for token, chance in likely]
        proposals.sort(key=lambda each: -each[0])
        expected, best, count = float(rows), plain, 0
        for index, (chance, _, _) in enumerate(proposals[:room], 1):
            expected += chance
            if (rate := expected / self._seconds(rows, index, expected, chance)) > max(best, _MARGIN * plain):
                best, count = rate, index
        for _, choice, token in proposals[:count]:
            drafts[choice].append(token)
        return drafts, best

    def _best_depth(self, model: DraftModel, choices: list[Choice], rows: int, room: int) -> tuple[float, int]:
        count, expected, options = len(choices), float(rows), [(0.0, 0)]
        reading = model.costs.seconds(sum(map(model.unread, choices))) - model.costs.seconds(count)
        share = max(0.0, reading) / min(_HORIZON, max(each.left for each in choices))  # for each token of an answer
        for depth in range(1, min(_LONGEST_FROM_MODEL, room // count) + 1):
            expected += count * model.chance**depth
            seconds = self._seconds(rows, count * depth, expected, model.chance**depth) + depth * model.costs.seconds(
                count
            )
            options.append((expected / (seconds + share * expected / rows), depth))
        return max(options)
