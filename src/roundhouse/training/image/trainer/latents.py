"""From a job's pictures to latents. Their cache is on disk, so memory does not grow with their number."""

import math
from pathlib import Path
from random import Random
from typing import IO

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from roundhouse.core.pictures import read_picture
from roundhouse.engines.image.loading import Parts
from roundhouse.training.image.buckets import covering
from roundhouse.training.image.plan import Plan

Frame = tuple[int, ...]  # as SDXL is told it: the picture's height and width, its crop's top and left, and its size


class Latents:
    """The cache holds the VAE's means and deviations rather than one draw from them, so it changes no result."""

    def __init__(self, parts: Parts, plan: Plan, folder: Path, cache: IO[bytes]) -> None:
        self._parts, self._plan, self._folder, self._cache = parts, plan, folder, cache
        self._cached: dict[tuple[int, bool], tuple[int, tuple[int, ...], Frame]] = {}

    def draw(self, index: int, chance: Random, generator: torch.Generator) -> tuple[Tensor, Frame]:
        """On the CPU, in float32."""
        recipe = self._plan.recipes[index]
        key = index, recipe.flip_aug and chance.random() < 0.5
        if key in self._cached:
            offset, shape, frame = self._cached[key]
            self._cache.seek(offset)
            raw = bytearray(self._cache.read(4 * math.prod(shape)))
            moments = torch.frombuffer(raw, dtype=torch.float32).view(shape)
        else:
            picture, frame = self._cropped(*key, chance)
            moments = self._encode(_recoloured(picture, chance) if recipe.color_aug else picture)
            if recipe.caches_latents:
                self._cached[key] = self._cache.seek(0, 2), tuple(moments.shape), frame
                self._cache.write(moments.numpy().tobytes())
        mean, deviation = moments
        latent = mean + deviation * torch.randn(mean.shape, generator=generator)
        return latent * self._parts.vae.config.scaling_factor, frame

    def _cropped(self, index: int, flipped: bool, chance: Random) -> tuple[Image.Image, Frame]:
        picture = read_picture((self._folder / "pictures" / str(index)).read_bytes(), self._plan.items[index].label)
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flipped else picture
        width, height = self._plan.buckets[index]
        scaled = covering(picture.size, (width, height))
        spare = scaled[0] - width, scaled[1] - height
        anywhere = self._plan.recipes[index].random_crop
        left, top = (chance.randint(0, each) if anywhere else each // 2 for each in spare)
        box = [
            min(picture.size[axis], edge * picture.size[axis] / scaled[axis])
            for axis, edge in zip((0, 1, 0, 1), (left, top, left + width, top + height), strict=True)
        ]
        frame = picture.height, picture.width, top, left, height, width
        return picture.resize((width, height), Image.Resampling.LANCZOS, box), frame

    @torch.no_grad()
    def _encode(self, picture: Image.Image) -> Tensor:
        pixels = torch.from_numpy(np.array(picture)).to(self._parts.device).permute(2, 0, 1)[None] / 127.5 - 1
        found = self._parts.vae.encode(pixels.contiguous()).latent_dist
        return torch.cat([found.mean, found.std]).cpu()


def _recoloured(picture: Image.Image, chance: Random) -> Image.Image:
    """One picture in three gets its hue turned by up to 16 degrees, or its values raised to a power near 1."""
    if chance.random() > 1 / 3:
        return picture
    if chance.random() < 0.5:
        power = chance.uniform(0.95, 1.05)
        return picture.point(lambda value: min(255, int(value**power)))
    turn, (hue, *rest) = round(chance.uniform(-16, 16) / 360 * 256), picture.convert("HSV").split()
    return Image.merge("HSV", [hue.point(lambda value: (value + turn) % 256), *rest]).convert("RGB")
