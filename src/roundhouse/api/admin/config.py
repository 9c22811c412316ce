"""`POST /admin/apply`."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response

from roundhouse.api.admin.following import follow
from roundhouse.api.http.access import Guard
from roundhouse.api.http.body import AdminBody, read_json, validate
from roundhouse.core.checks import check_text
from roundhouse.core.errors import Forbidden
from roundhouse.core.events import Progress
from roundhouse.pool import applying, status
from roundhouse.pool.names.changes import Change
from roundhouse.pool.names.name import Name
from roundhouse.pool.pool import Pool


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    changes: Mapping[str, Change]
    restart: Sequence[str]  # the server's own keys that differ from those that it runs with


Reread = Callable[[Path | None], ConfigFile]
"""Without a path, it reads the file that the server started with."""


class Application(AdminBody):
    file: str | None = None
    dry_run: bool = False


def add_routes(app: FastAPI, pool: Pool, guard: Guard, reread: Reread) -> None:
    @app.post("/admin/apply")
    async def apply(request: Request) -> Response:
        if not guard.is_local(request.scope["named_headers"]):
            raise Forbidden("A config file can name commands to run, so only 'roundhouse apply' may ask for this.")
        asked = validate(Application, await read_json(request))
        check_text("file", asked.file or "")
        file = await asyncio.to_thread(reread, Path(asked.file) if asked.file else None)

        async def applied() -> dict[str, Any]:
            models = await applying.apply(pool, file.changes, dry_run=asked.dry_run)
            others = [key for key, each in pool.names.items() if each.record and not each.record.made_for]
            left = sorted({*others} - {*file.changes})
            return {"file": str(file.path), "models": models, "not_in_file": left, "restart": file.restart}

        def changing() -> list[Name]:
            return [name for key in file.changes if (name := pool.names.get(key)) and name.changes]

        def progress() -> Progress | None:
            found = ((name, status.progress_of(pool, name)) for name in changing())
            return next((replace(each, task=f"{name.name}: {each.task}") for name, each in found if each), None)

        def awaited() -> str:
            return next((status.awaited(pool, name) for name in changing()), "Comparing files")

        return await follow(request, applied(), awaited, progress)
