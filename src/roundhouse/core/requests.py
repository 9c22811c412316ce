"""What engines are asked. A request checks itself when it is made, so every dialect refuses the same input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from roundhouse.core import limits
from roundhouse.core.checks import check_flag, check_list, check_number, check_text, check_tokens, check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.messages import Message, check_messages
from roundhouse.core.tasks import Task
from roundhouse.core.tools import Shape, Tools

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def thinking_settings(wanted: bool | str | None, budget: int | None = None) -> dict[str, Any]:
    """Of a `Generate`. `wanted` may be an effort. Off is also a budget of 0, since many templates have no switch."""
    effort = wanted.lower() if isinstance(wanted, str) else "none" if wanted is False or budget == 0 else None
    options: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
    if wanted is not None or budget is not None:
        options["enable_thinking"] = effort != "none"
    return {"template_options": options, "thinking_budget": 0 if effort == "none" else None if budget == -1 else budget}


@dataclass(frozen=True, slots=True)
class Sampling:
    """How the next token is picked. `None` leaves a setting to the model's generation config."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    penalty_decay: float | None = None  # each token's count is multiplied by this at every step
    global_penalty: bool | None = None  # presence and frequency count the prompt too
    repeat_last_n: int | None = None  # the penalties count only so many of the latest tokens; -1 is all
    temperature_last: bool | None = None  # it applies after top-k, top-p and min-p

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 100)
        check_whole("top_k", self.top_k, -1, limits.TOKENS)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_whole("repeat_last_n", self.repeat_last_n, -1, limits.TOKENS)
        check_number("penalty_decay", self.penalty_decay, 0, 1)
        for name in ("global_penalty", "temperature_last"):
            check_flag(name, getattr(self, name))
        check_whole("seed", self.seed, -(2**63), 2**64 - 1)
        if not isinstance(self.logit_bias, Mapping):
            raise InvalidRequest("logit_bias must map token ids to numbers.", "logit_bias")
        check_tokens("logit_bias", list(self.logit_bias), 0, limits.LOGIT_BIASES)
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, -100, 100, required=True)


@dataclass(frozen=True, slots=True)
class Stops:
    """What ends a generation early. `encounters` is cycled over the strings, then the ids, then the sequences."""

    strings: Sequence[str] = ()
    token_ids: Sequence[int] = ()
    sequences: Sequence[Sequence[int]] = ()
    encounters: Sequence[int] = ()
    max_time: float | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        check_list("stop", self.strings, 0, limits.STOPS)
        object.__setattr__(self, "strings", tuple(each for each in self.strings if each not in ("", None)))
        for string in self.strings:
            check_text("stop", string)
            if len(string) > limits.STOP_LENGTH:
                raise InvalidRequest(f"A stop may have {limits.STOP_LENGTH} characters.", "stop")
        check_tokens("stop_token_ids", self.token_ids, 0, limits.STOPS)
        check_list("stop_token_sequences", self.sequences, 0, limits.STOPS)
        for sequence in self.sequences:
            check_tokens("stop_token_sequences", sequence, 1, limits.STOP_LENGTH)
        check_list("encounters", self.encounters, 0, 3 * limits.STOPS)
        for count in self.encounters:
            check_whole("encounters", count, 1, limits.TOKENS, required=True)
        stops = len(self.strings) + len(self.token_ids) + len(self.sequences)
        if len(self.encounters) > stops:
            raise InvalidRequest(f"encounters has {len(self.encounters)} counts for {stops} stops.", "encounters")
        check_number("max_time", self.max_time, 0, limits.SECONDS)


