"""The bodies of Ollama's requests."""

import json
import math
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from roundhouse.api.dispatch import Json
from roundhouse.api.http.body import Body, only
from roundhouse.api.openai.schema import ToolBody
from roundhouse.core import limits
from roundhouse.core.calls.translation import generate_fields
from roundhouse.core.checks import check_keys
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.formats.uris import read_base64
from roundhouse.core.messages import FunctionCall, Image, Message, Part
from roundhouse.core.requests import Generate
from roundhouse.core.tools import Shape, Tools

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
# These tune Ollama's runner, or the window that it would cut a prompt to.
_RUNNER = (
    *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv"),
    *("use_mmap", "use_mlock", "vocab_only", "penalize_newline", "mirostat_eta", "mirostat_tau"),
)
_REPEAT_LAST_N = 64  # Ollama's default
_OFF = {"mirostat": 0, "typical_p": 1, "tfs_z": 1}
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}


class Asking(Body):
    model: str
    options: dict[str, Any] = Field(default_factory=dict)
    keep_alive: float | str | None = None

    def seconds_alive(self) -> float | None:
        """Infinite for ever."""
        if (given := self.keep_alive) is None:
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
    logprobs: Annotated[bool, only(False)] = False

    def settings(self) -> Json:
        """As the fields of a `Generate`."""
        options = {key: value for key, value in self.options.items() if value is not None}
        check_keys("options", options, [*_OPTIONS, *_RUNNER, *_OFF])
        for key in (key for key, off in _OFF.items() if options.get(key, off) != off):
            raise InvalidRequest(f"options.{key} is not implemented.", f"options.{key}")
        if any(key in _OPTIONS and key.endswith("_penalty") for key in options):
            options.setdefault("repeat_last_n", _REPEAT_LAST_N)
        fields = {_OPTIONS[key]: value for key, value in options.items() if key in _OPTIONS}
        fields = {
            key: value for key, value in fields.items() if not (key in ("max_tokens", "seed") and value in (-1, -2))
        }
        schema = json.dumps(self.format if isinstance(self.format, dict) else {"type": "object"})
        return generate_fields(fields) | {"shape": Shape("json", schema, "format") if self.format else None}

    def chat(self, messages: list[Message], **more: Any) -> Generate:
        thinking = {} if self.think is None else {"enable_thinking": bool(self.think)}
        return Generate(messages, template_options=thinking, **self.settings(), **more)


class Function(Body):
    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    index: int | None = None


class CallBody(Body):
    id: str = ""
    index: int | None = None
    type: Literal["function"] = "function"
    function: Function


class MessageBody(Body):
    role: str
    content: str = ""
    thinking: str | None = None
    images: list[str] = Field(default_factory=list, fail_fast=True)
    tool_calls: list[CallBody] = Field(default_factory=list, fail_fast=True)
    tool_name: str | None = None
    tool_call_id: str = ""

    def read(self, prefix: str) -> Message:
        calls = [
            FunctionCall(each.id, each.function.name, json.dumps(each.function.arguments)) for each in self.tool_calls
        ]
        name, answered = (self.tool_name, self.tool_call_id) if self.role == "tool" else (None, None)
        role, parts = "system" if self.role == "developer" else self.role, _parts(prefix, self.images, self.content)
        return Message(role, parts, calls, self.thinking or "", name, answered)


def _parts(prefix: str, images: list[str], text: str) -> list[Part]:
    return [*(Image(read_base64(f"{prefix}images[{index}]", each)) for index, each in enumerate(images)), text]


class OllamaChat(Generating):
    messages: list[MessageBody] = Field(default_factory=list, fail_fast=True, max_length=limits.MESSAGES)
    tools: list[ToolBody] = Field(default_factory=list, fail_fast=True)  # Ollama has taken over their shape

    def request(self) -> Generate:
        last = self.messages[-1]
        begun = last.role == "assistant" and not last.tool_calls
        messages = [each.read(f"messages[{index}].") for index, each in enumerate(self.messages)]
        return self.chat(messages, tools=Tools([each.function.tool() for each in self.tools]), continue_final=begun)


class OllamaGenerate(Generating):
    prompt: str = ""
    system: str = ""
    images: list[str] = Field(default_factory=list, fail_fast=True)
    raw: bool = False
    suffix: Annotated[str, only("")] = ""
    template: Annotated[str, only("")] = ""
    context: Annotated[Any, only([])] = None

    def request(self, chats: bool) -> Generate:
        if self.images or (chats and not self.raw):
            system = [Message("system", [self.system])] if self.system else []
            return self.chat([*system, Message("user", _parts("", self.images, self.prompt))])
        prompt = f"{self.system}\n\n{self.prompt}" if self.system and not self.raw else self.prompt
        return Generate(prompts=[prompt], **self.settings())


class OllamaEmbed(Asking):
    input: str | list[Any] = ""
    truncate: bool = True
    dimensions: int | None = None


class OllamaEmbeddings(Asking):
    prompt: str = ""


class Named(Body):
    model: str = ""
    name: str = ""  # its earlier spelling
    verbose: bool = False
    insecure: bool = False  # some clients always send it; TLS is checked all the same
    stream: bool = True


class Copy(Body):
    source: str
    destination: str
