"""A client of the gRPC service that Paddle Serving's `MultiLangClient` calls."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import grpc
import numpy as np

from roundhouse.core import limits
from roundhouse.core.errors import OpFailed
from roundhouse.core.formats.paddle import DTYPES, Signature
from roundhouse.core.formats.protos import messages
from roundhouse.pipeline.context import Values
from roundhouse.pipeline.remote.errors import Unreachable

_PACKAGE = "baidu.paddle_serving.multi_lang"
_MESSAGES = messages(
    _PACKAGE,
    "proto2",
    {
        "Tensor": "1 data bytes, 6 shape int32[], 7 lod int32[]",
        "Instance": "1 tensor_array Tensor[]",
        "Request": "1 insts Instance[], 2 feed_var_names string[], 3 fetch_var_names string[],"
        "4 is_python bool, 5 log_id uint64",
        "Output": "1 insts Instance[], 2 engine_name string",
        "Response": "1 outputs Output[], 3 err_code int32",
        "ConfigText": "1 client_config_str string",
    },
)


class MultiLang:
    def __init__(self, endpoint: str, seconds: float) -> None:
        options = list(limits.GRPC_OPTIONS)
        options.append(("grpc.max_reconnect_backoff_ms", 2000))  # or a server that is back goes unused for minutes
        self._channel, self._seconds = grpc.insecure_channel(endpoint, options), seconds

    def predict(self, values: Mapping[str, Any], fetch: Sequence[str], log_id: int) -> Values:
        feeds, fetches = self._types
        names = [name for name in values if not name.endswith(".lod")]
        for what, asked, known in (("input", names, feeds), ("output", fetch, fetches)):
            for name in set(asked) - known.keys():
                raise OpFailed.of("", "remote_error", f"The server has no {what} {name!r}. It has: {', '.join(known)}.")
        request = _MESSAGES.Request(feed_var_names=names, fetch_var_names=fetch, is_python=True, log_id=max(0, log_id))
        tensors = request.insts.add().tensor_array
        for name in names:
            array = np.asarray(values[name], feeds[name])
            tensors.add(data=array.tobytes(), shape=array.shape, lod=map(int, values.get(f"{name}.lod", ())))
        response = _MESSAGES.Response.FromString(self._call("Inference", request.SerializeToString()))
        if response.err_code or not response.outputs:
            raise OpFailed.of("", "remote_error", f"The server answered with the error code {response.err_code}.")
        results = {}
        for output in response.outputs:
            results[output.engine_name] = result = dict[str, Any]()
            for name, tensor in zip(fetch, output.insts[0].tensor_array, strict=True):
                result[name] = np.frombuffer(bytearray(tensor.data), fetches[name]).reshape(tuple(tensor.shape))
                if tensor.lod:
                    result[f"{name}.lod"] = np.array(tensor.lod)
        return results if len(results) > 1 else results.popitem()[1]

    @cached_property
    def _types(self) -> tuple[dict[str, str], dict[str, str]]:
        text = _MESSAGES.ConfigText.FromString(self._call("GetClientConfig", b"")).client_config_str
        config = Signature.read(text, "The server's config")
        feeds, fetches = ({each.alias: DTYPES[each.type] for each in side} for side in (config.feeds, config.fetches))
        return feeds, fetches

    def _call(self, method: str, request: bytes) -> bytes:
        try:
            return bytes(
                self._channel.unary_unary(f"/{_PACKAGE}.MultiLangGeneralModelService/{method}")(request, self._seconds)
            )
        except grpc.RpcError as error:
            hint = " A brpc server must be started with --use_multilang." * (method == "GetClientConfig")
            raise Unreachable(f"{error.code().name}.{hint}") from None
