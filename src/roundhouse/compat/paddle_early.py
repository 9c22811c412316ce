"""Paddle Serving's first pipelines: times are in seconds, and hooks take and give one value."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from roundhouse.compat import paddle
from roundhouse.compat.paddle import PipelineClient, ResponseOp
from roundhouse.compat.paddle.bridge import Bridge
from roundhouse.core.errors import InvalidRequest, OpFailed
from roundhouse.pipeline.ops import Item

__all__ = [
    "ChannelData",
    "ChannelDataEcode",
    "Op",
    "PipelineClient",
    "PipelineServer",
    "PyServer",
    "ReadOp",
    "ResponseOp",
]


class ChannelDataEcode(Enum):
    OK = 0
    TIMEOUT = 1
    NOT_IMPLEMENTED = 2
    TYPE_ERROR = 3
    RPC_PACKAGE_ERROR = 4
    CLIENT_ERROR = 5
    CLOSED_ERROR = 6
    UNKNOW = 7


class ChannelData(paddle.ChannelData):
    """A hook may return one with an `ecode`, which fails the request."""

    def __init__(
        self,
        datatype: int | None = None,
        npdata: Any = None,
        dictdata: Any = None,
        data_id: int | None = None,
        ecode: int | None = None,
        error_info: str | None = None,
    ) -> None:
        super().__init__(datatype, npdata, dictdata, data_id, None, getattr(ecode, "value", ecode), error_info)


class Op(paddle.Op):
    def __init__(
        self,
        name: str | None = None,
        input_ops: Sequence[paddle.Op] | paddle.Op | None = None,
        server_endpoints: Sequence[str] | None = None,
        fetch_list: Sequence[str] | None = None,
        client_config: str | None = None,
        concurrency: int | None = None,
        timeout: float | None = None,
        retry: int | None = None,
    ) -> None:
        super().__init__(
            name, input_ops, server_endpoints, fetch_list, client_config, None, concurrency, timeout, retry
        )

    def preprocess(self, channeldata: Any) -> Any:  # type: ignore[override]
        """Takes a `ChannelData`; with several inputs, a dict of them by name."""
        if isinstance(channeldata, dict):
            raise NotImplementedError("An op with several inputs must have a preprocess of its own.")
        return channeldata.parse()

    def process(self, data: Any) -> Any:  # type: ignore[override]
        return self.client.predict(feed=data, fetch=self._fetch_names, batch=False)

    def postprocess(self, output_data: Any) -> Any:  # type: ignore[override]
        return output_data


class ReadOp(paddle.RequestOp):
    def __init__(self, concurrency: int = 1) -> None:
        super().__init__()
        self.name = "#G"


class _Bridge(Bridge):
    unit = 1.0
    theirs: Op

    def begin(self, item: Item) -> Any:
        inputs = {
            name: ChannelData(dictdata=values, data_id=item.number)
            for name, values in self._inputs(item.inputs).items()
        }
        return _values(self.theirs.preprocess(inputs if len(self.inputs) > 1 else inputs.popitem()[1]))

    def work(self, items: Sequence[Item], data: list[Any]) -> Any:
        results = [_values(self.theirs.process(each)) if self.theirs.client else each for each in data]
        return results if self.batch_size > 1 else results[0]

    def end(self, item: Item, result: Any) -> Any:
        return _values(self.theirs.postprocess(result))


def _values(result: Any) -> Any:
    if not isinstance(result, paddle.ChannelData):
        return result
    if result.ecode:
        known = {each.value: paddle.ChannelDataErrcode[each.name].value for each in ChannelDataEcode}
        raise OpFailed.of("", "op_error", result.error_info, known.get(result.ecode, result.ecode))
    return result.parse()


class PipelineServer(paddle.PipelineServer):
    """Its last op is the one that no other takes as an input."""

    bridge = _Bridge

    def __init__(self, name: str | None = None, *, retry: int | None = None, profile: bool | None = None) -> None:
        super().__init__(name)
        self._ops, self._given = list[paddle.Op](), {"retry": retry, "profile": profile}

    def add_op(self, op: paddle.Op) -> None:
        self._ops.append(op)

    def add_ops(self, ops: Sequence[paddle.Op]) -> None:
        self._ops += ops

    def prepare_server(
        self, yml_file: str | None = None, yml_dict: Mapping[str, Any] | None = None, **settings: Any
    ) -> None:
        """The settings may also be arguments: `prepare_server(port=8080, worker_num=2)`."""
        if not self._response:
            last = [op for op in self._ops if not any(op in other.get_input_ops() for other in self._ops)]
            if len(last) != 1:
                raise InvalidRequest(f"One op must be the last, but no op follows {len(last)} of them.")
            self.set_response_op(ResponseOp(last))
        given = {key: value for key, value in self._given.items() if value is not None}
        super().prepare_server(yml_file, {**given, **settings} if settings else yml_dict)


PyServer = PipelineServer
