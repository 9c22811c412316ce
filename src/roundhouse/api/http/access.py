"""Who may call what. Every route is closed unless it is named here as open."""

import asyncio
import hmac
import math
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, cast

from starlette.types import ASGIApp, Receive, Scope, Send

from roundhouse.api.http.policy import AccessOptions, is_loopback
from roundhouse.api.http.room import Room
from roundhouse.core import callers
from roundhouse.core.callers import STRANGER, TRUSTED, Caller
from roundhouse.core.errors import Forbidden, RateLimited, Unauthorized
from roundhouse.store.database import Database
from roundhouse.store.keys import Key, Role, fingerprint, read

OPEN = ("/health", "/ready")
FOR_INFERENCE = (
    *("/v1/messages", "/v1/responses", "/api/chat", "/api/generate", "/api/embed", "/api/tags", "/api/show", "/api/ps"),
    *("/api/version", "/tokenize", "/detokenize", "/infill", "/rerank", "/embeddings"),
    *("/v1/models", "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank", "/v2/rerank"),
    *(
        "/v1/feedback",
        "/v1/classify",
        "/v1/audio/",
        "/v1/images/",
        "/predict/",
        "/pipelines/",
        "/modules/",
        "/BertService/",
    ),
)
_NO_KEY = "This server needs a valid key, sent as 'Authorization: Bearer KEY'."
_NO_KEYS_LEFT = (
    "This server needs a key, and has none left. Its owner can make one with 'roundhouse keys create NAME', "
    "or open it to local callers with 'roundhouse keys open'."
)


class Access:
    """`for_inference` are the beginnings of the paths that need no admin.

    `pages` are the same for everyone and change nothing, so anyone may get them, even by a link on another site.
    """

    def __init__(self, app: ASGIApp, guard: "Guard", for_inference: tuple[str, ...], pages: Collection[str]) -> None:
        self._app, self._guard, self._for_inference, self._pages = app, guard, for_inference, pages

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        kind = {"inference": path.startswith(self._for_inference), "open_": path in OPEN}
        if not (scope["method"] in ("GET", "HEAD") and path in self._pages):
            scope["is_inference"], scope["room"] = kind["inference"], self._guard.room
            scope["caller"] = self._guard.admit(scope["named_headers"], scope["scheme"], scope["facts"], **kind)
            callers.current.set(scope["caller"])
        try:
            await self._app(scope, receive, send)
        finally:
            if "held" in scope:
                self._guard.room.keep(scope, 0)


class Guard:
    """One for all of a server's ports, so that a key's rate holds across them."""

    def __init__(self, database: Database, options: AccessOptions) -> None:
        self._database, self.options = database, options
        self._owner = Key("(local)", fingerprint(options.token), "admin")
        given: dict[Role, str | None] = {"inference": options.api_key, "admin": options.admin_key}
        self._given = [Key(f"({role})", fingerprint(secret), role) for role, secret in given.items() if secret]
        self.room = Room()
        self._read: list[tuple[list[Key], bool]] = []
        self._buckets: dict[tuple[bytes, int], Any] = {}  # of tokens, by key and rate

    def admit(
        self, headers: Mapping[str, str], scheme: str, facts: dict[str, Any], *, inference: bool, open_: bool = False
    ) -> Caller:
        known, closed = self.keys()
        self._check_browser(headers, scheme, closed)
        if not closed:
            return TRUSTED
        key = _presented(headers, [*known, self._owner])
        if not open_:
            if not key:
                raise Unauthorized(_NO_KEY if known else _NO_KEYS_LEFT)
            facts["key"] = key.name
            if _has_expired(key):
                raise Unauthorized(f"This key expired at {datetime.fromtimestamp(key.expires or 0, UTC):%F %R} UTC.")
            if key.role != "admin" and not inference:
                raise Forbidden("This route needs an admin key.")
            self._spend(key)
        return _caller_of(key) if key and not _has_expired(key) else STRANGER

    def caller_of(self, owner: str) -> Caller:
        """For work that outlasts its request, and perhaps its key."""
        known = (key for key in (*self.keys()[0], self._owner) if key.hash.hex() == owner)
        return next(map(_caller_of, known), Caller(owner))

    def is_local(self, headers: Mapping[str, str]) -> bool:
        """Whether it is a command of the home's owner."""
        return bool(_presented(headers, [self._owner]))

    def keys(self) -> tuple[list[Key], bool]:
        """The keys, and whether one is needed.

        Read in each turn of the loop. Its requests had all arrived before that, so revoking takes effect at once.
        """
        if not self._read:
            known = [*self._given, *read(self._database)]
            self._read.append((known, bool(known) or self.options.public or self._database.home.closed.exists()))
            asyncio.get_running_loop().call_soon(self._read.clear)
        return self._read[0]

    def _check_browser(self, headers: Mapping[str, str], scheme: str, closed: bool) -> None:
        """A page on another site must not reach a server on its visitor's machine, even by rebinding its own name."""
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not closed and not is_loopback(name) and name not in self.options.allowed_hosts:
            raise Forbidden(f"Without a key, the host {name!r:.100} is refused. Add it to allowed_hosts.")
        if origin in self.options.allowed_origins:
            return
        foreign = origin is not None and origin.lower() not in (f"{scheme}://{host}", f"https://{host}")
        if foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise Forbidden("Requests from another site's pages are refused. Add its origin to allowed_origins.")

    def _spend(self, key: Key) -> None:
        rate = key.rate or (self.options.rate_limit if key.role == "inference" else None)
        if rate is None:
            return
        from pyrate_limiter import Duration, Rate, RateItem, StateBucket  # slow to import

        if not (bucket := self._buckets.get((key.hash, rate))):
            bucket = self._buckets[key.hash, rate] = StateBucket([Rate(rate, Duration.MINUTE)])
        if not bucket.put(request := RateItem(key.name, bucket.now())):
            error = RateLimited(f"This key may make {rate} requests a minute.")
            error.retry_after = math.ceil(cast(int, bucket.waiting(request)) / 1000)
            raise error


def _has_expired(key: Key) -> bool:
    return key.expires is not None and time.time() >= key.expires


def _caller_of(key: Key) -> Caller:
    return Caller(key.hash.hex(), key.role == "admin", None, key.name, key.models, key.tokens_per_day)


def _presented(headers: Mapping[str, str], known: Sequence[Key]) -> Key | None:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    found = fingerprint(secret.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", ""))
    matches = [key for key in known if hmac.compare_digest(key.hash, found)]
    return matches[-1] if matches else None
