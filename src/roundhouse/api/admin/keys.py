"""The admin routes for keys and their usage."""

from fastapi import FastAPI, Request, Response

from roundhouse.api.dispatch import reply
from roundhouse.api.http.access import Guard
from roundhouse.api.http.body import AdminBody, read_json, validate
from roundhouse.core import limits
from roundhouse.core.checks import check_list, check_text
from roundhouse.core.formats.dates import parse_day, parse_end
from roundhouse.pool.pool import Pool
from roundhouse.pool.settings import check_name
from roundhouse.store import keys


class NewKey(AdminBody):
    name: str
    role: keys.Role = "inference"
    rate: int | None = None  # requests a minute
    models: list[str] | None = None
    tokens_per_day: int | None = None
    expires: str | None = None  # its last day, in UTC


class Selection(AdminBody):
    since: str | None = None
    key: str | None = None
    model: str | None = None


def add_routes(app: FastAPI, pool: Pool, guard: Guard) -> None:
    database = pool.instance.database

    @app.get("/admin/keys")
    async def listing(request: Request) -> Response:
        known, closed = guard.keys()
        return reply({"keys": [key.shown for key in known], "required": closed, "own": request.scope["caller"].key})

    @app.post("/admin/keys")
    async def create(request: Request) -> Response:
        asked = validate(NewKey, await read_json(request))
        check_text("name", asked.name)
        if asked.models is not None:
            check_list("models", asked.models, 1, limits.ITEMS)
        for each in asked.models or ():
            check_name(each)
        end = None if asked.expires is None else parse_end("expires", asked.expires)
        facts = (asked.name, asked.role, asked.rate, asked.models, asked.tokens_per_day, end)
        secret = await database.write(keys.create, database, *facts)
        return reply({"name": asked.name, "key": secret}, {"Cache-Control": "no-store"})

    @app.delete("/admin/keys/{name}")
    async def revoke(name: str) -> Response:
        await database.write(keys.revoke, database, name)
        return reply({"name": name})

    @app.get("/admin/usage")
    async def usage(request: Request) -> Response:
        asked = validate(Selection, dict(request.query_params))
        rows = await pool.accounts.rows(parse_day("since", asked.since).isoformat() if asked.since else "")
        wanted = {"key": asked.key, "model": asked.model and pool.resolved(asked.model)}
        return reply({"usage": [row for row in rows if all(row[key] == each for key, each in wanted.items() if each)]})
