"""The server's log: JSON lines in a file, and the same for people on a terminal. Neither ever holds a prompt."""

import json
import logging
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
trace_parent: ContextVar[str] = ContextVar("trace_parent", default="")  # the caller's W3C header

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_ENCODER = json.JSONEncoder(default=str)
_CONTROLS = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)])


def printable(text: str) -> str:
    """Without the control characters by which text could drive a terminal."""
    return text.translate(_CONTROLS)


def for_people(entry: Mapping[str, Any]) -> str:
    facts = "".join(
        f" {key}={value}" for key, value in entry.items() if key not in ("time", "level", "message", "trace")
    )
    time = datetime.fromisoformat(entry["time"]).astimezone().strftime("%H:%M:%S")
    level = "" if entry["level"] == "info" else f"{entry['level']}: "
    return printable(f"{time} {level}{entry['message']}{facts}\n{entry.get('trace', '')}".rstrip())


class Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": request_id.get(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD},
            "trace": self.formatException(record.exc_info) if record.exc_info else None,
        }
        present = {key: value for key, value in entry.items() if value is not None}
        return _ENCODER.encode(present) if self._as_json else for_people(present)


class _File(RotatingFileHandler):
    def shouldRollover(self, record: logging.LogRecord) -> bool:
        """The library's own formats each record a second time and looks at the file twice."""
        self._records: int = getattr(self, "_records", 0) + 1
        return self._records % 64 == 1 and self.stream is not None and self.stream.tell() >= self.maxBytes


def start(path: Path, console: logging.Handler | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = _File(path, maxBytes=10 * 2**20, backupCount=3, encoding="utf-8")
    file.setFormatter(Formatter(as_json=True))
    if console:
        console.setFormatter(Formatter(as_json=False))
    logging.basicConfig(handlers=[file, console] if console else [file], force=True)
    logging.getLogger("roundhouse").setLevel(logging.INFO)
