"""Decides whether a candidate is better than what it would replace, by asking both as they would be served."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from roundhouse.core.errors import InvalidRequest, Unavailable
from roundhouse.core.events import Delta, Event, Scored
from roundhouse.core.messages import conversation_of
from roundhouse.core.requests import Generate, Request, Sampling, Score
from roundhouse.core.spec import ModelSpec
from roundhouse.pool.replicas.fleet import Fleet
from roundhouse.pool.replicas.tickets import Lease, Ticket
from roundhouse.training.data.examples import Example
from roundhouse.training.data.holdout import FEWEST, FEWEST_IN_ALL

T = TypeVar("T")

_RESAMPLES, _CONFIDENCE = 2000, 0.975  # one-sided
_SAMPLES, _SAMPLE_TOKENS = 5, 64
_AT_ONCE = 8


@dataclass(frozen=True)
class Verdict:
    better: bool
    reason: str


def judge(candidate: Sequence[Scored], incumbent: Sequence[Scored]) -> Verdict:
    """Both losses are divided by the candidate's tokens, so that bases with different tokenizers can be compared."""
    count = len(candidate)
    if count < FEWEST:
        return Verdict(
            False,
            f"there are too few rows to judge by: that takes {FEWEST_IN_ALL} different ones, {FEWEST} of them held out",
        )
    tokens = sum(each.tokens for each in candidate) / count
    low, high = (each / tokens for each in _change_in_loss(candidate, incumbent))
    interval = f"it changes by {low:+.3f} to {high:+.3f} a token, with 95% confidence"
    new, old = (sum(each.exact for each in scores) for scores in (candidate, incumbent))
    if not high < 0:
        return Verdict(False, f"its held-out loss is not clearly lower ({interval})")
    if new < old:
        return Verdict(False, f"it answers fewer held-out examples exactly ({new} against {old} of {count})")
    return Verdict(True, f"its held-out loss is lower ({interval}), and exact match did not fall")


def _change_in_loss(new: Sequence[Scored], old: Sequence[Scored]) -> tuple[float, float]:
    """The paired bootstrap's interval for the mean."""
    changes, rng = [a.loss - b.loss for a, b in zip(new, old, strict=True)], random.Random(0)
    means = sorted(sum(rng.choices(changes, k=len(changes))) / len(changes) for _ in range(_RESAMPLES))
    return means[round((1 - _CONFIDENCE) * _RESAMPLES)], means[round(_CONFIDENCE * _RESAMPLES)]


def crossed(chats: Sequence[Sequence[Any]]) -> list[Example]:
    """Each answer after the prompt of a row that has another, drawn by chance: neighbours often have the same."""
    rng = random.Random(0)
    others = (rng.choice([each for each in chats if each[-1]["content"] != own[-1]["content"]]) for own in chats)
    return [{"messages": [*other[:-1], own[-1]]} for own, other in zip(chats, others, strict=True)]


async def _ignores_prompts(
    fleet: Fleet, name: str, spec: ModelSpec, held: Sequence[Example], own: Sequence[Any]
) -> bool:
    """Whether the answers are no likelier after their own prompts than after others'.

    If a table's labels are shuffled, so are the held-out ones. On those, a model that guesses has a lower loss than
    a good one that is confidently "wrong", and their exact matches differ only by chance.
    """
    chats = [(each["messages"], score) for each, score in zip(held, own, strict=True) if "messages" in each and score]
    if len({messages[-1]["content"] for messages, _ in chats}) < 2:
        return False
    results = await _ask(fleet, name, spec, [_scoring(each) for each in crossed([each for each, _ in chats])])
    pairs = [(score, result) for (_, score), result in zip(chats, results, strict=True) if result]
    return len(pairs) >= FEWEST and (await asyncio.to_thread(_change_in_loss, *zip(*pairs, strict=True)))[1] >= 0


