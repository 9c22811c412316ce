"""How requests and events are written on a worker's pipe: msgpack, with a closed set of dataclasses. No pickle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import msgpack

from roundhouse.core import events, messages, requests, tasks, tools
from roundhouse.core.spec import ModelSpec


@dataclass(frozen=True, slots=True)
class Plan:
    """The first call to a worker. It yields the model's `Footprint`."""

    spec: ModelSpec
    budget: Mapping[str, int]
    replica: int = 0
    cores: int = 1


@dataclass(frozen=True, slots=True)
class Load:
    """The second call. It yields `Progress`, then `ModelInfo`."""


@dataclass(frozen=True, slots=True)
class Grant:
    """The cores that the worker may use from its next step on."""

    threads: int


@dataclass(frozen=True, slots=True)
class Ping:
    """Yields the seconds for which the worker has been in one step."""


@dataclass(frozen=True, slots=True)
class Forward:
    """A worker's call to another model."""

    model: str
    request: requests.Request
    scope: int | None = None


@dataclass(frozen=True, slots=True)
class Grow:
    """A worker's call for more memory, as `Host.grow` describes it. Yields whether it is granted."""

    size: int
    needed: bool


@dataclass(frozen=True, slots=True)
class Scoped:
    """A request, whose it is, and a number that comes back with each `Forward` that answering it takes."""

    scope: int | None
    owner: str
    request: requests.Request
    info: Sequence[Any] | None = None  # a `RequestInfo`, for users' code


_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kinds in (
        *(vars(each).values() for each in (events, messages, requests, tasks, tools)),
        (ModelSpec, Plan, Load, Grant, Ping, Forward, Grow, Scoped),
    )
    for kind in kinds
    if isinstance(kind, type) and is_dataclass(kind)
}
_FIELDS = {name: [each.name for each in fields(kind) if each.init] for name, kind in _TYPES.items()}
_BY_KEYWORD = {name for name, kind in _TYPES.items() if any(each.kw_only for each in fields(kind))}  # which is slower
_DATACLASS = 1


def pack(value: object) -> bytes:
    return bytes(msgpack.packb(value, default=_to_extension, buf_size=512))  # its own 256 KiB are slow to get


def unpacker() -> Any:
    """Feed it bytes as they come, and iterate over it for whole values."""
    return msgpack.Unpacker(ext_hook=_from_extension, strict_map_key=False, max_buffer_size=2**30)


def _to_extension(value: Any) -> Any:
    name = type(value).__name__
    if _TYPES.get(name) is not type(value):
        raise TypeError(f"A {name} cannot be sent to another process.")
    return msgpack.ExtType(_DATACLASS, pack([name, *[getattr(value, field) for field in _FIELDS[name]]]))


def _from_extension(_: int, data: bytes) -> Any:
    name, *values = msgpack.unpackb(data, ext_hook=_from_extension, strict_map_key=False)
    return (
        _TYPES[name](**dict(zip(_FIELDS[name], values, strict=True))) if name in _BY_KEYWORD else _TYPES[name](*values)
    )
