"""The `scan` of `torch/rwkv.py` as one Triton kernel, which keeps each head's state in registers for a whole chunk."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _scan(
    state: tl.tensor,
    r: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    w: tl.tensor,
    read: tl.tensor,
    write: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    width: tl.constexpr,
    padded: tl.constexpr,
    removes: tl.constexpr,
) -> None:
    which = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, padded)
    real = lanes < width
    cells, square = (
        state + which * width * width + lanes[:, None] * width + lanes[None, :],
        real[:, None] & real[None, :],
    )
    held = tl.load(cells, mask=square, other=0.0)
    for token in range(tokens):
        at = ((which // heads * tokens + token) * heads + which % heads) * width + lanes
        before = held
        added = tl.load(k + at, mask=real, other=0.0)[:, None] * tl.load(v + at, mask=real, other=0.0)[None, :]
        held = before * tl.load(w + at, mask=real, other=0.0)[:, None] + added
        if removes:
            value = tl.sum(before * tl.load(read + at, mask=real, other=0.0)[:, None], axis=0)
            held += tl.load(write + at, mask=real, other=0.0)[:, None] * value[None, :]
            before = held
        tl.store(out + at, tl.sum(before * tl.load(r + at, mask=real, other=0.0)[:, None], axis=0), mask=real)
    tl.store(cells, held, mask=square)


def scan(state: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    r, k, v, w, *removal = (each.contiguous() for each in inputs)
    (sequences, tokens, heads, width), state, out = r.shape, state.contiguous().clone(), torch.empty_like(r)
    with torch.cuda.device(r.device.index if r.is_cuda else -1):
        sizes = (tokens, heads, width, triton.next_power_of_2(width), bool(removal))
        _scan[(sequences * heads,)](state, r, k, v, w, *(removal or (r, r)), out, *sizes)
    return out, state
