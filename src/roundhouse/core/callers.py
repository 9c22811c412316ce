"""Who a request is from."""

from collections.abc import Collection, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass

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


TRUSTED = Caller()
STRANGER = Caller(admin=False)

current: ContextVar[Caller] = ContextVar("caller", default=TRUSTED)
"""Of the request or job that this task is for. A worker is told only the `owner`."""
