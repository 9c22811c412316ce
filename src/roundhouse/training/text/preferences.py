"""The gate for a job on pairs: whether the candidate prefers the chosen answers of those that were held out."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from roundhouse.core.examples import Example, rejected_of
from roundhouse.evals import comparison, intervals
from roundhouse.evals.asking import Contestant
from roundhouse.evals.cases import cases_of
from roundhouse.evals.comparison import Scoring
from roundhouse.training.data.holdout import FEWEST, FEWEST_IN_ALL
from roundhouse.training.text import drift

_SAMPLES = 5


async def _margins(contestant: Contestant, pairs: Sequence[Example]) -> list[float | None]:
    chosen, rejected = await contestant.losses(pairs), await contestant.losses(list(map(rejected_of, pairs)))
    return [bad.loss - good.loss if good and bad else None for good, bad in zip(chosen, rejected, strict=True)]


async def compare(
    candidate: Contestant, incumbent: Contestant, reference: Contestant, held: Sequence[Example], rival: str
) -> dict[str, Any]:
    """A version has a pair right if it favours the chosen answer more than the `reference`, where training began, does.

    That is DPO's own measure, which the answers' lengths do not sway. The reference itself has each pair half right.
    """
    found = {each.spec.version: each for each in (candidate, incumbent, reference)}
    margins = {version: await _margins(each, held) for version, each in found.items()}
    rows = zip(*(margins[each.spec.version] for each in (candidate, incumbent, reference)), strict=True)
    known = [(new, old, start) for new, old, start in rows if new is not None and old is not None and start is not None]
    new, old = ([0.5 if row[side] == row[2] else float(row[side] > row[2]) for row in known] for side in (0, 1))
    report: dict[str, Any] = {"held_out": len(held), "compared": len(known), "better": False, "statistics": []}
    for role, each, scores in (("candidate", candidate, new), ("incumbent", incumbent, old)):
        report[role] = {"version": each.spec.version, "loss": None, "exact_match": None}
        report[role]["preference_accuracy"] = fmean(scores) if scores else None
    cases = cases_of(held[:_SAMPLES])
    answers = [await comparison.run(each, cases, Scoring()) for each in (candidate, incumbent)]
    report["samples"] = [drift.sample(case, answers[0], answers[1], index) for index, case in enumerate(cases)]
    if len(held) < FEWEST:
        return report | {"reason": f"there are too few pairs to judge by: that takes {FEWEST_IN_ALL} different ones"}
    if len(known) < FEWEST:
        return report | {
            "reason": f"{rival} does not run on the text engine, or the held-out pairs do not fit its context"
        }
    gain, likelier = intervals.change(new, old), [fmean(row[side] > 0 for row in known) for side in (1, 0)]
    shares = f"{fmean(new):.0%} of {len(known)} held-out pairs, and {rival} in {fmean(old):.0%}"
    reason = f"it prefers the chosen answer in {shares}"
    statistics = [
        f"With 95% confidence, preference accuracy changes by {100 * gain.low:+.0f} to {100 * gain.high:+.0f} points.",
        "The chosen answer is the likelier one in {:.0%} of the pairs before, and {:.0%} now.".format(*likelier),
    ]
    chance = ", which may be chance" * (gain.low <= 0 < gain.mean)
    return report | {"better": gain.low > 0, "reason": reason + chance, "statistics": statistics}
