"""From texts to what the UNet is conditioned on, for drawing and for training alike.

CLIP reads 75 tokens. A longer text is read in windows whose states are laid end to end, as A1111 and ComfyUI do.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from roundhouse.engines.image.loading import Parts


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


def encode(parts: Parts, texts: Sequence[str], clip_skip: int, most_tokens: int) -> Condition:
    """`clip_skip` counts as in kohya's and A1111: 1 is the last layer. SDXL always takes the one before it."""
    states, pooled = [], None
    for tokenizer, encoder in zip(parts.tokenizers, parts.encoders, strict=True):
        windows = _windows(tokenizer, texts, encoder.config.max_position_embeddings, most_tokens).to(parts.device)
        output = encoder(windows.flatten(0, 1), output_hidden_states=True)
        if parts.model.xl:
            state = output.hidden_states[-2]
            pooled = output.text_embeds[:: windows.shape[1]] if hasattr(output, "text_embeds") else None
        elif clip_skip > 1:
            state = getattr(encoder, "text_model", encoder).final_layer_norm(output.hidden_states[-clip_skip])
        else:
            state = output.last_hidden_state
        states.append(state.reshape(len(texts), -1, state.shape[-1]))
    return Condition(torch.cat(states, -1), pooled)


def _windows(tokenizer: Any, texts: Sequence[str], length: int, most_tokens: int) -> Tensor:
    """Text, window, position."""
    rows = [row[:most_tokens] for row in tokenizer(list(texts), add_special_tokens=False, verbose=False).input_ids]
    inner = length - 2
    starts = range(0, inner * max(1, math.ceil(max(map(len, rows)) / inner)), inner)

    def window(tokens: list[int]) -> list[int]:
        padding = [tokenizer.pad_token_id] * (inner - len(tokens))
        return [tokenizer.bos_token_id, *tokens, tokenizer.eos_token_id, *padding]

    return torch.tensor([[window(row[start : start + inner]) for start in starts] for row in rows])
