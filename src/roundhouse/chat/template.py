"""Renders a conversation with the model's own chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from roundhouse.chat.jinja_sandbox import Template
from roundhouse.chat.system_messages import Turn, arrangements
from roundhouse.chat.template_files import read_named_tokens, read_templates
from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.chat.tool_formats import THINK, UNTHINK, for_template, format_of
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.messages import Message
from roundhouse.core.tools import Tool

# What a model with no template of its own is tuned with. The adapter then brings it along.
_PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token or '' if message.role == 'assistant' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)


class ChatTemplate:
    """Only the template can write a special token. A message that spells one cannot end its turn or forge another."""

    def __init__(
        self,
        paths: Mapping[str, Path],
        tokenizer: Tokenizer,
        named: Mapping[str, str] | None = None,
        usual: str | None = None,
    ) -> None:
        """`usual` is the template of a model whose files have none."""
        self._tokenizer, self.named_tokens = tokenizer, {**(named or {}), **read_named_tokens(paths)}
        templates = read_templates(paths)
        self.available = bool("default" in templates or usual)
        self._template = templates.get("default") or Template(usual or _PLAIN)
        self._for_tools, self.source = templates.get("tool_use", self._template), self._template.source
        self.calls, self.thinks = format_of(self._for_tools.source), UNTHINK in self.source or THINK in self.source
        spellings = sorted(tokenizer.special, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._mask = secrets.token_hex(16)  # stands inside a special token's spelling while the template runs

    def render(
        self,
        messages: Sequence[Message],
        options: Mapping[str, object],
        tools: Sequence[Tool] = (),
        begun: str = "",
        *,
        as_parts: bool = False,
    ) -> str:
        """The prompt, in a form that only `encode` understands. The answer has `begun` with this text.

        The templates of models that see want each content `as_parts`, even if it is only text.
        """
        if "messages" in options:
            raise InvalidRequest("chat_template_kwargs cannot replace the messages.", "chat_template_kwargs")
        template = self._for_tools if tools else self._template
        turns, offered = for_template(self.calls if tools else format_of(template.source), messages, tools)
        turns = list(map(_with_parts, turns)) if as_parts else turns
        variables = {"add_generation_prompt": True, "documents": None, **self.named_tokens}
        variables |= self._masked({**options, "tools": offered})
        causes = []
        for each in arrangements(turns):
            try:
                rendered = template.render(variables | {"messages": self._masked(list(each))})
                if not (role := self._dropped(template, variables, each)):
                    return rendered + str(self._masked(begun))
                causes.append(f"it would leave out a {role} message.")
            except Exception as error:  # a template can fail in any way that Python can
                causes.append(str(error).replace(self._mask, "")[:500])
        raise InvalidRequest(f"The model's chat template refused these messages: {causes[0]}", "messages")

    def _dropped(self, template: Template, variables: Mapping[str, Any], turns: Sequence[Turn]) -> str | None:
        """The role of a message that the template leaves out. It may reword one, so numbers are put in their place."""
        marks = {
            index: f"{self._mask}{index}."
            for index, turn in enumerate(turns)
            if turn["role"] != "assistant" and turn["content"]
        }
        if len(marks) < 2:
            return None
        marked = [_saying(turn, marks[index]) if index in marks else turn for index, turn in enumerate(turns)]
        shown = set(re.findall(rf"{self._mask}\d+\.", template.render({**variables, "messages": marked})))
        return next((turns[index]["role"] for index, mark in marks.items() if mark not in shown), None)

    @cached_property
    def turn_end(self) -> str:
        """What the template puts after an answer: a special token, a marker, or else the start of the next turn."""
        turns = [Message("user", ["Hello"]), Message("assistant", ["Alpha"]), Message("user", ["Omega"])]
        for count in (2, 3) if self.available else ():
            with suppress(InvalidRequest):
                rendered = self.render(turns[:count], {"add_generation_prompt": False})
                if after := rendered.partition("Alpha")[2].partition("Omega")[0].rstrip():
                    found = self._special.match(after.lstrip()) or re.match(r"<[^<>\s]+>", after.lstrip())
                    if found or (count == 3 and re.search(r"\w", after)):
                        return found[0] if found else after
        return ""

    def encode(self, rendered: str) -> list[int]:
        if self._mask not in rendered:
            return self._tokenizer.encode(rendered)
        return self._tokenizer.encode_parts([part.replace(self._mask, "") for part in self._special.split(rendered)])

    def spelled(self, rendered: str) -> str:
        """The prompt for another library to tokenise: a zero-width space breaks up what only spells a special token."""
        return rendered.replace(self._mask, "\u200b")

    def _masked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + self._mask + match[0][1:], value)
        if isinstance(value, Mapping):
            return {self._masked(key): self._masked(item) for key, item in value.items()}
        return [self._masked(item) for item in value] if isinstance(value, list) else value


def _saying(turn: Mapping[str, Any], text: str) -> Mapping[str, Any]:
    return {**turn, "content": text if isinstance(turn["content"], str) else [{"type": "text", "text": text}]}


def _with_parts(turn: Turn) -> Turn:
    parts = [{"type": "text", "text": turn["content"]}] if isinstance(turn["content"], str) else turn["content"]
    return {**turn, "content": [{"type": "image"} if part["type"] == "image" else part for part in parts]}
