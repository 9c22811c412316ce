"""The access settings of a server, apart from the web stack, which is slow to import."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True)
class AccessOptions:
    token: str  # the local commands' own key, which alone does not close the server
    api_key: str | None = None
    admin_key: str | None = None
    rate_limit: int | None = None  # requests a minute, for inference keys that have no rate of their own
    public: bool = False  # listening beyond loopback, so it stays closed even if the last key is revoked
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()


@lru_cache(64)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
