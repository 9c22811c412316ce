"""What engines yield."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["end", "stop", "length", "deadline"]


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a slow part of loading has come."""

    task: str
    done: int
    total: int


@dataclass(frozen=True, slots=True)
class Footprint:
    """Bytes that a model or an adapter needs, by resource: "ram", "cuda:0", ..."""

    private: Mapping[str, int]  # once loaded
    growth: Mapping[str, int] = field(default_factory=dict)  # the most that it takes on top: KV cache and buffers
    shared: Mapping[str, int] = field(default_factory=dict)  # mapped files, by a name for their content
    capacity: Mapping[str, int] = field(default_factory=dict)  # of the GPUs that it uses


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """How a loaded model runs."""

    engine: str
    strategy: str
    backend: str
    context: int
    chat: bool
    reason: str = ""  # why this strategy
    gpu_memory: Mapping[str, int] = field(default_factory=dict)  # measured


@dataclass(frozen=True, slots=True)
class Accepted:
    """The first event of a generation: the request is valid, and queued."""


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token and the model's own log-probability of it, which the first token of a prompt lacks."""

    token: int
    piece: bytes
    logprob: float | None
    top: Sequence["Logprob"] = ()


@dataclass(frozen=True, slots=True)
class Delta:
    """More of one choice. Text is final: it holds no part of a stop and no part of a character."""

    choice: int
    text: str
    logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True, slots=True)
class Finish:
    """One choice has ended: by the model's `end` token, the request's `stop`, its `length` or its `deadline`."""

    choice: int
    reason: FinishReason
    stop: str | int | Sequence[int] | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    """The last event of a generation."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    truncated_tokens: int


@dataclass(frozen=True, slots=True)
class Scored:
    loss: float  # summed over the tokens
    tokens: int
    exact: bool  # whether greedy decoding gives just these tokens


Event = Scored | Progress | Footprint | ModelInfo | Accepted | Delta | Finish | Usage
