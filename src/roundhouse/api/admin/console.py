"""Serves the console's files. They hold no data, so they need no key."""

import asyncio
import hashlib
from pathlib import Path

from fastapi import FastAPI, Request, Response

from roundhouse.core.errors import NotFound

_FOLDER = Path(__file__).parents[2] / "console"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = frozenset(path.relative_to(_FOLDER).as_posix() for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
# With trusted types required and none allowed, the browser itself refuses to parse a string as markup.
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob: data:; "
    b"media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'; trusted-types 'none'"
)
PAGES = frozenset({"/", "/docs", "/openapi.json", *(f"/console/{name}" for name in _FILES)})


def add_routes(app: FastAPI) -> None:
    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)  # Ollama's command asks so if a server runs
    async def page(request: Request) -> Response:
        return await serve(request, "index.html")

    @app.get("/console/{name:path}", include_in_schema=False)
    async def file(request: Request, name: str) -> Response:
        return await serve(request, name)


async def serve(request: Request, name: str) -> Response:
    """The browser asks each time whether a file has changed, so an upgrade never mixes old modules with new ones."""
    if name not in _FILES:
        raise NotFound(f"The console has no file {name!r:.200}.")
    content = await asyncio.to_thread((_FOLDER / name).read_bytes)
    tag = f'"{hashlib.sha256(content).hexdigest()[:20]}"'
    headers = {"ETag": tag, "Cache-Control": "no-cache", "Referrer-Policy": "no-referrer"}
    request.scope["policy"] = _POLICY
    if request.headers.get("if-none-match") == tag:
        return Response(None, 304, headers)
    return Response(content, 200, headers, _TYPES[Path(name).suffix])
