"""RWKV's operations in PyTorch, for the `torch` back end and, with gradients, for the trainer."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from roundhouse.runtime.ops import DECAY_7, HEAD_EPSILON, Activation, Recurrence

Scan = Callable[[Tensor, Sequence[Tensor]], tuple[Tensor, Tensor]]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "squared_relu": lambda x: x.relu().square(),
    "decay6": lambda x: torch.exp(-x.float().exp()),
    "decay7": lambda x: torch.exp(DECAY_7 * x.float().sigmoid()),
}


def scan(state: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """States are [sequence][head][key][value], and inputs [sequence][token][head][channel].

    They are r, k, v and the decay; for version 7 also a key whose value is read, and the key to which that is added.
    """
    results = []
    for r, k, v, w, *removal in zip(*(each.unbind(1) for each in inputs), strict=True):
        before, state = state, torch.addcmul(state * w[..., None], k[..., None], v[..., None, :])
        if removal:
            state = torch.addcmul(state, removal[1][..., None], removal[0][..., None, :] @ before)
        results.append(r[..., None, :] @ (state if removal else before))
    return torch.stack(results, 1).squeeze(-2), state


def recur(
    each: Recurrence, settings: Tensor, inputs: Sequence[Tensor], state: Tensor, scan: Scan = scan
) -> tuple[Tensor, Tensor]:
    """From float32 inputs [sequence][token][channel] and flat states, to the results and the next states."""
    if each.version == 4:
        return _average(settings, inputs, state)
    r, k, v, w, *rate = (torch.unflatten(x, -1, (each.num_heads, each.head_dim)) for x in inputs)
    first, weight, bias, *more = settings.view(-1, each.num_heads, each.head_dim)
    removal = []
    if rate:
        unit = functional.normalize(k * more[0], dim=-1)
        k, removal = k * (1 + (rate[0] - 1) * more[1]), [unit, -unit * rate[0]]
    bonus = (r * k * first).sum(-1, keepdim=True) * v
    out, state = scan(state.view(-1, each.num_heads, each.head_dim, each.head_dim), [r, k, v, w, *removal])
    out = functional.layer_norm(out if rate else out + bonus, [each.head_dim], eps=HEAD_EPSILON) * weight + bias
    return (out + bonus if rate else out).flatten(2), state.flatten(1)


def _average(settings: Tensor, inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    (decay, first), (total, weight, scale), results = settings.chunk(2), state.chunk(3, -1), []
    for k, v in zip(*(each.unbind(1) for each in inputs), strict=True):
        top = torch.maximum(scale, first + k)
        old, new = torch.exp(scale - top), torch.exp(first + k - top)
        results.append((old * total + new * v) / (old * weight + new))
        top = torch.maximum(scale + decay, k)
        old, new = torch.exp(scale + decay - top), torch.exp(k - top)
        total, weight, scale = old * total + new * v, old * weight + new, top
    return torch.stack(results, 1), torch.cat([total, weight, scale], -1)
