"""RWKV-Runner's bodies, its defaults and its prompt."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from roundhouse.api.http.body import Body
from roundhouse.api.openai.schema import ChatBody, CompletionBody, MessageBody
from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest

DEFAULTS = {
    "max_tokens": 500,
    "temperature": 1.0,
    "top_p": 0.3,
    "top_k": 0,
    "presence_penalty": 0.0,
    "frequency_penalty": 1.0,
    "penalty_decay": 0.996,
    "global_penalty": False,
}
_STOPS = ("User", "Question", "Q", "Human", "Bob", "Assistant", "Answer", "A", "Bot", "Alice", "Observation")
_GREETING = "I am an assistant, and I answer every question fully and in detail. Ask me anything."
_SCENE = "Below, {assistant} talks at length with her friend {user}."
_CHARACTER = "She is clever and kind, and she answers fully rather than asking back."
_YOU = re.compile(r"\b[Yy]ou(?: are|'re|r)?\b|\u4f60")


class Settings(Body):
    max_tokens: int | None = Field(None, ge=1, le=102_400)
    temperature: float | None = Field(None, ge=0, le=3)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    penalty_decay: float | None = Field(None, ge=0.99, le=0.999)
    global_penalty: bool | None = None
    state: str | None = None


class Switch(Body):
    model: str
    strategy: str
    tokenizer: str = ""
    customCuda: bool = False
    deploy: bool = False


class RunnerMessage(MessageBody):
    raw: bool = False
    prefix: bool = False


class RunnerChat(ChatBody):
    messages: list[RunnerMessage] = Field(default_factory=list, fail_fast=True, max_length=limits.MESSAGES)  # type: ignore[assignment]
    user_name: str | None = None
    assistant_name: str | None = None
    system_name: str | None = None
    presystem: bool = False

    def as_completion(self, model: Mapping[str, Any], starts: Sequence[str]) -> CompletionBody:
        """With the prompt that RWKV-Runner writes. `model` is an RWKV model's details, and `starts` are the first
        tokens of the names that this request gives."""
        given = {"user": self.user_name, "assistant": self.assistant_name, "system": self.system_name}
        names, is_old = (
            dict(model["speakers"]) | {role: name for role, name in given.items() if name},
            model["rwkv"] == 4,
        )
        turns, system = [], None
        for index, body in enumerate(self.messages):
            if (message := body.read(f"messages[{index}]")).images:
                raise InvalidRequest("This model reads only text, and the messages have a picture.", "messages")
            turn = message.text if is_old and message.role == "system" else f"{names[message.role]}: {message.text}"
            turn = re.sub(r"\r\n?", "\n", turn).replace("\n\n", "\n").strip() if is_old and not body.raw else turn
            if is_old and self.presystem and (index, message.role) == (0, "system"):
                system = turn if body.raw else turn.replace("\n", " ")
            else:
                turns.append(turn)
        if self.presystem:
            turns.insert(0, _opening(names, system, is_raven=is_old and model["speakers"]["user"] == "Bob"))
        prompt = "\n\n".join(turns if self.continue_final_message else [*turns, f"{names['assistant']}:"])
        stops = [f"\n\n{name}" for name in _STOPS] if "stop" not in self.model_fields_set else self.stop
        if isinstance(stops := [stops] if isinstance(stops, str) else stops, list):
            usual = (names[role] for role in ("user", "assistant") if not given[role])
            stops = [*stops, *(each for name in (*usual, *starts) if (each := f"\n\n{name}") not in stops)]
        shared = {
            name: getattr(self, name) for name in CompletionBody.model_fields.keys() & ChatBody.model_fields.keys()
        }
        top, most = (self.top_logprobs or 0) if self.logprobs else None, self.max_completion_tokens or self.max_tokens
        return CompletionBody.model_construct(
            None, **shared | {"prompt": prompt, "stop": stops, "logprobs": top, "max_tokens": most}
        )


def _opening(names: Mapping[str, str], system: str | None, *, is_raven: bool) -> str:
    """`presystem`. A system message becomes what the assistant says of itself, or for a Raven what is said of it."""
    name = names["assistant"]
    forms = (name, f"{name} is", f"{name}'s", name) if is_raven else ("I", "I am", "my", "\u6211")

    def turned(you: re.Match[str]) -> str:
        form = forms[3 if len(you[0]) == 1 else 2 if you[0][3:] == "r" else len(you[0]) > 3]
        return "My" if (form, you[0]) == ("my", "Your") else "I'm" if (form, you[0][3:]) == ("I am", "'re") else form

    about = _YOU.sub(turned, system) if system is not None else _CHARACTER if is_raven else _GREETING
    return f"{_SCENE.format_map(names)} {about}" if is_raven else f"{names['user']}: hi\n\n{name}: Hi. {about}"


class RunnerEmbeddings(Body):
    input: Any = None
    model: str = "rwkv"
    encoding_format: str = "float"
