"""Rounds panels of [16 columns][input] to integers, in the layouts that the kernels' `integer_tiles.py` draws."""

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import ModelError
from roundhouse.weights.bfloat16 import BFLOAT16, narrow, widen
from roundhouse.weights.low_bit_floats import unpack_codes

LANES = 16  # floats in a vector, whatever the registers hold; also the columns in a panel
COLUMNS = 64  # a packed matrix is padded to a multiple of the widest tile
INT8_GROUP = 64  # inputs that share one int8 scale
INT8_GROUP_BYTES = INT8_GROUP * LANES + 2 * LANES  # one group of one panel: its weights, then its bfloat16 scales
INT4_GROUP = 32
INT4_GROUP_BYTES = INT4_GROUP * LANES // 2 + 2 * LANES
INT4_GROUP_WORDS = INT4_GROUP // 4 + 2  # of a row that meets int4 weights: int8 values, their scale and their sum

_REACHES = (7.0, 7.5, 8.0, 8.5, 9.0)  # steps from zero at which a group's largest weight is tried


def to_int8(panels: NDArray[np.float32]) -> NDArray[np.uint8]:
    count = len(panels)
    groups = np.pad(panels, ((0, 0), (0, 0), (0, -panels.shape[2] % INT8_GROUP))).reshape(count, LANES, -1, INT8_GROUP)
    exact = np.maximum(np.abs(groups).max(axis=3) / np.float32(127), np.float32(1e-30))
    scales = (exact.view(np.uint32) + 0xFFFF) >> 16  # rounded up to bfloat16, so that no weight exceeds 127
    values = np.rint(groups / (scales << 16).view(np.float32)[..., None]).astype(np.int8)
    pairs = values.view(np.uint16).transpose(0, 2, 3, 1).reshape(count, -1, INT8_GROUP // 2 * LANES)
    return np.ascontiguousarray(np.concatenate([pairs, scales.astype(np.uint16).transpose(0, 2, 1)], 2)).view(np.uint8)


def to_int4(panels: NDArray[np.float32]) -> NDArray[np.uint8]:
    return np.stack([_int4_panel(panel) for panel in panels])  # one at a time, so that the search stays in the cache


def _int4_panel(panel: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Weights are -8 to 7 times a scale, whose sign puts the largest on the longer side.

    Cutting that one short, or leaving room past it, can fit the others better, so each group tries a few roundings.
    """
    padded = np.pad(panel, ((0, 0), (0, -panel.shape[1] % INT4_GROUP)))
    weights = np.ascontiguousarray(padded.reshape(LANES, -1, INT4_GROUP).T)  # [input][group][column]
    highest, lowest = weights.max(0), weights.min(0)
    extreme = np.where(highest > -lowest, np.maximum(highest, 1e-30), np.minimum(lowest, -1e-30))
    unit = weights / -extreme
    best, fitted = np.zeros_like(extreme), np.full_like(extreme, 1 / 8)
    for reach in _REACHES:
        steps = np.rint(unit * np.float32(reach)).clip(-8, 7)
        agreement = np.einsum("ibc,ibc->bc", steps, unit)
        scale = agreement / np.maximum(np.einsum("ibc,ibc->bc", steps, steps), 1)  # by least squares
        fitted, best = np.where(scale * agreement > best, scale, fitted), np.maximum(scale * agreement, best)
    scales = narrow(fitted * -extreme, BFLOAT16)
    return _in_lines((np.rint(weights / widen(scales)).clip(-8, 7) + 8).astype(np.uint8), scales)


def from_mxfp4(panels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """From [panel][16 columns][group][17 bytes], with no rounding. The kernels double each value, so scales halve."""
    exponents = panels[..., -1].transpose(0, 2, 1).astype(np.uint16)
    if exponents.max() == 255:
        raise ModelError("A tensor in MXFP4 holds NaN.")
    scales = np.where(exponents > 1, (exponents - 1) << 7, 32 << exponents).astype(BFLOAT16)
    return np.stack([_in_lines(codes.T, each) for codes, each in zip(unpack_codes(panels), scales, strict=True)])


def _in_lines(codes: NDArray[np.uint8], scales: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """From [input][group][column]."""
    stored = codes.reshape(INT4_GROUP // 8, 2, 4, -1, LANES)
    lines = (stored[:, 0] | stored[:, 1] << 4).transpose(2, 0, 3, 1).reshape(len(scales), -1)
    return np.hstack([lines, np.ascontiguousarray(scales).view(np.uint8)])
