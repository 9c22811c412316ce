"""The `onnx` engine: named tensors in, named tensors out."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from roundhouse.core.engine import Events, Host
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.events import ModelInfo, Result
from roundhouse.core.requests import Request
from roundhouse.core.spec import ModelSpec
from roundhouse.core.tasks import Call
from roundhouse.engines.onnx.session import Session
from roundhouse.engines.user_values import from_wire, to_wire
from roundhouse.engines.worker_thread import WorkerThread
from roundhouse.weights.json_config import read_options

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}


class OnnxEngine:
    info: ModelInfo

    def __init__(self, spec: ModelSpec, host: Host) -> None:
        read_options(spec)
        self._plan, self._thread = Session(spec, host), WorkerThread(host.working)
        self.footprint = self._plan.footprint

    def load(self) -> Self:
        self._session = self._plan.open()
        self.info = self._plan.info("call")
        return self

    async def run(self, request: Request) -> Events:
        import onnxruntime

        assert isinstance(request, Call)
        options = onnxruntime.RunOptions()
        options.log_severity_level = 4
        try:
            yield Result(
                await self._thread.run(
                    lambda: self._predict(from_wire({**request.arguments, **request.fixed}), options)
                )
            )
        finally:
            options.terminate = True

    def _predict(self, given: Mapping[str, Any], options: Any) -> Any:
        inputs = {each.name: each for each in self._session.get_inputs()}
        if wrong := sorted(inputs.keys() ^ given.keys(), key=str):
            wanted = ", ".join(f"{name} ({each.type[7:-1]}, {each.shape})" for name, each in inputs.items())
            problem = "is missing" if wrong[0] in inputs else "is not an input"
            raise InvalidRequest(f"{wrong[0]!s:.80} {problem}. The model takes: {wanted}.", str(wrong[0])[:80])
        feed = {name: _tensor(name, given[name], each.type[7:-1]) for name, each in inputs.items()}
        try:
            results = self._session.run(None, feed, options)
            return to_wire({each.name: value for each, value in zip(self._session.get_outputs(), results, strict=True)})
        except Exception as error:  # wrong shapes and indices are the usual cause, and its errors have no common class
            raise InvalidRequest(f"The model refused these inputs: {' '.join(str(error).split()):.400}") from None


def _tensor(name: str, value: object, element: str) -> Any:
    """Nothing is rounded, wrapped or parsed on the way."""
    try:
        given, dtype = np.asarray(value), np.dtype(_DTYPES.get(element, element))
        if given.size == 0 or (given.dtype.kind in "UO" if element == "string" else given.dtype.kind in "biuf"):
            with np.errstate(all="ignore"):
                tensor = given.astype(dtype)
            if dtype.kind in "fO" or np.array_equal(tensor, given):
                return tensor
    except (ValueError, TypeError):
        pass
    raise InvalidRequest(f"{name} must be a rectangular array of {element} values.", name)
