"""A model's safetensors files, single or sharded, as one set of named tensors."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from roundhouse.core.errors import ModelError
from roundhouse.engines.text.ops import Weight

_DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}


class Checkpoint:
    def __init__(self, paths: Mapping[str, Path], digests: Mapping[str, str]) -> None:
        shards = sorted(name for name in paths if name.endswith(".safetensors"))
        self.digest = hashlib.sha256(json.dumps([digests[name] for name in shards]).encode()).hexdigest()
        self.anchor = digests[shards[0]]  # the file with which whatever is derived from these is removed
        self._tensors: dict[str, tuple[Path, str, tuple[int, ...]]] = {}
        for shard in shards:
            try:
                with safe_open(paths[shard], "numpy") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        view = file.get_slice(name)
                        self._tensors[name] = paths[shard], view.get_dtype(), tuple(view.get_shape())
            except SafetensorError as error:
                raise ModelError(f"{shard} is damaged or incomplete: {error}.") from None

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def dtype(self, name: str) -> np.dtype[Any]:
        return _DTYPES[self._tensors[name][1]]

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """A copy of some rows. The file is mapped only meanwhile, so loading holds little of it in memory."""
        path, _, shape = self._tensors[name]
        with safe_open(path, "numpy") as file:
            rows: NDArray[Any] = file.get_slice(name)[start : shape[0] if stop is None else min(stop, shape[0])]
        if not np.isfinite(rows.astype(np.float32, copy=False)).all():
            raise ModelError(f"The tensor {name} holds NaN or infinity.")
        return rows

    def verify(self, weights: Iterable[Weight]) -> None:
        """Hold the files to exactly the tensors that the architecture uses."""
        expected = dict(tensor for weight in weights for tensor in weight.tensors())
        for name, shape in expected.items():
            if name not in self._tensors:
                raise ModelError(f"The weights lack the tensor {name}, which config.json calls for.")
            _, dtype, found = self._tensors[name]
            if found != shape:
                raise ModelError(f"The tensor {name} has the shape {found}, but config.json calls for {shape}.")
            if dtype not in _DTYPES:
                raise ModelError(f"The tensor {name} is {dtype}; Roundhouse reads {', '.join(_DTYPES)}.")
        for name in sorted(self._tensors.keys() - expected.keys()):
            if not name.endswith("rotary_emb.inv_freq"):  # early Llama files store this, though it follows from config
                raise ModelError(f"The weights have a tensor {name}, for which config.json has no use.")
