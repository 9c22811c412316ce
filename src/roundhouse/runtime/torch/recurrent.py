"""The recurrent operations of hybrids. Inputs are [chunk][token][channel]; each gives its results and new states."""

import torch
from torch import Tensor
from torch.nn import functional

from roundhouse.runtime.ops import LENGTH_EPSILON, DeltaRule


def convolve(kernel: Tensor, states: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    rows, length = torch.cat([states.view(len(x), -1, x.shape[2]), x], 1), x.shape[1]
    products = (rows[:, tap : tap + length] * weights for tap, weights in enumerate(kernel[:-1]))
    return sum(products, kernel[-1]), rows[:, length:].flatten(1)


def delta_rule(rule: DeltaRule, settings: Tensor, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """A head's state maps keys to values. It fades, and each token moves its key's value towards its own."""

    def unit(x: Tensor) -> Tensor:
        heads = x.view(*x.shape[:2], rule.key_heads, 1, -1).repeat_interleave(rule.value_heads // rule.key_heads, 2)
        return heads * (heads.square().sum(-1, keepdim=True) + LENGTH_EPSILON).rsqrt()

    (query, key, value, rate, time_step), (speed, bias) = inputs, settings.chunk(2)
    query, key, value = unit(query) / rule.key_dim**0.5, unit(key), value.view(*rate.shape, 1, -1)
    rate, decay = rate.sigmoid()[..., None, None], torch.exp(-speed * functional.softplus(time_step + bias))
    state, results = states.view(len(states), rule.value_heads, rule.key_dim, -1), []
    for token in range(value.shape[1]):
        state = state * decay[:, token, :, None, None]
        state.addcmul_(key[:, token].mT, (value[:, token] - key[:, token] @ state) * rate[:, token])
        results.append(query[:, token] @ state)
    return torch.stack(results, 1).flatten(2), state.flatten(1)