@dataclass(frozen=True, slots=True)
class Generate:
    """Answer one conversation, or continue each of several prompts, `n` times."""

    task: ClassVar[str] = "generate"
    messages: Sequence[Message] | None = None
    prompts: Sequence[str | Sequence[int]] = ()
    template_options: Mapping[str, str | int | float | bool | None] = field(default_factory=dict)
    max_tokens: int | None = None  # an answer ends with the context at the latest. -1 is the same as None
    n: int = 1
    sampling: Sampling = field(default_factory=Sampling)
    stops: Stops = field(default_factory=Stops)
    top_logprobs: int | None = None  # None: no log-probabilities; 0: only the chosen token's
    echo: bool = False
    score_from: int = 0  # with `echo`, the first position whose logits matter; what lies before may come from the cache
    truncate_prompt_tokens: int | None = None  # -1: as many as fit
    bulk: bool = False  # gives way to other requests
    adapter: str | None = None  # the key of an attached adapter
    tools: Tools = field(default_factory=Tools)
    shape: Shape | None = None
    continue_final: bool = False  # the last message is the start of the answer
    cache_salt: str = ""  # only requests with the same share the prefix cache
    cache_owner: str = ""  # likewise; the server sets it, from the caller's key
    only_count: bool = False  # only the prompt's tokens are wanted, which an engine may find without running it
    thinking_budget: int | None = None  # tokens of reasoning, after which the model is made to answer
    streams_calls: bool = False  # a call's arguments are wanted as they are made, though they may never be whole
    drops_turns: bool = False  # the oldest turns of a conversation that does not fit are left out
    suffix: str | None = None  # the answer is what lies between the prompt and this
    earlier_tokens: Sequence[int] | None = None  # that the last message follows. With any list, `Finish` has `tokens`
    as_rwkv_runner: bool = False  # its prompt is read, and its tokens are drawn, by that tool's rules
    has_usual_length: bool = False  # `max_tokens` is only its dialect's default

    def __post_init__(self) -> None:
        if type(self.max_tokens) is int and (self.max_tokens == -1 or self.max_tokens > limits.TOKENS):
            object.__setattr__(self, "max_tokens", None)
        check_whole("thinking_budget", self.thinking_budget, 0, 2**63)
        check_text("suffix", self.suffix or "")
        check_tokens("context", self.earlier_tokens or (), 0, limits.TOKENS)
        if self.suffix is not None and (self.echo or not all(isinstance(each, str) for each in self.prompts)):
            raise InvalidRequest("A suffix needs a prompt that is text, and no echo.", "suffix")
        if self.messages is not None:
            check_messages(self.messages)
        else:
            check_list("prompt", self.prompts, 1, limits.CHOICES)
        for prompt in self.prompts:
            if isinstance(prompt, str):
                check_text("prompt", prompt)
            else:
                check_tokens("prompt", prompt, 1, limits.TOKENS)
        check_text("cache_salt", self.cache_salt)
        last = self.messages[-1] if self.messages else None
        if self.continue_final and not (last and last.role == "assistant" and not last.images):
            raise InvalidRequest("Only an assistant's text, as the last message, can be continued.", "messages")
        check_template_options(self.template_options)
        check_whole("max_tokens", self.max_tokens, 0 if self.echo else 1, limits.TOKENS)
        check_whole("n", self.n, 1, limits.CHOICES // max(1, len(self.prompts)), required=True)
        check_whole("top_logprobs", self.top_logprobs, 0, limits.TOP_LOGPROBS)
        if self.truncate_prompt_tokens != -1:
            check_whole("truncate_prompt_tokens", self.truncate_prompt_tokens, 1, limits.TOKENS)

    @property
    def choices(self) -> int:
        return self.n * max(1, len(self.prompts))

    @property
    def pictures(self) -> list[bytes]:
        return [image.data for message in self.messages or () for image in message.images]


def check_template_options(options: Mapping[str, object]) -> None:
    where = "chat_template_kwargs"
    if not isinstance(options, Mapping):
        raise InvalidRequest(f"{where} must map names to values.", where)
    for name, value in options.items():
        check_text(where, name)
        if isinstance(value, str):
            check_text(where, value)
        elif not isinstance(value, bool):
            check_number(where, value, -(2**53), 2**53)


@dataclass(frozen=True, slots=True)
class Tokenize:
    """Yields `Tokenized`: of a text, of the prompt that a chat would have, or of tokens whose pieces are wanted."""

    task: ClassVar[str] = "tokenize"
    given: str | Sequence[int] | Generate
    add_special: bool = False  # those that the tokenizer puts around a text
    parse_special: bool = True  # or else the spelling of a special token is only text
    bulk: bool = False
    adapter: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.given, str):
            check_text("content", self.given)
            if len(self.given) > limits.TRUNCATED_CHARACTERS:
                raise InvalidRequest(f"The text may have {limits.TRUNCATED_CHARACTERS} characters.", "content")
        elif not isinstance(self.given, Generate):
            check_tokens("tokens", self.given, 0, limits.TOKENS)


@dataclass(frozen=True, slots=True)
class Attach:
    """Load an adapter beside the model, for requests that name its key. Yields its `Footprint`."""

    task: ClassVar[str] = "adapt"
    key: str
    files: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Detach:
    task: ClassVar[str] = "adapt"
    key: str


@dataclass(frozen=True, slots=True)
class DropCaches:
    """For an engine whose caches have grown: empty them, unless it is busy. Yields the `Footprint` that is freed."""

    task: ClassVar[str] = "adapt"


@dataclass(frozen=True, slots=True)
class Score:
    """Measure an example, `{"messages": [...]}` or `{"text": ...}`, on the tokens that training would learn."""

    task: ClassVar[str] = "adapt"
    example: Mapping[str, Any]
    adapter: str | None = None


@dataclass(frozen=True, slots=True)
class Inspect:
    """Yields a `Result` with the state of each op of a pipeline."""

    task: ClassVar[str] = "inspect"


Question = Generate | Tokenize | Task
"""What clients may ask."""

Request = Question | Score | Attach | Detach | DropCaches | Inspect
