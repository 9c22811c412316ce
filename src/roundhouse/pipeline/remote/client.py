"""Calls to other servers, with fail-over: `http(s)://.../route` for JSON, `host:port` for Paddle Serving's gRPC."""

import base64
import itertools
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from roundhouse.core.errors import InvalidRequest, OpFailed
from roundhouse.core.system.extras import require
from roundhouse.pipeline.context import Values, cancelled
from roundhouse.pipeline.remote.errors import Unreachable

_REST_SECONDS = 5  # for which an endpoint that failed is tried last
_SECONDS = 300  # for a call by an op that has no timeout


def check_endpoints(endpoints: Sequence[str], fetch_list: Sequence[str]) -> None:
    for endpoint in endpoints:
        if not re.fullmatch(r"https?://[^\s/]+/\S+", endpoint):
            if not re.fullmatch(r"[\w.\[\]:-]+:\d{1,5}", endpoint):
                raise InvalidRequest(
                    f"An endpoint is a route's whole URL, or HOST:PORT for gRPC, not {endpoint!r:.100}."
                )
            if not fetch_list:
                raise InvalidRequest("A gRPC endpoint needs a fetch_list.")
            for module in ("grpc", "google.protobuf"):
                require(module, "paddle", "A gRPC endpoint")


class Remote:
    def __init__(
        self,
        endpoints: Sequence[str],
        fetch_list: Sequence[str],
        timeout: float | None,
        key: str | None,
        connect: Callable[[str, float], Any] | None = None,
    ) -> None:
        """`connect` makes a client of another protocol for a `host:port`, given its seconds."""
        self._connect = connect
        self._endpoints, self._fetch, self._seconds, self._key = endpoints, fetch_list, timeout or _SECONDS, key
        self._turns, self._failed = itertools.count(), dict[str, float]()
        self._channels: dict[str, Any] = {}

    def predict(self, values: Mapping[str, Any], fetch: Sequence[str] | None = None, log_id: int = 0) -> Values:
        """Endpoints take turns."""
        turn, causes = next(self._turns) % len(self._endpoints), []
        order = [*self._endpoints[turn:], *self._endpoints[:turn]]
        fetch = self._fetch if fetch is None else fetch
        for endpoint in sorted(order, key=lambda each: self._failed.get(each, 0) > time.monotonic()):
            if cancelled():
                break
            try:
                return (
                    self._post(endpoint, values, fetch)
                    if "://" in endpoint
                    else self._channel(endpoint).predict(values, fetch, log_id)
                )
            except Unreachable as error:
                self._failed[endpoint] = time.monotonic() + _REST_SECONDS
                causes.append(f"{endpoint.rpartition('@')[2]}: {error}")
        raise OpFailed.of("", "remote_error", f"No endpoint answered. {'; '.join(causes):.1000}")

    def _channel(self, endpoint: str) -> Any:
        from roundhouse.pipeline.remote.multi_lang import MultiLang

        if endpoint not in self._channels:
            self._channels[endpoint] = (self._connect or MultiLang)(endpoint, self._seconds)
        return self._channels[endpoint]

    @cached_property
    def _client(self) -> Any:
        import httpx2 as httpx

        headers = {
            "Content-Type": "application/json",
            **({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        }
        return httpx.Client(headers=headers, timeout=httpx.Timeout(self._seconds, connect=min(5, self._seconds / 2)))

    def _post(self, url: str, values: Mapping[str, Any], fetch: Sequence[str]) -> Values:
        import httpx2 as httpx

        try:
            response = self._client.post(url, content=json.dumps(values, default=_plain))
        except httpx.HTTPError as error:
            raise Unreachable(str(error) or type(error).__name__) from None
        if response.status_code in (404, 429, 502, 503, 504):
            raise Unreachable(f"status {response.status_code}")
        try:
            answer = response.json()
        except ValueError:
            answer = None
        enveloped = isinstance(answer, dict) and answer.keys() == {"status", "msg", "results"}
        if enveloped and answer["status"] == "111":
            raise Unreachable(answer["msg"])
        if response.status_code != 200 or not isinstance(answer, dict) or (enveloped and answer["status"] != "000"):
            raise OpFailed.of("", "remote_error", f"The endpoint answered {response.status_code}: {response.text:.500}")
        if enveloped:
            answer = answer["results"] if isinstance(answer["results"], dict) else {"results": answer["results"]}
        for name in set(fetch) - answer.keys():
            raise OpFailed.of(
                "", "remote_error", f"fetch_list has {name!r}, but the answer has {', '.join(answer):.300}."
            )
        return {name: answer[name] for name in fetch or answer}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} cannot be sent as JSON.")
