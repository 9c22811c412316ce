"""The bodies of OpenAI's requests, and their translation. Ranges are checked by `core.requests`."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from roundhouse.api.http.body import Body, only
from roundhouse.core import limits
from roundhouse.core.checks import check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.uris import read_data_uri
from roundhouse.core.messages import FunctionCall, Image, Message, Part
from roundhouse.core.requests import Generate, Sampling, Stops
from roundhouse.core.tools import Shape, Tool, Tools

_KINDS = ("json", "regex", "choice")


ServiceTier = Literal["auto", "default", "priority", "scale", "flex"]


def thinking_options(effort: str | None) -> dict[str, Any]:
    return {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}


class Picture(Body):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class PartBody(Body):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Picture | None = None

    def read(self, where: str) -> Part:
        if self.model_fields_set != {"type", self.type}:
            raise InvalidRequest(f"{where} must have {self.type} and no other content.", f"{where}.{self.type}")
        return Image(read_data_uri(f"{where}.image_url.url", self.image_url.url)) if self.image_url else self.text or ""


class Called(Body):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the SDK's own addition to a message that it is given back


class CallBody(Body):
    id: str = ""
    type: Literal["function"] = "function"
    index: int | None = None
    function: Called


class Function(Body):
    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, json.dumps(self.parameters), self.strict)


class ToolBody(Body):
    type: Literal["function"] = "function"
    function: Function


class Chosen(Body):
    name: str


class ToolChoice(Body):
    type: Literal["function"]
    function: Chosen


class Schema(Body):
    name: str = ""
    description: str = ""
    shape: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool = False  # it always is


class Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema = Field(default_factory=Schema)


class Structured(Body):
    """As vLLM has it."""

    shape: dict[str, Any] | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: list[Any] | None = None


class MessageBody(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[PartBody], Field(fail_fast=True, max_length=limits.MESSAGES)] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[CallBody] = Field(default_factory=list, fail_fast=True)
    reasoning_content: str | None = None
    reasoning: str | None = None
    parsed: Any = None
    annotations: Annotated[Any, only([])] = None

    def read(self, where: str) -> Message:
        if self.content is None and not self.tool_calls:
            raise InvalidRequest(f"{where}.content is required.", f"{where}.content")
        if isinstance(self.content, list):
            parts = [part.read(f"{where}.content[{index}]") for index, part in enumerate(self.content)]
        else:
            parts = [self.content or ""]
        calls = [FunctionCall(each.id, each.function.name, each.function.arguments or "{}") for each in self.tool_calls]
        role, reasoning = "system" if self.role == "developer" else self.role, self.reasoning_content or self.reasoning
        return Message(role, parts, calls, reasoning or "", self.name, self.tool_call_id)


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Annotated[bool, only(False)] = False


class Common(Body):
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
    service_tier: ServiceTier = "auto"
    response_format: Format | None = None
    # Beyond OpenAI's own
    structured_outputs: Structured = Field(default_factory=Structured)
    guided_json: dict[str, Any] | None = None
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
    # Labels for OpenAI's own records, which do not bear on the answer
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

    def _generate(self, **fields: Any) -> Generate:
        for token in self.logit_bias:
            if not (token.isascii() and token.isdigit() and len(token) < 10):
                raise InvalidRequest(f"logit_bias has the key {token!r:.40}, which is not a token id.", "logit_bias")
        sampling = Sampling(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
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
        return Generate(n=self.n, sampling=sampling, stops=stops, truncate_prompt_tokens=keep, bulk=bulk, **fields)

    def _shape(self) -> Shape | None:
        form, more, schema = self.response_format, self.structured_outputs, None
        if form and form.type != "text":
            schema = {"type": "object"} if form.type == "json_object" else form.json_schema.shape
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
            Shape(kind, json.dumps(value) if kind == "json" else value, field)
            for kind, value, field in given
            if value is not None
        ]
        if len(shapes) > 1:
            raise InvalidRequest(
                f"{shapes[0].field} and {shapes[1].field} each give the answer a shape. Give one.", shapes[1].field
            )
        return shapes[0] if shapes else None


class ChatBody(Common):
    messages: list[MessageBody] = Field(fail_fast=True, max_length=limits.MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    tools: list[ToolBody] = Field(default_factory=list, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients send its opposite with that
    parallel_tool_calls: bool = True
    modalities: Annotated[Any, only(["text"])] = None
    store: Annotated[bool, only(False)] = False

    def request(self) -> Generate:
        check_whole("max_completion_tokens", self.max_completion_tokens, 1, limits.TOKENS)
        check_whole("top_logprobs", self.top_logprobs, 0, limits.TOP_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.max_completion_tokens and self.max_tokens not in (None, self.max_completion_tokens):
            raise InvalidRequest("max_tokens and max_completion_tokens differ. Give one.", "max_tokens")
        if self.add_generation_prompt == self.continue_final_message:
            raise InvalidRequest(
                "add_generation_prompt must be the opposite of continue_final_message.", "add_generation_prompt"
            )
        choice, effort = self.tool_choice, self.reasoning_effort
        offered = [] if choice == "none" else [tool.function.tool() for tool in self.tools]
        return self._generate(
            tools=Tools(
                offered,
                choice == "required",
                None if isinstance(choice, str) else choice.function.name,
                self.parallel_tool_calls,
            ),
            continue_final=self.continue_final_message,
            messages=[message.read(f"messages[{index}]") for index, message in enumerate(self.messages)],
            template_options=thinking_options(effort) | self.chat_template_kwargs,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )


class CompletionBody(Common):
    prompt: Any
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Annotated[str, only("")] = ""

    def request(self) -> Generate:
        check_whole("logprobs", self.logprobs, 0, limits.TOP_LOGPROBS)
        if self.best_of not in (None, 1, self.n):
            raise InvalidRequest("best_of above n is not implemented.", "best_of")
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        prompts = self.prompt if several else [self.prompt]
        return self._generate(prompts=prompts, max_tokens=self.max_tokens, top_logprobs=self.logprobs, echo=self.echo)
