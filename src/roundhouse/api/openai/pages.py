"""OpenAI's lists, with `after` and `limit`."""

from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from roundhouse.core.checks import check_whole
from roundhouse.core.errors import InvalidRequest


def page(request: Request, items: Sequence[dict[str, Any]], usual: int = 20) -> JSONResponse:
    text, after = request.query_params.get("limit", str(usual)), request.query_params.get("after")
    check_whole("limit", int(text) if text.isdecimal() and len(text) < 9 else text, 1, 10_000)
    ids = [None, *(item["id"] for item in items)]
    if after not in ids:
        raise InvalidRequest("after is not the id of an item in this list.", "after")
    rest = items[ids.index(after) :]
    data = rest[: int(text)]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
    return JSONResponse({"object": "list", "data": data, "has_more": len(rest) > len(data), **ends})
