"""Losses, as functions of the log-probabilities of a pack's targets. So each trainer has all of them."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from roundhouse.training.text.packing import Pack

Values = NDArray[np.float64]
Objective = Callable[[Pack, Values], tuple[float, Values]]
"""Gives the pack's share of its batch's loss, and that loss's slope in each value."""


def cross_entropy(labels: int, pack: Pack, found: Values) -> tuple[float, Values]:
    """The mean over a batch of so many `labels`.

    A target with an anchor has the k3 estimate of the KL divergence instead, which is least at that anchor. Making the
    base's own answers ever likelier would move a model away from the base too.
    """
    weights, gains = np.array(pack.weights, np.float64) / labels, found - pack.anchors
    losses = np.where(np.isfinite(gains), np.expm1(gains) - gains, -found)
    return float((weights * losses).sum()), weights * np.expm1(gains)


def _margins(pack: Pack, found: Values) -> dict[int, float]:
    """For each pair, how much likelier its chosen answer is than its rejected one."""
    pairs, places = np.unique(np.array(pack.pairs, np.int64), return_inverse=True)
    return dict(zip(pairs.tolist(), np.bincount(places, found * pack.weights).tolist(), strict=True))


def dpo(beta: float, reference: Mapping[int, float], pairs: int, pack: Pack, found: Values) -> tuple[float, Values]:
    """Direct preference optimisation: the mean over a batch of so many `pairs`. The `reference` has their margins
    from before training."""
    gains = {pair: beta * (margin - reference[pair]) for pair, margin in _margins(pack, found).items()}
    doubts = np.exp(-np.logaddexp(0, [gains[pair] for pair in pack.pairs if pair is not None]))
    return float(np.logaddexp(0, -np.array([*gains.values()])).sum() / pairs), -beta * doubts * pack.weights / pairs
