"""What an op's code can ask of the pipeline while it runs."""

from collections.abc import Generator, Mapping
from contextvars import ContextVar
from typing import Any, Protocol

from roundhouse.core.errors import InvalidRequest

Values = dict[str, Any]


class Port(Protocol):
    """An op's line to the pipeline, whether it runs in a thread or in a process."""

    @property
    def cancelled(self) -> bool: ...

    def chunk(self, values: Values) -> None:
        """Pass a piece of a stream on, waiting while its reader is behind."""

    def timed(self, on: bool) -> None:
        """Start or stop the clock of the op's timeout."""

    def call(self, model: str, values: Mapping[str, Any]) -> Values: ...

    def open(self, model: str, values: Mapping[str, Any]) -> int:
        """Begin a call whose pieces are read one by one, and give its number."""

    def read(self, number: int) -> Values | None:
        """Its next piece, or None after the last."""

    def close(self, number: int) -> None: ...


port: ContextVar[Port] = ContextVar("port")


def call(model: str, values: Mapping[str, Any]) -> Values:
    """Ask a served model, as a `ModelOp` would, and wait for its whole answer."""
    return _line("call").call(model, values)


def stream(model: str, values: Mapping[str, Any]) -> Generator[Values, None, None]:
    """The same, piece by piece; a model that does not stream gives one. Closing it stops the model."""
    line = _line("stream")

    def pieces() -> Generator[Values, None, None]:
        number = line.open(model, values)
        try:
            while (piece := line.read(number)) is not None:
                yield piece
        finally:
            line.close(number)

    return pieces()


def _line(function: str) -> Port:
    if (line := port.get(None)) is None:
        raise InvalidRequest(
            f"{function}() works while a plain op handles a request: not in init_op, nor in an async op."
        )
    return line


def cancelled() -> bool:
    """Whether nobody waits for this call any more. A thread cannot be stopped, so long work should ask."""
    return (line := port.get(None)) is not None and line.cancelled
