"""The requests for all that is not text generation. Like those in `requests.py`, each checks itself."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from roundhouse.core import limits
from roundhouse.core.checks import check_keys, check_list, check_number, check_text, check_tokens, check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.diffusion import SAMPLERS
from roundhouse.core.formats.uris import is_data_uri, read_data_uri

AUDIO_FORMATS = ("mp3", "opus", "aac", "flac", "wav", "pcm")


@dataclass(frozen=True, slots=True)
class Tokens:
    """An input that the client has tokenised, special tokens included."""

    ids: Sequence[int]
    types: Sequence[int] | None = None


@dataclass(frozen=True, slots=True)
class Pair:
    first: str
    second: str


@dataclass(frozen=True, slots=True)
class Embed:
    """Yields `Vectors`. `truncate` is the number of tokens to keep: -1 for as many as fit, None to refuse."""

    task: ClassVar[str] = "embed"
    inputs: Sequence[str | Tokens]
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: int | None = None
    bulk: bool = False
    adapter: str | None = None
    stays_whole: bool = False  # the caller refuses a cut, whatever the name says

    def __post_init__(self) -> None:
        _check_items("input", self.inputs, self.truncate, Tokens)
        check_whole("dimensions", self.dimensions, 1, 2**20)
        check_text("prompt_name", self.prompt_name or "")


@dataclass(frozen=True, slots=True)
class Rerank:
    """Yields `Relevance`."""

    task: ClassVar[str] = "rerank"
    query: str
    documents: Sequence[str]
    truncate: int | None = -1
    document_tokens: int | None = None  # the most that is read of each
    bulk: bool = False

    def __post_init__(self) -> None:
        check_whole("max_tokens_per_doc", self.document_tokens, 1, limits.TOKENS)
        _check_input("query", self.query)
        _check_items("documents", self.documents, self.truncate)
        if len(self.query) * len(self.documents) > limits.BODY_BYTES:
            raise InvalidRequest(
                f"The query's length times the number of documents is over {limits.BODY_BYTES} characters.", "query"
            )


@dataclass(frozen=True, slots=True)
class Classify:
    """Yields `Labels`. Bytes are a picture's file."""

    task: ClassVar[str] = "classify"
    inputs: Sequence[str | Pair | bytes]
    top_k: int | None = None
    truncate: int | None = None
    bulk: bool = False

    def __post_init__(self) -> None:
        _check_items("input", self.inputs, self.truncate, Pair, bytes)
        check_whole("top_k", self.top_k, 1, 2**20)
        if (pictures := sum(isinstance(each, bytes) for each in self.inputs)) > limits.PICTURES:
            raise InvalidRequest(f"A request may have {limits.PICTURES} pictures, not {pictures}.", "input")


@dataclass(frozen=True, slots=True)
class Transcribe:
    """Yields `Heard`, then each `Segment`."""

    task: ClassVar[str] = "transcribe"
    audio: bytes
    translate: bool = False
    language: str | None = None
    prompt: str | None = None
    temperature: float = 0.0
    bulk: bool = False
    timed: bool = True  # otherwise a segment is a whole window, which takes less work

    def __post_init__(self) -> None:
        if not isinstance(self.audio, bytes) or not 0 < len(self.audio) <= limits.AUDIO_BYTES:
            raise InvalidRequest(f"The audio must be a file of 1 to {limits.AUDIO_BYTES} bytes.", "file")
        check_text("language", self.language or "")
        _check_input("prompt", self.prompt or "")
        check_number("temperature", self.temperature, 0, 1, required=True)


@dataclass(frozen=True, slots=True)
class Speak:
    """Yields `Accepted`, then a file in pieces of `Sound`."""

    task: ClassVar[str] = "speak"
    text: str
    voice: str | None = None
    speed: float = 1.0
    format: str = "mp3"
    bulk: bool = False

    def __post_init__(self) -> None:
        check_text("input", self.text)
        if not self.text.strip() or len(self.text) > limits.SPOKEN_CHARACTERS:
            raise InvalidRequest(f"input must have 1 to {limits.SPOKEN_CHARACTERS} characters.", "input")
        check_text("voice", self.voice or "")
        check_number("speed", self.speed, 0.25, 4, required=True)
        if self.format not in AUDIO_FORMATS:
            raise InvalidRequest(f"response_format must be one of {', '.join(AUDIO_FORMATS)}.", "response_format")


