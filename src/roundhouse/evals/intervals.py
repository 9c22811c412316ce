"""Means over examples, with their confidence intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, median, stdev
from typing import NamedTuple

_LIKELY = 0.15  # the size of a difference that `lasting_change` finds soonest


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def share(values: Sequence[float]) -> Estimate:
    """Of scores from 0 to 1, at 95%: Wilson's interval for right and wrong, and else Student's."""
    if len(values) > 1 and set(values) - {0, 1}:
        return Estimate(*(min(1, max(0, each)) for each in mean(values)))
    return proportion(fmean(values), len(values))


def proportion(found: float, count: int) -> Estimate:
    z2 = NormalDist().inv_cdf(0.975) ** 2 / count
    middle, half = (found + z2 / 2) / (1 + z2), math.sqrt(z2 * (found * (1 - found) + z2 / 4)) / (1 + z2)
    return Estimate(found, max(0, min(found, middle - half)), min(1, max(found, middle + half)))


def mean(values: Sequence[float], confidence: float = 0.95) -> Estimate:
    """Student's interval, of two values or more."""
    half = _student((1 + confidence) / 2, len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return Estimate(found := fmean(values), found - half, found + half)


def change(new: Sequence[float], old: Sequence[float], confidence: float = 0.95) -> Estimate:
    """Of pairs of scores on the same examples."""
    return mean([a - b for a, b in zip(new, old, strict=True)], confidence)


def _student(p: float, freedom: int) -> float:
    """The quantile: exact for 1 and 2 degrees of freedom, and beyond by Fisher's expansion around the normal one."""
    if freedom < 3:
        return math.tan(math.pi * (p - 0.5)) if freedom == 1 else (2 * p - 1) / math.sqrt(2 * p * (1 - p))
    z = NormalDist().inv_cdf(p)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def lasting_change(new: Sequence[float], old: Sequence[float], error: float) -> Estimate:
    """Between two groups of scores from 0 to 1 that go on growing. The chance is about `error` that the interval ever
    misses, however often it is looked at: it is that of the mixture sequential probability ratio test."""
    # With a 0 and a 1 added to each, so that a run of like scores does not pass for certainty. Nor may a small
    # group that has been lucky so far: if the two are equal, it varies as much as both together.
    together = _variance([*new, *old])
    noise = sum(max(together, _variance([*each, 0, 1])) / len(each) for each in (new, old))
    half = math.sqrt(noise * (noise + _LIKELY**2) / _LIKELY**2 * math.log((noise + _LIKELY**2) / noise / error**2))
    return Estimate(found := fmean(new) - fmean(old), max(-1, found - half), min(1, found + half))


def median_of(values: Sequence[float]) -> Estimate:
    """At 95%, by the ranks between which it lies."""
    ordered, reach = sorted(values), NormalDist().inv_cdf(0.975) * math.sqrt(len(values)) / 2
    low = max(0, math.floor(len(ordered) / 2 - reach))
    return Estimate(median(ordered), ordered[low], ordered[-1 - low])


def _variance(values: Sequence[float]) -> float:
    return sum(each * each for each in values) / len(values) - fmean(values) ** 2
