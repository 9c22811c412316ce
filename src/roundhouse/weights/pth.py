"""Where the tensors of a PyTorch `.pth` file lie, found without PyTorch and without running anything.

The file is a zip of raw arrays and one pickle. As with `weights_only`, that pickle may name only the few functions that
describe a tensor, and it gets harmless stand-ins for those.
"""

import io
import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any

from roundhouse.core import limits
from roundhouse.core.errors import ModelError
from roundhouse.weights.stored import Stored

_STORAGES = {"Float": ("F32", 4), "Half": ("F16", 2), "BFloat16": ("BF16", 2), "Byte": ("U8", 1), "Long": ("I64", 8)}


class _Table(dict[str, Any]):
    """Stands for an OrderedDict, whose attributes a pickle may set."""


class _Reader(pickle.Unpickler):
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        [index] = [each for each in archive.infolist() if each.filename.endswith("/data.pkl")]
        if index.file_size > limits.BODY_BYTES:
            raise ValueError("its index is too large")
        super().__init__(io.BytesIO(archive.read(index)))
        self._path, self._archive, self._prefix = path, archive, index.filename.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return lambda items=(): _Table(items)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: self._tensor(*arguments[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name.removesuffix("Storage") in _STORAGES:
            return _STORAGES[name.removesuffix("Storage")]
        raise ValueError(f"it asks for {module:.80}.{name:.80}, and only tensors are loaded, since more could run code")

    def persistent_load(self, identity: Any) -> Any:
        _, (dtype, element), key, *_ = identity
        entry = self._archive.getinfo(f"{self._prefix}data/{key}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its tensors are compressed")
        with self._path.open("rb") as file:
            file.seek(entry.header_offset + 26)  # the lengths of the entry's name and padding
            return dtype, element, entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))), entry.file_size

    def _tensor(self, storage: Any, first: int, shape: Any, strides: Any) -> Stored:
        dtype, element, start, size = storage
        if any(type(each) is not int or each < 0 for each in (first, *shape, *strides)):
            raise ValueError("a tensor's shape is wrong")
        last = first + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if math.prod(shape) and element * max(last + 1, math.prod(shape)) > size:
            raise ValueError("a tensor is larger than its data")
        plain = all(
            n == 1 or stride == math.prod(shape[at + 1 :])
            for at, (n, stride) in enumerate(zip(shape, strides, strict=True))
        )
        return Stored(self._path, dtype, tuple(shape), start + element * first, None if plain else tuple(strides))


def read_index(path: Path, name: str) -> dict[str, Stored]:
    try:
        with zipfile.ZipFile(path) as archive:
            table = dict(_Reader(path, archive).load())
    except Exception as error:  # a pickle can fail in any way
        raise ModelError(f"{name} is damaged, or not a file of PyTorch's weights: {error!s:.300}.") from None
    if "_strategy" in table:
        raise ModelError(
            f"{name} was converted for one strategy of the rwkv package. Use the file that it was made from."
        )
    return {key: value for key, value in table.items() if isinstance(key, str) and isinstance(value, Stored)}
