"""What a name adds to its requests, as a Modelfile does. It changes answers, so it is part of a version."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

from roundhouse.core import limits
from roundhouse.core.checks import check_flag, check_keys, check_list, check_text, check_whole
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.examples import conversation_of
from roundhouse.core.requests import EFFORTS, Generate, Request, Stops, Tokenize, thinking_settings
from roundhouse.core.tasks import Embed

R = TypeVar("R", bound=Request)


@dataclass(frozen=True, kw_only=True)
class Behaviour:
    system: str | None = None  # the system message of a conversation that has none
    messages: Sequence[Mapping[str, str]] | None = None  # the turns that every conversation begins with
    template: str | None = None  # in Jinja, in place of the model's own
    stop: Sequence[str] | None = None
    max_tokens: int | None = None
    context: int | None = None  # at most
    thinking: bool | str | None = None  # or an effort
    truncate: bool | None = None  # an embedder's long inputs are cut
    license: str | None = None  # only shown

    @property
    def behaviour(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in BEHAVIOUR_KEYS}

    def check_behaviour(self) -> None:
        check_list("messages", self.messages or (), 0, limits.MESSAGES)
        texts = [(key, text) for key in ("system", "template", "license") if (text := getattr(self, key)) is not None]
        for turn in self.messages or ():
            check_keys("messages", turn, ("role", "content"))
            if turn.get("role") not in ("system", "user", "assistant"):
                raise InvalidRequest("Each of messages needs the role system, user or assistant.", "messages")
            texts.append(("messages.content", turn.get("content")))
        for key, text in texts:
            check_text(key, text)
        if sum(len(text) for _, text in texts) > limits.BEHAVIOUR_CHARACTERS:
            raise InvalidRequest(
                f"system, messages, template and license may have {limits.BEHAVIOUR_CHARACTERS} characters together."
            )
        if self.template is not None and not is_jinja(self.template):
            raise InvalidRequest("template must be a chat template in Jinja. Ollama's, in Go, cannot run.", "template")
        Stops(() if self.stop is None else self.stop)
        check_whole("max_tokens", self.max_tokens, 1, limits.TOKENS)
        check_whole("context", self.context, 2, limits.TOKENS)
        check_flag("truncate", self.truncate)
        if not (self.thinking is None or isinstance(self.thinking, bool) or self.thinking in EFFORTS):
            raise InvalidRequest(f"thinking must be true, false or one of {', '.join(EFFORTS)}.", "thinking")

    def applied_to(self, request: R) -> R:
        """What a request says itself stands."""
        changes: dict[str, Any] = {}
        if isinstance(request, Generate):
            changes = self._limits(request) | (self._chat(request) if request.messages else {})
        elif isinstance(request, Tokenize) and isinstance(request.given, Generate):
            changes = {"given": self.applied_to(request.given)}
        elif isinstance(request, Embed) and self.truncate and request.truncate is None and not request.stays_whole:
            changes = {"truncate": -1}
        return replace(request, **changes) if changes else request

    def as_served(self, example: Mapping[str, Any]) -> Mapping[str, Any]:
        """A training example, with the prompt that a request would get."""
        if not (turns := example.get("messages")):
            return example
        own = sum(each["role"] == "system" for each in turns[:1])
        added = [{**each, "weight": 0} for each in self._opening(has_system=bool(own))]
        options = thinking_settings(self.thinking)["template_options"] | example.get("template_options", {})
        return {**example, "messages": [*turns[:own], *added, *turns[own:]], "template_options": options}

    def _opening(self, *, has_system: bool) -> list[Mapping[str, str]]:
        system = [{"role": "system", "content": self.system}] if self.system and not has_system else []
        return [*system, *(self.messages or ())]

    def _chat(self, request: Generate) -> dict[str, Any]:
        turns, changes = request.messages or (), dict[str, Any]()
        own = next((index for index, each in enumerate(turns) if each.role != "system"), len(turns))
        if not request.earlier_tokens and (added := conversation_of(self._opening(has_system=bool(own)))):
            changes["messages"] = [*turns[:own], *added, *turns[own:]]
        asked = request.template_options.keys() & {"enable_thinking", "reasoning_effort", "thinking"}
        if self.thinking is not None and not asked and request.thinking_budget is None:
            changes |= thinking_settings(self.thinking)
            changes["template_options"] |= request.template_options
        return changes

    def _limits(self, request: Generate) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        if self.stop and not (request.stops.strings or request.stops.encounters):
            changes["stops"] = replace(request.stops, strings=self.stop)
        if self.max_tokens and (request.max_tokens is None or request.has_usual_length):
            changes["max_tokens"] = self.max_tokens
        return changes


BEHAVIOUR_KEYS = tuple(each.name for each in fields(Behaviour))
LOADED_KEYS = ("template", "context")  # a worker is started with these; the others are applied to each request


def is_jinja(template: str) -> bool:
    """Every chat template has a loop or a condition, which Go writes in double braces."""
    return "{%" in template
