"""Several models on the same cases: their scores, their speed, and where they differ."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, median
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.examples import written
from roundhouse.core.system import sandbox
from roundhouse.evals import intervals
from roundhouse.evals.asking import Answer, Contestant
from roundhouse.evals.cases import Case, labels_of
from roundhouse.evals.judge import judged
from roundhouse.evals.scorers import SCORERS, main_score, matches, usual_scores

SCORES = (*SCORERS, "regex", "judge")
OTHER = "(other)"  # in a confusion table, any answer that is no label
_SHOWN, _CHARACTERS = 200, 2000  # rows that differ, and of each of their texts


@dataclass(frozen=True)
class Scoring:
    scores: Sequence[str] = ()  # in place of all that apply. The first decides which model is better
    pattern: str | None = None
    judge: Contestant | None = None
    max_tokens: int | None = None
    lenient: bool = False  # see `main_score`

    def __post_init__(self) -> None:
        for name in (name for name in self.scores if name not in SCORES):
            raise InvalidRequest(f"There is no score {name!r:.40}. There are: {', '.join(SCORES)}.", "scores")
        for name, field, given in (("regex", "pattern", self.pattern), ("judge", "judge", self.judge)):
            if name in self.scores and not given:
                raise InvalidRequest(f"The score {name} needs a {field} (--{field}).", field)
        try:
            re.compile(self.pattern or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise InvalidRequest(f"The pattern is no regular expression: {error}.", "pattern") from None

    @property
    def asked(self) -> list[str]:
        return [*dict.fromkeys([*self.scores, *["judge"] * bool(self.judge), *["regex"] * bool(self.pattern)])]


@dataclass(frozen=True)
class Result:
    """One model's, with a value for each case."""

    answers: list[Answer]
    scores: dict[str, list[float | None]]
    main: list[float | None]
    speed: float | None  # in tokens a second, of all the answers that it was asked for


async def run(contestant: Contestant, cases: Sequence[Case], scoring: Scoring) -> Result:
    known = [each.example.get("recorded", {}).get(contestant.spec.version) for each in cases]
    open_ = [case for case, found in zip(cases, known, strict=True) if not found]
    requests = await asyncio.to_thread(lambda: [each.request(scoring.max_tokens) for each in open_])
    before, fresh = contestant.seconds, await contestant.answers(requests)
    speed = sum(each.tokens for each in fresh) / (contestant.seconds - before) if fresh else None
    asked = iter(fresh)
    answers = [Answer.recorded(found) if found else next(asked) for found in known]
    scores, main = await asyncio.to_thread(_scores, cases, answers, scoring)
    if scoring.judge:
        scores["judge"] = await judged(scoring.judge, cases, answers)
    return Result(answers, scores, scores[scoring.asked[0]] if scoring.asked else main, speed)


def _scores(
    cases: Sequence[Case], answers: Sequence[Answer], scoring: Scoring
) -> tuple[dict[str, list[float | None]], list[float | None]]:
    names = [name for name in scoring.scores or usual_scores(cases) if name in SCORERS]
    scores = {name: list(map(SCORERS[name], cases, answers)) for name in names}
    if scoring.pattern:
        slow = InvalidRequest("The pattern takes too long to match. Make it simpler.", "pattern")
        search = partial(matches, scoring.pattern, [each.text for each in answers])
        scores["regex"] = list(sandbox.call(search, limits.GRAMMAR_SECONDS, limits.GRAMMAR_BYTES, slow))
    is_label = bool(labels_of(cases))
    mains = (main_score(case, is_label=is_label, lenient=scoring.lenient) for case in cases)
    return scores, [scores[name][index] if name in scores else None for index, name in enumerate(mains)]


def by_row(cases: Sequence[Case], values: Sequence[float | None]) -> dict[int, float]:
    """A conversation's answers count together as one, since they are not independent."""
    rows = defaultdict[int, list[float]](list)
    for case, value in zip(cases, values, strict=True):
        if value is not None:
            rows[case.row].append(value)
    return {row: fmean(each) for row, each in rows.items()}


