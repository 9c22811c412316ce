"""Renders a conversation with the model's own chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.tools import Tool
from roundhouse.engines.text.config import Config
from roundhouse.engines.text.sandbox import Template
from roundhouse.engines.text.tokenizer import Tokenizer
from roundhouse.engines.text.toolcalls import THINK, UNTHINK, for_template, format_of, without_system

Messages = Sequence[Mapping[str, Any]]

# What a model with no template of its own is tuned with. The adapter then brings it along.
_PLAIN = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token or '' if message.role == 'assistant' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)


class ChatFormat:
    """Only the template can write a special token. A message that spells one cannot end its turn or forge another."""

    def __init__(
        self,
        paths: Mapping[str, Path],
        tokenizer: Tokenizer,
        named: Mapping[str, str] | None = None,
        usual: str | None = None,
    ) -> None:
        """`usual` is the template of a model whose files have none."""
        config = Config.load(paths, "tokenizer_config.json")
        self._tokenizer = tokenizer
        self.named_tokens = dict(named or {})
        for key, value in {**Config.load(paths, "special_tokens_map.json").values, **config.values}.items():
            spelling = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(spelling, str):
                self.named_tokens[key] = spelling
        try:
            source = _find_template(paths, config) or usual
            self.available, self.source = bool(source), source or _PLAIN
            self._template = Template(self.source)
        except (TemplateError, UnicodeError, RecursionError) as error:
            raise ModelError(f"The chat template cannot be read: {error}") from None
        self.calls, self.thinks = format_of(self.source), UNTHINK in self.source or THINK in self.source
        spellings = sorted(tokenizer.special, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._mask = secrets.token_hex(16)  # stands inside a special token's spelling while the template runs

    def render(
        self, messages: Messages, options: Mapping[str, object], tools: Sequence[Tool] = (), begun: str = ""
    ) -> str:
        """The prompt, in a form that only `encode` understands. The answer has `begun` with this text."""
        if "messages" in options:
            raise InvalidRequest("chat_template_kwargs cannot replace the messages.", "chat_template_kwargs")
        variables = {"add_generation_prompt": True, "documents": None, **self.named_tokens}
        turns, offered = for_template(self.calls, messages, tools)
        causes = []
        for each in (turns, *(without_system(turns) if tools and not offered else ())):
            try:
                given = self._masked({**options, "messages": each, "tools": offered})
                return self._template.render(variables | given) + str(self._masked(begun))
            except Exception as error:  # a template can fail in any way that Python can
                causes.append(str(error).replace(self._mask, "")[:500])
        raise InvalidRequest(f"The model's chat template refused these messages: {causes[0]}", "messages")

    def encode(self, rendered: str) -> list[int]:
        if self._mask not in rendered:
            return self._tokenizer.encode(rendered)
        tokens: list[int] = []
        for index, part in enumerate(self._special.split(rendered)):
            if index % 2:
                tokens.append(self._tokenizer.special[part])
            else:
                tokens += self._tokenizer.encode_literally(part.replace(self._mask, ""))
        return tokens

    def spelled(self, rendered: str) -> str:
        """The prompt for another library to tokenise: a zero-width space breaks up what only spells a special token."""
        return rendered.replace(self._mask, "\u200b")

    def _masked(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda match: match[0][0] + self._mask + match[0][1:], value)
        if isinstance(value, Mapping):
            return {self._masked(key): self._masked(item) for key, item in value.items()}
        return [self._masked(item) for item in value] if isinstance(value, list) else value


def _find_template(paths: Mapping[str, Path], config: Config) -> str | None:
    if "chat_template.jinja" in paths:
        return paths["chat_template.jinja"].read_text("utf-8-sig")
    source = Config.load(paths, "chat_template.json").get("chat_template") or config.get("chat_template")
    if isinstance(source, list):
        named = (each for each in source if isinstance(each, dict) and each.get("name") == "default")
        source = next(named, {}).get("template", source)
    if source is not None and not isinstance(source, str):
        raise config.wrong("chat_template", "text, or a list with a template named 'default'")
    return source
