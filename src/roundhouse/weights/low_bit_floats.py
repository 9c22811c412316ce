"""Matrices that a checkpoint stores in 4-bit or 8-bit floats, with their scales in a second tensor."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from roundhouse.weights.bfloat16 import widen
from roundhouse.weights.stored import Stored

MXFP4_GROUP = 32
FP4 = np.array([sign * each for sign in (1, -1) for each in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)

_EXPONENTS, _FRACTIONS = np.divmod(np.arange(127), 8)
_POSITIVE = np.append(np.ldexp(_FRACTIONS / 8 + (_EXPONENTS > 0), np.maximum(_EXPONENTS, 1) - 7), np.nan)
_E4M3 = np.concatenate([_POSITIVE, -_POSITIVE]).astype(np.float32)


@dataclass(frozen=True)
class Mxfp4:
    """Each group is 16 bytes of two codes, the first in the low half, and a byte for its power of two."""

    dtype: ClassVar[str] = "BF16"  # which holds its values exactly
    type: ClassVar[str] = "MXFP4"
    codes: Stored  # [output][group][16]
    exponents: Stored

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape[0], self.codes.shape[1] * MXFP4_GROUP

    def groups(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """[output][group][its 16 bytes, then its exponent]."""
        return np.dstack([self.codes.read(start, stop), self.exponents.read(start, stop)])

    def blocks(self, start: int, stop: int) -> NDArray[np.uint8]:
        """As GGUF has them: the exponent first, and the first half of the codes in the low halves of the bytes."""
        codes = unpack_codes(groups := self.groups(start, stop))
        return np.dstack([groups[..., -1:], codes[..., :16] | codes[..., 16:] << 4]).reshape(len(groups), -1)

    def read(self, start: int, stop: int | None) -> NDArray[np.float32]:
        groups = self.groups(start, stop)
        values: NDArray[np.float32] = np.ldexp(FP4[unpack_codes(groups)], groups[..., -1:].astype(np.int32) - 127)
        return values.reshape(len(groups), -1)


def unpack_codes(groups: NDArray[np.uint8]) -> NDArray[np.uint8]:
    pairs = groups[..., :-1]
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*groups.shape[:-1], MXFP4_GROUP)


@dataclass(frozen=True)
class Fp8:
    dtype: ClassVar[str] = "F32"
    codes: Stored
    scales: Stored
    tile: tuple[int, ...]  # the outputs and inputs that share a scale

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def read(self, start: int, stop: int | None) -> NDArray[np.float32]:
        values: NDArray[np.float32] = _E4M3[self.codes.read(start, stop)]
        by_row = widen(self.scales.read())[np.arange(start, start + len(values)) // self.tile[0]]
        values *= by_row.repeat(self.tile[1], 1)[:, : values.shape[1]]
        return values
