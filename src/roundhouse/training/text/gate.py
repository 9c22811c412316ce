"""Decides whether a candidate is better than what it would replace, by asking both as they would be served."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Any

from roundhouse.core.events import Scored
from roundhouse.core.examples import Example, written
from roundhouse.evals import comparison, intervals
from roundhouse.evals.asking import Contestant
from roundhouse.evals.cases import cases_of, labels_of
from roundhouse.evals.comparison import Scoring
from roundhouse.training.data.holdout import FEWEST, FEWEST_IN_ALL
from roundhouse.training.options import USUAL_MIX
from roundhouse.training.text import drift
from roundhouse.training.text.dependence import ignores_prompts

_SAMPLES = 5
_ANSWERED_CHARACTERS = 40_000  # of expected answers; beyond them, only the loss is measured


@dataclass(frozen=True)
class Side:
    """On the examples that both sides have them for."""

    losses: Sequence[Scored]
    scores: Sequence[float]  # of its answers


@dataclass(frozen=True)
class Verdict:
    better: bool
    reason: str
    statistics: Sequence[str] = ()


def judge(new: Side, old: Side, rival: str) -> Verdict:
    """Both losses are divided by the candidate's tokens, so that bases with different tokenizers can be compared."""
    loss = score = None
    statistics = []
    if len(new.losses) >= FEWEST:
        tokens = fmean(each.tokens for each in new.losses)
        after, before = ([each.loss / tokens for each in side.losses] for side in (new, old))
        loss = intervals.change(after, before)
        statistics.append(
            f"Loss a token: {fmean(before):.3f} before, {fmean(after):.3f} now; with 95% confidence it changes by "
            f"{loss.low:+.3f} to {loss.high:+.3f}."
        )
    is_count = {*new.scores, *old.scores} <= {0, 1}
    if len(new.scores) >= FEWEST:
        score = intervals.change(new.scores, old.scores)
        statistics.append(
            f"Score of its answers: {fmean(old.scores):.1%} before, {fmean(new.scores):.1%} now; with 95% confidence "
            f"it changes by {100 * score.low:+.1f} to {100 * score.high:+.1f} points."
        )
    gets, got = round(sum(new.scores)), round(sum(old.scores))
    right = f"it gets {gets} of {len(new.scores)} held-out examples right, and {rival} gets {got}"
    held = f"{max(len(new.losses), len(new.scores))} held-out examples"
    if score and (score.mean if is_count else score.high) < 0:
        return Verdict(False, right if is_count else f"its answers to {held} are worse than {rival}'s", statistics)
    counts = is_count and score and score.mean > 0
    if (score and score.low > 0) or (loss and loss.high < 0):
        return Verdict(
            True, right if counts else f"it fits the answers of {held} clearly better than {rival}", statistics
        )
    unclear = f"{right}, which may be chance" if counts else f"it is not clearly better than {rival} on {held}"
    return Verdict(False, unclear, statistics)


async def compare(
    candidate: Contestant, incumbent: Contestant, held: Sequence[Example], rival: str, *, replacing: bool
) -> dict[str, Any]:
    """`rival` is what the verdict calls the incumbent."""
    sizes = accumulate(sum(len(written(turn)) for turn in each.get("messages", ())[-1:]) for each in held)
    cases = cases_of(held[: max(FEWEST_IN_ALL, sum(size <= _ANSWERED_CHARACTERS for size in sizes))])
    results, losses = [], []
    for each in (candidate, incumbent):
        results.append(await comparison.run(each, cases, Scoring()))
        losses.append(await each.losses(held))
    # An example that does not fit one side's context or template cannot be compared.
    pairs = [pair for pair in zip(*losses, strict=True) if all(pair)]
    mains = (
        [None if it.error else score for it, score in zip(each.answers, each.main, strict=True)] for each in results
    )
    sides = [Side([pair[at] for pair in pairs], scores) for at, scores in enumerate(comparison.paired(cases, *mains))]
    verdict, compared = judge(sides[0], sides[1], rival), max(len(pairs), len(sides[0].scores))
    is_flawless = len(sides[0].scores) >= FEWEST and min(sides[0].scores) == 1  # which no guesser is
    if len(held) < FEWEST:
        needed = f"that takes {FEWEST_IN_ALL} different ones, {FEWEST} of them held out"
        verdict = Verdict(False, f"there are too few rows to judge by: {needed}")
    elif compared < FEWEST:
        errors = [each.error for result in results for each in result.answers if each.error]
        who = "it" if any(each.error for each in results[0].answers) or not any(losses[0]) else rival
        cause = (
            errors[0].rstrip(".") if errors else "they do not fit its context, or it does not run on the text engine"
        )
        verdict = Verdict(
            False, f"{who} cannot answer enough of the {len(held)} held-out examples to compare ({cause})"
        )
    elif (
        verdict.better
        and not is_flawless
        and (replacing or labels_of(cases))
        and await ignores_prompts(candidate, cases)
    ):
        guessing = "its answers do not clearly depend on the question, as if the labels were shuffled"
        verdict = Verdict(False, f"on {compared} held-out examples {guessing}", verdict.statistics)
    report: dict[str, Any] = {"held_out": len(held), "compared": compared, **vars(verdict)}
    tokens = sum(each.tokens for each in sides[0].losses)
    for role, each, side, result in zip(
        ("candidate", "incumbent"), (candidate, incumbent), sides, results, strict=True
    ):
        found = comparison.summary(cases, result)
        report[role] = found | {
            "version": each.spec.version,
            "loss": sum(each.loss for each in side.losses) / tokens if tokens else None,
            "exact_match": found["scores"].get("exact_match"),
        }
    return report | {
        "samples": [drift.sample(case, results[0], results[1], at) for at, case in enumerate(cases[:_SAMPLES])]
    }


def with_drift(report: dict[str, Any], found: dict[str, Any], rival: str) -> dict[str, Any]:
    is_kept, count = found["on"] == "keep", found["count"]
    before, after = (f"{found[key]:.3g}" for key in ("before", "after"))
    line = f"{'Examples to keep' if is_kept else 'General questions'}: {before} of {count} right before, {after} now."
    report = report | {"drift": found, "statistics": [*report["statistics"], line]}
    if not (report["better"] and found["worse"]):
        return report
    if is_kept:
        reason = f"it gets {after} of the {count} examples to keep right, and {rival} gets {before}"
    else:
        reason = f"it gets {after} of {count} general questions right, and its base gets {before}"
    if not found["blocks"]:
        return report | {"reason": f"{report['reason']}, but it is now a specialist: {reason}"}
    return report | {
        "better": False,
        "reason": f"it has forgotten: {reason} (training with --mix {USUAL_MIX} helps it remember)",
    }
