"""OpenAI's lists, with `after`, `limit` and `order`."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from starlette.requests import Request
from starlette.responses import JSONResponse

from roundhouse.api.dispatch import Json
from roundhouse.core.checks import check_whole
from roundhouse.core.errors import InvalidRequest

_REMEMBERED = 100_000  # ids that are gone


def limit_of(request: Request, usual: int) -> int:
    text = request.query_params.get("limit", str(usual))
    check_whole("limit", int(text) if text.isdecimal() and len(text) < 9 else text, 1, 10_000)
    return int(text)


class Pages:
    """Of one list, which grows at its end. It remembers where each item stood, so a page can follow a deleted one."""

    def __init__(self) -> None:
        self._places: dict[str, int] = {}
        self._numbers = itertools.count(1)

    def remember(self, ids: Iterable[str]) -> None:
        """Oldest first."""
        present = {each: self._places.get(each) or next(self._numbers) for each in ids}
        self._places = self._places | present if len(self._places) < len(present) + _REMEMBERED else present

    def page(
        self,
        request: Request,
        items: Sequence[Json],
        usual: int = 20,
        wanted: Callable[[Json], bool] = lambda _: True,
        order: str = "desc",
    ) -> JSONResponse:
        """`items` are all that there are, oldest first."""
        query = request.query_params
        limit, after, step = (
            limit_of(request, usual),
            query.get("after"),
            1 if query.get("order", order) == "asc" else -1,
        )
        self.remember(item["id"] for item in items)
        if after and after not in self._places:
            raise InvalidRequest("after is not the id of an item in this list.", "after")
        rest = [
            item
            for item in items[::step]
            if wanted(item) and (not after or step * (self._places[item["id"]] - self._places[after]) > 0)
        ]
        data = rest[:limit]
        ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
        return JSONResponse({"object": "list", "data": data, "has_more": len(rest) > len(data), **ends})
