"""Means over examples, with their confidence intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def share(values: Sequence[float]) -> Estimate:
    """Of scores from 0 to 1, at 95%: Wilson's interval for right and wrong, and else Student's."""
    if len(values) > 1 and set(values) - {0, 1}:
        return Estimate(*(min(1, max(0, each)) for each in mean(values)))
    found, z2 = fmean(values), NormalDist().inv_cdf(0.975) ** 2 / len(values)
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
