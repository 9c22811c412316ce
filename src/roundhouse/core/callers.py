"""Who a request is from."""

from collections.abc import Collection, Mapping, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

ABOUT_CALLER = ("user", "safety_identifier", "metadata")  # fields that users' code is told of, in any dialect
VERSIONS = "x-roundhouse-versions"  # the header by which `pipeline batch` gives a pipeline its `versions`


@dataclass(frozen=True)
class Caller:
    """With `versions`, as a batch has, a name keeps the version that is noted there, or else its first to answer."""

    owner: str = ""  # to whom what it stores and caches belongs: its key's hash, or nothing on a server with no keys
    admin: bool = True
    versions: MutableMapping[str, str] | None = None
    key: str | None = None  # its key's name
    models: Collection[str] | None = None  # the only names that it may ask
    tokens_per_day: int | None = None
    user: str | None = None  # these two are only what the request says of itself
    metadata: Mapping[str, Any] | None = None
    stores: bool = True  # unless the request has `store: false`


TRUSTED = Caller()
STRANGER = Caller(admin=False)

current: ContextVar[Caller] = ContextVar("caller", default=TRUSTED)
"""Of the request or job that this task is for. A worker is told only the `owner`."""


class RequestInfo(NamedTuple):
    """What a module or a pipeline knows of the request that it answers. Of these, only `key` is verified."""

    id: str
    key: str | None  # its name; None on a server with no keys
    user: str | None
    metadata: Mapping[str, Any]
    deadline: float | None  # as `time.time` counts


answering: ContextVar[RequestInfo | None] = ContextVar("answering", default=None)


def current_request() -> RequestInfo:
    """The request that this code is answering."""
    if (info := answering.get()) is None:
        raise RuntimeError("current_request() needs one request: there is none while loading, and several in a batch.")
    return info
