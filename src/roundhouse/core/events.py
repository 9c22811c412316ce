"""What engines yield."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from roundhouse.core.formats.arrays import Array

FinishReason = Literal["end", "stop", "length", "deadline", "tools"]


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
    growth: Mapping[str, int] = field(default_factory=dict)  # what it may take on top unasked: caches and buffers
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
    tasks: Sequence[str] = ()  # the `task` of each request that it answers; none for whatever it is sent
    details: Mapping[str, Any] = field(default_factory=dict)  # a pipeline's graph, code's `input`, RWKV's version
    abilities: Sequence[str] = ()  # "tools", "thinking", "vision" and "insert"


@dataclass(frozen=True, slots=True)
class Accepted:
    """The first event of a generation: the request is valid, and queued."""

    prompt_tokens: int = 0  # if they are known yet
    ignored: Sequence[str] = ()  # the names of what the request asked for in vain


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
    reasoning: str = ""  # which comes before `text`


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call, whose arguments are a JSON object. If the request `streams_calls`, more of one's arguments."""

    choice: int
    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Finish:
    """One choice has ended: by its `end` token, the request's `stop`, `length` or `deadline`, or calling `tools`."""

    choice: int
    reason: FinishReason
    stop: str | int | Sequence[int] | None = None
    tokens: Sequence[int] = ()  # of the prompt and the answer, if the request has `earlier_tokens`
    extra: Mapping[str, Any] | None = None  # what a pipeline gave beside its text


@dataclass(frozen=True, slots=True)
class Usage:
    """The last event of a request that has tokens."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    truncated_tokens: int
    reasoning_tokens: int = 0  # of the completion's
    drafted_tokens: int = 0  # by speculative decoding
    accepted_tokens: int = 0  # of those, the right ones
    queue_seconds: float = field(default=0, compare=False)  # in the engine, before its first step
    decoding_seconds: float = field(default=0, compare=False)  # from its first token on, if the engine knows


@dataclass(frozen=True, slots=True)
class Tokenized:
    tokens: Sequence[int]
    pieces: Sequence[bytes]
    text: str  # that they decode to


@dataclass(frozen=True, slots=True)
class Scored:
    loss: float  # summed over the tokens
    tokens: int


@dataclass(frozen=True, slots=True)
class Vectors:
    """A float32 row for each input, and the tokens that were cut from each."""

    rows: Array
    truncated: Sequence[int]


@dataclass(frozen=True, slots=True)
class Relevance:
    scores: Sequence[float]
    truncated: Sequence[int]


@dataclass(frozen=True, slots=True)
class Labels:
    """For each input: its `label`, `score` and all `scores`; or its `entities`."""

    items: Sequence[Mapping[str, Any]]
    truncated: Sequence[int]


@dataclass(frozen=True, slots=True)
class Heard:
    language: str
    seconds: float
    damaged: bool = False  # the file has more than those seconds, which cannot be decoded

    @property
    def warning(self) -> dict[str, str]:
        cut = f"The recording is damaged. Only the {self.seconds:.1f} seconds that can be decoded were transcribed."
        return {"warning": cut} if self.damaged else {}


@dataclass(frozen=True, slots=True)
class Segment:
    """Some speech. The fields from `window` to `silence` describe the 30 seconds that it was heard in."""

    start: float
    end: float
    text: str
    tokens: Sequence[int]
    window: float
    temperature: float
    logprob: float
    compression: float
    silence: float
    words: Sequence[tuple[str, float, float]] = ()  # each with its start and its end


@dataclass(frozen=True, slots=True)
class Sound:
    data: bytes


@dataclass(frozen=True, slots=True)
class Picture:
    data: bytes  # its file
    seed: int
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class Result:
    """JSON data, which may also hold bytes and `Array`s."""

    value: Any


@dataclass(frozen=True, slots=True)
class Piece:
    """One value of a stream."""

    value: Any


STAGES = ("wait", "preprocess", "process", "postprocess", "handover")


@dataclass(frozen=True, slots=True)
class Trace:
    """A pipeline's request, which began at this time since the epoch.

    A span is an attempt by an op: its name, when it was queued, the seconds of each of the `STAGES`, and its error's
    code or None.
    """

    began: float
    spans: Sequence[Sequence[Any]]
    failure: Mapping[str, Any] | None = None  # the details of the `OpFailed` that ended it


Event = (Scored | Progress | Footprint | ModelInfo | Accepted | Delta | Finish | Usage | Tokenized) | (
    Vectors | Relevance | Labels | Heard | Segment | Sound | Picture | Result | Piece | Trace | ToolCall
)
