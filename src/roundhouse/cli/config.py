"""A server's settings: from flags, then `ROUNDHOUSE_*`, then `roundhouse.toml`."""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from roundhouse.core import limits, strategy
from roundhouse.core.checks import check_keys, check_list, check_number, check_text, check_whole, unknown_key
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.sizes import parse_memory
from roundhouse.core.formats.tomlfile import reading
from roundhouse.pool.settings import SETTING_KEYS, Settings, check_name, check_options
from roundhouse.store.resolving.sources import anchored, anchored_options
from roundhouse.training.processes.launch import Program

# Kubernetes sets NAME_PORT to such an address for each Service, and so for one named roundhouse or roundhouse-rwkv.
_LINK = re.compile(r"(tcp|udp|sctp)://")


@dataclass(frozen=True)
class Declared:
    source: str
    adapter: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    engine: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    command: Sequence[str] | None = None
    on_command_line: bool = False


@dataclass(frozen=True)
class Config:
    host: str = "127.0.0.1"
    port: int = 8866
    rwkv_port: int | None = None
    instance: str | None = None
    ray: str | None = None
    strategy: str | None = None
    memory: Mapping[str, int] = field(default_factory=dict)
    threads: int | None = None
    idle_timeout: float = 0
    hang_timeout: float = limits.HANG_SECONDS
    drain_timeout: float = 60
    max_queue: int = limits.OPEN_REQUESTS
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    rate_limit: int | None = None
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    tls_cert: str | None = None
    tls_key: str | None = None
    trainers: Mapping[str, Program] = field(default_factory=dict)
    models: Mapping[str, Declared] = field(default_factory=dict)  # and the pipelines
    file: Path | None = field(default=None, compare=False)  # that it was read from
    flags: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def needs_restart_for(self, other: "Config") -> list[str]:
        return [key for key in (*_CONVERTERS, "trainers") if getattr(self, key) != getattr(other, key)]


def config_file() -> Path | None:
    """The one that is read unless another is given."""
    named = os.environ.get("ROUNDHOUSE_CONFIG")
    return Path(named or "roundhouse.toml").absolute() if named or Path("roundhouse.toml").exists() else None


def read_config(flags: Mapping[str, Any], path: Path | None = None) -> Config:
    values = _read_file(path) if (path := path or config_file()) else {}
    values |= {"file": path and path.absolute(), "flags": flags}
    for key, convert in _CONVERTERS.items():
        if flags.get(key) is not None:
            values[key] = convert(f"--{key.replace('_', '-')}", flags[key])
        elif (text := os.environ.get(variable := f"ROUNDHOUSE_{key.upper()}")) and not _LINK.match(text):
            values[key] = convert(variable, text)
    return Config(**values)


def read_pairs(pairs: Sequence[str], texts: Collection[str] = ()) -> dict[str, Any]:
    """`KEY=VALUE` arguments. A value is JSON if it can be, otherwise text; an empty one is null.

    The keys that are `texts` take as JSON only a string, or a list of them.
    """
    values: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise InvalidRequest(f"Write {key}=VALUE.")
        values[key := key.replace("-", "_")] = text or None
        with suppress(ValueError):
            value = json.loads(text)
            if key not in texts or all(isinstance(each, str) for each in (value if type(value) is list else [value])):
                values[key] = value
    return values


def _read_file(path: Path) -> dict[str, Any]:
    folder, values = path.absolute().parent, dict[str, Any]()
    with reading(path) as (document, where):
        for key, value in document.items():
            where[:] = [key]
            if key == "models":
                values[key] = _models(value, folder, where)
            elif key == "trainers":
                values[key] = _trainers(value, folder, where)
            elif key == "pipelines":
                values[key] = _pipelines(value, folder, where)
            elif key not in _CONVERTERS:
                raise unknown_key(key, key, [*_CONVERTERS, "trainers", "models", "pipelines"])
            else:
                converted = _CONVERTERS[key](key, value)
                values[key] = anchored(converted, folder) if key.startswith("tls_") else converted
        for name, pipeline in values.pop("pipelines", {}).items():
            where[:] = ["pipelines", name]
            if values.setdefault("models", {}).setdefault(name, pipeline) is not pipeline:
                raise InvalidRequest(f"A model is named {name} too.")
    return values


def _pipelines(table: object, folder: Path, where: list[str]) -> dict[str, Declared]:
    if not isinstance(table, dict):
        raise InvalidRequest(
            'Declare each pipeline under [pipelines], as NAME = "file.py" or as a table with a source.'
        )
    entries = {name: {"source": entry} if isinstance(entry, str) else entry for name, entry in table.items()}
    pipelines = _models(entries, folder, where)
    for name, pipeline in pipelines.items():
        where[1:] = [name]
        if not (pipeline.source.endswith(".py") and os.path.isfile(pipeline.source)):
            raise InvalidRequest(f"There is no Python file {pipeline.source:.500}.")
    return pipelines


