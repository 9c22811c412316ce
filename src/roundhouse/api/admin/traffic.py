"""The admin routes for recorded conversations, and for how a split is doing."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import Field

from roundhouse.api.dispatch import dump, reply
from roundhouse.api.http.body import AdminBody, read_json, validate
from roundhouse.core import limits
from roundhouse.core.checks import check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.pool.pool import Pool
from roundhouse.store.traffic import Filter
from roundhouse.traffic.examples import line_of
from roundhouse.traffic.filters import read_filter
from roundhouse.traffic.service import Traffic


class Selection(AdminBody):
    name: str | None = None
    id: str | None = None
    user: str | None = None
    version: str | None = None
    since: str | None = None  # a date, a time, or how long ago, such as 7d
    until: str | None = None
    verdict: str | None = None  # rated, unrated, good, bad or corrected
    min_score: float | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)

    def read(self, pool: Pool) -> Filter:
        return read_filter(self.model_dump() | {"name": self.name and pool.resolved(self.name)})


class Listing(Selection):
    limit: int = 50
    after: int | None = None  # the `next` of the page before


def add_routes(app: FastAPI, pool: Pool, traffic: Traffic) -> None:
    @app.post("/admin/traffic/list")
    async def listing(request: Request) -> Response:
        body = validate(Listing, await read_json(request))
        check_whole("limit", body.limit, 1, limits.TRAFFIC_PAGE)
        check_whole("after", body.after, 0, 2**62)
        records, more = await traffic.recorder.page(wanted := body.read(pool), body.limit, body.after)
        if wanted.name and not records and not (await traffic.recorder.page(Filter(name=wanted.name), 1))[0]:
            pool.find(wanted.name)
        dropped = traffic.recorder.dropped
        rest = {
            "next": records[-1].number if more else None,
            "dropped": dropped[wanted.name] if wanted.name else dropped.total(),
        }
        text = await asyncio.to_thread(lambda: dump({"records": list(map(line_of, records)), **rest}))
        return Response(text, media_type="application/json")

    @app.post("/admin/traffic/delete")
    async def delete(request: Request) -> Response:
        wanted = validate(Selection, await read_json(request)).read(pool)
        if not (wanted.name or wanted.id or wanted.user):
            raise InvalidRequest("Say whose records to delete: give a name, a user or an id.", "name")
        return reply({"deleted": await traffic.recorder.delete(wanted)})

    @app.get("/admin/split/{name:path}")
    async def split(name: str) -> Response:
        return reply(await traffic.splits.report(pool.find(pool.resolved(name))))
