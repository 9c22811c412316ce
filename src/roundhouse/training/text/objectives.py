"""Losses, as functions of the log-probabilities of a pack's targets. So each trainer has all of them."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from roundhouse.training.text.packing import Pack

Values = NDArray[np.float64]
Objective = Callable[[Pack, Values], tuple[float, Values]]
"""Gives the pack's share of its batch's loss, and that loss's slope in each value."""


def cross_entropy(labels: int, pack: Pack, found: Values) -> tuple[float, Values]:
    """The mean over a batch of so many `labels`."""
    slopes = np.array(pack.weights, np.float64) / -labels
    return float((slopes * found).sum()), slopes


def margins(pack: Pack, found: Values) -> dict[int, float]:
    """For each pair, how much likelier its chosen answer is than its rejected one."""
    pairs, places = np.unique(np.array(pack.pairs, np.int64), return_inverse=True)
    return dict(zip(pairs.tolist(), np.bincount(places, found * pack.weights).tolist(), strict=True))


def dpo(beta: float, reference: Mapping[int, float], pairs: int, pack: Pack, found: Values) -> tuple[float, Values]:
    """Direct preference optimisation: the mean over a batch of so many `pairs`. The `reference` has their margins
    from before training."""
    gains = {pair: beta * (margin - reference[pair]) for pair, margin in margins(pack, found).items()}
    doubts = np.exp(-np.logaddexp(0, [gains[pair] for pair in pack.pairs if pair is not None]))
    return float(np.logaddexp(0, -np.array([*gains.values()])).sum() / pairs), -beta * doubts * pack.weights / pairs
