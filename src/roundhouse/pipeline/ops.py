"""The steps of a pipeline, as users declare them."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args, get_origin

from roundhouse.core import limits
from roundhouse.core.callers import RequestInfo
from roundhouse.core.checks import check_list, check_number, check_text, check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.engines.user_types import Kind, annotation_of, has_class
from roundhouse.pipeline.context import Values


@dataclass(slots=True)
class Item:
    """One request's share of a call to an op."""

    inputs: list[Values | None]  # None from an op that was skipped
    number: int  # counts the pipeline's requests
    label: int = 0  # a number that the client gave the request
    info: RequestInfo | None = None


class Op:
    """A step. Its inputs' results go through `preprocess`, `process` and `postprocess`, and give a dict.

    Its threads share this one object. Each process has its own.
    """

    times_all = True  # whether the timeout also covers `preprocess` and `postprocess`
    retries_errors = True  # and not only timeouts and lost workers

    def __init__(
        self,
        *inputs: "Op",
        name: str | None = None,
        concurrency: int = 1,
        worker: str = "thread",
        batch_size: int = 1,
        batch_wait: float = 0.005,
        timeout: float | None = None,
        retry: int = 1,
        queue_size: int = 256,
        when: Callable[..., object] | None = None,
        map: str | None = None,
        server_endpoints: Sequence[str] = (),
        fetch_list: Sequence[str] = (),
        api_key: str | None = None,
    ) -> None:
        self.inputs, self.name = list(inputs), type(self).__name__ if name is None else name
        self.concurrency, self.worker, self.queue_size = concurrency, worker, queue_size
        self.batch_size, self.batch_wait, self.timeout, self.retry = batch_size, batch_wait, timeout, retry
        self.when, self.map = when, map
        self.server_endpoints, self.fetch_list, self.api_key = server_endpoints, fetch_list, api_key
        self.check()

    def init_op(self) -> None:
        """Runs once in each process, before the pipeline serves."""

    def preprocess(self, *inputs: Any) -> Any:
        """Takes one argument for each input. By default their dicts are merged."""
        merged: Values = {}
        for values in filter(None, inputs):
            if shared := merged.keys() & values.keys():
                raise TypeError(f"Two inputs have the key {shared.pop()!r}. Say in preprocess how to combine them.")
            merged |= values
        return merged

    def process(self, data: Any) -> Any:
        """Takes what `preprocess` gave; with a `batch_size`, a list of those, for which it returns a list.

        It may be async, and without a `batch_size` it may be a generator. By default it asks `server_endpoints`.
        """
        if self.server_endpoints:
            return [self.remote.predict(each) for each in data] if self.batch_size > 1 else self.remote.predict(data)
        if not (self._has_own("preprocess") or self._has_own("postprocess")):
            raise NotImplementedError(f"{type(self).__name__} has no process method, and no server_endpoints.")
        return data

    def postprocess(self, result: Any, *inputs: Any) -> Any:
        """Takes one request's result, or each piece of its stream; and its inputs, if it has arguments for them."""
        return result

    # The rest is what the runtime calls, and what a layer with other hooks overrides.

    def begin(self, item: Item) -> Any:
        if self.kinds and not self._has_own("preprocess"):
            return self._typed(item)[0]
        return self.preprocess(*self._typed(item))

    def work(self, items: Sequence[Item], data: list[Any]) -> Any:
        return self.process(data if self.batch_size > 1 else data[0])

    def end(self, item: Item, result: Any) -> Any:
        return self.postprocess(result, *item.inputs) if self._wants_inputs else self.postprocess(result)

    @property
    def is_async(self) -> bool:
        return _is_async(self.process)

    @property
    def models(self) -> Mapping[str, str | None]:
        """The names that it calls, each with the source to use if the server lacks it."""
        return {}

    @cached_property
    def remote(self) -> Any:
        from roundhouse.pipeline.remote.client import Remote

        return Remote(self.server_endpoints, self.fetch_list, self.timeout, self.api_key)

    @cached_property
    def kinds(self) -> Mapping[int, Kind]:
        """By an input's place: the Pydantic model, dataclass or `TypedDict` that its argument is annotated with."""
        function, takes_lists = self._receiver()
        parameters = inspect.signature(function).parameters.values() if function else ()
        kinds = {}
        for index, each in zip(range(len(self.inputs)), parameters, strict=False):
            annotation = annotation_of(function, each)
            if takes_lists:
                annotation = get_args(annotation)[0] if get_origin(annotation) and get_args(annotation) else Any
            if (has_class(annotation) or hasattr(annotation, "__required_keys__")) and (kind := Kind.of(annotation)):
                kinds[index] = kind
        return kinds

    def _receiver(self) -> tuple[Any, bool]:
        """The function that has an argument for each input, if one does, and whether those are lists."""
        if self._has_own("preprocess"):
            return self.preprocess, False
        return self.process if len(self.inputs) == 1 else None, self.batch_size > 1

    def _has_own(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Op, hook)

    def _typed(self, item: Item) -> list[Any]:
        """What a client got wrong is refused. What another op got wrong is the pipeline's fault."""
        inputs = list[Any](item.inputs)
        for index, kind in self.kinds.items():
            try:
                if (given := inputs[index]) is not None:
                    inputs[index] = given | made if isinstance(made := kind.read(given), dict) else made
            except InvalidRequest as error:
                if isinstance(self.inputs[index], ReadOp):
                    raise
                raise TypeError(f"Its input from {self.inputs[index].name} does not fit. {error}") from None
        return inputs

    @cached_property
    def _wants_inputs(self) -> bool:
        return len(inspect.signature(self.postprocess).parameters) > 1

    def check(self) -> None:
        try:
            check_text("name", self.name)
            if not 0 < len(self.name) <= limits.NAME_LENGTH or not self.name.isprintable():
                raise InvalidRequest(f"name must have 1 to {limits.NAME_LENGTH} printable characters.")
            for each in self.inputs:
                if not isinstance(each, Op):
                    raise InvalidRequest(f"Its inputs must be ops, and {each!r:.80} is not one.")
            if self.worker not in ("thread", "process"):
                raise InvalidRequest(f"worker must be 'thread' or 'process', not {self.worker!r:.80}.")
            most = limits.WORKERS if self.worker == "process" else limits.OPEN_REQUESTS
            check_whole("concurrency", self.concurrency, 1, most, required=True)
            check_whole("batch_size", self.batch_size, 1, limits.ITEMS, required=True)
            check_number("batch_wait", self.batch_wait, 0, 60, required=True)
            check_number("timeout", self.timeout, 0.001, limits.SECONDS)
            check_whole("retry", self.retry, 1, 100, required=True)
            check_whole("queue_size", self.queue_size, 1, limits.OPEN_ITEMS, required=True)
            check_text("map", self.map or "")
            if self.when is not None and (not callable(self.when) or _is_async(self.when)):
                raise InvalidRequest("when must be a plain function of the op's inputs.")
            for field in ("server_endpoints", "fetch_list"):
                check_list(field, getattr(self, field), 0, 1000)
                for each in getattr(self, field):
                    check_text(field, each)
            if self.server_endpoints:
                from roundhouse.pipeline.remote.client import check_endpoints

                check_endpoints(self.server_endpoints, self.fetch_list)
        except InvalidRequest as error:
            raise InvalidRequest(f"The op {self.name!r:.80}: {error}") from None


