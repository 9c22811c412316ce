"""GGUF's quantised types: their blocks as codes and scales, from which come the kernels' layouts, and floats.

No weight is rounded on the way. Four codes lie in a word, and a block's words along an array's first axis, so that each
NumPy call covers many blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roundhouse.weights.bfloat16 import widen
from roundhouse.weights.quantize import (
    GROUP,
    LANES,
    LINE,
    MXFP4,
    RUN,
    SUPERGROUP,
    Floats,
    Integers,
    mxfp4_scales,
    pack_lines,
)

Array = NDArray[Any]
_EACH_BYTE = 0x01010101
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class _Parts(NamedTuple):
    codes: Array
    floats: list[Array]  # the scale, and the minimum
    small: tuple[Array, ...] = ()  # in two levels: the bytes by which those are multiplied


@dataclass(frozen=True)
class GgufType:
    integers: Integers
    block: np.dtype[Any]
    split: Callable[[Array], _Parts]

    @property
    def size(self) -> int:
        """The weights in a block."""
        return SUPERGROUP * GROUP if self.integers.two_levels else RUN

    def floats(self, rows: NDArray[np.uint8]) -> Floats:
        stored, (codes, floats, small) = self.integers, self.split(rows.view(self.block))
        values = np.ascontiguousarray(np.moveaxis(codes, 0, -1)).view(np.uint8)
        values = values.reshape(*codes.shape[1:], -1, stored.scaled)
        factors = [widen(each)[..., None, None] for each in floats]
        for index, each in enumerate(small):
            factors[index] = factors[index] * np.moveaxis(each, 0, -1).astype(np.int8)[..., None]
        middle = 0 if stored.minimums else 1 << stored.bits - 1
        result: Floats = np.array(stored.table or np.arange(256) - middle, np.float32)[values] * factors[0]
        return (result + factors[1] if stored.minimums else result).reshape(len(rows), -1)

    def is_finite(self, rows: NDArray[np.uint8]) -> bool:
        blocks = rows.view(self.block)
        if self.integers == MXFP4:
            return bool(blocks["exponent"].max() < 255)
        return all((each.view(np.uint16) & 0x7FFF).max() < 0x7C00 for each in _floats(blocks))

    def multiply(self, rows: NDArray[np.uint8], power_of_two: float) -> None:
        blocks = rows.view(self.block)
        if self.integers == MXFP4:
            blocks["exponent"] += int(np.log2(power_of_two))
        for each in _floats(blocks):
            each *= power_of_two

    def pack(self, panels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """From [panel][16 columns][a row's bytes]."""
        stored, blocks = self.integers, panels.view(self.block)
        if self.size == RUN and blocks.shape[2] % 2:
            blocks = np.concatenate([blocks, np.zeros_like(blocks[..., :1])], 2)
        codes, floats, small = self.split(blocks.swapaxes(1, 2))
        lines = np.ascontiguousarray(pack_lines(stored.bits, codes)).view(f"V{LINE}")[..., 0]  # [line][panel][block]
        if not stored.two_levels:
            shape = (len(panels), blocks.shape[2] // 2, -1)
            pieces = (np.moveaxis(lines, 0, -1), *floats)
            return np.dstack([np.ascontiguousarray(each).view(np.uint8).reshape(shape) for each in pieces])
        packed = np.empty((*lines.shape[1:], SUPERGROUP * stored.group_bytes), np.uint8)
        groups = packed[..., : -stored.shared_bytes].reshape(*lines.shape[1:], SUPERGROUP, -1)

        def fill(start: int, items: Array) -> int:
            """With a piece of each group, from [item][panel][block]."""
            target = groups[..., start : (stop := start + len(items) // SUPERGROUP * items.itemsize)].view(items.dtype)
            target[:] = np.moveaxis(items, 0, -1).reshape(target.shape, copy=False)
            return stop

        start = fill(0, lines)
        for each in small:
            pairs = (each[::2] & 255 | each[1::2] << 8).astype(np.uint16, order="C")
            start = fill(start, pairs.view(f"V{2 * LANES}")[..., 0])
        packed[..., -stored.shared_bytes :].view(np.float16)[:] = np.concatenate(floats, -1)
        return packed


def _floats(blocks: Array) -> list[Array]:
    return [blocks[name] for name in ("scale", "minimum") if name in (blocks.dtype.names or ())]


def _words(field: Array) -> Array:
    return np.ascontiguousarray(np.moveaxis(field, -1, 0))


def _bit_fields(field: Array, bits: int, together: int, each: int = _EACH_BYTE) -> Array:
    """So many words have their low bits first `together`, then their next."""
    words = _words(field)
    shifts = np.arange(0, 8, bits, dtype=words.dtype).reshape(-1, *[1] * words.ndim)
    fields: Array = words.reshape(-1, 1, together, *words.shape[1:]) >> shifts
    fields &= each * ((1 << bits) - 1)
    return fields.reshape(-1, *words.shape[1:])


def _small_fields(field: Array, bits: int, together: int) -> Array:
    """The same, of single bytes."""
    return _bit_fields(field, bits, together, 1).astype(np.int16)


def _run(blocks: Array) -> _Parts:
    """The types that have blocks of 32, at 4 or 5 bits."""
    codes, names = _bit_fields(blocks["low"], 4, 4), blocks.dtype.names or ()
    if "high" in names:  # a bit for each weight, of which the product moves four to a byte each
        fours = blocks["high"] >> np.arange(0, RUN, 4, dtype=np.uint32).reshape(-1, *[1] * blocks.ndim) & 15
        codes |= (fours * 0x204081 & _EACH_BYTE) << 4
    if "exponent" in names:
        return _Parts(codes, [mxfp4_scales(blocks["exponent"])])
    return _Parts(codes, _floats(blocks))


def _q8_0(blocks: Array) -> _Parts:
    return _Parts(_words(blocks["low"]) ^ 128 * _EACH_BYTE, [blocks["scale"]])


def _q4_k(blocks: Array) -> _Parts:
    """And Q5_K. The last four scales and minimums have their top bits above the first four's."""
    codes, small = _bit_fields(blocks["low"], 4, 8), _words(blocks["small"]).astype(np.int16)
    if "high" in (blocks.dtype.names or ()):
        codes |= _bit_fields(blocks["high"], 1, 8) << 4
    scales = np.concatenate([small[:4] & 63, small[8:] & 15 | small[:4] >> 6 << 4])
    minimums = np.concatenate([small[4:8] & 63, small[8:] >> 4 | small[4:8] >> 6 << 4])
    return _Parts(codes, [blocks["scale"], -blocks["minimum"]], (scales, minimums))


def _q6_k(blocks: Array) -> _Parts:
    codes = _bit_fields(blocks["low"], 4, 16)
    codes |= _bit_fields(blocks["high"], 2, 8) << 4
    return _Parts(codes, [blocks["scale"]], (_words(blocks["small"]).astype(np.int16),))


def _q3_k(blocks: Array) -> _Parts:
    codes = _bit_fields(blocks["low"], 2, 8) | _bit_fields(blocks["high"], 1, 8) << 2
    small = _small_fields(blocks["small"][..., :8], 4, 8) | _small_fields(blocks["small"][..., 8:], 2, 4) << 4
    return _Parts(codes, [blocks["scale"]], (small - 32,))


def _q2_k(blocks: Array) -> _Parts:
    small = _small_fields(blocks["small"], 4, 16)
    return _Parts(_bit_fields(blocks["low"], 2, 8), [blocks["scale"], -blocks["minimum"]], (small[:16], small[16:]))


def _iq4_xs(blocks: Array) -> _Parts:
    small = _small_fields(blocks["small"][..., 2:], 4, 1) | _small_fields(blocks["small"][..., :2], 2, 1) << 4
    return _Parts(_bit_fields(blocks["low"], 4, 4), [blocks["scale"]], (small - 32,))


def _block(**fields: str) -> np.dtype[Any]:
    return np.dtype(list(fields.items()))


_SYMMETRIC, _AFFINE = Integers(4, RUN, float16=True), Integers(4, RUN, float16=True, minimums=True)
_IQ4 = replace(_SYMMETRIC, table=_IQ4_VALUES, unbounded=True)
_SYMMETRIC_K, _AFFINE_K = replace(_SYMMETRIC, scaled=16, two_levels=True), replace(_AFFINE, two_levels=True)

GGUF_TYPES = {
    "Q8_0": GgufType(replace(_SYMMETRIC, bits=8, unbounded=True), _block(scale="<f2", low="8<u4"), _q8_0),
    "Q4_0": GgufType(_SYMMETRIC, _block(scale="<f2", low="4<u4"), _run),
    "Q5_0": GgufType(replace(_SYMMETRIC, bits=5), _block(scale="<f2", high="<u4", low="4<u4"), _run),
    "Q4_1": GgufType(_AFFINE, _block(scale="<f2", minimum="<f2", low="4<u4"), _run),
    "Q5_1": GgufType(replace(_AFFINE, bits=5), _block(scale="<f2", minimum="<f2", high="<u4", low="4<u4"), _run),
    "MXFP4": GgufType(MXFP4, _block(exponent="u1", low="4<u4"), _run),
    "IQ4_NL": GgufType(_IQ4, _block(scale="<f2", low="4<u4"), _run),
    "IQ4_XS": GgufType(replace(_IQ4, two_levels=True), _block(scale="<f2", small="6u1", low="32<u4"), _iq4_xs),
    "Q4_K": GgufType(_AFFINE_K, _block(scale="<f2", minimum="<f2", small="12u1", low="32<u4"), _q4_k),
    "Q5_K": GgufType(
        replace(_AFFINE_K, bits=5), _block(scale="<f2", minimum="<f2", small="12u1", high="8<u4", low="32<u4"), _q4_k
    ),
    "Q6_K": GgufType(
        replace(_SYMMETRIC_K, bits=6), _block(low="32<u4", high="16<u4", small="16i1", scale="<f2"), _q6_k
    ),
    "Q3_K": GgufType(replace(_SYMMETRIC_K, bits=3), _block(high="8<u4", low="16<u4", small="12u1", scale="<f2"), _q3_k),
    "Q2_K": GgufType(
        replace(_AFFINE_K, bits=2, scaled=16), _block(small="16u1", low="16<u4", scale="<f2", minimum="<f2"), _q2_k
    ),
}
