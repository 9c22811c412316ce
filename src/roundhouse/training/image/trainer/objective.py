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
        noisy = self._schedule.add_noise(clean, perturbed(noise, recipe, generator), timesteps).to(
            parts.device, parts.dtype
        )
        target = self._schedule.get_velocity(clean, noise, timesteps) if self._velocity else noise
        captions = [vary(self._plan.items[at].caption, self._plan.recipes[at], epoch, chance) for at in batch.pictures]
        with torch.autocast(parts.device.type, parts.dtype, enabled=parts.dtype != torch.float32):
            condition = encode(parts, captions, recipe.clip_skip, recipe.max_token_length, recipe.weighted_captions)
            predicted: Tensor = parts.unet(noisy, timesteps.to(parts.device), **condition.arguments(frames)).sample
        errors = predicted.float() - target.to(parts.device)
        signal = self._schedule.alphas_cumprod[timesteps]
        losses = distances(errors, recipe, signal, timesteps / len(self._schedule)).mean((1, 2, 3))
        weights = torch.tensor([recipe.prior_loss_weight if each.regularising else 1.0 for each in items])
        weights = weights * timestep_weights(signal, recipe, self._velocity)
        return (losses * weights.to(parts.device)).mean()


def distances(errors: Tensor, recipe: Recipe, signal: Tensor, time: Tensor) -> Tensor:
    """The last two are the scheduled pseudo-Huber loss (Khrapov et al., 2024). `time` runs from 0 to 1."""
    if recipe.loss_type in ("l1", "l2"):
        return errors.abs() if recipe.loss_type == "l1" else errors.square()
    least = torch.full_like(signal, recipe.huber_c)
    by_noise = least + (1 - least) / (1 + ((1 - signal) / signal).sqrt()) ** 2
    bend = {"constant": least, "exponential": least**time, "snr": by_noise}[recipe.huber_schedule]
    bend = recipe.huber_scale * bend.to(errors.device)[:, None, None, None]
    return 2 * (bend if recipe.loss_type == "huber" else 1) * ((errors.square() + bend**2).sqrt() - bend)


def perturbed(noise: Tensor, recipe: Recipe, generator: torch.Generator) -> Tensor:
    """Input perturbation (Ning et al., 2023): the input gets more noise than the target has."""
    if not (strength := recipe.ip_noise_gamma):
        return noise
    strength *= torch.rand((), generator=generator).item() if recipe.ip_noise_gamma_random_strength else 1
    return noise + strength * torch.randn(noise.shape, generator=generator)


def timestep_weights(signal: Tensor, recipe: Recipe, velocity: bool) -> Tensor:
    """From the signal's share of the variance. Min-SNR is of Hang et al., and debiasing of Yu et al., 2023."""
    ratio, weights = (signal / (1 - signal)).clamp(min=1e-12), torch.ones_like(signal)
    if recipe.min_snr_gamma:
        weights = ratio.clamp(max=recipe.min_snr_gamma) / (ratio + velocity)
    if recipe.debiased_estimation_loss:
        capped = ratio.clamp(1e-6, 1000)  # with zero_terminal_snr, the last step has no signal
        weights = weights / (capped + 1 if velocity else capped.sqrt())
    return weights * signal if recipe.scale_v_pred_loss_like_noise_pred else weights


def noise_like(latents: Tensor, recipe: Recipe, generator: torch.Generator) -> Tensor:
    """An offset shifts each channel as a whole. Multi-resolution noise adds ever coarser and fainter layers."""
    noise, (count, channels, *size) = torch.randn(latents.shape, generator=generator), latents.shape
    if recipe.noise_offset:
        share = torch.rand((), generator=generator).item() if recipe.noise_offset_random_strength else 1
        offset = share * recipe.noise_offset + recipe.adaptive_noise_scale * latents.mean((2, 3), keepdim=True).abs()
        noise += offset.clamp(min=0) * torch.randn(count, channels, 1, 1, generator=generator)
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
