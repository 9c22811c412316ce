"""The bodies of Anthropic's requests, and their translation."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from roundhouse.api.http.body import Body
from roundhouse.api.http.ignored import ignore
from roundhouse.api.openai.tools import Called
from roundhouse.api.thinking import thinking_fields
from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.uris import read_base64
from roundhouse.core.messages import Image, Message, Part
from roundhouse.core.requests import Generate
from roundhouse.core.tools import Shape, Tool, Tools


class Source(Body):
    type: str
    media_type: str = ""
    data: str = ""
    content: "str | list[Block]" = ""


class Block(Body):
    type: str
    text: str = ""
    source: Source | str | None = None
    title: str = ""
    context: str = ""
    id: str = ""
    name: str = ""
    input: Any = ""
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[Block] | dict[str, Any]" = ""
    is_error: bool = False
    thinking: str = ""
    signature: str = ""


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], Field(fail_fast=True)] = ""


class ToolBody(Body):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: str
    budget_tokens: int | None = None


class Format(Body):
    type: Literal["json_schema"]
    shape: dict[str, Any] = Field(alias="schema")


class Output(Body):
    format: Format | None = None
    effort: str | None = None


class CountBody(Body):
    model: str
    messages: list[Turn] = Field(fail_fast=True, max_length=limits.MESSAGES)
    system: str | Annotated[list[Block], Field(fail_fast=True)] = ""
    tools: list[ToolBody] = Field(default_factory=list, fail_fast=True)
    tool_choice: ToolChoice = Field(default_factory=lambda: ToolChoice(type="auto"))
    thinking: Thinking | None = None
    output_config: Output = Field(default_factory=Output)
    output_format: Format | None = None  # its earlier place

    def request(self, **fields: Any) -> Generate:
        turns = [*([Turn(role="system", content=self.system)] if self.system else []), *self.messages]
        choice, shape = self.tool_choice, self.output_config.format or self.output_format
        ignore(*(f"tools.{each.type}" for each in self.tools if each.type != "custom"))  # these come with no schema
        own = (each for each in self.tools if each.type == "custom")
        offered = [Tool(each.name, each.description, json.dumps(each.input_schema), each.strict) for each in own]
        messages = [message for turn in turns for message in _messages(turn)]
        return Generate(
            messages,
            tools=Tools(
                () if choice.type == "none" else offered,
                required=choice.type == "any",
                only=choice.name if choice.type == "tool" else None,
                parallel=not choice.disable_parallel_tool_use,
            ),
            shape=Shape("json", json.dumps(shape.shape), "output_config.format") if shape else None,
            continue_final=bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls,
            **self._thinking(),
            **fields,
        )

    def _thinking(self) -> dict[str, Any]:
        """Unless it is asked for, a model thinks only if its template cannot keep it from that."""
        if not self.thinking:
            ignore(*["output_config.effort"] * bool(self.output_config.effort))
            return {"template_options": {"enable_thinking": False}}
        wanted = self.thinking.type != "disabled" and (self.output_config.effort or True)
        return thinking_fields(wanted, self.thinking.budget_tokens)


class MessagesBody(CountBody):
    max_tokens: int
    stream: bool = False
    stop_sequences: list[Any] = Field(default_factory=list, fail_fast=True)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


def _messages(turn: Turn) -> Iterator[Message]:
    """A tool's result is a message of its own."""
    blocks = _blocks(turn.content or "")
    for block in (each for each in blocks if each.type == "tool_result"):
        parts = [*["Error:"] * block.is_error, *_parts(_blocks(block.content))]
        yield Message("tool", parts, tool_call_id=block.tool_use_id)
    if rest := [each for each in blocks if each.type != "tool_result"]:
        calls = [Called(name=each.name, arguments=each.input).read(each.id) for each in rest if each.type == "tool_use"]
        yield Message(turn.role, list(_parts(rest)), calls, "".join(each.thinking for each in rest))


def _blocks(content: str | list[Block] | dict[str, Any]) -> list[Block]:
    if isinstance(content, list):
        return content
    return [Block(type="text", text=content if isinstance(content, str) else json.dumps(content, ensure_ascii=False))]


def _parts(blocks: list[Block]) -> Iterator[Part]:
    for block in blocks:
        source = block.source if isinstance(block.source, Source) else Source(type="none")
        if block.type == "text":
            yield block.text
        elif block.type == "image":
            if source.type != "base64":
                raise InvalidRequest("An image needs a source of the type base64. Nothing is fetched.", "messages")
            yield Image(read_base64("An image's source.data", source.data))
        elif block.type == "document":
            if source.type not in ("text", "content"):
                raise InvalidRequest("A document's source must be text or content. A PDF cannot be read.", "messages")
            yield from filter(None, (block.title, block.context, source.data, *_parts(_blocks(source.content))))
        elif block.type == "search_result":
            yield from filter(None, (block.title, str(block.source or ""), *_parts(_blocks(block.content))))
        elif block.type == "tool_reference":
            yield f"The tool {block.tool_name} can be called."
        elif block.type not in ("tool_use", "thinking"):  # such as another server's own searches
            ignore(f"messages.content.{block.type}")