async def compare(
    fleet: Fleet, name: str, candidate: ModelSpec, incumbent: ModelSpec, held: Sequence[Example], *, replacing: bool
) -> dict[str, Any]:
    chats = [each["messages"] for each in held if "messages" in each][:_SAMPLES]
    report: dict[str, Any] = {"held_out": len(held)}
    scores, answers = {}, {}
    for role, spec in (("candidate", candidate), ("incumbent", incumbent)):
        results = await _ask(
            fleet, name, spec, [*(_scoring(each) for each in held), *(_sampling(each) for each in chats)]
        )
        scores[role], answers[role] = results[: len(held)], results[len(held) :]
    # An example that does not fit one side's context or template cannot be compared.
    pairs = [pair for pair in zip(scores["candidate"], scores["incumbent"], strict=True) if all(pair)]
    sides = [[pair[side] for pair in pairs] for side in (0, 1)]
    for role, spec, scored in zip(scores, (candidate, incumbent), sides, strict=True):
        report[role] = {"version": spec.version, "loss": None, "exact_match": None}
        if scored:
            report[role]["loss"] = sum(each.loss for each in scored) / sum(each.tokens for each in sides[0])
            report[role]["exact_match"] = sum(each.exact for each in scored) / len(scored)
    report["samples"] = [
        {"prompt": messages[-2]["content"], "expected": messages[-1]["content"], "candidate": new, "incumbent": old}
        for messages, new, old in zip(chats, answers["candidate"], answers["incumbent"], strict=True)
    ]
    verdict = await asyncio.to_thread(judge, *sides)
    if len(pairs) < FEWEST <= len(held):
        role = min(scores, key=lambda each: sum(map(bool, scores[each])))
        verdict = Verdict(
            False,
            f"{'it' if role == 'candidate' else 'the present version'} can be scored on only "
            f"{sum(map(bool, scores[role]))} of the {len(held)} held-out examples: the others do not fit its context "
            f"or its template, or it does not run on the text engine",
        )
    if verdict.better and replacing and await _ignores_prompts(fleet, name, candidate, held, scores["candidate"]):
        verdict = Verdict(False, "its answers fit other rows' prompts as well as their own, as if labels were shuffled")
    return report | {"compared": len(pairs), "better": verdict.better, "reason": verdict.reason}


def _scoring(example: Example) -> Callable[[Lease], Awaitable[Any]]:
    async def score(lease: Lease) -> Event | None:
        return next(iter(await _events(lease, Score(lease.spec.as_served(example), lease.adapter))), None)

    return score


def _sampling(messages: Sequence[Any]) -> Callable[[Lease], Awaitable[Any]]:
    async def sample(lease: Lease) -> str:
        greedy = Sampling(temperature=0)
        request = Generate(
            conversation_of(messages[:-1]), max_tokens=_SAMPLE_TOKENS, sampling=greedy, bulk=True, adapter=lease.adapter
        )
        return "".join(
            event.text for event in await _events(lease, lease.spec.applied_to(request)) if isinstance(event, Delta)
        )

    return sample


async def _events(lease: Lease, request: Request) -> list[Event]:
    assert lease.replica.worker
    try:
        return [event async for event in lease.replica.worker.run(request)]
    except InvalidRequest:
        return []


async def _ask(fleet: Fleet, name: str, spec: ModelSpec, asks: Sequence[Callable[[Lease], Awaitable[T]]]) -> list[T]:
    """Gives the lease back whenever another model waits for the memory, and takes a new one if a worker dies."""
    results: list[T] = []
    deaths = 0
    while True:
        try:
            async with fleet.lease(Ticket(name, lambda: spec, bulk=True, swap=True)) as lease:
                while len(results) < len(asks):
                    results += await asyncio.gather(*(ask(lease) for ask in asks[len(results) :][:_AT_ONCE]))
                    if lease.deployment.yielding or lease.replica.retiring:
                        break
                if len(results) == len(asks):
                    return results
        except Unavailable:
            if (deaths := deaths + 1) == 3:
                raise
