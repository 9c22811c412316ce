"""The bodies of Ollama's requests."""

import json
import math
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from roundhouse.api.dispatch import Json
from roundhouse.api.http.body import Body, only, whole
from roundhouse.api.http.ignored import ignore
from roundhouse.api.openai.tools import CallBody, ToolBody, read_tools
from roundhouse.api.thinking import thinking_fields
from roundhouse.core import limits
from roundhouse.core.behaviour import is_jinja
from roundhouse.core.calls.translation import generate_fields
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.uris import read_base64
from roundhouse.core.messages import Image, Message, Part
from roundhouse.core.requests import Generate
from roundhouse.core.tools import Shape, Tools
from roundhouse.pool.settings import Settings

_OPTIONS = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"} | {
    name: name
    for name in (
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "seed",
        "stop",
        "presence_penalty",
        "frequency_penalty",
        "repeat_last_n",
    )
}
_OF_A_NAME = {"stop": "stop", "num_predict": "max_tokens"}  # which are no part of its sampling
_REPEAT_LAST_N = 64  # Ollama's default
_OFF = {"mirostat": (0,), "typical_p": (0, 1), "tfs_z": (0, 1)}
_UNSET = {"num_predict": (0, -1, -2), "seed": (-1,), "repeat_penalty": (0,)}
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}


class Asking(Body):
    model: str
    options: dict[str, Any] = Field(default_factory=dict)
    keep_alive: float | str | None = None

    def seconds_alive(self) -> float | None:
        """Infinite for ever."""
        if (given := self.keep_alive) is None or given == "":
            return None
        part = r"(\d{1,12}(?:\.\d+)?)(ns|us|µs|ms|s|m|h|$)"
        if (isinstance(given, str) and not re.fullmatch(rf"-?(?:{part})+", given[:100])) or given != given:
            raise InvalidRequest("keep_alive must be seconds, or a duration such as 5m.", "keep_alive")
        seconds = (
            sum(float(n) * _UNITS[unit] for n, unit in re.findall(part, given[:100]))
            if isinstance(given, str)
            else given
        )
        return math.inf if str(given).startswith("-") else seconds


class Generating(Asking):
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | str | None = None
    thinking_budget: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    truncate: bool = True

    def settings(self) -> Json:
        """As the fields of a `Generate`."""
        schema = json.dumps(self.format if isinstance(self.format, dict) else {"type": "object"})
        return generate_fields(read_options(self.options)) | {
            "shape": Shape("json", schema, "format") if self.format else None,
            "top_logprobs": self.top_logprobs if self.logprobs else None,
        }

    def chat(self, messages: list[Message], **more: Any) -> Generate:
        thinking = thinking_fields(self.think, self.thinking_budget)
        return Generate(messages, drops_turns=self.truncate, **thinking, **self.settings(), **more)


def read_options(given: Json, field: str = "options") -> Json:
    """By our names. The others tune Ollama's own runner."""
    options = {key: whole(value) for key, value in given.items() if value not in (None, "")}
    for key in (key for key, off in _OFF.items() if options.get(key, 0) not in off):
        raise InvalidRequest(f"{field}.{key} is not implemented.", f"{field}.{key}")
    ignore(*(f"{field}.{key}" for key in options if key not in _OPTIONS and key not in _OFF))
    if any(key in _OPTIONS and key.endswith("_penalty") for key in options):
        options.setdefault("repeat_last_n", _REPEAT_LAST_N)
    known = ((key, value) for key, value in options.items() if key in _OPTIONS)
    return {_OPTIONS[key]: value for key, value in known if value not in _UNSET.get(key, ())}


class MessageBody(Body):
    role: str
    content: str = ""
    thinking: str | None = None
    images: list[str] = Field(default_factory=list, fail_fast=True)
    tool_calls: list[CallBody] = Field(default_factory=list, fail_fast=True)
    tool_name: str | None = None
    tool_call_id: str = ""

    def read(self, prefix: str) -> Message:
        calls = [each.read(prefix.rstrip(".")) for each in self.tool_calls]
        name, answered = (self.tool_name, self.tool_call_id) if self.role == "tool" else (None, None)
        role, parts = (
            "system" if self.role == "developer" else self.role.lower(),
            _parts(prefix, self.images, self.content),
        )
        return Message(role, parts, calls, self.thinking or "", name, answered)


