"""An op in a process of its own: both ends of it."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from roundhouse.core.callers import RequestInfo
from roundhouse.core.errors import ModelError, OpFailed
from roundhouse.core.system import lifetime, logs
from roundhouse.engines.user_code import loading
from roundhouse.pipeline import context
from roundhouse.pipeline.context import Port, Values
from roundhouse.pipeline.execution.channel import Channel, new_memory
from roundhouse.pipeline.execution.perform import Abandoned, Outcome, Performance
from roundhouse.pipeline.loading import Code, choose, load
from roundhouse.pipeline.ops import Item, Op
from roundhouse.pipeline.values import checked


class OpProcess:
    """Used by one thread, which must outlive it: see `lifetime.die_with_parent`. Only `kill` is for others."""

    def __init__(self, code: Code, pipeline: str, op: str, number: int) -> None:
        self._op, self._memory = op, new_memory()
        order = json.dumps([astuple(code), pipeline, op, number, self._memory])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from roundhouse.pipeline.execution.process import main; main()", order],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[] if self._memory is None else [self._memory],
        )
        self._channel = Channel(self._process.stdout, self._process.stdin, self._memory)  # type: ignore[arg-type]
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        try:
            [problem] = self._channel.receive()
        except EOFError:
            problem = f"The process of the op {self._op!r} ended with status {self._process.wait()} as it started."
        if problem:
            raise ModelError(problem)

    def perform(self, items: Sequence[Item], port: Port) -> Outcome:
        channel = self._channel
        try:
            channel.send([[item.inputs, item.number, item.label, item.info] for item in items])
            while (message := channel.receive())[0] != "done":
                try:
                    channel.send(getattr(port, message[0])(*message[1:]), None)
                except OSError:
                    raise
                except Exception as error:
                    shown = error if isinstance(error, OpFailed) else OpFailed.of("", "op_error", str(error))
                    channel.send(None, _packed(shown))
                except Abandoned:
                    channel.send(None, [])
        except (EOFError, OSError):
            self.kill()
            message = f"Its process ended with status {self._process.wait()}."
            return Outcome([OpFailed.of(self._op, "worker_died", message)] * len(items), whole=True)
        _, results, seconds, whole = message
        return Outcome([OpFailed.of(*each) if isinstance(each, list) else each for each in results], seconds, whole)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(OSError), self._process:
            pass
        self._process.wait()
        if self._memory is not None:
            os.close(self._memory)


def _packed(error: OpFailed) -> list[Any]:
    return [error.details[key] for key in ("op", "code", "cause", "number", "place")]


class _Port:
    cancelled = False  # a process is killed instead

    def __init__(self, channel: Channel) -> None:
        self._channel, self._turn = channel, threading.Lock()
        self._left: list[int] = []
        self.in_turn = False

    def chunk(self, values: Values) -> None:
        self._ask("chunk", values)

    def timed(self, on: bool) -> None:
        self._ask("timed", on)

    def call(self, model: str, values: Mapping[str, Any]) -> Values:
        answer: Values = self._ask("call", model, checked(values))
        return answer

    def open(self, model: str, values: Mapping[str, Any]) -> int:
        self._close_those_left()
        return int(self._ask("open", model, checked(values)))

    def read(self, number: int) -> Values | None:
        piece: Values | None = self._ask("read", number)
        return piece

    def close(self, number: int) -> None:
        """The collector may call this at any moment, also between two turns, when nobody would answer."""
        self._left.append(number)
        if self.in_turn and not self._turn.locked():
            self._close_those_left()

    def _close_those_left(self) -> None:
        while self._left:
            self._ask("close", self._left.pop())

    def _ask(self, *message: object) -> Any:
        with self._turn:
            self._channel.send(*message)
            answer, error = self._channel.receive()
        if error is not None:
            raise OpFailed.of(*error) if error else Abandoned
        return answer


def _serve(op: Op, channel: Channel) -> None:
    port, loop = _Port(channel), asyncio.new_event_loop()
    context.port.set(port)

    async def send(values: Values) -> None:
        port.chunk(values)

    while True:
        given = channel.receive()[0]
        items = [Item(inputs, number, label, info and RequestInfo(*info)) for inputs, number, label, info in given]
        performance, port.in_turn = Performance(op, items), True
        with contextlib.suppress(Abandoned):
            loop.run_until_complete(performance.run_async(op.work, send)) if op.is_async else performance.run(port)
        outcome, port.in_turn = performance.outcome, False
        results = [_packed(each) if isinstance(each, OpFailed) else each for each in outcome.results]
        channel.send("done", results, outcome.seconds, outcome.whole)
        del given, items, performance, outcome, results


def main() -> None:
    lifetime.die_with_parent()
    lifetime.leave_stopping_to_parent()
    code, pipeline, name, number, memory = json.loads(sys.argv[1])
    incoming, outgoing = lifetime.take_standard_streams()
    channel = Channel(os.fdopen(incoming, "rb"), outgoing, memory)
    logs.start_in_worker()
    os.environ["ROUNDHOUSE_OP_WORKER"] = str(number)
    try:
        [op] = [each for each in choose(load(Code(*code)), pipeline).ops() if each.name == name]
        with loading(f"init_op of {name}", Path(code[0]).parent):
            op.init_op()
    except ModelError as error:
        channel.send(error.message)
        os._exit(1)
    channel.send(None)
    with contextlib.suppress(EOFError, BrokenPipeError):
        _serve(op, channel)
    os._exit(0)
