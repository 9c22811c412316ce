"""The routes that give a server its first models: those that fit the machine, and those of Ollama or a folder."""

import asyncio
import json
import os
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response

from roundhouse.api.admin.following import follow
from roundhouse.api.dispatch import reply
from roundhouse.api.http.body import AdminBody, read_json, validate
from roundhouse.core.checks import check_path
from roundhouse.core.errors import InvalidRequest, Unavailable
from roundhouse.core.suggestions import suggest
from roundhouse.core.system.child import run_module
from roundhouse.pool.pool import Pool
from roundhouse.store.resolving import ollama_store

_SECONDS = 3600  # a folder's files are hashed


class Import(AdminBody):
    folder: str | None = None  # on the server: Ollama's store, or GGUF files. Without one, where Ollama keeps it


def add_routes(app: FastAPI, pool: Pool) -> None:
    measuring, importing = asyncio.Lock(), asyncio.Lock()

    @app.get("/admin/suggestions")
    async def suggestions() -> Response:
        async with measuring:
            models = await asyncio.to_thread(suggest, pool.fleet.limits["ram"])
        return reply({"models": list(map(asdict, models)), "ollama": await asyncio.to_thread(_of_ollama)})

    @app.post("/admin/import")
    async def import_models(request: Request) -> Response:
        """It runs the command, which reads the files with libraries that the server does not import."""
        check_path("folder", folder := validate(Import, await read_json(request)).folder or "ollama")
        command = ["roundhouse", "import", "--json", "--port", str(request.scope["server"][1]), "--", folder]
        home = {"ROUNDHOUSE_HOME": str(pool.instance.database.home.path)}

        async def imported() -> Any:
            try:
                async with importing:
                    ended = await run_module(command, _SECONDS, env=os.environ | home)
            except TimeoutError:
                raise Unavailable(f"Importing took over {_SECONDS} seconds. Do it again for the rest.") from None
            if ended.returncode:
                cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise InvalidRequest(cause.removeprefix("Error: "), "folder")
            return json.loads(ended.stdout)

        return await follow(request, imported(), lambda: "Checking the files")


def _of_ollama() -> dict[str, Any] | None:
    with suppress(InvalidRequest, OSError):
        store = ollama_store.find()
        return {"folder": str(store), "models": [name for name, _ in ollama_store.manifests(store)]}
    return None