def paired(cases: Sequence[Case], *sides: Sequence[float | None]) -> list[list[float]]:
    """Each side's scores on the examples that all of them have one for."""
    rows = [by_row(cases, side) for side in sides]
    return [[each[row] for row in rows[0] if all(row in other for other in rows)] for each in rows]


def summary(cases: Sequence[Case], result: Result) -> dict[str, Any]:
    rows = {name: [*by_row(cases, values).values()] for name, values in result.scores.items()}
    shares = {name: intervals.share(values) for name, values in rows.items() if values}
    given, errors = [each for each in result.answers if not each.error], [each.error for each in result.answers]
    return {
        "scores": {name: each.mean for name, each in shares.items()},
        "intervals": {name: [each.low, each.high] for name, each in shares.items()},
        "counts": {name: len(rows[name]) for name in shares},
        "tokens_per_second": result.speed,
        "median_seconds": median(each.seconds for each in given) if given else None,
        "cut": sum(each.cut for each in given),
        "errors": len(result.answers) - len(given),
        "first_error": next(filter(None, errors), None),
        "confusion": _confusion(cases, result.answers),
    }


def _confusion(cases: Sequence[Case], answers: Sequence[Answer]) -> dict[str, dict[str, int]] | None:
    """By the expected label, how often each was answered."""
    table = {label: Counter[str]() for label in labels_of(cases)}
    for case, answer in zip(cases, answers, strict=True):
        if table and case.expected:
            table[case.expected.text.strip()][said if (said := answer.text.strip()) in table else OTHER] += 1
    return {label: dict(counts) for label, counts in table.items()} or None


def shown(case: Case, answers: Sequence[Answer]) -> dict[str, Any]:
    texts = [f"(error: {each.error})" if each.error else written(each.turn) for each in answers]
    return {
        "prompt": case.prompt[:_CHARACTERS],
        "expected": case.turn and written(case.turn)[:_CHARACTERS],
        "answers": [text[:_CHARACTERS] for text in texts],
    }


def report(
    names: Sequence[str], cases: Sequence[Case], places: Sequence[str], results: Sequence[Result]
) -> dict[str, Any]:
    """One model alone differs where it is not right. The rows that differ most come first."""
    rows = []
    for index, case in enumerate(cases):
        scores, answers = [each.main[index] for each in results], [each.answers[index] for each in results]
        known = [float(each) for each in scores if each is not None] + [1] * (len(results) == 1)
        if len({written(each.turn).strip() for each in answers}) > 1 if len(results) > 1 else min(known) < 1:
            found = {
                "row": places[case.row],
                **shown(case, answers),
                "scores": [None if each is None else float(each) for each in scores],
            }
            rows.append((min(known, default=0) - max(known, default=0), index, found))
    models = [{"name": name, **summary(cases, each)} for name, each in zip(names, results, strict=True)]
    return {
        "verdict": _verdict(names, paired(cases, *(each.main for each in results))),
        "examples": len({each.row for each in cases}),
        "models": models,
        "differing": len(rows),
        "differences": [row for *_, row in sorted(rows)[:_SHOWN]],
    }


def _verdict(names: Sequence[str], sides: Sequence[Sequence[float]]) -> str:
    if len(sides[0]) < 2:
        return "Too few answers could be scored to compare by."
    (best, scores), *others = sorted(zip(names, sides, strict=True), key=lambda each: -fmean(each[1]))
    if not others:
        return f"{best} scores {fmean(scores):.0%} on {len(scores)} examples."
    (second, next_best), gain = others[0], intervals.change(scores, others[0][1])
    figures = f"{fmean(scores):.0%} against {fmean(next_best):.0%} on {len(scores)} examples"
    if gain.low > 0:
        return f"{best} is better than {second}: {figures}."
    return f"{best} is not clearly better than {second}: {figures}, which may be chance."