@dataclass(frozen=True, slots=True)
class Draw:
    """Yields `n` of `Picture`, whose seeds count up from `seed`. `None` leaves a setting to the model."""

    task: ClassVar[str] = "draw"
    prompt: str
    width: int | None = None
    height: int | None = None
    n: int = 1
    steps: int | None = None
    seed: int | None = None
    negative_prompt: str | None = None
    guidance_scale: float | None = None
    lora_strength: float | None = None
    sampler: str | None = None
    clip_skip: int | None = None
    format: str = "png"
    quality: int = 100  # of a lossy format
    bulk: bool = False
    adapter: str | None = None

    def __post_init__(self) -> None:
        negative = "" if self.negative_prompt is None else self.negative_prompt
        for name, text in (("prompt", self.prompt), ("negative_prompt", negative)):
            check_text(name, text)
            if len(text) > limits.PICTURE_CHARACTERS:
                raise InvalidRequest(
                    f"{name} has {len(text)} characters; the limit is {limits.PICTURE_CHARACTERS}.", name
                )
        for side in (self.width, self.height):
            if side is not None and (type(side) is not int or not 64 <= side <= limits.PICTURE_SIDE or side % 8):
                raise InvalidRequest(
                    f"Each side of size must be a multiple of 8 from 64 to {limits.PICTURE_SIDE}, not {side!r:.20}.",
                    "size",
                )
        check_whole("n", self.n, 1, limits.DRAWN_PICTURES, required=True)
        check_whole("steps", self.steps, 1, limits.PICTURE_STEPS)
        check_whole("seed", self.seed, 0, 2**63 - 1)
        check_number("guidance_scale", self.guidance_scale, 0, 50)
        check_number("lora_strength", self.lora_strength, -10, 10)
        check_whole("clip_skip", self.clip_skip, 1, 32)
        check_whole("output_compression", self.quality, 0, 100, required=True)
        if self.sampler not in (None, *SAMPLERS):
            raise InvalidRequest(f"sampler must be one of {', '.join(SAMPLERS)}.", "sampler")
        if self.format not in ("png", "jpeg", "webp"):
            raise InvalidRequest("output_format must be png, jpeg or webp.", "output_format")
        if self.format == "png" and self.quality != 100:
            raise InvalidRequest("output_compression is for an output_format of jpeg or webp.", "output_compression")


def read_size(size: object) -> tuple[int | None, int | None]:
    if size == "auto":
        return None, None
    if not isinstance(size, str) or not (found := re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})", size)):
        raise InvalidRequest("size must be auto, or WIDTHxHEIGHT such as 512x768.", "size")
    return int(found[1]), int(found[2])


@dataclass(frozen=True, slots=True)
class Call:
    """Named values for a module, an ONNX model or a pipeline. Yields a `Result`, or a `Piece` for each of a stream."""

    task: ClassVar[str] = "call"
    arguments: Mapping[str, Any]
    bulk: bool = False
    fixed: Mapping[str, Any] = field(default_factory=dict)  # further arguments, none of which may go unused
    max_time: float | None = None
    dialect: str | None = None  # the arguments are another tool's message, which the pipeline reads itself
    defaults: Mapping[str, Any] | None = None  # a chat's options, for a language model that is given none of its own
    strict: bool = False  # a module's arguments are held to its annotations, which PaddleHub's clients do not expect

    def __post_init__(self) -> None:
        check_number("timeout", self.max_time, 0, limits.SECONDS)


Task = Embed | Rerank | Classify | Transcribe | Speak | Draw | Call


def classified(inputs: Sequence[Any]) -> list[Any]:
    """Inputs as users write them: a text, a data URI, `{"text", "text_pair"?}` or `{"image"}`."""
    check_list("input", inputs, 1, limits.ITEMS)
    return [_classified(f"input[{index}]", each) for index, each in enumerate(inputs)]


def _classified(field: str, given: Any) -> Any:
    if not isinstance(given, dict):
        return read_data_uri(field, given) if is_data_uri(given) else given
    check_keys(field, given, ["image"] if "image" in given else ["text", "text_pair", "image"])
    if "image" in given:
        return given["image"] if isinstance(given["image"], bytes) else read_data_uri(field, given["image"])
    return Pair(given.get("text"), given["text_pair"]) if "text_pair" in given else given.get("text")  # type: ignore[arg-type]


def _check_items(field: str, items: Sequence[object], truncate: int | None, *others: type) -> None:
    """Each is text, or one of the `others`."""
    check_list(field, items, 1, limits.ITEMS)
    if truncate != -1:
        check_whole("truncate_prompt_tokens", truncate, 1, limits.TOKENS)
    for index, item in enumerate(items):
        where = f"{field}[{index}]"
        if not isinstance(item, others):
            _check_input(where, item)
        elif isinstance(item, Tokens):
            check_tokens(where, item.ids, 1, limits.TOKENS)
            if item.types is not None:
                check_tokens(f"{where}'s types", item.types, len(item.ids), len(item.ids))
        elif isinstance(item, Pair):
            _check_input(where, item.first)
            _check_input(where, item.second)


def _check_input(field: str, text: Any) -> None:
    check_text(field, text)
    if len(text) > limits.INPUT_CHARACTERS:  # tokenising takes a hundred times the text's size in memory
        raise InvalidRequest(f"{field} has {len(text)} characters; the limit is {limits.INPUT_CHARACTERS}.", field)
