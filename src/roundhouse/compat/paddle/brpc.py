"""A client of a Paddle Serving server, from version 0.7 on, in brpc's protocol `baidu_std`.

A message is `PRPC`, the length of the rest, the length of its head, the head, and the body.
"""

import contextlib
import itertools
import socket
import struct
from collections.abc import Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from roundhouse.core import limits
from roundhouse.core.errors import OpFailed
from roundhouse.core.formats.paddle import DTYPES, TEXT, Signature, Variable
from roundhouse.core.formats.protos import messages
from roundhouse.pipeline.context import Values
from roundhouse.pipeline.remote.errors import Unreachable

PACKAGE = "baidu.paddle_serving.predictor.general_model"
FRAME = struct.Struct(">4sII")
HEADS = messages(
    "brpc.policy",
    "proto2",
    {
        "Asking": "1 service_name string, 2 method_name string, 3 log_id int64",
        "Answering": "1 error_code int32, 2 error_text string",
        "Head": "1 request Asking, 2 response Answering, 3 compress_type int32, 4 correlation_id int64,"
        "5 attachment_size int32",
    },
)
BODIES = messages(
    PACKAGE,
    "proto3",
    {
        "Tensor": "1 int64_data int64[], 2 float_data float[], 3 int_data int32[], 9 data bytes[], 10 elem_type int32,"
        "11 shape int32[], 12 lod int32[], 13 name string, 14 alias_name string, 15 tensor_content bytes",
        "Request": "1 tensor Tensor[], 2 fetch_var_names string[], 3 profile_server bool, 4 log_id uint64",
        "Output": "1 tensor Tensor[], 2 engine_name string",
        "Response": "1 outputs Output[], 5 err_no int32, 6 err_msg string",
    },
)
_FIELDS = ("int64_data", "float_data", "int_data")  # of the first types. The others are sent as bytes
_BUSY = (2003, 2004)  # brpc's codes for a server that is stopping, and for one that is at its limit


class Brpc:
    """Each call has a connection to itself, which is kept for a later one."""

    def __init__(self, signature: Signature, endpoint: str, seconds: float) -> None:
        host, _, port = endpoint.rpartition(":")
        self._signature, self._address, self._seconds = signature, (host.strip("[]"), int(port)), seconds
        self._idle, self._ids = SimpleQueue[socket.socket](), itertools.count(1)

    def predict(self, values: Mapping[str, Any], fetch: Sequence[str], log_id: int) -> Values:
        request = BODIES.Request(fetch_var_names=fetch, log_id=max(0, log_id))
        for feed in self._signature.feeds:  # the server takes them in this order
            if feed.alias not in values:
                takes = ", ".join(each.alias for each in self._signature.feeds)
                raise OpFailed.of("", "remote_error", f"The feed has no {feed.alias!r}. The model takes: {takes}.")
            _write(request.tensor.add(), feed, values[feed.alias], values.get(f"{feed.alias}.lod", ()))
        try:
            response = BODIES.Response.FromString(self._call(request.SerializeToString()))
            if response.err_no or not response.outputs:
                raise OpFailed.of("", "remote_error", f"The server failed, with {response.err_no}: {response.err_msg}")
            results = {each.engine_name: _read(each.tensor, fetch) for each in response.outputs}
        except (DecodeError, ValueError, IndexError) as error:
            raise OpFailed.of("", "remote_error", f"The answer is not that of Paddle Serving 0.7+: {error}") from None
        return results if len(results) > 1 else results.popitem()[1]

    def _call(self, body: bytes) -> bytes:
        asking = {"service_name": f"{PACKAGE}.GeneralModelService", "method_name": "inference", "log_id": 0}
        head = HEADS.Head(request=asking, compress_type=0, correlation_id=next(self._ids)).SerializeToString()
        message = FRAME.pack(b"PRPC", len(head) + len(body), len(head)) + head + body
        try:
            with contextlib.suppress(Empty, ConnectionError):  # the server may have closed it meanwhile
                return self._exchange(self._idle.get_nowait(), message)
            return self._exchange(socket.create_connection(self._address, min(5, self._seconds / 2)), message)
        except OSError as error:
            raise Unreachable(error.strerror or str(error)) from None

    def _exchange(self, link: socket.socket, message: bytes) -> bytes:
        with contextlib.ExitStack() as unless_whole, link.makefile("rb") as reader:
            unless_whole.enter_context(link).settimeout(self._seconds)
            link.sendall(message)
            if len(start := reader.read(FRAME.size)) < FRAME.size:
                raise ConnectionError("it closed the connection")
            mark, size, head_size = FRAME.unpack(start)
            if mark != b"PRPC" or size > 2 * limits.RESULT_BYTES:
                raise Unreachable("it does not speak brpc; for gRPC, set client_type to grpc")
            if len(rest := reader.read(size)) < size:
                raise ConnectionError("it closed the connection")
            head = HEADS.Head.FromString(rest[:head_size])
            unless_whole.pop_all()
        self._idle.put(link)
        if head.response.error_code in _BUSY:
            raise Unreachable(head.response.error_text)
        if head.response.error_code or head.compress_type:
            cause = head.response.error_text or "its answer is compressed"
            raise OpFailed.of("", "remote_error", f"The server failed, with {head.response.error_code}: {cause:.500}")
        return rest[head_size : size - head.attachment_size]


def _write(tensor: Any, feed: Variable, value: Any, lod: Sequence[int]) -> None:
    tensor.name, tensor.alias_name, tensor.elem_type, tensor.lod[:] = feed.name, feed.alias, feed.type, map(int, lod)
    if feed.type == TEXT:
        texts = np.ravel(np.array(value, object))
        tensor.shape[:], tensor.data[:] = (
            [len(texts)],
            [each.encode() if isinstance(each, str) else each for each in texts],
        )
        return
    tensor.shape[:] = (array := np.asarray(value, DTYPES[feed.type])).shape
    if feed.type < len(_FIELDS):
        getattr(tensor, _FIELDS[feed.type]).extend(array.reshape(-1).tolist())
    else:
        tensor.tensor_content = array.tobytes()


def _read(tensors: Sequence[Any], fetch: Sequence[str]) -> Values:
    """They are in the order of the fetches, and not every server gives their aliases."""
    result = {}
    for index, tensor in enumerate(tensors):
        name, kind = tensor.alias_name or fetch[index], tensor.elem_type
        if kind < len(_FIELDS):
            flat = np.array(getattr(tensor, _FIELDS[kind]), DTYPES[kind])
        else:
            flat = np.frombuffer(bytearray(tensor.tensor_content), DTYPES[kind])
        result[name] = flat.reshape(tuple(tensor.shape))
        if tensor.lod:
            result[f"{name}.lod"] = np.array(tensor.lod, np.int32)
    return result
