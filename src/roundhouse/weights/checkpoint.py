"""A model's safetensors, GGUF or .pth files, single or sharded, as one set of named tensors."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from roundhouse.core.errors import ModelError
from roundhouse.core.formats.gguf_header import GgufHeader, gguf_names
from roundhouse.core.formats.safetensors_header import read_header
from roundhouse.weights.bfloat16 import widen
from roundhouse.weights.gguf_tensors import GgufTensor, read_parts
from roundhouse.weights.gguf_types import GGUF_TYPES
from roundhouse.weights.json_config import Config
from roundhouse.weights.low_bit_floats import MXFP4_GROUP, Fp8, Mxfp4
from roundhouse.weights.parameters import Linear, Weight
from roundhouse.weights.pth import read_index
from roundhouse.weights.stored import FLOATS, Stored


class _Made(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    make: Callable[[], NDArray[np.float32]]


_Tensor = Stored | Mxfp4 | Fp8 | GgufTensor | _Made


class Checkpoint:
    def __init__(self, paths: Mapping[str, Path], digests: Mapping[str, str]) -> None:
        shards = sorted(name for name in paths if name.endswith(".safetensors") and "/" not in name)
        shards = shards or gguf_names(paths) or sorted(name for name in paths if name.endswith((".pth", ".bin")))
        if not shards:
            raise ModelError("The model has no file of weights.")
        self.files = {name: digests[name] for name in shards}
        self.digest = hashlib.sha256(json.dumps([digests[name] for name in shards]).encode()).hexdigest()
        self.anchor = digests[shards[0]]  # the file with which whatever is derived from these is removed
        self._tensors: dict[str, _Tensor] = {}
        self._spellings: dict[str, str] = {}
        self.gguf: GgufHeader | None = None
        self.gguf_tensors: Mapping[str, GgufTensor] = {}  # as the file has them
        if shards[0].endswith(".gguf"):
            self.gguf, self.gguf_tensors = read_parts(paths)
            self._tensors |= self.gguf_tensors
        for shard in () if self.gguf else shards:
            self._tensors |= (_read_header if shard.endswith(".safetensors") else read_index)(paths[shard], shard)
        # Then whoever made the file has chosen each tensor's precision.
        self.is_quantized_gguf = any(each.is_quantized for each in self.gguf_tensors.values())

    def rename(self, new_name: Callable[[str], str]) -> None:
        self._spellings = {new_name(name): self.spelling(name) for name in self._tensors}
        self._tensors = {new_name(name): tensor for name, tensor in self._tensors.items()}

    def translate(self, views: Callable[[str, GgufTensor], Iterable[tuple[str, GgufTensor]]]) -> None:
        """Put in the place of each GGUF tensor those that `transformers` would have."""
        self._tensors = {}
        for name, tensor in self.gguf_tensors.items():
            for new_name, view in views(name, tensor):
                self._tensors[new_name], self._spellings[new_name] = view, name

    def spelling(self, name: str) -> str:
        """As its file has it."""
        return self._spellings.get(name, name)

    def join_scales(self, quantization: Config) -> None:
        """Make one tensor of each FP8 matrix and its scales. Activations keep their own precision."""
        self.forget([name for name in self if name.endswith(".activation_scale")])
        for name in [name for name, each in self._tensors.items() if each.dtype == "F8_E4M3"]:
            codes, scales = self._stored(name), self._stored(f"{name}_scale_inv")
            tile = codes.shape if math.prod(scales.shape) == 1 else quantization.counts("weight_block_size", 2)
            needed = [-(-size // each) for size, each in zip(codes.shape, tile, strict=False)]
            if len(codes.shape) != 2 or scales.dtype not in FLOATS or math.prod(scales.shape) != math.prod(needed):
                raise ModelError(f"The scales of the tensor {name} do not fit it.")
            self._tensors[name] = Fp8(codes, scales._replace(shape=tuple(needed)), tuple(tile))

    def unstack(self, linear: Linear) -> None:
        """Give each expert its own tensors, if the files have one for them all."""
        stack, (height, width) = linear.stack, (linear.outputs, linear.inputs)
        if f"{stack}_blocks" in self:
            shape = (linear.experts, height, width // MXFP4_GROUP)
            codes = self._stored(f"{stack}_blocks", (*shape, MXFP4_GROUP // 2), "U8")
            exponents = self._stored(f"{stack}_scales", shape, "U8")
            for name, expert, rows in linear.stacked_parts():
                self._tensors[f"{name}.weight"] = Mxfp4(codes.part(expert, rows), exponents.part(expert, rows))
        elif stack in self:
            # Qwen3-VL's files have either layout, which `transformers` too tells by the shape.
            turned = linear.by_columns or self.shape(stack)[1:] == (width, height) != (height, width)
            whole = self._stored(stack, (linear.experts, *((width, height) if turned else (height, width))))
            for name, expert, rows in linear.stacked_parts():
                self._tensors[f"{name}.weight"] = whole.part(expert, rows, transposed=turned)
        if f"{stack}_bias" in self:
            whole = self._stored(f"{stack}_bias", (linear.experts, height))
            self._tensors |= {f"{name}.bias": whole.part(expert, rows) for name, expert, rows in linear.stacked_parts()}

    def _stored(self, name: str, shape: tuple[int, ...] | None = None, dtype: str | None = None) -> Stored:
        """It is removed."""
        self._expect(name, shape)
        if not isinstance(tensor := self._tensors.pop(name), Stored) or dtype not in (None, tensor.dtype):
            raise ModelError(f"The tensor {name} is {tensor.dtype}, but its architecture calls for {dtype}.")
        return tensor

    def _expect(self, name: str, shape: tuple[int, ...] | None) -> None:
        if name not in self._tensors:
            raise ModelError(f"The weights lack the tensor {name}, which its architecture calls for.")
        if shape not in (None, found := self.shape(name)):
            raise ModelError(
                f"The tensor {self.spelling(name)} has the shape {found}, but its architecture calls for {shape}."
            )

    def mxfp4(self, name: str) -> Mxfp4 | None:
        """The tensor, if it is stored so."""
        return tensor if isinstance(tensor := self._tensors[name], Mxfp4) else None

    def gguf_tensor(self, name: str) -> GgufTensor | None:
        return tensor if isinstance(tensor := self._tensors[name], GgufTensor) else None

    def block_type(self, name: str) -> str | None:
        """One of `GGUF_TYPES`, if the tensor is stored in blocks that the kernels can take."""
        tensor = self._tensors[name]
        return tensor.type if isinstance(tensor, Mxfp4 | GgufTensor) and tensor.type in GGUF_TYPES else None

    def blocks(self, name: str, start: int, stop: int) -> NDArray[np.uint8]:
        """Some rows of such a tensor."""
        tensor = self._tensors[name]
        assert isinstance(tensor, Mxfp4 | GgufTensor)
        if not GGUF_TYPES[tensor.type].is_finite(rows := tensor.blocks(start, stop)):
            raise ModelError(f"The tensor {self.spelling(name)} holds NaN or infinity.")
        return rows

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def dtype(self, name: str) -> np.dtype[Any]:
        return _dtype(self.spelling(name), self._tensors[name])

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        """Some rows, or all."""
        return _read(self.spelling(name), self._tensors[name], start, stop)

    def number(self, name: str) -> float:
        """Of a tensor that has only one, which may be infinite."""
        if not isinstance(tensor := self._tensors[name], Stored | GgufTensor) or math.prod(tensor.shape) != 1:
            raise ModelError(f"The tensor {self.spelling(name)} must be a single number.")
        self.dtype(name)
        return float(
            widen((tensor._replace(shape=(1,)) if isinstance(tensor, Stored) else tensor).read(0, None)).item()
        )

    def take(self, name: str) -> Callable[[], NDArray[np.float32]]:
        """Remove a tensor from which another is to be made, and give the way to read it."""
        return partial(_read, self.spelling(name), self._tensors.pop(name), 0, None)

    def derive(
        self, name: str, shape: tuple[int, ...], sources: Mapping[str, tuple[int, ...]], make: Callable[..., Any]
    ) -> None:
        """Replace tensors of the given shapes by one that is made from them."""
        for source in sources.items():
            self._expect(*source)
        parts = [self.take(source) for source in sources]
        self.define(name, shape, lambda: make(*(part() for part in parts)))

    def define(
        self,
        name: str,
        shape: tuple[int, ...],
        make: Callable[[], NDArray[np.float32]],
        dtype: np.dtype[Any] | None = None,
    ) -> None:
        self._tensors[name] = _Made(
            next((key for key, each in FLOATS.items() if dtype is not None and each == dtype), "F32"), shape, make
        )

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._tensors.pop(name, None)

    def verify(self, weights: Iterable[Weight], *, others: bool = False) -> None:
        """Hold the files to the tensors that the architecture uses, and unless it allows `others`, to just those."""
        expected = dict(tensor for weight in weights for tensor in weight.tensors())
        for name, shape in expected.items():
            self._expect(name, shape)
            self.dtype(name)
        for name in () if others else sorted(self._tensors.keys() - expected.keys()):
            if not name.endswith("rotary_emb.inv_freq"):  # early Llama files store this, though it follows from config
                raise ModelError(
                    f"The weights have a tensor {self.spelling(name)}, for which its architecture has no use."
                )


def _read_header(path: Path, shard: str) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy"):  # which checks that the offsets, types and shapes agree
            return {name: Stored(path, *each) for name, each in read_header(path, shard)[0].items()}
    except SafetensorError as error:
        raise ModelError(f"{shard} is damaged or incomplete: {error}.") from None


def _dtype(name: str, tensor: _Tensor) -> np.dtype[Any]:
    if tensor.dtype not in FLOATS:
        known = [*FLOATS, *(GGUF_TYPES if isinstance(tensor, GgufTensor) else ())]
        raise ModelError(f"The tensor {name} is {tensor.dtype}; Roundhouse reads {', '.join(known)}.")
    return FLOATS[tensor.dtype]


def _read(name: str, tensor: _Tensor, start: int, stop: int | None) -> NDArray[np.float32]:
    if isinstance(tensor, _Made):
        if (made := tensor.make()).shape != tensor.shape:
            raise ModelError(f"The tensors from which {name} is made have the wrong shapes.")
        return np.ascontiguousarray(made[start:stop], np.float32)
    _dtype(name, tensor)
    rows = widen(tensor.read(start, stop))
    if not np.isfinite(rows).all():
        raise ModelError(f"The tensor {name} holds NaN or infinity.")
    return rows
