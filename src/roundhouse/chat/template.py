"""Renders a conversation with the model's own chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from roundhouse.chat.conversation import fit, turn_of
from roundhouse.chat.formats import THINK, ReasoningFormat
from roundhouse.chat.jinja_sandbox import Template, TooSlow
from roundhouse.chat.parsing.output_parser import Start
from roundhouse.chat.template_files import read_named_tokens, read_templates
from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.chat.traits import Traits, Turn, probe
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.messages import Message
from roundhouse.core.requests import EFFORTS
from roundhouse.core.tools import Tool

_CHECKED_TURNS = 100  # for a dropped one, by rendering twice. Gemma 4's template takes time by their square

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
        *,
        as_parts: bool = False,
        instead: str | None = None,
    ) -> None:
        """`usual` is the template of a model whose files have none, and `instead` is used whatever they have.

        The templates of models that see want each content `as_parts`, even if it is only text.
        """
        self._as_parts, self._traits = as_parts, dict[bool, Traits]()
        self.picture = ""  # what stands for one in a prompt, if the own engine sees
        self.tokenizer, self.named_tokens = tokenizer, {**(named or {}), **read_named_tokens(paths)}
        templates = read_templates(paths, instead)
        self.available = bool("default" in templates or usual)
        self._template = templates.get("default") or Template(usual or _PLAIN)
        self._for_tools, self.source = templates.get("tool_use", self._template), self._template.source
        spellings = sorted(tokenizer.special, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._mask = secrets.token_hex(16)  # stands inside a special token's spelling while the template runs

    def traits(self, *, tools: bool) -> Traits:
        template = self._for_tools if tools else self._template

        def render(turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
            try:
                return self._render(template, turns, variables)
            except Exception:  # a template can fail in any way that Python can
                return ""

        if tools not in self._traits:
            self._traits[tools] = probe(render, template.source, self.tokenizer.special, with_tools=tools)
        return self._traits[tools]

    @property
    def reasoning(self) -> ReasoningFormat:
        """Many models reason in the usual tags though their template does not say so."""
        return self.traits(tools=False).reasoning or THINK

    def render(self, messages: Sequence[Message], options: Mapping[str, object], tools: Sequence[Tool] = ()) -> str:
        """The prompt, in a form that only `encode` understands."""
        if "messages" in options:
            raise InvalidRequest("chat_template_kwargs cannot replace the messages.", "chat_template_kwargs")
        template, usual = self._for_tools if tools else self._template, self.traits(tools=bool(tools))
        given = self._masked(list(map(turn_of, messages)))
        offered, causes = self._masked([tool.definition() for tool in tools]), []
        options = self._masked(_with_known_effort(options, usual))
        # What a template takes may also depend on the rest of a conversation, which no probe can foresee.
        stricter = (replace(usual, system="nowhere"), replace(usual, any_schema=False), Traits(usual.calls))
        for traits in dict.fromkeys([usual, *stricter]):
            turns, listed = fit(given, offered, traits)
            try:
                rendered = self._render(template, turns, variables := {**options, "tools": listed})
                if not (role := self._dropped(template, variables, turns)):
                    return rendered
                causes.append(f"it would leave out a {role} message.")
            except Exception as error:
                causes.append(str(error).replace(self._mask, "")[:500])
                if isinstance(error, TooSlow):
                    break
        raise InvalidRequest(f"The model's chat template refused these messages: {causes[0]}", "messages")

    def next_turn(self, messages: Sequence[Message], options: Mapping[str, object]) -> str:
        """What follows an answer when these messages come next."""
        mark = secrets.token_hex(8)
        turns = [Message("user", ["Hello"]), Message("assistant", [mark]), *messages]
        return self.render(turns, options).partition(mark)[2]

    def begun(self, prompt: str, answer: Message | None = None) -> tuple[str, Start]:
        """The prompt with the start of an `answer` that the caller has written, and where that leaves the model."""
        form, ending = self.reasoning, prompt.rstrip()
        start: Start = "reasoning" if ending.endswith(form.opening) else "open"
        start = "reasoned" if ending.endswith(form.closing) and not form.answer else start
        reasoning, text, closed = (answer.reasoning, answer.text, bool(answer.text)) if answer else ("", "", False)
        if text.lstrip().startswith(form.opening):
            reasoning, closing, text = text.lstrip().removeprefix(form.opening).partition(form.closing)
            reasoning, text, closed = reasoning.strip() if closing else reasoning.lstrip(), text.lstrip(), bool(closing)
        elif not (reasoning or text):
            return prompt, start
        if start == "open" and (reasoning or not closed):
            prompt, start = prompt + form.opening + form.padding[0], "reasoning"
        if start == "reasoning":
            prompt += self._masked(reasoning) + (form.ending if closed else "")
            if not closed:
                return prompt, start
        return prompt + form.answer + self._masked(text), "answer"

    def answered(self, prompt: str, answer: Message) -> str:
        """What follows a prompt if the model writes this answer in its own formats, without the turn's end."""
        form, start, reasoning = self.reasoning, self.begun(prompt)[1], self._masked(answer.reasoning)
        thought = {"reasoning": reasoning + form.ending, "open": reasoning and form.written(reasoning)}.get(start, "")
        calls = [(call.name, self._masked(call.values())) for call in answer.tool_calls]
        text = answer.text and form.answer + self._masked(answer.text) + "\n" * bool(calls)
        return f"{thought}{text}{self.traits(tools=True).calls.written(calls) if calls else ''}"

    def _render(self, template: Template, turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        usual = {"add_generation_prompt": True, "documents": None, "tools": None, **self.named_tokens}
        return template.render({**usual, **variables, "messages": list(map(self._as_wanted, turns))})

    def _as_wanted(self, turn: Turn) -> Turn:
        """A template that knows no pictures gets their tokens in the text."""
        if self._as_parts or self._needs_parts:
            return _with_parts(turn)
        if isinstance(turn["content"], str) or not self.picture:
            return turn
        if self._shows(self.picture, [{"type": "image"}]):
            return _with_parts(turn)
        return {**turn, "content": "".join(part.get("text", self.picture) for part in turn["content"])}

    @cached_property
    def _needs_parts(self) -> bool:
        return not self._shows("Alpha", "Alpha") and self._shows("Alpha", [{"type": "text", "text": "Alpha"}])

    def _shows(self, text: str, content: object) -> bool:
        variables = {"add_generation_prompt": True, **self.named_tokens}
        with suppress(Exception):  # a template can fail in any way that Python can
            return text in self._template.render({**variables, "messages": [{"role": "user", "content": content}]})
        return False

    def _dropped(self, template: Template, variables: Mapping[str, Any], turns: Sequence[Turn]) -> str | None:
        """The role of a message that the template leaves out. It may reword one, so numbers are put in their place."""
        marks = {
            index: f"{self._mask}{index}."
            for index, turn in enumerate(turns)
            if turn["role"] != "assistant" and turn["content"]
        }
        if not 2 <= len(marks) <= _CHECKED_TURNS:
            return None
        marked = [_saying(turn, marks[index]) if index in marks else turn for index, turn in enumerate(turns)]
        shown = set(re.findall(rf"{self._mask}\d+\.", self._render(template, marked, variables)))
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
            return self.tokenizer.encode(rendered)
        return self.tokenizer.encode_parts([part.replace(self._mask, "") for part in self._special.split(rendered)])

    def spelled(self, rendered: str) -> str:
        """The prompt for another library to tokenise: a zero-width space breaks up what only spells a special token."""
        return rendered.replace(self._mask, "\u200b")

    def _masked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + self._mask + match[0][1:], value)
        if isinstance(value, Mapping):
            return {self._masked(key): self._masked(item) for key, item in value.items()}
        return [self._masked(item) for item in value] if isinstance(value, list) else value


def _with_known_effort(options: Mapping[str, object], traits: Traits) -> Mapping[str, object]:
    """A template that takes only some levels gets the nearest, or of two the higher."""
    if (asked := options.get("reasoning_effort")) not in EFFORTS or not traits.efforts:
        return options
    nearest = min(reversed(traits.efforts), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(str(asked))))
    thinks = [each for each in traits.efforts if each != "none"]
    return {**options, "reasoning_effort": thinks[0] if nearest == "none" != asked else nearest}


def _saying(turn: Mapping[str, Any], text: str) -> Mapping[str, Any]:
    return {**turn, "content": text if isinstance(turn["content"], str) else [{"type": "text", "text": text}]}


def _with_parts(turn: Turn) -> Turn:
    parts = [{"type": "text", "text": turn["content"]}] if isinstance(turn["content"], str) else turn["content"]
    return {**turn, "content": [{"type": "image"} if part["type"] == "image" else part for part in parts]}