def _trainers(table: object, folder: Path, where: list[str]) -> dict[str, Program]:
    if not isinstance(table, dict):
        raise InvalidRequest('Register each trainer under [trainers] as NAME = "script.py".')
    scripts = {}
    for name, entry in table.items():
        where[1:] = [name]
        given = {"script": None, **entry} if isinstance(entry, dict) else {"script": entry}
        check_keys(name, given, ("script", "python"))
        paths = {key: os.path.join(folder, os.path.expanduser(_text(key, path))) for key, path in given.items()}
        for key in (key for key, path in paths.items() if not os.path.isfile(path)):
            raise InvalidRequest(f"There is no {key} {paths[key]}.")
        scripts[name] = Program(script=paths["script"], python=paths.get("python"))
    return scripts


def _models(table: object, folder: Path, where: list[str]) -> dict[str, Declared]:
    """Keeps `where` pointing at the key that it is reading."""
    if not isinstance(table, dict):
        raise InvalidRequest("Declare each model as a table: [models.NAME].")
    models = {}
    for name, entry in table.items():
        where[1:] = [name]
        check_name(name)
        if not isinstance(entry, dict):
            raise InvalidRequest(f"Declare {name} as a table, [models.NAME], with a source.")
        for key, value in entry.items():
            where[2:] = [key]
            if key in ("source", "adapter", "engine"):
                check_text(key, value)
            elif key == "options":
                check_options(value)
            elif key == "command":
                _check_command(value, entry)
            elif key not in SETTING_KEYS and isinstance(value, dict) and "source" in value:
                raise InvalidRequest(f'A name with a dot needs quotes: [models."{name}.{key}"].')
            elif key not in SETTING_KEYS:
                raise unknown_key(key, key, ["source", "adapter", "engine", "options", "command", *SETTING_KEYS])
            elif key == "sampling" and isinstance(value, dict):
                for inner in value:
                    where[3:] = [inner]
                    Settings().changed({key: {inner: value[inner]}})
            else:
                Settings().changed({key: value})
        where[2:] = []
        command = entry.get("command") and [_program(entry["command"][0], folder), *entry["command"][1:]]
        if "source" not in entry and not command:
            raise InvalidRequest(f"The model {name} has no source.")
        source = os.path.basename(command[0]) if command else anchored(entry["source"], folder)
        adapter = anchored(entry["adapter"], folder) if "adapter" in entry else None
        settings = {key: entry[key] for key in SETTING_KEYS if key in entry}
        options = anchored_options(entry.get("options", {}), folder)
        models[name] = Declared(source, adapter, settings, entry.get("engine"), options, command)
    return models


def _check_command(words: Any, entry: Mapping[str, Any]) -> None:
    if not isinstance(words, list) or not all(isinstance(word, str) for word in words) or "{port}" not in str(words):
        raise InvalidRequest('Write a command as a list with {port} in it: ["vllm", "serve", "M", "--port", "{port}"].')
    if others := entry.keys() & {"source", "adapter", "engine"}:
        raise InvalidRequest(f"A command names its own model, so there is no {others.pop()} beside it.")


def _program(word: str, folder: Path) -> str:
    """A bare name is looked for on the PATH."""
    return os.path.join(folder, os.path.expanduser(word)) if os.path.dirname(word) else word


def _number(check: Callable[..., None], kind: type, low: float, high: float, name: str, value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError):
            value = kind(value)
    check(name, value, low, high)
    return value


def _text(name: str, value: Any) -> str:
    check_text(name, value)
    if not value.strip():
        raise InvalidRequest(f"{name} is empty.", name)
    return str(value).strip()


def _strategy(name: str, value: Any) -> str:
    strategy.parse(_text(name, value))
    return str(value)


def _list(name: str, value: Any) -> list[str]:
    items = value.split(",") if isinstance(value, str) else value
    check_list(name, items, 0, 1000)
    if "*" in (names := [_text(name, item).lower().rstrip("/") for item in items]):
        raise InvalidRequest(f"{name} takes no wildcard. Name each one.", name)
    return names


_whole, _seconds = partial(_number, check_whole, int), partial(_number, check_number, float)
_CONVERTERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(["host", "instance", "ray", "api_key", "admin_key", "tls_cert", "tls_key"], _text),
    **dict.fromkeys(["allowed_hosts", "allowed_origins"], _list),
    "port": partial(_whole, 0, 65535),
    "rwkv_port": partial(_whole, 1, 65535),
    "strategy": _strategy,
    "memory": parse_memory,
    "threads": partial(_whole, 1, 1024),
    "idle_timeout": partial(_seconds, 0, 365 * 86400),
    "hang_timeout": partial(_seconds, 1, 86400),
    "drain_timeout": partial(_seconds, 0, 86400),
    "max_queue": partial(_whole, 1, 100_000),
    "rate_limit": partial(_whole, 1, 10**7),
}
