"""A name's grammar, and its settings."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from roundhouse.core import limits, strategy
from roundhouse.core.checks import check_keys, check_number, check_text, check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.requests import Generate, Sampling
from roundhouse.core.sizes import parse_size

_PART = r"[A-Za-z0-9_][A-Za-z0-9._-]*"
_NAME = re.compile(rf"({_PART}/)?{_PART}(:{_PART})?")
BERT_SERVICE = "bert_service"  # the name that answers on PaddleHub's route of that name
SAMPLING_KEYS = tuple(each.name for each in fields(Sampling) if each.name != "logit_bias")


def is_name(name: str) -> bool:
    return len(name) <= limits.NAME_LENGTH and bool(_NAME.fullmatch(name))


def check_name(name: str) -> None:
    if not is_name(name):
        raise InvalidRequest(
            f"{name!r:.80} cannot be a model's name. A name is [org/]name[:tag], of up to {limits.NAME_LENGTH} "
            "letters, digits, dots, dashes and underscores.",
            "name",
        )


def check_options(options: object) -> None:
    """An engine's options are stored, hashed and sent as they are, so they must be plain JSON."""
    try:
        text = json.dumps(options, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"options must be JSON data: {error!s:.200}.", "options") from None
    if not isinstance(options, dict) or len(text) > limits.CONFIG_BYTES:
        raise InvalidRequest(f"options must map names to values, in up to {limits.CONFIG_BYTES} bytes.", "options")


@dataclass(frozen=True)
class Settings:
    """They outlast swaps. `strategy` and `kv_cache` are part of a version, so changing them makes a new one."""

    strategy: str | None = None
    kv_cache: int | None = None
    workers: int = 1
    pinned: bool = False
    idle_timeout: float | None = None  # None: as the server says; 0: never
    sampling: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.strategy is not None:
            check_text("strategy", self.strategy)
            strategy.parse(self.strategy)
        check_whole("workers", self.workers, 1, limits.WORKERS, required=True)
        if not isinstance(self.pinned, bool):
            raise InvalidRequest("pinned must be true or false.", "pinned")
        check_number("idle_timeout", self.idle_timeout, 0, 365 * 86400)
        check_keys("sampling", self.sampling, SAMPLING_KEYS)
        Sampling(**self.sampling)

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        """A null puts a setting, or one key of `sampling`, back to its default."""
        check_keys("", changes, SETTING_KEYS)
        values = asdict(self) | dict(changes)
        if changes.get("kv_cache") is not None:
            values["kv_cache"] = parse_size("kv_cache", changes["kv_cache"])
        if changes.get("sampling") is not None:
            check_keys("sampling", changes["sampling"], SAMPLING_KEYS)
            merged = {**self.sampling, **changes["sampling"]}
            values["sampling"] = {name: value for name, value in merged.items() if value is not None}
        return Settings(**{name: value for name, value in values.items() if value is not None})

    def apply(self, request: Generate) -> Generate:
        left_open = {name: value for name, value in self.sampling.items() if getattr(request.sampling, name) is None}
        return replace(request, sampling=replace(request.sampling, **left_open)) if left_open else request


SETTING_KEYS = tuple(each.name for each in fields(Settings))
