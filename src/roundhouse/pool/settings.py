"""A name's grammar, and its settings."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from roundhouse.core import limits, strategy
from roundhouse.core.behaviour import BEHAVIOUR_KEYS, Behaviour
from roundhouse.core.checks import check_flag, check_keys, check_number, check_text, check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.sizes import parse_size
from roundhouse.core.requests import Generate, Sampling

_PART = r"[A-Za-z0-9_][A-Za-z0-9._-]*"
_NAME = re.compile(rf"({_PART}/)?{_PART}(:{_PART})?")
_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,316}")
BERT_SERVICE = "bert_service"  # the name that answers on PaddleHub's route of that name
SAMPLING_KEYS = tuple(each.name for each in fields(Sampling) if each.name != "logit_bias")


def is_name(name: str) -> bool:
    return len(name) <= limits.NAME_LENGTH and bool(_NAME.fullmatch(name))


def plain_name(name: str) -> str:
    """Without what Ollama's clients add to one."""
    return name.removesuffix(":latest").removeprefix("hf.co/").removeprefix("huggingface.co/")


def known_as(name: str, names: Collection[str]) -> str:
    """Its spelling among `names`, if it has one. To Ollama, the letters' case does not matter."""
    if name in names:
        return name
    alike = [each for each in names if plain_name(each).lower() == plain_name(name).lower()]
    return next((each for each in alike if plain_name(each) == plain_name(name)), alike[0] if len(alike) == 1 else name)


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


def read_labels(value: Any) -> dict[str, str] | None:
    """A table, or `KEY=VALUE,KEY=VALUE` as `ray start --labels` takes it."""
    if isinstance(value, str):
        value = {key.strip(): text.strip() for key, _, text in (each.partition("=") for each in value.split(","))}
    check_labels(value)
    return value or None


def check_labels(labels: object) -> None:
    if labels is None:
        return
    texts = [*labels, *labels.values()] if isinstance(labels, dict) and len(labels) <= limits.LABELS else [None]
    if not all(isinstance(each, str) and _LABEL.fullmatch(each) for each in texts):
        raise InvalidRequest(f'labels must be up to {limits.LABELS} of a node\'s, such as {{"zone": "a"}}.', "labels")


def check_gpus(gpus: Any) -> None:
    check_number("gpus", gpus, 0, limits.WORKERS)
    if gpus and (gpus < 0.01 or (gpus > 1 and gpus % 1)):
        raise InvalidRequest("gpus must be a whole number, or a share of one from 0.01.", "gpus")


@dataclass(frozen=True)
class Settings(Behaviour):
    """They outlast swaps. Changing those in `placement` or `behaviour` makes a new version."""

    strategy: str | None = None
    kv_cache: int | None = None
    labels: Mapping[str, str] | None = None
    gpus: float | None = None
    workers: int = 1  # the fewest while it is loaded. With 0, it is unloaded after an idle `cooldown`
    max_workers: int | None = None
    target_load: int = 8  # open requests for each worker, beyond which another is started
    cooldown: float = 60  # for which a worker must not have been needed before it is stopped
    pinned: bool = False
    shared_cache: bool = False  # all keys share the prefix cache
    record: bool | float = False  # its conversations, or this share of them
    trace_inputs: bool = False  # the trace of a pipeline's failed request keeps its input
    idle_timeout: float | None = None  # None: as the server says; 0: never
    sampling: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.strategy is not None:
            check_text("strategy", self.strategy)
            strategy.parse(self.strategy)
        self.check_behaviour()
        check_labels(self.labels)
        check_gpus(self.gpus)
        check_whole("workers", self.workers, 0, limits.WORKERS, required=True)
        check_whole("max_workers", self.max_workers, max(1, self.workers), limits.WORKERS)
        check_whole("target_load", self.target_load, 1, limits.OPEN_SEQUENCES, required=True)
        check_number("cooldown", self.cooldown, 0.1, 86400, required=True)
        for name in ("pinned", "shared_cache", "trace_inputs"):
            check_flag(name, getattr(self, name), required=True)
        if not isinstance(self.record, bool | int | float) or not 0 <= self.record <= 1:
            raise InvalidRequest("record must be true, false, or a share from 0 to 1.", "record")
        check_number("idle_timeout", self.idle_timeout, 0, 365 * 86400)
        check_keys("sampling", self.sampling, SAMPLING_KEYS)
        Sampling(**self.sampling)

    @property
    def placement(self) -> tuple[object, ...]:
        return self.strategy, self.kv_cache, self.labels, self.gpus

    @property
    def stored(self) -> dict[str, Any]:
        """A version holds the others."""
        return {key: value for key, value in asdict(self).items() if key not in BEHAVIOUR_KEYS}

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        """A null puts a setting, or one key of `sampling`, back to its default."""
        check_keys("", changes, SETTING_KEYS)
        values = asdict(self) | dict(changes)
        if changes.get("kv_cache") is not None:
            values["kv_cache"] = parse_size("kv_cache", changes["kv_cache"])
        if isinstance(stop := values["stop"], str) and stop:
            values["stop"] = [stop]
        values |= {key: None for key in BEHAVIOUR_KEYS if values[key] in ("", [])}
        if "labels" in changes:
            values["labels"] = read_labels(changes["labels"])
        if changes.get("sampling") is not None:
            check_keys("sampling", changes["sampling"], SAMPLING_KEYS)
            merged = {**self.sampling, **changes["sampling"]}
            values["sampling"] = {name: value for name, value in merged.items() if value is not None}
        return Settings(**{name: value for name, value in values.items() if value is not None})

    def apply(self, request: Generate) -> Generate:
        left_open = {name: value for name, value in self.sampling.items() if getattr(request.sampling, name) is None}
        return replace(request, sampling=replace(request.sampling, **left_open)) if left_open else request


SETTING_KEYS = tuple(each.name for each in fields(Settings))


def in_place_of_all(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The changes that leave a name with no behaviour or sampling but what is among these."""
    sampling = dict.fromkeys(SAMPLING_KEYS) | dict(settings.get("sampling", {}))
    return dict.fromkeys(BEHAVIOUR_KEYS) | dict(settings) | {"sampling": sampling}
