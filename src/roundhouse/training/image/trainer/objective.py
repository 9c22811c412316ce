"""The denoising loss of a batch."""

from random import Random

import torch
from diffusers import DDPMScheduler
from torch import Tensor
from torch.nn import functional

from roundhouse.engines.image.loading import Parts
from roundhouse.engines.image.prompts import encode
from roundhouse.training.image.captions import vary
from roundhouse.training.image.plan import Batch, Plan
from roundhouse.training.image.recipe import Recipe
from roundhouse.training.image.trainer.latents import Latents

_SCHEDULE = ("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas")


class Objective:
    def __init__(self, parts: Parts, recipe: Recipe, plan: Plan, latents: Latents) -> None:
        self._parts, self._recipe, self._plan, self._latents = parts, recipe, plan, latents
        known = (*_SCHEDULE, "rescale_betas_zero_snr")
        self._schedule = DDPMScheduler(**{key: value for key, value in parts.model.scheduler.items() if key in known})
        self._velocity = parts.model.prediction == "v_prediction"

    def loss(self, batch: Batch, epoch: int) -> Tensor:
        parts, recipe, items = self._parts, self._recipe, [self._plan.items[index] for index in batch.pictures]
        chance, generator = Random(batch.seed), torch.Generator().manual_seed(batch.seed)
        torch.manual_seed(chance.getrandbits(63))  # for dropout
        drawn, frames = zip(*(self._latents.draw(index, chance, generator) for index in batch.pictures), strict=True)
        clean = torch.stack(drawn)
        noise = noise_like(clean, recipe, generator)
        last = min(recipe.max_timestep, len(self._schedule))
        timesteps = torch.randint(recipe.min_timestep, last, (len(items),), generator=generator)
        noisy = self._schedule.add_noise(clean, noise, timesteps).to(parts.device, parts.dtype)
        target = self._schedule.get_velocity(clean, noise, timesteps) if self._velocity else noise
        captions = [vary(each.caption, recipe, epoch, chance) for each in items]
        with torch.autocast(parts.device.type, parts.dtype, enabled=parts.dtype != torch.float32):
            condition = encode(parts, captions, recipe.clip_skip, recipe.max_token_length)
            predicted: Tensor = parts.unet(noisy, timesteps.to(parts.device), **condition.arguments(frames)).sample
        errors = predicted.float() - target.to(parts.device)
        losses = (errors.abs() if recipe.loss_type == "l1" else errors.square()).mean((1, 2, 3))
        weights = torch.tensor([recipe.prior_loss_weight if each.regularising else 1.0 for each in items])
        weights = weights * timestep_weights(self._schedule.alphas_cumprod[timesteps], recipe, self._velocity)
        return (losses * weights.to(parts.device)).mean()


def timestep_weights(signal: Tensor, recipe: Recipe, velocity: bool) -> Tensor:
    """From the signal's share of the variance. The first is Min-SNR (Hang et al., 2023)."""
    ratio, weights = (signal / (1 - signal)).clamp(min=1e-12), torch.ones_like(signal)
    if recipe.min_snr_gamma:
        weights = ratio.clamp(max=recipe.min_snr_gamma) / (ratio + velocity)
    return weights * signal if recipe.scale_v_pred_loss_like_noise_pred else weights


def noise_like(latents: Tensor, recipe: Recipe, generator: torch.Generator) -> Tensor:
    """An offset shifts each channel as a whole. Multi-resolution noise adds ever coarser and fainter layers."""
    noise, (count, channels, *size) = torch.randn(latents.shape, generator=generator), latents.shape
    if recipe.noise_offset:
        noise += recipe.noise_offset * torch.randn(count, channels, 1, 1, generator=generator)
    for level in range(recipe.multires_noise_iterations):
        shrink = (2 + 2 * torch.rand((), generator=generator).item()) ** level
        coarse = [max(1, int(side / shrink)) for side in size]
        layer = functional.interpolate(
            torch.randn(count, channels, *coarse, generator=generator), size, mode="bilinear"
        )
        noise += layer * recipe.multires_noise_discount**level
        if min(coarse) == 1:
            break
    return noise / noise.std() if recipe.multires_noise_iterations else noise
