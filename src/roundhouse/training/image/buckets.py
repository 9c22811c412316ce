"""The size at which each picture is trained on. Pure functions."""

import math
from collections.abc import Sequence

from roundhouse.core.errors import InvalidRequest
from roundhouse.training.image.recipe import Recipe

Size = tuple[int, int]  # width, height
_SMALLEST = 64


def bucket_sizes(recipe: Recipe, resolution: Size) -> list[Size]:
    """For each length of one side, the longest other side that keeps within the resolution's area."""
    if not recipe.enable_bucket or recipe.bucket_no_upscale:
        return [resolution]
    area, step = math.prod(resolution), recipe.bucket_reso_steps
    least = recipe.min_bucket_reso or max(_SMALLEST, min(256, min(resolution) // 2))
    most = recipe.max_bucket_reso or max(1024, *resolution)
    if not least <= min(resolution) <= max(resolution) <= most:
        raise InvalidRequest(
            f"The resolution {resolution[0]},{resolution[1]} must lie between min_bucket_reso ({least}) and "
            f"max_bucket_reso ({most}).",
            "resolution",
        )
    sizes = {(side := max(_SMALLEST, math.isqrt(area) // step * step), side)}
    for side in range(math.ceil(least / step) * step, most + 1, step):
        if (other := min(most, area // side) // step * step) >= least:
            sizes |= {(side, other), (other, side)}
    return sorted(sizes)


def bucket_of(picture: Size, sizes: Sequence[Size], recipe: Recipe) -> Size:
    if not (recipe.enable_bucket and recipe.bucket_no_upscale):
        ratio = picture[0] / picture[1]
        return min(sizes, key=lambda size: (abs(size[0] / size[1] - ratio), -math.prod(size)))
    scale, step = min(1, math.sqrt(math.prod(sizes[0]) / math.prod(picture))), recipe.bucket_reso_steps
    width, height = (max(_SMALLEST, round(side * scale) // step * step) for side in picture)
    return width, height


def covering(picture: Size, bucket: Size) -> Size:
    """The picture's size once it is scaled to just cover the bucket."""
    scale = max(bucket[0] / picture[0], bucket[1] / picture[1])
    return round(picture[0] * scale), round(picture[1] * scale)
