"""From texts to what the UNet is conditioned on, for drawing and for training alike.

CLIP reads 75 tokens. A longer text is read in windows whose states are laid end to end, as A1111 and ComfyUI do.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from roundhouse.engines.image.loading import Parts

_EMPHASIS = re.compile(r"(?s)\\(.)|:\s*([+-]?(?:\d+\.?\d*|\.\d+))\s*\)|(.)")


@dataclass(frozen=True)
class Condition:
    states: Tensor
    pooled: Tensor | None  # SDXL's

    def arguments(self, frames: Sequence[Sequence[int]]) -> dict[str, Any]:
        """For the UNet. A frame is a picture's original height and width, its crop's top and left, and its size."""
        if self.pooled is None:
            return {"encoder_hidden_states": self.states}
        added = {"text_embeds": self.pooled, "time_ids": self.pooled.new_tensor(frames)}
        return {"encoder_hidden_states": self.states, "added_cond_kwargs": added}


def count_tokens(parts: Parts, text: str) -> int:
    return len(parts.tokenizers[0](text, add_special_tokens=False, verbose=False).input_ids)


def encode(parts: Parts, texts: Sequence[str], clip_skip: int, most_tokens: int, weighted: bool = False) -> Condition:
    """`clip_skip` counts as in kohya's and A1111: 1 is the last layer. SDXL always takes the one before it."""
    states, pooled = [], None
    for tokenizer, encoder in zip(parts.tokenizers, parts.encoders, strict=True):
        pieces = [emphasised(text) if weighted else [(text, 1.0)] for text in texts]
        windows, weights = _windows(tokenizer, pieces, encoder.config.max_position_embeddings, most_tokens)
        windows = windows.to(parts.device)
        output = encoder(windows.flatten(0, 1), output_hidden_states=True)
        if parts.model.xl:
            state = output.hidden_states[-2]
            pooled = output.text_embeds[:: windows.shape[1]] if hasattr(output, "text_embeds") else None
        elif clip_skip > 1:
            state = getattr(encoder, "text_model", encoder).final_layer_norm(output.hidden_states[-clip_skip])
        else:
            state = output.last_hidden_state
        state = state.reshape(len(texts), -1, state.shape[-1])
        if weighted:  # as in A1111, the states keep their mean; but not SDXL's, nor one that is next to 0
            scaled = state.float() * weights.flatten(1)[..., None].to(state.device)
            before, after = state.float().mean((1, 2), True), scaled.mean((1, 2), True)
            keeps = (torch.minimum(before.abs(), after.abs()) > 1e-3) & (not parts.model.xl)
            state = (scaled * before.where(keeps, 1) / after.where(keeps, 1)).to(state.dtype)
        states.append(state)
    return Condition(torch.cat(states, -1), pooled)


def emphasised(text: str) -> list[tuple[str, float]]:
    """In pieces with their weights: `(a)` is 1.1, `[a]` its inverse, `(a:1.5)` as it says. A backslash escapes."""
    letters, weights = list[str](), list[float]()
    starts: dict[str, list[int]] = {"(": [], "[": []}

    def close(bracket: str, factor: float) -> None:
        start = starts[bracket].pop()
        weights[start:] = [each * factor for each in weights[start:]]

    for found in _EMPHASIS.finditer(text):
        escaped, number, letter = found.groups()
        if letter in starts:
            starts[letter].append(len(letters))
        elif (number or letter == ")") and starts["("]:
            close("(", float(number or 1.1))
        elif letter == "]" and starts["["]:
            close("[", 1 / 1.1)
        else:
            letters.append(escaped or found[0])
            weights.append(1.0)
    for bracket, factor in (("(", 1.1), ("[", 1 / 1.1)):
        while starts[bracket]:
            close(bracket, factor)
    runs = groupby(zip(letters, weights, strict=True), lambda each: each[1])
    return [("".join(letter for letter, _ in run), weight) for weight, run in runs]


def _windows(
    tokenizer: Any, texts: Sequence[Sequence[tuple[str, float]]], length: int, most_tokens: int
) -> tuple[Tensor, Tensor]:
    """Tokens and their weights, by text, window and position."""

    def tokens(piece: str) -> list[int]:
        return list(tokenizer(piece, add_special_tokens=False, verbose=False).input_ids)

    rows = [[(token, weight) for piece, weight in text for token in tokens(piece)][:most_tokens] for text in texts]
    inner = length - 2
    starts = range(0, inner * max(1, math.ceil(max(map(len, rows)) / inner)), inner)

    def window(pairs: list[tuple[int, float]]) -> list[tuple[int, float]]:
        padding = [(tokenizer.pad_token_id, 1.0)] * (inner - len(pairs))
        return [(tokenizer.bos_token_id, 1.0), *pairs, (tokenizer.eos_token_id, 1.0), *padding]

    both = torch.tensor([[window(row[start : start + inner]) for start in starts] for row in rows])
    return both[..., 0].long(), both[..., 1]
