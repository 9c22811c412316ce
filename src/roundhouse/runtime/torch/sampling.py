"""What the sampler does, for many rows at once on the device that has their logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from roundhouse.runtime.stage import Logits, SamplingRow

ROWS = 64  # that are sorted at a time


def sample_on_device(logits: Tensor, sampling_rows: Sequence[SamplingRow | None]) -> list[Logits | int]:
    """A row that has no `SamplingRow` comes back whole, as does one that is not finite, for the sampler to say so."""
    peaks, tokens = logits.max(1)
    sampled = [(row, each) for row, each in enumerate(sampling_rows) if each and each.temperature]
    for start in range(0, len(sampled), ROWS):
        rows, settings = map(list, zip(*sampled[start : start + ROWS], strict=True))
        tokens[rows] = _sampled(logits[rows].float(), torch.tensor(settings, dtype=torch.float64, device=logits.device))
    results = torch.where(peaks.isfinite(), tokens, -1).tolist()
    if whole := [row for row, each in enumerate(sampling_rows) if each is None or results[row] < 0]:
        for row, values in zip(whole, logits[whole].float().cpu().numpy(), strict=True):
            results[row] = values
    return results


def _sampled(logits: Tensor, settings: Tensor) -> Tensor:
    (temperature, top_k, top_p, min_p, uniform), size = settings.T[:, :, None], logits.shape[1]
    values, order = logits.sort(dim=1, descending=True, stable=True)
    floor = values.gather(1, torch.where(top_k > 0, top_k.clamp(max=size), size).long() - 1)
    weights = ((values - values[:, :1]) / temperature.clamp(min=1e-20).float()).exp().double() * (values >= floor)
    totals = weights.cumsum(1)
    needed = (top_p >= 1) | (totals - weights < (top_p * totals[:, -1:]).clamp(min=0.5))  # the first weighs 1
    weights *= needed & (weights >= min_p)
    # Like the sampler, it goes by likelihood under top-p and otherwise by id, so that a seed gives the same token.
    weights = torch.where(top_p < 1, weights, torch.empty_like(weights).scatter_(1, order, weights))
    totals = weights.cumsum(1)
    chosen = torch.searchsorted(totals, uniform * totals[:, -1:], right=True).clamp(max=size - 1)
    return torch.where(top_p < 1, order.gather(1, chosen), chosen)[:, 0]
