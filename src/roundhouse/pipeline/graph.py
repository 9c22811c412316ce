"""A pipeline: the ops that its last op depends on, checked and put in order."""

import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any

from roundhouse.core import limits
from roundhouse.core.checks import check_number, check_text
from roundhouse.core.errors import InvalidRequest, WrongTask
from roundhouse.core.events import Event
from roundhouse.core.tasks import Call
from roundhouse.engines.user_types import merged_schema
from roundhouse.pipeline.context import Values
from roundhouse.pipeline.ops import ModelOp, Op, ReadOp, anchored

declared: list["Pipeline"] | None = None  # while a file is being loaded: the pipelines that it has made


class Pipeline:
    """`timeout` is the most seconds that a request may take in all.

    `files` are the files and folders beside the script that its code reads. They become part of its version, and so
    reach the nodes of a cluster. The server does not run the script, so they must be written out as plain strings.

    `models` are the names that its code asks with `call` or `stream`, each with a `ModelOp`'s `source`, or None.
    """

    ports: dict[str, int] = {}  # noqa: RUF012 (listeners of its own, by protocol; a subclass replaces it)
    running = limits.OPEN_ITEMS  # requests at once

    def __init__(
        self,
        name: str,
        last: Op,
        *,
        timeout: float = limits.QUEUE_SECONDS,
        files: Sequence[str] = (),
        models: Mapping[str, str | os.PathLike[str] | None] = {},
    ) -> None:
        check_text("A pipeline's name", name)
        check_number("A pipeline's timeout", timeout, 0.001, limits.SECONDS, required=True)
        if not isinstance(files, list | tuple) or not all(isinstance(each, str) for each in files):
            raise InvalidRequest('Write a pipeline\'s files as a list of plain strings: files=["notes"].')
        if not isinstance(models, Mapping) or not all(isinstance(each, str) for each in models):
            raise InvalidRequest('Write a pipeline\'s models as a dict of names and sources: models={"writer": None}.')
        self._models = {model: anchored(source) for model, source in models.items()}
        if not isinstance(last, Op):
            raise InvalidRequest(f"Write Pipeline({name!r}, LAST_OP); {last!r:.80} is not an op.")
        self.name, self.last, self.timeout = name, last, timeout
        self.ops()
        if declared is not None:
            declared.append(self)

    def ops(self) -> list[Op]:
        """Each after its inputs."""
        order: dict[str, Op] = {}
        path: list[Op] = []

        def visit(op: Op) -> None:
            if any(each is op for each in path):
                circle = path[[each is op for each in path].index(True) :]
                raise InvalidRequest(f"The ops form a cycle: {' -> '.join(each.name for each in [op, *circle[::-1]])}.")
            if not hasattr(op, "inputs"):
                raise InvalidRequest(f"{type(op).__name__}.__init__ must call super().__init__ with the op's inputs.")
            if order.get(op.name) is op:
                return
            if len(order) + len(path) >= limits.OPS:
                raise InvalidRequest(f"A pipeline may have {limits.OPS} ops.")
            op.check()
            if not op.inputs and not isinstance(op, ReadOp):
                raise InvalidRequest(f"The op {op.name!r} has no input. Give it a ReadOp() or another op.")
            path.append(op)
            for each in op.inputs:
                visit(each)
            path.pop()
            if order.setdefault(op.name, op) is not op:
                raise InvalidRequest(f"Two ops are named {op.name!r}. Give one another name=.")

        visit(self.last)
        return list(order.values())

    def describe(self) -> dict[str, Any]:
        ops, models = self.ops(), dict(self._models)
        for name, source in (each for op in ops for each in op.models.items()):
            models[name] = models.get(name) or source
        kinds = [kind for op in ops for each, kind in op.kinds.items() if isinstance(op.inputs[each], ReadOp)]
        graph = {"name": self.name, "ops": list(map(_described, ops)), "models": models, "ports": self.ports}
        return graph | {"input": merged_schema(kinds)}

    def start(self) -> None:
        """Called in the worker that is about to serve it."""

    def speak(
        self, request: Call, run: Callable[[Values, int], AsyncGenerator[Any, None]]
    ) -> AsyncGenerator[Event, None]:
        """Answer in another tool's `dialect`, with `run(values, label)`: see `Executor.run`."""
        raise WrongTask(f"This pipeline does not speak {request.dialect}.")


def _described(op: Op) -> dict[str, Any]:
    kind = "read" if isinstance(op, ReadOp) else "model" if isinstance(op, ModelOp) else op.worker
    settings = {key: getattr(op, key) for key in ("concurrency", "batch_size", "timeout", "retry", "queue_size", "map")}
    return {
        "name": op.name,
        "inputs": [each.name for each in op.inputs],
        "kind": "async" if kind == "thread" and op.is_async else kind,
        "models": list(op.models),
        "conditional": op.when is not None,
        "remote": bool(op.server_endpoints),
        **settings,
    }
