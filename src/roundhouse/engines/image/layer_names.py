"""What LoRA files call a model's layers.

kohya's name is a prefix and the layer's path, with underscores for dots. For SDXL's UNet that path is the one in
Stability's own code, which numbers its blocks straight through; otherwise it is the one in diffusers.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

_OUTSIDE = {
    "conv_in": "input_blocks.0.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_IN_RESNET = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}


@dataclass(frozen=True)
class Layer:
    part: str
    path: str
    module: Any
    name: str  # the one that kohya's trainer writes
    aliases: tuple[str, ...]  # all that are in use, with underscores for dots


def layers_of(networks: Mapping[str, Any]) -> Iterator[Layer]:
    xl = "text_encoder_2" in networks
    for part, network in networks.items():
        for path, module in network.named_modules():
            if not isinstance(module, nn.Linear | nn.Conv2d):
                continue
            if part == "unet":
                theirs, ours = f"lora_unet.{_original(network, path)}", f"lora_unet.{path}"
                names = [*((theirs, ours) if xl else (ours, theirs)), f"unet.{path}", path]
            else:
                short = path.removeprefix("text_model.")  # which some versions of transformers leave out
                whole = short if short == "text_projection" else f"text_model.{short}"
                prefixes = ["te2"] if part == "text_encoder_2" else ["te1", "te"] if xl else ["te", "te1"]
                names = [*(f"lora_{prefix}.{whole}" for prefix in prefixes), f"{part}.{whole}", f"{part}.{short}"]
            aliases = tuple(name.replace(".", "_") for name in names)
            yield Layer(part, path, module, aliases[0], aliases)


def _original(unet: Any, path: str) -> str:
    if not (found := re.fullmatch(r"(down|mid|up)_blocks?(?:\.(\d+))?\.(\w+?)\.(\d+)\.(.+)", path)):
        return _OUTSIDE.get(path, path)
    side, block, kind, index, rest = found[1], int(found[2] or 0), found[3], int(found[4]), found[5]
    attends, each = kind == "attentions", len(unet.up_blocks[0].resnets)  # a level's numbered blocks
    rest = _IN_RESNET.get(rest, rest) if kind == "resnets" else rest
    if side == "mid":
        return f"middle_block.{1 if attends else 2 * index}.{rest}"
    if kind == "downsamplers":
        return f"input_blocks.{each * (block + 1)}.0.op"
    if kind == "upsamplers":
        return f"output_blocks.{each * (block + 1) - 1}.{1 + hasattr(unet.up_blocks[block], 'attentions')}.conv"
    numbered = f"input_blocks.{each * block + index + 1}" if side == "down" else f"output_blocks.{each * block + index}"
    return f"{numbered}.{int(attends)}.{rest}"
