"""Rounds weights to integers, in the layouts that the kernels multiply with 8-bit activations.

    panel = group, group, ...                              16 columns of the matrix
    group = run, run, then their scales and minimums       64 inputs
    run   = line * 8                                       32 inputs
    line  = c0[k..k+3] c1[k..k+3] ... c15[k..k+3]          4 inputs; at 8 bits, 64 bytes with 128 added

At 4 or 2 bits two or four lines share those bytes, the first in their low bits. At 5 or 3 bits, a run ends in 64 bytes
with the top bits of its eight lines. At 6 bits four lines share three times 64: the fourth is in the top two bits of
the others.

GGUF's K types scale in two levels. A group then has a byte for each scale and minimum, as [pair][16 columns][2], and
every fourth group is followed by the floats that those count in.

At 8 bits, each group of weights and of activations is first rotated by a Hadamard matrix, which leaves their product as
it was. That spreads a language model's few huge activations over their group, so they flatten no others. With fewer
bits the weights' own rounding matters far more, and rotation made that worse.

Without VNNI, x86 multiplies bytes at full speed only if their products are summed in int16. A run has two such sums
for each column, each of 16 products. By the Cauchy-Schwarz inequality a sum cannot overflow if both its weights and its
activations have a length of at most 181, so scales are chosen to keep them within that. Values of at most 45 in size
always are, and so are eight of at most 63. The instruction also saturates, so two neighbouring activations must add up
to no more than 128.
"""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from roundhouse.weights.bfloat16 import BFLOAT16, narrow, widen
from roundhouse.weights.low_bit_floats import FP4

Floats = NDArray[np.float32]

LANES = 16  # floats in a vector, whatever the registers hold; also the columns in a panel
COLUMNS = 64  # a packed matrix is padded to a multiple of the widest tile
GROUP, RUN = 64, 32  # inputs
LINE = 4 * LANES
NORM = 179.0  # before rounding, which adds at most 2
SUPERGROUP = 4  # groups that share a float, where scales have two levels
NARROW_STARTS, WIDE_STARTS, SUMS = range(3)  # what a group of activations brings: see `GROUP_WORDS` in `structs.py`


@dataclass(frozen=True)
class Integers:
    """A weight is `scale * code + minimum`. Without minimums, codes count from the middle of their range."""

    bits: int
    scaled: int  # inputs that share a scale
    table: tuple[int, ...] = ()  # at 4 bits, the value of each code
    rotated: bool = False
    float16: bool = False  # its scales, or else they are bfloat16
    minimums: bool = False
    two_levels: bool = False
    unbounded: bool = False  # its values are a file's own, and too large for sums in int16
    is_unpacked: bool = False  # each code has a byte, and each of its `factors` a vector

    @property
    def unpacked(self) -> "Integers":
        return replace(self, is_unpacked=True)

    @property
    def unsigned(self) -> bool:
        """Its codes are multiplied as they are, with no 128 added."""
        return self.minimums or (self.two_levels and not self.table)

    @property
    def needs(self) -> int:
        return SUMS if self.unsigned else WIDE_STARTS if self.unbounded else NARROW_STARTS

    @property
    def factors(self) -> list[tuple[str, int]]:
        """By kind and number, all that a group's sums are multiplied by."""
        scales = GROUP // self.scaled
        floats = 1 if self.two_levels else scales
        counts = {"scale": floats, "minimum": floats * self.minimums}
        if self.two_levels:
            counts |= {"small scale": scales, "small pair": scales // 2 * self.unsigned}
        return [(kind, number) for kind, count in counts.items() for number in range(count)]

    @property
    def value_bytes(self) -> int:
        return GROUP * LANES * (8 if self.is_unpacked else self.bits) // 8

    @property
    def shared_bytes(self) -> int:
        """After every fourth group."""
        return 2 * LANES * (1 + self.minimums) * (self.two_levels and not self.is_unpacked)

    @property
    def own_bytes(self) -> int:
        if self.is_unpacked:
            return self.value_bytes + LINE * len(self.factors)
        return self.value_bytes + GROUP // self.scaled * LANES * (1 + self.minimums) * (1 if self.two_levels else 2)

    @property
    def group_bytes(self) -> int:
        return self.own_bytes + self.shared_bytes // SUPERGROUP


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


def mxfp4_scales(exponents: NDArray[np.uint8]) -> NDArray[np.uint16]:
    """As bfloat16. The table doubles each value, so scales halve."""
    wide = exponents.astype(np.uint16)
    return np.where(wide > 1, (wide - 1) << 7, 32 << wide).astype(BFLOAT16)


def _in_lines(stored: Integers, panels: int, codes: NDArray[np.uint8], scales: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """As [panel][group][bytes]. Both come in the order of [panel][16 columns][input]."""
    lines = codes.reshape(panels, LANES, -1).view(np.uint32).transpose(2, 0, 1)
    fours = pack_lines(stored.bits, lines).swapaxes(0, 1)
    parts = (fours, scales.reshape(panels, LANES, -1).transpose(0, 2, 1))
    groups = scales.size * stored.scaled // (panels * LANES * GROUP)
    return np.dstack([np.ascontiguousarray(each).view(np.uint8).reshape(panels, groups, -1) for each in parts])


def pack_lines(bits: int, lines: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Along the first axis. Each word has four codes."""
    if bits == 6:
        packed = [lines[at::4] | (lines[3::4] & 0x03030303 << 2 * at) << 6 - 2 * at for at in range(3)]
        return np.stack(packed, 1).reshape(-1, *lines.shape[1:])
    if bits in (3, 5):
        low = pack_lines(bits - 1, lines & np.uint32(0x01010101 * ((1 << bits - 1) - 1)))
        tops = pack_lines(1, lines >> np.uint32(bits - 1) & np.uint32(0x01010101))[:, None]
        return np.concatenate([low.reshape(len(tops), -1, *low.shape[1:]), tops], 1).reshape(-1, *low.shape[1:])
    together = 8 // bits
    return reduce(np.bitwise_or, (lines[at::together] << bits * at for at in range(1, together)), lines[::together])
