"""Whether a candidate has forgotten: what a name must keep, or else what its base knows."""

from collections.abc import Sequence
from typing import Any

from roundhouse.core.examples import Example
from roundhouse.evals import comparison, intervals
from roundhouse.evals.asking import Contestant
from roundhouse.evals.cases import Case, cases_of
from roundhouse.evals.comparison import Result, Scoring
from roundhouse.evals.general import general_cases

_STILL_GENERAL = 0.8  # of the base's score on general questions
_FEWEST = 10  # of them that a base must get right, to have something to forget
_SLACK = 0.9  # of a score by shared words, which any rewording changes
_SHOWN, _REMEMBERED = 5, 16
_SCORING = Scoring(lenient=True)

_latest: dict[tuple[str, str], Result] = {}


async def from_kept(candidate: Contestant, incumbent: Contestant, kept: Sequence[Example]) -> dict[str, Any]:
    cases = cases_of(kept)
    new, old = [await comparison.run(each, cases, _SCORING) for each in (candidate, incumbent)]
    after, before = comparison.paired(cases, new.main, old.main)
    if {*new.main, *old.main} <= {0, 1, None}:
        is_worse = sum(after) < sum(before)
    else:
        is_worse = sum(after) < _SLACK * sum(before) or (len(after) > 1 and intervals.change(after, before).high < 0)
    return _drift("keep", cases, new, old) | {"worse": is_worse, "blocks": is_worse}


async def from_general(candidate: Contestant, base: Contestant, present: Contestant | None) -> dict[str, Any]:
    """It blocks only if the name's `present` version is itself no specialist."""
    cases = general_cases()
    new, old = await _general(candidate), await _general(base)
    is_worse = _total(old) >= _FEWEST and _total(new) < _STILL_GENERAL * _total(old)
    blocks = is_worse and present is not None and await is_general(present, base)
    return _drift("general", cases, new, old) | {"worse": is_worse, "blocks": blocks}


async def is_general(version: Contestant, base: Contestant) -> bool:
    known = _total(await _general(base))
    return known >= _FEWEST and _total(await _general(version)) >= _STILL_GENERAL * known


async def _general(contestant: Contestant) -> Result:
    """Each retraining asks the same base, and a version that was itself a candidate. Another server's may change."""
    key = contestant.spec.version, repr(contestant.settings.sampling)
    result = _latest.pop(key, None) or await comparison.run(contestant, general_cases(), _SCORING)
    if contestant.spec.engine == "text":
        _latest[key] = result
        for old in list(_latest)[:-_REMEMBERED]:
            del _latest[old]
    return result


def _total(result: Result) -> float:
    return sum(filter(None, result.main))


def _drift(on: str, cases: Sequence[Case], new: Result, old: Result) -> dict[str, Any]:
    """Its examples are those that lost most, or else any whose answer has changed."""
    after, before = comparison.paired(cases, new.main, old.main)
    changes = sorted(
        ((new.main[index] or 0) - (old.main[index] or 0), index)
        for index in range(len(cases))
        if new.answers[index].turn != old.answers[index].turn
    )
    lost = [index for change, index in changes if change < 0] or [index for _, index in changes]
    return {
        "on": on,
        "count": len(before),
        "before": sum(before),
        "after": sum(after),
        "kept": sum(map(min, after, before)),
        "samples": [sample(cases[index], new, old, index) for index in lost[:_SHOWN]],
    }


def sample(case: Case, new: Result, old: Result, index: int) -> dict[str, Any]:
    row = comparison.shown(case, [new.answers[index], old.answers[index]])
    row["candidate"], row["incumbent"] = row.pop("answers")
    return row
