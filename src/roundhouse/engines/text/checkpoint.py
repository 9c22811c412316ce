"""A model's safetensors files, single or sharded, as one set of named tensors."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from roundhouse.core.errors import ModelError
from roundhouse.engines.text.floats import BFLOAT16, widen
from roundhouse.engines.text.ops import Weight

_DTYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": BFLOAT16}


class _Tensor(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Checkpoint:
    def __init__(
        self, paths: Mapping[str, Path], digests: Mapping[str, str], rename: Callable[[str], str] = str
    ) -> None:
        shards = sorted(name for name in paths if name.endswith(".safetensors") and "/" not in name)
        self.digest = hashlib.sha256(json.dumps([digests[name] for name in shards]).encode()).hexdigest()
        self.anchor = digests[shards[0]]  # the file with which whatever is derived from these is removed
        self._tensors: dict[str, _Tensor] = {}
        for shard in shards:
            try:  # the library checks the file, but cannot hand bfloat16 to NumPy, so the bytes are read here
                with safe_open(paths[shard], "numpy"), paths[shard].open("rb") as file:
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                    start = file.tell()
            except SafetensorError as error:
                raise ModelError(f"{shard} is damaged or incomplete: {error}.") from None
            header.pop("__metadata__", None)
            for name, entry in header.items():
                offset = start + entry["data_offsets"][0]
                self._tensors[rename(name)] = _Tensor(paths[shard], entry["dtype"], tuple(entry["shape"]), offset)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def dtype(self, name: str) -> np.dtype[Any]:
        if (dtype := self._tensors[name].dtype) not in _DTYPES:
            raise ModelError(f"The tensor {name} is {dtype}; Roundhouse reads {', '.join(_DTYPES)}.")
        return _DTYPES[dtype]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Some rows, or all. Nothing is mapped, so loading holds only these in memory."""
        path, _, (height, *row), offset = self._tensors[name]
        stored = np.empty((min(height, stop or height) - start, *row), self.dtype(name))
        with open(path, "rb", buffering=0) as file:
            file.seek(offset + start * stored.strides[0])
            unread = stored.data.cast("B")
            while unread and (count := file.readinto(unread)):
                unread = unread[count:]
        rows = widen(stored)
        if unread or not np.isfinite(rows).all():
            raise ModelError(f"The tensor {name} holds NaN or infinity, or is cut short.")
        return rows

    def verify(self, weights: Iterable[Weight], *, others: bool = False) -> None:
        """Hold the files to the tensors that the architecture uses, and unless it allows `others`, to just those."""
        expected = dict(tensor for weight in weights for tensor in weight.tensors())
        for name, shape in expected.items():
            if name not in self._tensors:
                raise ModelError(f"The weights lack the tensor {name}, which config.json calls for.")
            if (found := self.shape(name)) != shape:
                raise ModelError(f"The tensor {name} has the shape {found}, but config.json calls for {shape}.")
            self.dtype(name)
        for name in () if others else sorted(self._tensors.keys() - expected.keys()):
            if not name.endswith("rotary_emb.inv_freq"):  # early Llama files store this, though it follows from config
                raise ModelError(f"The weights have a tensor {name}, for which config.json has no use.")
