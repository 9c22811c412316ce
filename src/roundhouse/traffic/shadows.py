"""Sends copies of requests to a version on trial, and keeps its answers beside those that the callers got."""

import asyncio
from dataclasses import replace

from roundhouse.core import limits
from roundhouse.core.errors import RoundhouseError, fit_to_show
from roundhouse.core.requests import Generate
from roundhouse.evals.asking import Answer, Contestant
from roundhouse.pool.names.name import Name
from roundhouse.pool.pool import Pool
from roundhouse.traffic.recorder import Recorder


class Shadows:
    def __init__(self, pool: Pool, recorder: Recorder) -> None:
        self._fleet, self._recorder, self._tasks = pool.fleet, recorder, set[asyncio.Task[None]]()

    @property
    def has_room(self) -> bool:
        """A candidate that cannot keep up gets a smaller share."""
        return len(self._tasks) < limits.SHADOWS

    def send(self, name: Name, identity: str, request: Generate, owner: str) -> None:
        copy = replace(request, n=1, bulk=True, streams_calls=False, top_logprobs=None, cache_owner=owner)
        self._tasks.add(task := asyncio.create_task(self._ask(name, identity, copy)))
        task.add_done_callback(self._tasks.discard)

    async def _ask(self, name: Name, identity: str, request: Generate) -> None:
        if not (trial := name.trial):
            return
        spec = name.serving[1].spec
        try:
            [answer] = await Contestant(self._fleet, name.name, spec, name.settings, as_asked=True).answers([request])
        except RoundhouseError as error:
            answer = Answer(error=error.message)
        side = trial.sides[spec.version]
        side.requests, side.errors = side.requests + 1, side.errors + bool(answer.error)
        side.seconds += [answer.seconds] * (not answer.error)
        found = {key: getattr(answer, key) for key in ("tokens", "seconds", "error")}
        try:
            await self._recorder.flush()
            changes = {"shadow": {"version": spec.version, "message": answer.turn, **found}}
            await asyncio.to_thread(self._recorder.records.update, identity, changes, durable=False)
        except Exception as error:
            fit_to_show(error)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
