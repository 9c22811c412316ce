"""The `pipeline` engine: calls with named values, and chats."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

from roundhouse.core.engine import Events, Host
from roundhouse.core.errors import InvalidRequest, ModelError, OpFailed, WrongTask
from roundhouse.core.events import Accepted, Delta, Finish, Footprint, ModelInfo, Piece, Result, Trace, Usage
from roundhouse.core.requests import Generate, Inspect, Request
from roundhouse.core.spec import ModelSpec
from roundhouse.core.tasks import Call
from roundhouse.engines.options import WORKER_BYTES, declared_memory
from roundhouse.engines.user_values import from_wire, to_wire
from roundhouse.generation.outputs.detokenizer import Detokenizer
from roundhouse.generation.stops import compile_stops
from roundhouse.pipeline.context import Values
from roundhouse.pipeline.execution.executor import Executor
from roundhouse.pipeline.loading import Code, choose, load
from roundhouse.pipeline.ops import ModelOp
from roundhouse.weights.json_config import read_options


class PipelineEngine:
    info: ModelInfo

    def __init__(self, spec: ModelSpec, host: Host) -> None:
        if not spec.origin:
            raise ModelError("The pipeline engine needs a Python file.")
        self._host, self._options = host, read_options(spec, "pipeline", "memory", "listen")
        folder = host.folder(spec.files)
        self._code = Code(str(folder / spec.origin), str(folder))  # on a node, the origin is only the file's name
        self.footprint = declared_memory(self._options, host, Footprint({"ram": WORKER_BYTES}))

    def load(self) -> Self:
        pipeline = choose(load(self._code), self._options.get("pipeline"))
        self._executor = Executor(pipeline, self._code, self._host)
        self._executor.start()
        details = pipeline.describe()
        for model, source in details["models"].items():  # the server knows where the originals are
            if source and Path(source).is_relative_to(self._code.folder):
                details["models"][model] = f"./{Path(source).relative_to(self._code.folder).as_posix()}"
        if not self._options.flag("listen", True):
            details["ports"] = {}
        backend, tasks = f"{len(self._executor.op_queues)} ops", ("call", "generate", "inspect")
        self.info = ModelInfo("pipeline", "cpu", backend, 0, True, "its code chooses", {}, tasks, details)
        return self

    def run(self, request: Request) -> Events:
        if isinstance(request, Inspect):
            return self._inspect()
        if isinstance(request, Generate):
            return self._chat(request)
        assert isinstance(request, Call)
        run = partial(self._executor.run, bulk=request.bulk, seconds=request.max_time)
        if request.dialect:
            return self._executor.pipeline.speak(request, run)
        return self._call(run(from_wire({**request.arguments, **request.fixed})))

    async def _inspect(self) -> Events:
        yield Result({op.name: op_queue.status() for op, op_queue in self._executor.op_queues.items()})

    async def _call(self, events: AsyncGenerator[Any, None]) -> Events:
        async with aclosing(events):
            async for event in events:
                if isinstance(event, Piece | Result):
                    try:
                        yield type(event)(to_wire(event.value))
                    except TypeError as error:
                        raise OpFailed.of(self._executor.pipeline.last.name, "type_error", str(error)) from None
                elif isinstance(event, Trace):
                    yield event

    async def _chat(self, request: Generate) -> Events:
        """The request's stops cut the last op's text. Unless that op is a model, each piece counts as a token."""
        values, settings = _chat_values(request)
        last, stops = self._executor.pipeline.last, request.stops
        is_model = isinstance(last, ModelOp) and not last.map
        detokenizer, pieces = Detokenizer(compile_stops(stops, {})[0], ()), 0
        finish, usage = Finish(0, "end"), None
        run = self._executor.run(values | settings, bulk=request.bulk, seconds=stops.max_time, settings=settings)
        try:
            async with aclosing(run) as events:
                async for event in events:
                    if isinstance(event, Trace):
                        yield event
                    elif isinstance(event, Finish | Usage):
                        finish, usage = (event, usage) if isinstance(event, Finish) else (finish, event)
                    elif isinstance(text := event.value.get("text"), str):
                        if pieces == request.max_tokens and not is_model:
                            finish = Finish(0, "length")
                            break
                        if event.value.get("finish_reason") == "length" and not is_model:
                            finish = Finish(0, "length")  # of an earlier model, whose answer the last op passes on
                        if (pieces := pieces + 1) == 1:
                            yield Accepted()  # only now, so that an earlier op's failure is the answer's status
                        if stop := detokenizer.push(0, text.encode(errors="replace")):
                            finish = Finish(0, "stop", stop.stop)
                            break
                        if text := detokenizer.take()[0]:
                            yield Delta(0, text)
                    elif isinstance(event, Result):
                        raise WrongTask(
                            f"The last op, {last.name}, gave no 'text', so this pipeline cannot chat.", "model"
                        )
        except OpFailed as error:
            if stops.max_time is None or error.details["code"] != "deadline":
                raise
            finish = Finish(0, "deadline")
        if not pieces:
            yield Accepted()
        if text := detokenizer.take(final=True)[0]:
            yield Delta(0, text)
        yield finish
        yield usage or Usage(0, pieces, 0, 0)


def _chat_values(request: Generate) -> tuple[Values, Values]:
    """What the request asks, and the settings that it gives."""
    stops = request.stops
    unknown = {"n": request.choices > 1, "logprobs": request.top_logprobs is not None, "echo": request.echo}
    unknown |= {"stop_token_ids": bool(stops.token_ids), "stop_token_sequences": bool(stops.sequences)}
    unknown |= {"tools": bool(request.tools.offered), "continue_final_message": request.continue_final}
    unknown |= {"suffix": request.suffix is not None, "context": bool(request.earlier_tokens)}
    unknown |= {request.shape.field: True} if request.shape else {}
    unknown["prompt"] = not all(isinstance(each, str) for each in request.prompts)
    for name in filter(unknown.get, unknown):
        raise InvalidRequest(
            f"A pipeline gives one answer and has no tokens of its own, so it cannot take this {name}.", name
        )
    settings = asdict(request.sampling) | {
        "max_tokens": request.max_tokens,
        "ignore_eos": stops.ignore_eos or None,
        "chat_template_kwargs": request.template_options,
        "truncate_prompt_tokens": request.truncate_prompt_tokens,
        "thinking_budget": request.thinking_budget,
    }
    settings = {name: value for name, value in settings.items() if value not in (None, {})}
    if request.messages is None:
        return {"input": request.prompts[0]}, settings
    text = next((each.text for each in reversed(request.messages) if each.role == "user"), "")
    return {"messages": [each.as_dict() for each in request.messages], "input": text}, settings
