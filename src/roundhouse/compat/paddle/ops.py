"""Paddle's ops, as users subclass them. `bridge.py` runs them."""

import inspect
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from roundhouse.compat.paddle.batches import concatenated
from roundhouse.compat.paddle.channel import ChannelData, ChannelDataErrcode, ChannelDataType
from roundhouse.compat.paddle.wire import pipeline_service_pb2, read_tensor, spelled
from roundhouse.core.errors import InvalidRequest


class Op:
    """What is left as None comes from the config."""

    client: Any = None  # has `predict`, if a model or an endpoint is configured
    concurrency_idx: int | None = None

    def __init__(
        self,
        name: str | None = None,
        input_ops: "Sequence[Op] | Op | None" = None,
        server_endpoints: Sequence[str] | None = None,
        fetch_list: Sequence[str] | None = None,
        client_config: str | None = None,
        client_type: str | None = None,
        concurrency: int | None = None,
        timeout: float | None = None,
        retry: int | None = None,
        batch_size: int | None = None,
        auto_batching_timeout: float | None = None,
        local_service_handler: object = None,
        jump_to_ops: "Sequence[Op] | None" = None,
    ) -> None:
        if local_service_handler is not None:
            raise InvalidRequest("Instead of a local_service_handler, set op.NAME.local_service_conf.model_config.")
        if isinstance(client_type, int):  # a script from before there was that argument, which gives them in order
            client_type, concurrency, timeout, retry = None, client_type, concurrency, timeout
        self.name, self.concurrency, self._fetch_names = name or f"{type(self).__name__}", concurrency, fetch_list
        self.given = {
            "server_endpoints": server_endpoints,
            "fetch_list": fetch_list,
            "client_config": client_config,
            "client_type": client_type,
            "concurrency": concurrency,
            "timeout": timeout,
            "retry": retry or None,
            "batch_size": batch_size,
            "auto_batching_timeout": auto_batching_timeout,
        }
        self.set_input_ops(input_ops)
        self.set_jump_to_ops(jump_to_ops)

    @cached_property
    def hooks_version(self) -> tuple[int, int]:
        """Of the interface that its hooks were written for, told by how many arguments they take."""
        before, during, after = map(_arity, (self.preprocess, self.process, self.postprocess))
        return (0, 3) if before == 1 or during == 1 or after == 2 else (0, 4) if after == 3 else (0, 7)

    def set_input_ops(self, ops: "Sequence[Op] | Op | None") -> None:
        self._input_ops = _listed(ops)

    def get_input_ops(self) -> "list[Op]":
        return self._input_ops

    def set_jump_to_ops(self, ops: "Sequence[Op] | Op | None") -> None:
        self._jump_to_ops = _listed(ops)

    def get_jump_to_ops(self) -> "list[Op]":
        return self._jump_to_ops

    def init_op(self) -> None:
        pass

    def check_jumping(self, input_data: Any) -> bool:
        return False

    def preprocess(self, input_dicts: Mapping[str, Any], data_id: int = 0, log_id: int = 0) -> Any:
        if len(input_dicts) != 1:
            raise NotImplementedError("An op with several inputs must have a preprocess of its own.")
        [values] = input_dicts.values()
        return values if self.hooks_version < (0, 4) else (values, False, None, "")

    def process(self, feed_batch: Sequence[Mapping[str, Any]], typical_logid: int = 0) -> Any:
        feed = concatenated([feed_batch] if isinstance(feed_batch, Mapping) else feed_batch)
        answer = self.client.predict(feed, self._fetch_names, self.hooks_version >= (0, 4), typical_logid)
        return answer if self.hooks_version < (0, 7) else (answer, 0, "")

    def postprocess(self, input_data: Any, fetch_data: Any, data_id: int = 0, log_id: int = 0) -> Any:
        values = fetch_data if isinstance(fetch_data, dict) else {}
        return values if self.hooks_version < (0, 4) else (values, None, "")


class RequestOp(Op):
    def __init__(self) -> None:
        super().__init__("@DAGExecutor")

    def unpack_request_package(self, request: Any) -> Any:
        if len(request.key) != len(request.value):
            raise InvalidRequest(f"The request has {len(request.key)} keys, but {len(request.value)} values.")
        values: dict[str, Any] = dict(zip(request.key, request.value, strict=True))
        for tensor in request.tensors:
            values[tensor.name] = read_tensor(tensor)
            if tensor.lod:
                values[f"{tensor.name}.lod"] = np.array(tensor.lod, np.int32)
        return values, request.logid, None, ""


class ResponseOp(Op):
    def __init__(self, input_ops: Sequence[Op] | Op) -> None:
        super().__init__("@DAGExecutor", input_ops)

    def pack_response_package(self, channeldata: ChannelData) -> Any:
        respond = pipeline_service_pb2.Response
        if channeldata.prod_error_code is not None:
            return respond(err_no=channeldata.prod_error_code, err_msg=channeldata.prod_error_info)
        if channeldata.error_code:
            return respond(err_no=channeldata.error_code, err_msg=channeldata.error_info)
        values = channeldata.parse()
        if channeldata.datatype == ChannelDataType.CHANNEL_NPDATA.value:
            return respond(key=map(str, values), value=map(spelled, values.values()))
        for key, value in values.items():
            if not isinstance(value, str):
                message = f"A response has only strings, or only arrays and lists; {key!r} is a {type(value).__name__}."
                return respond(err_no=ChannelDataErrcode.TYPE_ERROR.value, err_msg=message)
        return respond(key=map(str, values), value=values.values())


def _arity(hook: Any) -> float:
    parameters = inspect.signature(hook).parameters.values()
    return math.inf if any(each.kind is each.VAR_POSITIONAL for each in parameters) else len(parameters)


def _listed(ops: Sequence[Op] | Op | None) -> list[Op]:
    listed = list(ops) if isinstance(ops, list | tuple) else [] if ops is None else [ops]
    if not all(isinstance(each, Op) for each in listed):
        raise InvalidRequest("input_ops and jump_to_ops must be lists of ops.")
    return listed  # type: ignore[return-value]
