"""A model's safetensors or .pth files, single or sharded, as one set of named tensors."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from roundhouse.core.errors import ModelError
from roundhouse.core.formats.safetensors_header import read_header
from roundhouse.weights.bfloat16 import BFLOAT16, widen
from roundhouse.weights.parameters import Weight
from roundhouse.weights.pth import Stored, read_index

_DTYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": BFLOAT16}


class _Made(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    make: Callable[[], NDArray[np.float32]]


class Checkpoint:
    def __init__(self, paths: Mapping[str, Path], digests: Mapping[str, str]) -> None:
        shards = sorted(name for name in paths if name.endswith(".safetensors") and "/" not in name)
        shards = shards or sorted(name for name in paths if name.endswith((".pth", ".bin")))
        if not shards:
            raise ModelError("The model has no file of weights.")
        self.files = {name: digests[name] for name in shards}
        self.digest = hashlib.sha256(json.dumps([digests[name] for name in shards]).encode()).hexdigest()
        self.anchor = digests[shards[0]]  # the file with which whatever is derived from these is removed
        self._tensors: dict[str, Stored | _Made] = {}
        for shard in shards:
            self._tensors |= (_read_header if shard.endswith(".safetensors") else read_index)(paths[shard], shard)

    def rename(self, new_name: Callable[[str], str]) -> None:
        self._tensors = {new_name(name): tensor for name, tensor in self._tensors.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def dtype(self, name: str) -> np.dtype[Any]:
        return _dtype(name, self._tensors[name])

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Some rows, or all. Nothing is mapped, so loading holds only these in memory."""
        return _read(name, self._tensors[name], start, stop)

    def take(self, name: str) -> Callable[[], NDArray[np.float32]]:
        """Remove a tensor from which another is to be made, and give the way to read it."""
        return partial(_read, name, self._tensors.pop(name), 0, None)

    def define(
        self,
        name: str,
        shape: tuple[int, ...],
        make: Callable[[], NDArray[np.float32]],
        dtype: np.dtype[Any] | None = None,
    ) -> None:
        self._tensors[name] = _Made(
            next((key for key, each in _DTYPES.items() if dtype is not None and each == dtype), "F32"), shape, make
        )

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._tensors.pop(name, None)

    def verify(self, weights: Iterable[Weight], *, others: bool = False) -> None:
        """Hold the files to the tensors that the architecture uses, and unless it allows `others`, to just those."""
        expected = dict(tensor for weight in weights for tensor in weight.tensors())
        for name, shape in expected.items():
            if name not in self._tensors:
                raise ModelError(f"The weights lack the tensor {name}, which its architecture calls for.")
            if (found := self.shape(name)) != shape:
                raise ModelError(f"The tensor {name} has the shape {found}, but its architecture calls for {shape}.")
            self.dtype(name)
        for name in () if others else sorted(self._tensors.keys() - expected.keys()):
            if not name.endswith("rotary_emb.inv_freq"):  # early Llama files store this, though it follows from config
                raise ModelError(f"The weights have a tensor {name}, for which its architecture has no use.")


def _read_header(path: Path, shard: str) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy"):  # which checks that the offsets, types and shapes agree
            return {name: Stored(path, *each) for name, each in read_header(path, shard)[0].items()}
    except SafetensorError as error:
        raise ModelError(f"{shard} is damaged or incomplete: {error}.") from None


def _dtype(name: str, tensor: Stored | _Made) -> np.dtype[Any]:
    if tensor.dtype not in _DTYPES:
        raise ModelError(f"The tensor {name} is {tensor.dtype}; Roundhouse reads {', '.join(_DTYPES)}.")
    return _DTYPES[tensor.dtype]


def _read(name: str, tensor: Stored | _Made, start: int, stop: int | None) -> NDArray[np.float32]:
    if isinstance(tensor, _Made):
        if (made := tensor.make()).shape != tensor.shape:
            raise ModelError(f"The tensors from which {name} is made have the wrong shapes.")
        return np.ascontiguousarray(made[start:stop], np.float32)
    (height, *row), dtype, unread = tensor.shape, _dtype(name, tensor), memoryview(b"")
    if tensor.strides:  # a view, as of a transposed matrix
        strides, data = [dtype.itemsize * each for each in tensor.strides], np.memmap(tensor.path, mode="r")
        stored = np.ndarray(tensor.shape, dtype, data, tensor.offset, strides)[start:stop].copy()
    else:
        stored = np.empty((min(height, stop or height) - start, *row), dtype)
        with open(tensor.path, "rb", buffering=0) as file:
            file.seek(tensor.offset + start * stored.strides[0])
            unread = stored.data.cast("B")
            while unread and (count := file.readinto(unread)):
                unread = unread[count:]
    rows = widen(stored)
    if unread or not np.isfinite(rows).all():
        raise ModelError(f"The tensor {name} holds NaN or infinity, or is cut short.")
    return rows
