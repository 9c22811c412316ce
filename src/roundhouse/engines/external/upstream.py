"""HTTP to an OpenAI-compatible server, with its failures as ours."""

import json
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx2 as httpx

from roundhouse.core import limits
from roundhouse.core.errors import ContextOverflow, InvalidRequest, ModelError, Overloaded, RoundhouseError, Unavailable

_TIMEOUT = httpx.Timeout(3600, connect=10)  # a request may wait in that server's queue


class Upstream:
    def __init__(self, url: str, key: str | None, *, local: bool) -> None:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._options: dict[str, Any] = {"base_url": url, "headers": headers, "trust_env": not local}
        # A kept connection may be closed by the other side just as it is used again, which would fail a request.
        pool = httpx.Limits(max_connections=None, keepalive_expiry=1)
        self._client = httpx.AsyncClient(timeout=_TIMEOUT, limits=pool, **self._options)

    def models(self) -> list[dict[str, Any]]:
        with _reaching(), httpx.Client(timeout=10, **self._options) as client:
            response = client.get("models")
            if response.status_code != 200:
                raise _refusal(response.status_code, response.content)
            return [{**each, "id": str(each["id"])} for each in response.json()["data"]]

    async def post(self, route: str, body: Mapping[str, Any]) -> Any:
        with _reaching():
            response = await self._client.post(route, json=body)
            if response.status_code != 200:
                raise _refusal(response.status_code, response.content)
            return response.json()

    async def stream(self, route: str, body: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        """Closing it closes the connection, which is how that server is told to stop."""
        with _reaching():
            async with self._client.stream("POST", route, json=body) as response:
                if response.status_code != 200:
                    raise _refusal(response.status_code, await response.aread())
                async for event in httpx.EventSource(response, limits.RESULT_BYTES):
                    if event.data == "[DONE]":
                        return
                    if event.data:
                        if (chunk := json.loads(event.data)).get("error"):
                            raise _refusal(500, event.data.encode())
                        yield chunk


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise Unavailable(f"The model's server does not answer: {str(error) or type(error).__name__}.") from None
    except RoundhouseError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ModelError("The model's server sent what is not an answer of the OpenAI API.") from None


def _refusal(status: int, body: bytes) -> RoundhouseError:
    try:
        error = (answer := json.loads(body)).get("error", answer)
        error = error if isinstance(error, dict) else {"message": error}
    except (ValueError, AttributeError):
        error = {}
    if status in (401, 403):  # whose message may quote the key
        return ModelError("The model's server refused Roundhouse's key. The option api_key_env names its variable.")
    message = (
        f"The model's server answered {status}: {error.get('message') or error.get('detail') or 'no reason'!s:.500}"
    )
    if "context" in f"{error.get('code')} {error.get('type')}":
        return ContextOverflow(message)
    if status == 429:
        return Overloaded(message)
    return InvalidRequest(message) if 400 <= status < 500 or status == 501 else Unavailable(message)
