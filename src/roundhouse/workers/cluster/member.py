"""One node as the server sees it: whether it answers, and calls to it that end when it does not."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from roundhouse.core.errors import ModelError, NodeLost, RoundhouseError
from roundhouse.core.system.release import VERSION
from roundhouse.store.home import Home
from roundhouse.workers.cluster.actors import NodeAgent
from roundhouse.workers.nodes import NODE_ID, Node

log = logging.getLogger(__name__)

LOST_SECONDS = 10  # of silence. Ray itself takes up to a minute to give a node up, and requests should not wait so long
_REFUSED_SECONDS = 10  # before a node that cannot run Roundhouse is tried again
_Steward = ray.remote(NodeAgent)


def arrival(reference: Any) -> asyncio.Future[Any]:
    """The value of one of Ray's references, as a future that others may end first."""
    loop = asyncio.get_running_loop()
    answer = loop.create_future()

    def settle(done: Future[Any]) -> None:
        if not answer.done():
            answer.set_exception(error) if (error := done.exception()) else answer.set_result(done.result())

    def arrived(done: Future[Any]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(settle, done)

    reference.future().add_done_callback(arrived)
    return answer


class Member:
    def __init__(self, node: Node, home: Home, instance: str, changed: Callable[[], None]) -> None:
        self.node, self._changed = node, changed
        self._greeting = (str(home.path), home.identity(), instance)
        self.agent: Any = None
        self.home, self.shares_disk = "", False  # on the node
        self._asking: set[asyncio.Future[Any]] = set()
        self._tasks = [asyncio.create_task(self._watch()), asyncio.create_task(self._count_silence())]

    async def ask(self, reference: Any) -> Any:
        """The answer to a call to one of the node's actors."""
        if not self.node.alive:
            raise self._lost()
        self._asking.add(answer := arrival(reference))
        try:
            return await answer
        except RayTaskError as error:
            cause = error.cause.strerror if isinstance(error.cause, OSError) else error.cause
            raise ModelError(f"On the node {self.node.name}: {str(cause).rstrip('.')}.") from error
        except RayError as error:
            self.node.silence = max(self.node.silence, 3)  # until its agent answers
            log.info("A call to a node failed: %s", _gist(error), extra={"node": self.node.name})
            raise self._lost() from error
        finally:
            self._asking.discard(answer)

    def leave(self, why: str | None = None) -> None:
        for task in self._tasks:
            task.cancel()
        if why:
            self._lose(why)

    async def _watch(self) -> None:
        while True:
            self.agent = _Steward.options(
                num_cpus=0, max_concurrency=16, label_selector={NODE_ID: self.node.id}
            ).remote()
            try:
                self._settle(await arrival(self.agent.settle.remote(*self._greeting)))
                while True:
                    with contextlib.suppress(ActorUnavailableError):  # which a partition's end may mend
                        await arrival(self.agent.ping.remote())
                        self._heard()
                    await asyncio.sleep(1)
            except (RayError, RoundhouseError) as error:
                was_alive = self.node.alive
                self._lose("Its agent died." if was_alive else f"It cannot run Roundhouse: {_gist(error)}")
                await asyncio.sleep(1 if was_alive else _REFUSED_SECONDS)

    def _settle(self, facts: dict[str, Any]) -> None:
        if facts["version"] != VERSION:
            raise ModelError(f"It has version {facts['version']}, and the server has {VERSION}.")
        self.home, self.shares_disk = facts["home"], facts["shared"]
        self.node.cores = min(self.node.cores, facts["cores"])

    def _heard(self) -> None:
        self.node.silence = 0
        if not self.node.alive:
            self.node.alive, self.node.problem = True, None
            log.info("The node takes work", extra={"node": self.node.name})
            self._changed()

    async def _count_silence(self) -> None:
        """In ticks, so that a server that was itself held up does not blame its nodes."""
        while True:
            await asyncio.sleep(1)
            self.node.silence += 1
            if self.node.alive and self.node.silence > LOST_SECONDS:
                self._lose(f"It has not answered for {LOST_SECONDS} seconds.")

    def _lose(self, why: str) -> None:
        if self.node.alive:
            self.node.alive, self.node.since = False, time.monotonic()
        if why != self.node.problem:
            self.node.problem = why
            log.error("The node takes no work. %s", why, extra={"node": self.node.name})
        for answer in self._asking:
            if not answer.done():
                answer.set_exception(self._lost())
        self._changed()

    def _lost(self) -> NodeLost:
        return NodeLost(f"The worker on the node {self.node.name} was lost: the node died, or cannot be reached.")


def _gist(error: Exception) -> str:
    """Ray's messages hold whole tracebacks."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line for line in reversed(lines) if "Error: " in line), lines[-1])[:300]
