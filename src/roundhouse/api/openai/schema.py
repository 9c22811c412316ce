"""The bodies of OpenAI's requests, and their translation. Ranges are checked by `core.requests`."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from roundhouse.api.http.body import Body, only, parse_json
from roundhouse.api.http.ignored import ignore
from roundhouse.api.openai.tools import (
    AllowedTools,
    CallBody,
    ToolBody,
    ToolChoice,
    chosen,
    read_tools,
)
from roundhouse.api.thinking import thinking_fields
from roundhouse.core import limits
from roundhouse.core.checks import check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.uris import read_data_uri
from roundhouse.core.messages import Image, Message, Part
from roundhouse.core.requests import Generate, Sampling, Stops
from roundhouse.core.tools import Shape

_KINDS = ("json", "regex", "choice")


class Picture(Body):
    url: str


class PartBody(Body):
    type: Literal[
        "text", "input_text", "output_text", "refusal", "image_url", "thinking", "reasoning", "redacted_thinking"
    ]
    text: str = ""
    refusal: str = ""
    thinking: str = ""
    image_url: Picture | str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        return {"type": "text", "text": data} if isinstance(data, str) else data

    def read(self, where: str) -> Part:
        if self.type != "image_url":
            return self.text or self.refusal
        if (given := self.image_url) is None:
            raise InvalidRequest(f"{where}.image_url is required.", f"{where}.image_url")
        return Image(read_data_uri(f"{where}.image_url.url", given if isinstance(given, str) else given.url))


class Schema(Body):
    name: str = ""
    description: str = ""
    shape: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False


class Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema = Field(default_factory=Schema)
    shape: dict[str, Any] | None = Field(default=None, alias="schema")  # where llama-server takes it


class Structured(Body):
    """As vLLM has it."""

    shape: dict[str, Any] | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: list[Any] | None = None
    grammar: Annotated[str, only("")] = ""


class MessageBody(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[PartBody], Field(fail_fast=True, max_length=limits.MESSAGES)] = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[CallBody] = Field(default_factory=list, fail_fast=True)
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str = ""
    function_call: Annotated[Any, only({}, {"name": "", "arguments": ""})] = None

    def read(self, where: str) -> Message:
        parts, reasoning = list[Part](), self.reasoning_content or self.reasoning or ""
        for index, part in enumerate(self.content) if isinstance(self.content, list) else ():
            if part.type in ("thinking", "reasoning", "redacted_thinking"):
                reasoning = reasoning or part.thinking or part.text
            else:
                parts.append(part.read(f"{where}.content[{index}]"))
        parts = parts if isinstance(self.content, list) else [self.content or self.refusal]
        role, calls = (
            "system" if self.role == "developer" else self.role,
            [each.read(where) for each in self.tool_calls],
        )
        return Message(role, parts, calls, reasoning, self.name or None, self.tool_call_id or None)


class StreamOptions(Body):
    include_usage: bool = False


class Unimplemented(Body):
    """Other servers' settings that would change the answer. Clients also send them switched off."""

    grammar: Annotated[str, only("")] = ""
    guided_grammar: Annotated[str, only("")] = ""
    json_schema: Annotated[Any, only({})] = None
    bad_words: Annotated[Any, only([])] = None
    allowed_token_ids: Annotated[Any, only([])] = None
    min_tokens: Annotated[int, only(0)] = 0
    use_beam_search: Annotated[bool, only(False)] = False
    mirostat: Annotated[int, only(0)] = 0
    typical_p: Annotated[float, only(1)] = 1
    dry_multiplier: Annotated[float, only(0)] = 0
    xtc_probability: Annotated[float, only(0)] = 0