class ReadOp(Op):
    """Where a request enters."""

    def __init__(self, name: str = "read") -> None:
        super().__init__(name=name)


class ModelOp(Op):
    """Asks a served model, an adapter or another pipeline. `arguments` are added to every call.

    If the server has no such name, it gives the name to `source`. Without one, the pipeline is refused.
    """

    def __init__(
        self,
        model: str,
        *inputs: Op,
        source: str | os.PathLike[str] | None = None,
        arguments: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        check_text("A ModelOp's first argument, the model's name,", model)
        for key in options.keys() & {"worker", "batch_size", "batch_wait", "server_endpoints"}:
            raise InvalidRequest(
                f"The op {model!r:.80}: a model has its own workers and batches, so there is no {key}."
            )
        options = {"name": model, "concurrency": 64, **options}
        super().__init__(*inputs, **options)
        self.model, self.source, self.arguments = model, os.fspath(source) if source else None, dict(arguments or {})

    @property
    def is_async(self) -> bool:
        return True

    @property
    def models(self) -> Mapping[str, str | None]:
        return {self.model: anchored(self.source)}


class FunctionOp(Op):
    def __init__(self, function: Callable[..., Any], *inputs: Op, **options: Any) -> None:
        if options.get("server_endpoints"):
            raise InvalidRequest("For server_endpoints, write Op(input, name=..., server_endpoints=[...]).")
        options.setdefault("name", getattr(function, "__name__", None))
        super().__init__(*inputs, **options)
        self.function = function
        if self.batch_size > 1 and (inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)):
            raise InvalidRequest(f"The op {self.name!r}: a generator answers one request, so it has no batch_size.")
        try:
            inspect.signature(function).bind(*inputs)
        except TypeError:
            raise InvalidRequest(
                f"The op {self.name!r} must take an argument for each of its {len(inputs)} inputs."
            ) from None

    def __call__(self, *arguments: Any) -> Any:
        """The function itself, for its own tests."""
        return self.function(*arguments)

    def begin(self, item: Item) -> Any:
        return self._typed(item) if self.kinds else item.inputs

    def _receiver(self) -> tuple[Any, bool]:
        return self.function, self.batch_size > 1

    def work(self, items: Sequence[Item], data: list[Any]) -> Any:
        return self.function(*(map(list, zip(*data, strict=True)) if self.batch_size > 1 else data[0]))

    def end(self, item: Item, result: Any) -> Any:
        return result

    @property
    def is_async(self) -> bool:
        return _is_async(self.function)


def op(*inputs: Op, **options: Any) -> Callable[[Callable[..., Any]], FunctionOp]:
    """Make an `Op` of a plain, async or generator function, which takes one argument for each input.

    With a `batch_size`, each argument is a list, and it returns a list.
    """
    if not inputs or not all(isinstance(each, Op) for each in inputs):
        raise InvalidRequest("Write @op(INPUT, ...), where each input is a ReadOp() or another op.")
    return lambda function: FunctionOp(function, *inputs, **options)


def anchored(source: str | os.PathLike[str] | None) -> str | None:
    return (os.path.abspath(source) if os.path.exists(source) else os.fspath(source)) if source else None


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
