"""Who a request is from."""

from collections.abc import MutableMapping
from dataclasses import dataclass

VERSIONS = "x-roundhouse-versions"  # the header by which `pipeline batch` gives a pipeline its `versions`


@dataclass(frozen=True)
class Caller:
    """With `versions`, as a batch has, a name keeps the version that is noted there, or else its first to answer."""

    owner: str = ""  # to whom what it stores and caches belongs: its key's hash, or nothing on a server with no keys
    admin: bool = True
    versions: MutableMapping[str, str] | None = None


TRUSTED = Caller()
STRANGER = Caller(admin=False)
