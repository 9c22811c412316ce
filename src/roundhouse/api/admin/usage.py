"""`GET /admin/usage`."""

from fastapi import FastAPI, Request, Response

from roundhouse.api.dispatch import reply
from roundhouse.api.http.body import AdminBody, validate
from roundhouse.core.formats.dates import parse_day
from roundhouse.pool.pool import Pool


class Selection(AdminBody):
    since: str | None = None
    key: str | None = None
    model: str | None = None


def add_routes(app: FastAPI, pool: Pool) -> None:
    @app.get("/admin/usage")
    async def usage(request: Request) -> Response:
        asked = validate(Selection, dict(request.query_params))
        rows = await pool.accounts.rows(parse_day("since", asked.since).isoformat() if asked.since else "")
        wanted = {"key": asked.key, "model": asked.model and pool.resolved(asked.model)}
        return reply({"usage": [row for row in rows if all(row[key] == each for key, each in wanted.items() if each)]})
