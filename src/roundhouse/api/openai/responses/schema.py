"""The bodies of Responses' requests, and their translation."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from roundhouse.api.dispatch import Json
from roundhouse.api.http.body import Body, only
from roundhouse.api.http.ignored import ignore
from roundhouse.api.openai.schema import Schema, read_length
from roundhouse.api.openai.tools import Called, Function, chosen
from roundhouse.api.thinking import thinking_fields
from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.uris import read_data_uri
from roundhouse.core.messages import Image, Message, Part
from roundhouse.core.requests import Generate, Sampling
from roundhouse.core.tools import Shape, Tools

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_KINDS = ("message", "reasoning", "item_reference", "additional_tools", "tool_search_output", *_CALLS, *_RESULTS)


class PartBody(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image"]
    text: str = ""
    refusal: str = ""
    image_url: str = ""

    def read(self) -> Part:
        if self.type == "input_image":
            return Image(read_data_uri("input's image_url", self.image_url))
        return self.text or self.refusal


Content = str | Annotated[list[PartBody], Field(fail_fast=True)]


class ToolBody(Function):
    type: str = "function"
    name: str = ""
    tools: "list[ToolBody]" = Field(default_factory=list, fail_fast=True)  # of a namespace

    def echo(self) -> Json:
        usual = {"parameters": self.parameters, "strict": self.strict} if self.type == "function" else {}
        return {"type": self.type, **usual, **self.model_dump(exclude_unset=True)}


class Item(Called):
    type: str = ""  # without one it is a message, or with only an id it names a stored item
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant", "tool"] = "user"
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    output: Content | dict[str, Any] = ""
    tools: list[ToolBody] = Field(default_factory=list, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _only_known(cls, data: Any) -> Any:
        """The fields of other kinds, such as a hosted tool's, mean other things."""
        foreign = isinstance(data, dict) and data.get("type") not in (None, "", *_KINDS)
        return {"type": data["type"]} if foreign else data

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.model_fields_set == {"id"} else "message")


class ToolChoice(Body):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolBody] = Field(default_factory=list, fail_fast=True)


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"]


class Text(Body):
    format: Format = Field(default_factory=lambda: Format(type="text"))


class Reasoning(Body):
    effort: str | None = None


class CountBody(Body):
    model: str
    input: str | Annotated[list[Item], Field(fail_fast=True, max_length=limits.MESSAGES)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[ToolBody] = Field(default_factory=list, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Field(default_factory=Text)
    reasoning: Reasoning | None = None
    thinking_budget: int | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    conversation: Annotated[Any, only("")] = None
    prompt: Annotated[Any, only("")] = None

    def callable_tools(self, items: Sequence[Item]) -> dict[str, tuple[ToolBody | None, ToolBody]]:
        """Each with its namespace, by the name that the model knows it by. An item may bring more."""
        found = {}
        for group in (*self.tools, *(tool for item in items for tool in item.tools)):
            namespace = group if group.type == "namespace" else None
            for each in group.tools if namespace else [group]:
                if each.type in ("function", "custom"):
                    found[_prefix(namespace.name if namespace else "") + each.name] = namespace, each
                else:
                    ignore(f"tools.{each.type}")
        return found

    def request(self, items: Sequence[Item], **fields: Any) -> Generate:
        form, messages = self.text.format, _messages(items)
        schema = {"type": "object"} if form.type == "json_object" else form.shape
        if form.type != "text" and schema is None:
            raise InvalidRequest("text.format.schema is required.", "text.format")
        if not (messages or self.instructions):
            raise InvalidRequest("input has no message.", "input")
        return Generate(
            [*([Message("system", [self.instructions])] if self.instructions else []), *messages],
            drops_turns=self.truncation == "auto",
            truncate_prompt_tokens=-1 if self.truncation == "auto" else None,
            tools=self._chosen_tools(items),
            shape=None if form.type == "text" else Shape("json", json.dumps(schema), "text.format", form.strict),
            **thinking_fields(self.reasoning.effort if self.reasoning else None, self.thinking_budget),
            **fields,
        )

    def _chosen_tools(self, items: Sequence[Item]) -> Tools:
        choice, tools = self.tool_choice, self.callable_tools(items)
        offered = [
            each.tool(each.type, _prefix(group.name), group.description) if group else each.tool(each.type)
            for group, each in tools.values()
        ]
        mode, only_one, allowed = choice if isinstance(choice, str) else choice.mode, None, None
        if isinstance(choice, ToolChoice) and choice.type == "allowed_tools":
            named = {each.name for each in choice.tools}
            allowed = {name for name, each in tools.items() if named & {part.name for part in each if part}}
        elif isinstance(choice, ToolChoice):
            only_one = _prefix(choice.namespace) + choice.name
        return chosen(offered, mode, only_one, allowed, self.parallel_tool_calls)


class ResponsesBody(CountBody):
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    service_tier: str = "auto"
    background: Annotated[bool, only(False)] = False
    # These are only kept with the response.
    metadata: dict[str, Any] = Field(default_factory=dict)
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def generation(self, items: Sequence[Item]) -> Generate:
        return self.request(
            items,
            max_tokens=read_length("max_output_tokens", self.max_output_tokens),
            sampling=Sampling(temperature=self.temperature, top_p=self.top_p),
            bulk=self.service_tier == "flex",
        )


def _prefix(namespace: str) -> str:
    return namespace and f"{namespace.removesuffix('__')}__"


def _messages(items: Iterable[Item]) -> list[Message]:
    """An assistant's reasoning, text and calls are items of their own, and one message."""
    messages: list[Message] = []
    for item in items:
        if item.kind in _RESULTS:
            messages.append(Message("tool", list(_parts(item.output)), tool_call_id=item.call_id))
        elif item.kind == "message" and item.role != "assistant":
            messages.append(Message("system" if item.role == "developer" else item.role, list(_parts(item.content))))
        elif item.kind in ("message", "reasoning", *_CALLS):
            is_open = messages and messages[-1].role == "assistant"
            if not is_open or (item.kind not in _CALLS and any(messages[-1].parts)):
                messages.append(Message("assistant"))
            messages[-1] = _with_item(messages[-1], item)
        elif item.kind == "compaction":
            raise InvalidRequest("input has a compaction, which only the server that made it can read.", "input")
        elif not item.tools:
            ignore(f"input.{item.kind}")
    return messages


def _with_item(answer: Message, item: Item) -> Message:
    if item.kind in _CALLS:
        call = replace(item.read(item.call_id), name=_prefix(item.namespace) + item.name)
        return replace(answer, tool_calls=[*answer.tool_calls, call])
    if item.kind == "message":
        return replace(answer, parts=list(_parts(item.content)))
    texts = (each for each in _parts(item.content or item.summary) if isinstance(each, str))
    return replace(answer, reasoning="\n\n".join(filter(None, (answer.reasoning, "".join(texts)))))


def _parts(content: Content | Json) -> Iterator[Part]:
    if isinstance(content, list):
        yield from (part.read() for part in content)
    else:
        yield content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
