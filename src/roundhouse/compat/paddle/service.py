"""A graph of Paddle's ops as a `Pipeline` that also answers Paddle's messages."""

import asyncio
import itertools
import json
import sys
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError

from roundhouse import pipeline
from roundhouse.compat.paddle.bridge import Bridge, raise_product_error
from roundhouse.compat.paddle.channel import ChannelData, ChannelDataErrcode
from roundhouse.compat.paddle.ops import Op, RequestOp, ResponseOp
from roundhouse.compat.paddle.profile import Tracer, profile_line
from roundhouse.compat.paddle.settings import op_settings
from roundhouse.compat.paddle.wire import PROFILE, pipeline_service_pb2
from roundhouse.core.errors import InvalidRequest, OpFailed
from roundhouse.core.events import Event, Result, Trace
from roundhouse.core.tasks import Call
from roundhouse.pipeline.context import Values
from roundhouse.pipeline.execution.perform import failure
from roundhouse.pipeline.values import checked, copied

_CODES = {
    **dict.fromkeys(["timeout", "deadline", "stuck"], ChannelDataErrcode.TIMEOUT),
    **dict.fromkeys(
        ["remote_error", "model_error", "model_refused", "model_failed", "model_unavailable"],
        ChannelDataErrcode.CLIENT_ERROR,
    ),
    "not_implemented": ChannelDataErrcode.NOT_IMPLEMENTED,
    "type_error": ChannelDataErrcode.TYPE_ERROR,
    "invalid_request": ChannelDataErrcode.INPUT_PARAMS_ERROR,
    "worker_died": ChannelDataErrcode.CLOSED_ERROR,
    "no_service": ChannelDataErrcode.NO_SERVICE,
}


class Service(pipeline.Pipeline):
    def __init__(
        self, name: str | None, response: ResponseOp, settings: Mapping[str, Any], bridge: type[Bridge]
    ) -> None:
        if not isinstance(response, ResponseOp) or len(response.get_input_ops()) != 1:
            raise InvalidRequest("A pipeline ends with a ResponseOp that has one input op.")
        self._named, self._response, self._dag = name, response, settings["dag"]
        self.ports, self.running = settings["ports"], settings["worker_num"]
        self._numbers, self._tracer = itertools.count(), None
        theirs = [response.get_input_ops()[0]]
        for op in theirs:  # which grows
            theirs += [each for each in dict.fromkeys(op.get_input_ops()) if each not in theirs]
        readers = [op for op in theirs if isinstance(op, RequestOp)]
        if len(readers) != 1:
            raise InvalidRequest(f"A pipeline begins with one RequestOp, and this one has {len(readers)}.")
        self._reader = readers[0]
        ours: dict[Op, pipeline.Op] = {self._reader: pipeline.ReadOp(self._reader.name)}
        for op in (op for op in theirs if op is not self._reader):
            ours[op] = bridge(op, [], settings["op"].get(op.name) or op_settings(op.name, {}), settings)
        for op, each in ours.items():
            each.inputs = [ours[before] for before in op.get_input_ops()]
        for op in theirs:
            for target in op.get_jump_to_ops():
                if target not in ours:
                    raise InvalidRequest(f"{op.name} jumps to {target.name}, which the last op does not depend on.")
                if ours[op] not in ours[target].inputs:
                    ours[target].inputs.append(ours[op])  # a jump backwards is then refused as a cycle
        for each in ours.values():
            if isinstance(each, Bridge) and any(op.get_jump_to_ops() for op in theirs):
                each.allow_jumps()
        super().__init__(name or "default_service", ours[theirs[0]])

    def start(self) -> None:
        for op in (self._reader, self._response):
            op.init_op()
        if (interval := self._dag["tracer"]["interval_s"]) > 0:
            self._tracer = Tracer(interval, {op.name: op.concurrency for op in self.ops()})  # type: ignore[assignment]

    async def speak(
        self, request: Call, run: Callable[[Values, int], AsyncGenerator[Any, None]]
    ) -> AsyncGenerator[Event, None]:
        began, number, profiled, lines = time.time(), next(self._numbers), False, ""
        try:
            values, log_id = await asyncio.to_thread(self._unpack, request.arguments)
            profiled = values.pop(PROFILE, None) == "1"
            for attempts_left in reversed(range(self._dag["retry"])):
                outcome, trace = await self._attempt(run(values if not attempts_left else copied(values), log_id))
                yield trace
                lines += profile_line(trace, number, time.time()) if profiled or self._dag["use_profile"] else ""
                if not isinstance(outcome, OpFailed):
                    break
            if self._tracer:
                self._tracer.add(trace, time.time() - began, number if isinstance(outcome, OpFailed) else None)
        except OpFailed as error:
            outcome, log_id = error, 0
        if self._dag["use_profile"]:
            print(lines, end="", file=sys.stderr, flush=True)
        data = _failed(outcome) if isinstance(outcome, OpFailed) else ChannelData(dictdata=outcome)
        data.id, data.log_id = number, log_id
        yield Result(await asyncio.to_thread(self._pack, data, lines if profiled else "", "json" in request.arguments))

    async def _attempt(self, events: AsyncGenerator[Any, None]) -> tuple[Values | OpFailed, Trace]:
        seen = []
        try:
            async with aclosing(events):
                async for event in events:
                    seen.append(event)
        except OpFailed as error:
            return error, seen[-1]
        return seen[0].value, seen[-1]

    def _unpack(self, given: Mapping[str, Any]) -> tuple[Values, int]:
        message = pipeline_service_pb2.Request()
        try:
            if "json" in given:
                json_format.Parse(given["json"], message)
                message.name, message.method = given["name"], given["method"]
            else:
                message.ParseFromString(given["proto"])
        except (json_format.ParseError, DecodeError, ValueError, TypeError, RecursionError) as error:
            raise OpFailed.of(
                self._reader.name, "invalid_request", f"The request cannot be read: {error!s:.300}"
            ) from None
        if message.name and self._named and message.name != self._named:
            raise OpFailed.of(
                self._reader.name, "no_service", f"There is no service {message.name!r:.80} on this port."
            )
        try:
            result = self._reader.unpack_request_package(message)
            values, log_id, code, text = (result, 0, None, "") if isinstance(result, dict) else result
            raise_product_error(code, text)
            return checked(values), int(log_id or 0)
        except Exception as error:
            raise failure(self.ops()[0], error) from None

    def _pack(self, data: ChannelData, profile: str, as_json: bool) -> bytes:
        try:
            response = self._response.pack_response_package(data)
            response = pipeline_service_pb2.Response.FromString(response.SerializeToString())
        except Exception as error:
            response = ResponseOp([]).pack_response_package(_failed(failure(self.ops()[0], error)))
        if profile:
            response.key.append(PROFILE)
            response.value.append(profile)
        if not as_json:
            return bytes(response.SerializeToString())
        fields = json_format.MessageToDict(
            response, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        return json.dumps({key: fields[key] for key in ("err_no", "err_msg", "key", "value", "tensors")}).encode()


def _failed(error: OpFailed) -> ChannelData:
    code, number = error.details["code"], error.details["number"]
    if code == "product_error":
        product = ChannelDataErrcode.PRODUCT_ERROR.value
        return ChannelData(error_code=product, prod_error_code=number, prod_error_info=error.details["cause"])
    return ChannelData(error_code=number or _CODES.get(code, ChannelDataErrcode.UNKNOW).value, error_info=error.message)