def _parts(prefix: str, images: list[str], text: str) -> list[Part]:
    return [*(Image(read_base64(f"{prefix}images[{index}]", each)) for index, each in enumerate(images)), text]


class OllamaChat(Generating):
    messages: list[MessageBody] = Field(default_factory=list, fail_fast=True, max_length=limits.MESSAGES)
    tools: list[ToolBody] = Field(default_factory=list, fail_fast=True)  # Ollama has taken over their shape

    def request(self) -> Generate:
        last = self.messages[-1]
        begun = last.role == "assistant" and not last.tool_calls and len(self.messages) > 1
        messages = [each.read(f"messages[{index}].") for index, each in enumerate(self.messages)]
        return self.chat(messages, tools=Tools(read_tools(self.tools)), continue_final=begun)


class OllamaGenerate(Generating):
    prompt: str = ""
    system: str = ""
    images: list[str] = Field(default_factory=list, fail_fast=True)
    raw: bool = False
    suffix: str = ""
    template: Annotated[str, only("")] = ""
    context: list[Any] = Field(default_factory=list)

    def request(self, chats: bool) -> Generate:
        if self.suffix:
            return Generate(prompts=[self.prompt], suffix=self.suffix, **self.settings())
        earlier: Json = {} if self.raw else {"earlier_tokens": self.context}
        if self.context and self.truncate and not (self.raw or self.images):
            earlier["truncate_prompt_tokens"] = -1
        if self.images or (chats and not self.raw):
            system = [Message("system", [self.system])] if self.system else []
            return self.chat([*system, Message("user", _parts("", self.images, self.prompt))], **earlier)
        prompt = f"{self.system}\n\n{self.prompt}" if self.system and not self.raw else self.prompt
        return Generate(prompts=[prompt], **self.settings(), **earlier)


class OllamaEmbed(Asking):
    input: str | list[Any] = ""
    truncate: bool = True
    dimensions: int | None = None


class OllamaEmbeddings(Asking):
    prompt: str = ""
    truncate: bool | None = None  # its reply has no place to report a cut


class Named(Body):
    model: str = ""
    name: str = ""  # its earlier spelling
    stream: bool = True


class Copy(Body):
    source: str
    destination: str


class Turn(Body):
    role: str
    content: str = ""


class Create(Named):
    """A name from another name, a Hugging Face id, or uploaded `files`, with the behaviour that a Modelfile gives."""

    source: str = Field("", alias="from")
    files: dict[str, str] = Field(default_factory=dict)  # digests by name
    adapters: dict[str, str] = Field(default_factory=dict)
    system: str | None = None
    template: str = ""
    license: str | list[str] = ""
    messages: list[Turn] = Field(default_factory=list, fail_fast=True, max_length=limits.MESSAGES)
    parameters: dict[str, Any] = Field(default_factory=dict)
    quantize: Annotated[str, only("")] = ""

    def settings(self) -> tuple[Json, list[str]]:
        """Those that it gives, and a note on each part that has no effect."""
        known = {key: value for key, value in self.parameters.items() if key in _OPTIONS}
        unused = [f"parameters.{key}" for key in self.parameters if key not in known and key != "num_ctx"]
        sampling = read_options(known, "parameters")
        settings = {key: sampling.pop(key, None) for each, key in _OF_A_NAME.items() if each in known}
        given = {
            "context": whole(self.parameters.get("num_ctx")),
            "template": is_jinja(self.template) and self.template,
            "license": self.license if isinstance(self.license, str) else "\n\n".join(self.license),
            "messages": [{"role": each.role.lower(), "content": each.content} for each in self.messages],
        }
        settings |= {key: value for key, value in given.items() if value} | {"sampling": sampling}
        notes = [f"The parameter {each.partition('.')[2]:.100} has no effect." for each in unused]
        if self.template and not given["template"]:
            unused.append("template")
            notes.append("Its Go template is replaced by the model's own.")
        ignore(*unused)
        return settings | ({} if self.system is None else {"system": self.system}), notes


def parameters_of(settings: Settings) -> Json:
    """By Ollama's names."""
    ours = {**settings.sampling, **{key: getattr(settings, key) for key in _OF_A_NAME.values()}}
    named = {theirs: ours.get(key) for theirs, key in _OPTIONS.items()} | {"num_ctx": settings.context}
    return {key: value for key, value in named.items() if value is not None}
