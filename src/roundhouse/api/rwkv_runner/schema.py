"""RWKV-Runner's bodies, its defaults and its prompt."""

import re
from collections.abc import Mapping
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
_GREETING = ("Hi.", "Hello. I am an assistant, and I answer every question fully and in detail. Ask me anything.")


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

    def as_completion(self, model: Mapping[str, Any]) -> CompletionBody:
        """With the prompt that RWKV-Runner writes. `model` is an RWKV model's details."""
        given = {"user": self.user_name, "assistant": self.assistant_name, "system": self.system_name}
        names = dict(model["speakers"]) | {role: name for role, name in given.items() if name}
        turns = [
            f"{names[role]}: {text}"
            for role, text in zip(("user", "assistant"), _GREETING, strict=True)
            if self.presystem
        ]
        for index, body in enumerate(self.messages):
            if (message := body.read(f"messages[{index}]")).images:
                raise InvalidRequest("This model reads only text, and the messages have a picture.", "messages")
            text = (
                re.sub(r"(\r?\n)+", "\n", message.text).strip() if model["rwkv"] == 4 and not body.raw else message.text
            )
            turns.append(text if model["rwkv"] == 4 and message.role == "system" else f"{names[message.role]}: {text}")
        prompt = "\n\n".join(turns if self.continue_final_message else [*turns, f"{names['assistant']}:"])
        stops = [f"\n\n{name}" for name in _STOPS] if "stop" not in self.model_fields_set else self.stop
        if isinstance(stops := [stops] if isinstance(stops, str) else stops, list):
            stops = [*stops, *(each for role in ("user", "assistant") if (each := f"\n\n{names[role]}") not in stops)]
        shared = {
            name: getattr(self, name) for name in CompletionBody.model_fields.keys() & ChatBody.model_fields.keys()
        }
        top, most = (self.top_logprobs or 0) if self.logprobs else None, self.max_completion_tokens or self.max_tokens
        return CompletionBody.model_construct(
            None, **shared | {"prompt": prompt, "stop": stops, "logprobs": top, "max_tokens": most}
        )


class RunnerEmbeddings(Body):
    input: Any = None
    model: str = "rwkv"
    encoding_format: str = "float"
