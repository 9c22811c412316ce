"""The parts of a request that had no effect. Its answer names them in a header, and the log names each once."""

import logging
from contextvars import ContextVar
from urllib.parse import quote

HEADER = "X-Roundhouse-Ignored"

_NAME_LENGTH, _HEADER_LENGTH, _LOGGED = 100, 2000, 1000  # nginx takes 4 KiB of headers
_names: ContextVar[dict[str, None]] = ContextVar("ignored")


def collect() -> dict[str, None]:
    """Begins a request. What is ignored of it will be in the result."""
    _names.set(names := dict[str, None]())
    return names


def ignore(*names: str) -> None:
    _names.get({}).update(dict.fromkeys(name[:_NAME_LENGTH] for name in names))


def heed(*names: str) -> None:
    """They have an effect after all."""
    for name in names:
        _names.get({}).pop(name, None)


class Reporter:
    def __init__(self) -> None:
        self._logged: set[str] = set()

    def header(self, names: dict[str, None], path: str) -> tuple[bytes, bytes]:
        shown, length = list[str](), 0
        for name in (quote(each, errors="replace") for each in names):
            if (length := length + len(name) + 2) > _HEADER_LENGTH:
                shown.append("...")
                break
            shown.append(name)
        if new := [name for name in shown if name not in self._logged][: _LOGGED - len(self._logged)]:
            self._logged.update(new)
            logging.getLogger("roundhouse").info("Ignored", extra={"path": path, "fields": ",".join(new)})
        return HEADER.lower().encode(), ", ".join(shown).encode()
