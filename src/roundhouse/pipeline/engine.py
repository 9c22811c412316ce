"""The `pipeline` engine: calls with named values, and chats."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from roundhouse.core import environments
from roundhouse.core.engine import Events, Host
from roundhouse.core.errors import InvalidRequest, ModelError, OpFailed, WrongTask
from roundhouse.core.events import Accepted, Delta, Finish, Footprint, ModelInfo, Result, Trace, Usage
from roundhouse.core.requests import Generate, Inspect, Request, Sampling
from roundhouse.core.spec import ModelSpec
from roundhouse.core.tasks import Call
from roundhouse.engines.options import WORKER_BYTES, declared_memory
from roundhouse.engines.user_values import from_wire, to_wire
from roundhouse.generation.outputs.detokenizer import Detokenizer
from roundhouse.generation.stops import compile_stops
from roundhouse.pipeline.context import Values
from roundhouse.pipeline.execution.executor import Executor
from roundhouse.pipeline.execution.model_calls import ModelCalls
from roundhouse.pipeline.loading import Code, choose, load
from roundhouse.weights.json_config import read_options

_FOR_EVERY_MODEL = {"max_tokens", *(each.name for each in fields(Sampling))}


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
        beside = Path(self._code.origin).parent
        packages = environments.of_version(Path(self._code.folder), self._host.cache, self._host.report, beside)
        self._code = replace(self._code, packages=str(packages) if packages else None)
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
        models = ModelCalls(self._host, self._executor.pipeline.last, request.defaults)
        run = partial(self._executor.run, models=models, bulk=request.bulk, seconds=request.max_time)
        if request.dialect:
            return self._executor.pipeline.speak(request, run)
        return self._call(run(from_wire({**request.arguments, **request.fixed})), models)

    async def _inspect(self) -> Events:
        yield Result({op.name: op_queue.status() for op, op_queue in self._executor.op_queues.items()})

    async def _call(self, events: AsyncGenerator[Any, None], models: ModelCalls) -> Events:
        async with aclosing(events):
            async for event in events:
                yield event if isinstance(event, Trace) else type(event)(self._to_wire(event.value))
        if usage := models.usage:
            yield usage

    def _to_wire(self, values: Values) -> Any:
        try:
            return to_wire(values)
        except TypeError as error:
            raise OpFailed.of(self._executor.pipeline.last.name, "type_error", str(error)) from None

    async def _chat(self, request: Generate) -> Events:
        """The request's stops cut the last op's text. Unless a model wrote some, each piece counts as a token."""
        values, settings = _chat_values(request)
        last, stops = self._executor.pipeline.last, request.stops
        defaults = {name: value for name, value in settings.items() if name in _FOR_EVERY_MODEL}
        defaults |= {"stop": list(stops.strings), "encounters": list(stops.encounters)}
        models, not_extra = (
            ModelCalls(self._host, last, defaults, settings),
            {"text", "finish_reason", *values, *settings},
        )
        detokenizer, pieces, extra = Detokenizer(compile_stops(stops, {})[0], ()), 0, Values()
        finish = None
        run = self._executor.run(values | settings, models=models, bulk=request.bulk, seconds=stops.max_time)
        try:
            async with aclosing(run) as events:
                async for event in events:
                    if isinstance(event, Trace):
                        yield event
                        continue
                    _gather(extra, {key: each for key, each in event.value.items() if key not in not_extra})
                    if isinstance(text := event.value.get("text"), str):
                        if pieces == request.max_tokens and not models.generated:
                            finish = Finish(0, "length")
                            break
                        if event.value.get("finish_reason") == "length" and not models.finish:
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
        yield replace(finish or models.finish or Finish(0, "end"), extra=self._to_wire(extra) or None)
        usage = models.usage or Usage(0, 0, 0, 0)
        yield usage if models.generated else replace(usage, completion_tokens=pieces)


def _gather(extra: Values, more: Values) -> None:
    """Lists grow from piece to piece. Of anything else, the last counts."""
    for key, value in more.items():
        if isinstance(value, list) and isinstance(extra.get(key), list):
            extra[key] += value
        else:
            extra[key] = value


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
