"""Rounds weights to integers, in the layouts that the kernels multiply with 8-bit activations.

    panel = group, group, ...                              16 columns of the matrix
    group = run, run, then 16 or 32 bfloat16 scales        64 inputs
    run   = line * 8                                       32 inputs
    line  = c0[k..k+3] c1[k..k+3] ... c15[k..k+3]          4 inputs; at 8 bits, 64 bytes with 128 added

At 4 bits two lines share those bytes, the first in their low halves. At 6 bits four lines share three times as many:
the fourth is in the top two bits of the others.

At 8 bits, each group of weights and of activations is first rotated by a Hadamard matrix, which leaves their product as
it was. That spreads a language model's few huge activations over their group, so they flatten no others. With fewer
bits the weights' own rounding matters far more, and rotation made that worse.

Without VNNI, x86 multiplies bytes at full speed only if their products are summed in int16. A run has two such sums
for each column, each of 16 products. By the Cauchy-Schwarz inequality a sum cannot overflow if both its weights and its
activations have a length of at most 181, so scales are chosen to keep them within that. Values of at most 45 in size
always are. The instruction also saturates, so two neighbouring activations must add up to no more than 128.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roundhouse.core.errors import ModelError
from roundhouse.weights.bfloat16 import BFLOAT16, narrow, widen
from roundhouse.weights.low_bit_floats import FP4, unpack_codes

Floats = NDArray[np.float32]

LANES = 16  # floats in a vector, whatever the registers hold; also the columns in a panel
COLUMNS = 64  # a packed matrix is padded to a multiple of the widest tile
GROUP, RUN = 64, 32  # inputs
LINE = 4 * LANES
NORM = 179.0  # before rounding, which adds at most 2


@dataclass(frozen=True)
class Integers:
    bits: int
    scaled: int  # inputs that share a scale: a group, or a run
    table: tuple[int, ...] = ()  # at 4 bits, the value of each code
    rotated: bool = False

    @property
    def value_bytes(self) -> int:
        return GROUP * LANES * self.bits // 8

    @property
    def group_bytes(self) -> int:
        return self.value_bytes + GROUP // self.scaled * 2 * LANES

    @property
    def unpacked(self) -> "Integers":
        return Integers(8, self.scaled, rotated=self.rotated)


INT8, INT6 = Integers(8, GROUP, rotated=True), Integers(6, GROUP)
# Fitted to real weights by Lloyd's algorithm. A scale's sign puts the largest weight on the longer side.
INT4 = Integers(4, RUN, (-45, -35, -28, -22, -17, -12, -8, -4, 0, 4, 9, 13, 18, 24, 31, 39))
MXFP4 = Integers(4, RUN, tuple(int(2 * each) for each in FP4))

_REACHES = (39, 42, 45, 48)  # the sizes at which a run's largest weight is tried
_NEAREST_CODE = np.abs((np.arange(256)[:, None] - 127.5) / 2 - INT4.table).argmin(1).astype(np.uint8)
_NEAREST_VALUE = np.array(INT4.table, np.float32)[_NEAREST_CODE]
_INPUTS = np.arange(GROUP)
# Both sides take Sylvester's matrix of ones and minus ones, whose square is 64: so the weights' is divided by that.
_ROTATION = reduce(np.kron, [np.array([[0.5, 0.5], [0.5, -0.5]], np.float32)] * 6)
_SUMS = np.eye(4, dtype=np.float32)[:, _INPUTS // RUN * 2 + _INPUTS // 2 % 2]  # the inputs that each one takes


def _in_stretches(stored: Integers, panels: Floats) -> Floats:
    """From [panel][16 columns][input] to a row for the inputs of each scale."""
    padding = -panels.shape[2] % GROUP
    return (np.pad(panels, ((0, 0), (0, 0), (0, padding))) if padding else panels).reshape(-1, stored.scaled)


def _extremes(weights: Floats) -> Floats:
    found = np.take_along_axis(weights, np.abs(weights).argmax(1)[:, None], 1)
    return np.where(np.abs(found) < 1e-30, np.float32(1e-30), found)


def to_int8(panels: Floats) -> NDArray[np.uint8]:
    weights = _in_stretches(INT8, panels) @ _ROTATION
    peaks = np.abs(_extremes(weights))
    unit = weights / peaks
    lengths = np.sqrt((_SUMS @ np.square(unit, out=unit).T).max(0))[:, None]
    exact = peaks * np.maximum(lengths / np.float32(NORM), np.float32(1 / 127))
    scales = ((exact.view(np.uint32) + 0xFFFF) >> 16).astype(BFLOAT16)  # rounded up, so that the bounds still hold
    values = np.rint(np.divide(weights, widen(scales), out=weights), out=weights).astype(np.int8)
    return _in_lines(INT8, len(panels), values.view(np.uint8) ^ 128, scales)


def to_int6(panels: Floats) -> NDArray[np.uint8]:
    weights = _in_stretches(INT6, panels)
    scales = narrow(_extremes(weights) / np.float32(-32), BFLOAT16)
    values = np.rint(weights / widen(scales)).astype(np.int8)
    return _in_lines(INT6, len(panels), (np.minimum(values, 31) + 32).view(np.uint8), scales)


def to_int4(panels: Floats) -> NDArray[np.uint8]:
    """Cutting the largest weight short, or leaving room past it, can fit the others better: so a few are tried."""
    weights = _in_stretches(INT4, panels)
    extreme = _extremes(weights)
    unit = weights / -extreme
    best, fitted = np.zeros(len(unit), np.float32), np.full(len(unit), 1 / 45, np.float32)
    for reach in _REACHES:
        steps = _NEAREST_VALUE.take(_place(unit * np.float32(2 * reach)), mode="clip")
        agreement = np.einsum("si,si->s", steps, unit)
        scale = agreement / np.maximum(np.einsum("si,si->s", steps, steps), 1)  # by least squares
        fitted, best = np.where(scale * agreement > best, scale, fitted), np.maximum(scale * agreement, best)
    scales = narrow(fitted[:, None] * -extreme, BFLOAT16)
    return _in_lines(INT4, len(panels), _NEAREST_CODE.take(_place(weights / (widen(scales) / 2)), mode="clip"), scales)


def _place(doubled: NDArray[np.floating]) -> NDArray[np.int32]:
    """In those tables, which have an entry for each half step."""
    doubled += 128
    return doubled.astype(np.int32)


def from_mxfp4(panels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """From [panel][16 columns][run][17 bytes], with no rounding. The table doubles each value, so scales halve."""
    panels = np.pad(panels, ((0, 0), (0, 0), (0, panels.shape[2] % 2), (0, 0)))
    exponents = panels[..., -1].astype(np.uint16)
    if exponents.max() == 255:
        raise ModelError("A tensor in MXFP4 holds NaN.")
    scales = np.where(exponents > 1, (exponents - 1) << 7, 32 << exponents).astype(BFLOAT16)
    return _in_lines(MXFP4, len(panels), np.ascontiguousarray(unpack_codes(panels)), scales)


def _in_lines(stored: Integers, panels: int, codes: NDArray[np.uint8], scales: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """As [panel][group][bytes]. Both come in the order of [panel][16 columns][input]."""
    fours: NDArray[Any] = codes.reshape(panels, LANES, -1).view(np.uint32).transpose(0, 2, 1)
    if stored.bits == 4:
        fours = fours[:, ::2] | fours[:, 1::2] << 4
    elif stored.bits == 6:
        fours = np.stack([fours[:, at::4] | (fours[:, 3::4] >> 2 * at & 0x03030303) << 6 for at in range(3)], 2)
    parts = (fours, scales.reshape(panels, LANES, -1).transpose(0, 2, 1))
    groups = scales.size * stored.scaled // (panels * LANES * GROUP)
    return np.dstack([np.ascontiguousarray(each).view(np.uint8).reshape(panels, groups, -1) for each in parts])
