"""The denoising loop, which yields after each step so that it can be cancelled there."""

import inspect
from collections.abc import Generator, Mapping
from typing import Any

import diffusers
import torch
from PIL import Image

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.formats.diffusion import SAMPLERS
from roundhouse.core.tasks import Draw
from roundhouse.engines.image.loading import Parts
from roundhouse.engines.image.prompts import Condition, count_tokens, encode

WHOLE_AREA = 1.5  # times the model's own; the VAE decodes a larger picture in tiles


def new_scheduler(config: Mapping[str, Any], sampler: str | None) -> Any:
    """A sampler by name, or else the model's own."""
    name, settings = SAMPLERS[sampler] if sampler else (str(config.get("_class_name")), {})
    if name not in {*(each for each, _ in SAMPLERS.values()), "DDPMScheduler", "UniPCMultistepScheduler"}:
        raise ModelError(f"The model's {name:.80} is not implemented. Give it the option sampler, such as euler_a.")
    kind = getattr(diffusers, name)
    known = inspect.signature(kind).parameters
    if config.get("rescale_betas_zero_snr") and "rescale_betas_zero_snr" not in known:
        raise InvalidRequest(f"{name} cannot draw with this model's zero terminal SNR. Use euler or ddim.", "sampler")
    values = {**config, "clip_sample": False, **settings}
    return kind(**{key: value for key, value in values.items() if key in known})


def check_drawable(parts: Parts, sampler: str | None, prompt: str, negative_prompt: str | None) -> None:
    new_scheduler(parts.model.scheduler, sampler)
    for field, text in (("prompt", prompt), ("negative_prompt", negative_prompt)):
        if (tokens := count_tokens(parts, text or "")) > limits.PICTURE_TOKENS:
            raise InvalidRequest(f"{field} has {tokens} tokens; the limit is {limits.PICTURE_TOKENS}.", field)


@torch.no_grad()
def draw(parts: Parts, request: Draw, seed: int) -> Generator[None, None, Image.Image]:
    """The request has its size, steps and guidance set. Noise comes from the CPU, on any device."""
    assert request.width and request.height and request.guidance_scale is not None
    check_drawable(parts, request.sampler, request.prompt, request.negative_prompt)
    width, height, guided = request.width, request.height, request.guidance_scale > 1
    condition = _condition(parts, request, guided).arguments([(height, width, 0, 0, height, width)] * (1 + guided))
    scheduler = new_scheduler(parts.model.scheduler, request.sampler)
    try:
        scheduler.set_timesteps(request.steps, device=parts.device)
    except (ValueError, IndexError) as error:
        raise InvalidRequest(f"The sampler cannot take {request.steps} steps: {error!s:.200}", "steps") from None
    generator, shrink = torch.Generator().manual_seed(seed), parts.model.shrink
    shape = (1, parts.unet.config.in_channels, height // shrink, width // shrink)
    latents = torch.randn(shape, generator=generator, dtype=parts.dtype).to(parts.device) * scheduler.init_noise_sigma
    randomness = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
    for timestep in scheduler.timesteps:
        yield None
        given = scheduler.scale_model_input(torch.cat([latents] * (1 + guided)), timestep)
        predicted = parts.unet(given, timestep, **condition).sample
        if guided:
            without, with_prompt = predicted.chunk(2)
            predicted = without + request.guidance_scale * (with_prompt - without)
        latents = scheduler.step(predicted, timestep, latents, **randomness).prev_sample.to(parts.dtype)
    yield None
    decode = parts.vae.tiled_decode if width * height > WHOLE_AREA * parts.model.side**2 else parts.vae.decode
    pixels = decode(latents.to(parts.vae.dtype) / parts.vae.config.scaling_factor).sample[0].float()
    if not pixels.isfinite().all():
        raise InvalidRequest(
            "The picture's numbers overflowed. Lower guidance_scale or lora_strength, or use a bf16 or fp32 strategy."
        )
    return Image.fromarray(((pixels * 0.5 + 0.5).clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy())


def _condition(parts: Parts, request: Draw, guided: bool) -> Condition:
    texts = [request.negative_prompt or "", request.prompt] if guided else [request.prompt]
    condition = encode(parts, texts, request.clip_skip or 1, limits.PICTURE_TOKENS)
    zeroed = request.negative_prompt is None and parts.model.index.get("force_zeros_for_empty_prompt", True)
    if guided and zeroed and condition.pooled is not None:
        condition.states[0] = condition.pooled[0] = 0
    return condition
