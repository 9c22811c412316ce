"""The messages of `PipelineService`, and their tensors. Nothing is evaluated or unpickled."""

import io
import math
import sys
from typing import Any

import numpy as np

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.protos import messages

PACKAGE = "baidu.paddle_serving.pipeline_serving"
PROFILE = "pipeline.profile"
pipeline_service_pb2 = messages(
    PACKAGE,
    "proto3",
    {
        "Tensor": "1 int64_data int64[], 2 float_data float[], 3 int_data int32[], 4 float64_data double[],"
        "5 uint32_data uint32[], 6 bool_data bool[], 7 complex64_data float[], 8 complex128_data double[],"
        "9 str_data string[], 10 byte_data bytes, 20 elem_type int32, 21 shape int32[], 22 lod int32[], 23 name string",
        "Request": "1 key string[], 2 value string[], 3 tensors Tensor[], 4 name string, 5 method string,"
        "6 logid int64, 7 clientip string",
        "Response": "1 err_no int32, 2 err_msg string, 3 key string[], 4 value string[], 5 tensors Tensor[]",
    },
)
_NUMBERS = [  # by elem_type: NumPy's type, and the field. bfloat16 is given as its bits.
    *(("int64", "int64"), ("float32", "float"), ("int32", "int"), ("float64", "float64"), ("int16", "int")),
    *(("float16", "float"), ("uint16", "uint32"), ("uint8", "uint32"), ("int8", "int"), ("bool", "bool")),
    *(("complex64", "complex64"), ("complex128", "complex128")),
]
_STRING, _NPY = 12, 13


def read_tensor(tensor: Any) -> Any:
    if tensor.elem_type == _STRING:
        return "".join(tensor.str_data)
    try:
        if tensor.elem_type == _NPY:
            return _read_npy(tensor.byte_data)
        if not 0 <= tensor.elem_type < len(_NUMBERS):
            raise ValueError(f"there is no elem_type {tensor.elem_type}")
        dtype, field = _NUMBERS[tensor.elem_type]
        data = list(getattr(tensor, f"{field}_data"))
        flat = np.array(data, np.finfo(dtype).dtype).view(dtype) if "complex" in dtype else np.array(data, dtype)
        return flat.reshape(tuple(tensor.shape) or -1)
    except Exception as error:  # NumPy's reader of headers raises all kinds
        raise InvalidRequest(f"The tensor {tensor.name!r:.80} cannot be read: {error!s:.200}.") from None


def _read_npy(data: bytes) -> Any:
    """The header is checked first: NumPy would set aside whatever memory it claims."""
    file, formats = io.BytesIO(data), np.lib.format
    shape, _, dtype = (
        formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    )(file)
    if (
        dtype.kind not in "biufcU"
        or not dtype.itemsize
        or math.prod(shape) * dtype.itemsize > min(len(data), limits.RESULT_BYTES)
    ):
        raise ValueError("it holds objects, or fewer bytes than its shape needs")
    return np.load(io.BytesIO(data), allow_pickle=False)


def write_tensor(tensor: Any, value: Any, as_bytes: bool) -> None:
    if isinstance(value, str):
        tensor.elem_type, tensor.str_data[:] = _STRING, [value]
        return
    array = np.asarray(value)
    tensor.shape[:] = array.shape
    kinds = [dtype for dtype, _ in _NUMBERS[:10]]
    if as_bytes or array.dtype.name not in kinds:
        np.save(file := io.BytesIO(), array, allow_pickle=False)
        tensor.elem_type, tensor.byte_data = _NPY, file.getvalue()
    else:
        tensor.elem_type = kinds.index(array.dtype.name)
        getattr(tensor, f"{_NUMBERS[tensor.elem_type][1]}_data").extend(array.reshape(-1).tolist())


def spelled(value: Any) -> str:
    """As Python writes it, with no part left out: Paddle's clients parse that."""
    with np.printoptions(threshold=sys.maxsize):
        return repr(value)
