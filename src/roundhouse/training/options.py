"""What a training job can be told. `None` is worked out from the data, the base and the machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from roundhouse.core import limits
from roundhouse.core.checks import check_flag, check_keys, check_list, check_number, check_text, check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.pool.settings import read_labels
from roundhouse.traffic.filters import read_filter


@dataclass(frozen=True)
class Options:
    # Reading the data
    prompt_column: str | None = None
    answer_column: str | None = None
    system_column: str | None = None
    text_column: str | None = None
    ignore_columns: Sequence[str] = ()
    sheet: str | None = None
    encoding: str | None = None
    skip_invalid: bool = False
    max_length: int = 4096
    holdout: float = 0.1
    # Choosing among recorded traffic
    since: str | None = None
    until: str | None = None
    min_score: float | None = None
    metadata: Mapping[str, str] | None = None
    # Training
    teacher: str | None = None
    method: str = "sft"
    beta: float = 0.1  # of dpo
    mix: float | None = None
    epochs: int | None = None
    batch_size: int = 8
    learning_rate: float | None = None
    learning_rate_multiplier: float = 1.0
    rank: int | None = None
    alpha: float | None = None
    seed: int = 0
    pack_tokens: int | None = None
    gradient_checkpointing: bool | None = None
    precision: str | None = None
    load_in_4bit: bool = False
    checkpoint_seconds: float = 60
    # Launching
    backend: str | None = None
    trainer: str | None = None
    threads: int | None = None
    processes: int | None = None
    gpu_ids: Sequence[int] | None = None  # empty: the CPU
    nodes: int = 1  # of a cluster; each has the `processes` and as many GPUs
    labels: Mapping[str, str] | str | None = None  # that they must have
    # Promoting
    force: bool = False
    split: float | None = None
    shadow: bool = False
    auto: bool = False

    needs_answers: ClassVar[bool] = True

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "Options":
        check_keys("", values, OPTION_KEYS)
        return cls(**{key: value for key, value in values.items() if value is not None})

    def __post_init__(self) -> None:
        for name in (
            "prompt_column",
            "answer_column",
            "system_column",
            "text_column",
            "sheet",
            "encoding",
            "trainer",
            "teacher",
        ):
            if getattr(self, name) is not None:
                check_text(name, getattr(self, name))
        check_list("ignore_columns", self.ignore_columns, 0, limits.DATASET_COLUMNS)
        for name in self.ignore_columns:
            check_text("ignore_columns", name)
        for name in ("skip_invalid", "gradient_checkpointing", "load_in_4bit", "force", "shadow", "auto"):
            check_flag(name, getattr(self, name))
        for name, (least, most) in _WHOLE.items():
            check_whole(name, getattr(self, name), least, most)
        for name, (low, high) in _NUMBERS.items():
            check_number(name, getattr(self, name), low, high)
        read_labels(self.labels)
        read_filter(vars(self))
        if self.auto and self.split is None:
            raise InvalidRequest("auto needs a split.", "auto")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise InvalidRequest(f"{name} must be {' or '.join(choices)}.", name)
        for name, other in (
            ("backend", "trainer"),
            ("mix", "dpo"),
            ("trainer", "dpo"),
            ("teacher", "dpo"),
            ("auto", "shadow"),
        ):
            if getattr(self, name) and (self.method == other or getattr(self, other, None)):
                raise InvalidRequest(f"{name} does not go with {other}.", name)
        if self.gpu_ids is not None:
            check_list("gpu_ids", self.gpu_ids, 0, 64)
            for gpu in self.gpu_ids:
                check_whole("gpu_ids", gpu, 0, 255, required=True)
            if self.gpu_ids and (self.processes or len(self.gpu_ids)) != len(set(self.gpu_ids)):
                raise InvalidRequest("Each process needs one GPU of its own in gpu_ids.", "gpu_ids")


class Prompts(Options):
    """For a file whose rows need no answers."""

    needs_answers = False


USUAL_MIX = 0.25
OPTION_KEYS = tuple(each.name for each in fields(Options))
_CHOICES = {"precision": ("fp32", "bf16"), "backend": ("cpu", "torch"), "method": ("sft", "dpo")}
_WHOLE = {
    "max_length": (8, 2**20),
    "epochs": (1, 1000),
    "batch_size": (1, 4096),
    "rank": (1, limits.ADAPTER_RANK),
    "seed": (0, 2**63 - 1),
    "pack_tokens": (1, 2**20),
    "threads": (1, 1024),
    "processes": (1, 64),
    "nodes": (1, 64),
}
_NUMBERS = {
    "holdout": (0, 0.5),
    "mix": (0, 10),
    "beta": (1e-4, 100),
    "learning_rate": (1e-9, 1),
    "learning_rate_multiplier": (1e-3, 100),
    "alpha": (1e-3, 1e5),
    "checkpoint_seconds": (0, 86400),
    "split": (0, 1),
}
NUMERIC = (*_WHOLE, *_NUMBERS)
