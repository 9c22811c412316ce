"""Rotary position embeddings: the frequencies that a config asks for, and their table."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import ModelError
from roundhouse.engines.text.config import Config

_BLOCK = 512  # the table grows in fixed blocks, so a position's values never depend on what was asked before


@dataclass(frozen=True)
class Rope:
    """Rotates value `i` of a head with value `i + width / 2`."""

    frequencies: tuple[float, ...]
    magnitude: float
    context: int

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)


class RopeTable:
    """For each position, a row of cosines and then sines."""

    def __init__(self, rope: Rope) -> None:
        self._rope = rope
        self._rows = np.empty((0, rope.width), np.float32)

    def rows(self, positions: list[int]) -> NDArray[np.float32]:
        while max(positions) >= len(self._rows):
            block = np.arange(len(self._rows), len(self._rows) + _BLOCK, dtype=np.float32)
            # Models are trained with angles rounded to 32 bits, so exact ones would be slightly wrong.
            angles = np.outer(block, np.array(self._rope.frequencies, np.float32)).astype(np.float64)
            rows = np.hstack([np.cos(angles), np.sin(angles)]) * self._rope.magnitude
            self._rows = np.vstack([self._rows, rows.astype(np.float32)])
        return self._rows[positions]


def read_rope(config: Config, width: int, context: int, default_theta: float) -> Rope:
    """Read `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    settings = Config(f"{config.name}: {key}", config.get(key, {}))
    theta = settings.number("rope_theta", config.number("rope_theta", default_theta))
    config.only("partial_rotary_factor", 1)
    settings.only("partial_rotary_factor", 1)
    trained = config.count(
        "original_max_position_embeddings", settings.count("original_max_position_embeddings", context)
    )
    frequencies = theta ** -(np.arange(0, width, 2) / width)
    turns = trained * frequencies / (2 * math.pi)  # full rotations within the context it was first trained on
    magnitude = 1.0
    match kind := settings.get("rope_type", settings.get("type", "default")):
        case "default":
            pass
        case "dynamic":
            settings.number("factor")  # takes effect only past max_position_embeddings, where the context ends
        case "linear":
            frequencies /= settings.number("factor")
        case "llama3":
            low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
            kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
            frequencies *= kept + (1 - kept) / settings.number("factor")
        case "yarn":
            factor = settings.number("factor", context / trained)
            stretched = _yarn_ramp(settings, width, theta, trained)
            frequencies *= 1 - stretched + stretched / factor
            magnitude = settings.number("attention_factor", _yarn_magnitude(settings, factor))
            context = max(context, int(trained * factor))
        case _:
            raise ModelError(
                f"{settings.name} has the type {kind!r}; Roundhouse implements linear, dynamic, llama3 and yarn."
            )
    settings.refuse_unread(["finetuned"])
    return Rope(tuple(frequencies.tolist()), magnitude, context)


def _yarn_ramp(settings: Config, width: int, theta: float, trained: int) -> NDArray[np.float64]:
    """How far each frequency is interpolated: not at all if it turns often, wholly if it turns seldom."""

    def index_with(turns: float) -> float:
        return width * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(theta))

    first, last = index_with(settings.number("beta_fast", 32)), index_with(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return np.clip((np.arange(width // 2) - first) / ((last - first) or 0.001), 0, 1)


def _yarn_magnitude(settings: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if all([settings.get("mscale"), settings.get("mscale_all_dim")]):
        return (1 + growth * settings.number("mscale")) / (1 + growth * settings.number("mscale_all_dim"))
    return 1 + growth