class Common(Unimplemented):
    model: str
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    n: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] = Field(default_factory=dict)
    seed: int | None = None
    stop: Any = ()
    service_tier: str = "auto"
    response_format: Format | None = None
    # Beyond OpenAI's own
    structured_outputs: Structured = Field(default_factory=Structured)
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[Any] | None = None
    penalty_decay: float | None = None
    global_penalty: bool | None = None
    temperature_last: bool | None = None
    repeat_last_n: int | None = None
    cache_salt: str = ""
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: Any = ()
    stop_token_sequences: Any = ()
    encounters: Any = ()
    max_time: float | None = None
    ignore_eos: bool = False
    truncate_prompt_tokens: int | None = None
    repeat_penalty: float | None = None  # llama-server's name for it

    def _generate(self, **fields: Any) -> Generate:
        for token in self.logit_bias:
            if not (token.isascii() and token.isdigit() and len(token) < 10):
                raise InvalidRequest(f"logit_bias has the key {token!r:.40}, which is not a token id.", "logit_bias")
        sampling = Sampling(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repeat_penalty if self.repetition_penalty is None else self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=self.seed,
            penalty_decay=self.penalty_decay,
            global_penalty=self.global_penalty,
            repeat_last_n=self.repeat_last_n,
            temperature_last=self.temperature_last,
        )
        stops = Stops(
            strings=[self.stop] if isinstance(self.stop, str) else self.stop,
            token_ids=self.stop_token_ids,
            sequences=self.stop_token_sequences,
            encounters=self.encounters,
            max_time=self.max_time,
            ignore_eos=self.ignore_eos,
        )
        bulk, keep = self.service_tier == "flex", self.truncate_prompt_tokens
        fields |= {"shape": self._shape(), "cache_salt": self.cache_salt}
        return Generate(n=self.n or 1, sampling=sampling, stops=stops, truncate_prompt_tokens=keep, bulk=bulk, **fields)

    def _shape(self) -> Shape | None:
        form, more, schema = self.response_format, self.structured_outputs, None
        if form and (form.type != "text" or form.json_schema.shape):
            schema = form.shape if form.json_schema.shape is None else form.json_schema.shape
            schema = schema or {"type": "object"} if form.type == "json_object" else schema
            if schema is None:
                raise InvalidRequest("response_format.json_schema.schema is required.", "response_format")
        given: list[tuple[Any, Any, str]] = [
            ("json", schema, "response_format"),
            *(
                (kind, value, "structured_outputs")
                for kind, value in zip(_KINDS, (more.shape, more.regex, more.choice), strict=True)
            ),
            *((kind, getattr(self, f"guided_{kind}"), f"guided_{kind}") for kind in _KINDS),
        ]
        shapes = [
            Shape(
                kind,
                _schema_text(value, field) if kind == "json" else value,
                field,
                bool(form and form.json_schema.strict),
            )
            for kind, value, field in given
            if value is not None
        ]
        if len(shapes) > 1:
            raise InvalidRequest(
                f"{shapes[0].field} and {shapes[1].field} each give the answer a shape. Give one.", shapes[1].field
            )
        return shapes[0] if shapes else None


def _schema_text(schema: dict[str, Any] | str, field: str) -> str:
    try:
        return json.dumps(parse_json(schema.encode()) if isinstance(schema, str) else schema)
    except InvalidRequest:
        raise InvalidRequest(f"{field} must be a JSON schema.", field) from None


class ChatBody(Common):
    messages: list[MessageBody] = Field(fail_fast=True, max_length=limits.MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    tools: list[ToolBody] = Field(default_factory=list, fail_fast=True)
    tool_choice: Literal["none", "auto", "required", "any"] | AllowedTools | ToolChoice = "auto"
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients send its opposite with that
    parallel_tool_calls: bool = True
    store: bool | None = None
    modalities: Annotated[Any, only([], ["text"])] = None
    functions: Annotated[Any, only([])] = None  # which came before `tools`

    def request(self) -> Generate:
        check_whole("top_logprobs", self.top_logprobs, 0, limits.TOP_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            ignore("top_logprobs")
        if self.max_completion_tokens and self.max_tokens not in (None, self.max_completion_tokens):
            ignore("max_tokens")
        if self.add_generation_prompt == self.continue_final_message:
            raise InvalidRequest(
                "add_generation_prompt must be the opposite of continue_final_message.", "add_generation_prompt"
            )
        choice, mode, allowed = (
            self.tool_choice,
            self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.type,
            None,
        )
        if isinstance(choice, AllowedTools):
            mode, allowed = choice.allowed_tools.mode, {each.name for each in choice.allowed_tools.tools}
        only_one = choice.name if isinstance(choice, ToolChoice) else None
        thinking = thinking_fields(self.reasoning_effort, self.thinking_budget)
        thinking["template_options"] |= self.chat_template_kwargs
        return self._generate(
            tools=chosen(read_tools(self.tools), mode, only_one, allowed, self.parallel_tool_calls),
            continue_final=self.continue_final_message,
            messages=[message.read(f"messages[{index}]") for index, message in enumerate(self.messages)],
            max_tokens=read_length("max_completion_tokens", self.max_completion_tokens) or self.max_tokens,
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            **thinking,
        )


def read_length(field: str, tokens: int | None) -> int | None:
    """For a dialect's own name of `max_tokens`, by which an error should call it."""
    check_whole(field, None if tokens == -1 else tokens, 1, 2**64)
    return tokens


class CompletionBody(Common):
    prompt: Any
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""

    def request(self) -> Generate:
        check_whole("logprobs", self.logprobs, 0, limits.TOP_LOGPROBS)
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequest("best_of above n is not implemented.", "best_of")
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = self.prompt if several else [self.prompt]
        scoring = {"top_logprobs": self.logprobs, "echo": self.echo}
        scoring["has_usual_length"] = "max_tokens" not in self.model_fields_set
        return self._generate(prompts=prompts, max_tokens=self.max_tokens, suffix=self.suffix or None, **scoring)
