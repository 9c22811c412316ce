"""The server's log: JSON lines in a file, and the same for people on a terminal. Neither ever holds a prompt."""

import asyncio
import json
import logging
import os
import sqlite3
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import lru_cache
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

from roundhouse.core import callers
from roundhouse.core.errors import DiskFull, is_full

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
trace_parent: ContextVar[str] = ContextVar("trace_parent", default="")  # the caller's W3C header

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
_FRAME = {"time", "level", "message", "trace"}
_CAUSES, _FRAMES = 8, 60  # that are shown of one error
_APART, _AFTER_ID = "\x02", "\x03"
_ENCODER = json.JSONEncoder(default=str)
_CONTROLS = dict.fromkeys([*range(9), *range(11, 32), *range(127, 160)])


def printable(text: str) -> str:
    """Without the control characters by which text could drive a terminal."""
    return text if text.isprintable() else text.translate(_CONTROLS)


@lru_cache(1)
def _clock(timestamp: str) -> str:
    return datetime.fromisoformat(timestamp).astimezone().strftime("%H:%M:%S")


def for_people(entry: Mapping[str, Any]) -> str:
    facts = "".join([f" {key}={value}" for key, value in entry.items() if key not in _FRAME])
    level = "" if entry["level"] == "info" else f"{entry['level']}: "
    return printable(f"{_clock(entry['time'])} {level}{entry['message']}{facts}\n{entry.get('trace', '')}".rstrip())


class Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(_ENCODER.encode if self._as_json else for_people, _entries(record)))


def _entries(record: logging.LogRecord) -> list[dict[str, Any]]:
    if "entries" in vars(record):
        return list(vars(record)["entries"])
    error, message = record.exc_info[1] if record.exc_info else None, record.getMessage()
    entry = {
        "time": _timestamp(record.created),
        "level": record.levelname.lower(),
        "message": message.partition("\n")[0] if error else message,  # in its further lines, asyncio quotes the error
        "request_id": request_id.get(),
        **{key: value for key, value in vars(record).items() if key not in _STANDARD and key[0] != "_"},
        "trace": trace_of(error) if error else None,
    }
    return [{key: value for key, value in entry.items() if value is not None}]


def trace_of(error: BaseException) -> str:
    """The types and places of an error and its causes. Their messages may quote a request, but for the system's own."""
    errors, parts = [error], []
    for each in errors:
        causes = [each.__cause__ or (None if each.__suppress_context__ else each.__context__)]
        causes += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        errors += [cause for cause in causes if cause and len(errors) < _CAUSES]
        reason = os.strerror(each.errno) if isinstance(each, OSError) and isinstance(each.errno, int) else None
        reason = getattr(each, "sqlite_errorname", None) if isinstance(each, sqlite3.Error) else reason
        reason = each.name if isinstance(each, ImportError) else reason
        frames = "".join(traceback.format_tb(each.__traceback__, -_FRAMES))
        parts.append(
            f"Traceback (most recent call last):\n{frames}{type(each).__name__}{f': {reason}' if reason else ''}"
        )
    return "\nIts cause:\n".join(parts)


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


class Requests:
    """A line for each request. Those of one turn of the loop share a record, which costs more than a small request."""

    def __init__(self) -> None:
        self._entries: list[dict[str, Any]] = []

    def add(self, facts: Mapping[str, Any]) -> None:
        if not self._entries:
            asyncio.get_running_loop().call_soon(self._write)
        self._entries.append({key: value for key, value in facts.items() if value is not None})

    def _write(self) -> None:
        common = {"time": _timestamp(time.time()), "level": "info", "message": "Request"}
        entries, self._entries = [common | each for each in self._entries], []
        logging.getLogger("roundhouse").info("Requests", extra={"entries": entries})


class _File(RotatingFileHandler):
    def _open(self) -> Any:
        return open(self.baseFilename, "a", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600))

    def handleError(self, record: logging.LogRecord) -> None:
        """The library would print a traceback for each line that a full disk loses."""
        if not is_full(sys.exception()):
            super().handleError(record)
        elif time.monotonic() > getattr(self, "_quiet_until", 0):
            self._quiet_until = time.monotonic() + 60
            with suppress(OSError):
                print(f"The log is losing lines. {DiskFull.under(self.baseFilename)}", file=sys.stderr)

    def shouldRollover(self, record: logging.LogRecord) -> bool:
        """The library's own formats each record a second time and looks at the file twice."""
        self._records: int = getattr(self, "_records", 0) + 1
        return self._records % 64 == 1 and self.stream is not None and self.stream.tell() >= self.maxBytes


def start(path: Path, console: logging.Handler | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = _File(path, maxBytes=10 * 2**20, backupCount=3)
    file.setFormatter(Formatter(as_json=True))
    if console:
        console.setFormatter(Formatter(as_json=False))
    logging.basicConfig(handlers=[file, console] if console else [file], force=True)
    logging.getLogger("roundhouse").setLevel(logging.INFO)
    _log_uncaught()


class _Relayed(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        [entry] = _entries(record)
        text = f"{record.levelname} {entry['message']}\n{entry.get('trace', '')}".rstrip()
        return f"{_APART}{info.id}{_AFTER_ID}{text}{_APART}" if (info := callers.answering.get()) else text


def relayed(output: str) -> Iterator[tuple[str | None, str]]:
    """A worker's standard error in parts, each with the id of the request that it is about, if that is known."""
    for part in output.split(_APART):
        identity, _, text = part.rpartition(_AFTER_ID)
        if text.strip():
            yield identity[:64] or None, text.strip("\n")


def start_in_worker() -> None:
    """To standard error, which the server puts in its log."""
    (handler := logging.StreamHandler()).setFormatter(_Relayed())
    logging.basicConfig(handlers=[handler])
    _log_uncaught()


def _log_uncaught() -> None:
    def log(error: BaseException | None) -> None:
        if not isinstance(error, SystemExit):
            logging.getLogger("roundhouse").error("Uncaught error", exc_info=error)

    threading.excepthook = lambda news: log(news.exc_value)
    sys.unraisablehook = lambda news: log(news.exc_value)
