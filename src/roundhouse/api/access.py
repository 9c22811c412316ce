"""Who may call what. Every route is closed unless it is named here as open."""

import hmac
import math
import time
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from roundhouse.api.policy import AccessOptions, is_loopback
from roundhouse.core.errors import Forbidden, RateLimited, Unauthorized
from roundhouse.store import keys
from roundhouse.store.database import Database
from roundhouse.store.keys import Key

_OPEN = ("/health", "/ready")
_FOR_INFERENCE = (
    *("/v1/models", "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank", "/v2/rerank"),
    *("/v1/classify", "/v1/audio/", "/predict/", "/BertService/", "/metrics"),
)


class Access:
    def __init__(self, app: ASGIApp, database: Database, options: AccessOptions) -> None:
        self._app, self._database, self._options = app, database, options
        self._owner = Key("local", keys.fingerprint(options.token), "admin")
        given: dict[keys.Role, str | None] = {"inference": options.api_key, "admin": options.admin_key}
        self._given = [Key(f"({role})", keys.fingerprint(secret), role) for role, secret in given.items() if secret]
        self._allowances: dict[bytes, tuple[float, float]] = {}  # by key: requests left, and as of when

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        known = [*self._given, *keys.read(self._database)]  # read each time, so that revoking takes effect at once
        closed = bool(known) or self._options.public
        self._check_browser(headers, scope["scheme"], closed)
        key = _presented(headers, [*known, self._owner])
        scope["trusted"] = bool(key) or not closed
        if closed and path not in _OPEN:
            if not key:
                raise Unauthorized("This server needs a valid key, sent as 'Authorization: Bearer KEY'.")
            scope["facts"]["key"] = key.name
            if key.role != "admin" and not path.startswith(_FOR_INFERENCE):
                raise Forbidden("This route needs an admin key.")
            self._spend(key)
        await self._app(scope, receive, send)

    def _check_browser(self, headers: Headers, scheme: str, closed: bool) -> None:
        """A page on another site must not reach a server on its visitor's machine, even by rebinding its own name."""
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not closed and not is_loopback(name) and name not in self._options.allowed_hosts:
            raise Forbidden(f"Without a key, the host {name!r:.100} is refused. Add it to allowed_hosts.")
        if origin in self._options.allowed_origins:
            return
        foreign = origin is not None and origin.lower() not in (f"{scheme}://{host}", f"https://{host}")
        if foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise Forbidden("Requests from another site's pages are refused. Add its origin to allowed_origins.")

    def _spend(self, key: Key) -> None:
        rate = key.rate or (self._options.rate_limit if key.role == "inference" else None)
        if rate is None:
            return
        now = time.monotonic()
        left, then = self._allowances.get(key.hash, (rate, now))
        left = min(rate, left + (now - then) * rate / 60)
        if left < 1:
            error = RateLimited(f"This key may make {rate} requests a minute.")
            error.retry_after = math.ceil((1 - left) * 60 / rate)
            raise error
        self._allowances[key.hash] = left - 1, now


def _presented(headers: Headers, known: Sequence[Key]) -> Key | None:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    found = keys.fingerprint(secret.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", ""))
    matches = [key for key in known if hmac.compare_digest(key.hash, found)]
    return matches[-1] if matches else None
