"""An estimate of what one training process needs, from the model's configs. `benchmarks/images.py` checks it."""

from typing import Any

from roundhouse.core.formats.diffusion import Diffusion
from roundhouse.training.image.recipe import Recipe

LIBRARY_BYTES = 800 * 2**20
# For each position and channel, the numbers that a block keeps for the backward pass.
_RESNET, _TRANSFORMER = 10, 48
_ADAPTER_BYTES = 24  # for each number: itself, its gradient and a copy of that, the optimiser's, and a save's


def training_bytes(model: Diffusion, recipe: Recipe, pixels: int, samples: bool) -> int:
    element = 4 if recipe.mixed_precision == "no" else 2
    kept, largest, adapter = 0.0, 0.0, 0
    for level, width in enumerate(model.unet_widths):
        blocks = 2 * _of_level(model, "layers_per_block", level, 2) + 1
        attends = "Attn" in _of_level(model, "down_block_types", level, "Attn")
        depth = attends * _of_level(model, "transformer_layers_per_block", level, 1)
        numbers = pixels / model.shrink**2 / 4**level * width
        kept += numbers * blocks * (2 + depth if recipe.gradient_checkpointing else _RESNET + depth * _TRANSFORMER)
        largest = max(largest, numbers * _TRANSFORMER)
        adapter += width * blocks * (depth * 40 * recipe.network_dim + 25 * recipe.network_args.get("conv_dim", 0))
    # The text encoders' adapters are about half as large as the UNet's.
    activations = (kept + 2 * largest) * element * recipe.train_batch_size
    vae = model.vae_bytes(max(pixels, 1.5 * model.side**2 * samples))
    return int(model.weight_bytes(element) + 1.5 * adapter * _ADAPTER_BYTES + activations + vae)


def _of_level(model: Diffusion, key: str, level: int, default: Any) -> Any:
    value = model.unet.get(key) or default
    value = value[min(level, len(value) - 1)] if isinstance(value, list) else value
    return max(value) if isinstance(value, list) else value
