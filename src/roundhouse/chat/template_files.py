"""A model's chat templates, and the special tokens that they name, from wherever `transformers` saves them."""

from collections.abc import Mapping
from pathlib import Path

from jinja2 import TemplateError

from roundhouse.chat.jinja_sandbox import Template
from roundhouse.core.errors import ModelError
from roundhouse.core.formats.file_names import TOOL_TEMPLATE
from roundhouse.weights.json_config import Config

_FILES = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE}


def read_named_tokens(paths: Mapping[str, Path]) -> dict[str, str]:
    named = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in Config.load(paths, name).values.items():
            spelling = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(spelling, str):
                named[key] = spelling
    return named


def read_templates(paths: Mapping[str, Path], instead: str | None = None) -> dict[str, Template]:
    """Those that it has of `default`, and of `tool_use`, which is for requests with tools."""
    try:
        if instead:
            return {"default": Template(instead)}
        sources = {kind: paths[name].read_text("utf-8-sig") for kind, name in _FILES.items() if name in paths}
        if "default" not in sources:
            sources = _in_configs(paths) | sources
        return {kind: Template(source) for kind, source in sources.items() if source}
    except (TemplateError, UnicodeError, RecursionError) as error:
        raise ModelError(f"The chat template cannot be read: {error}") from None


def _in_configs(paths: Mapping[str, Path]) -> dict[str, str]:
    config = Config.load(paths, "tokenizer_config.json")
    given = Config.load(paths, "chat_template.json").get("chat_template") or config.get("chat_template", "")
    if isinstance(given, list):
        given = {str(each.get("name")): each.get("template") for each in given if isinstance(each, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    if not (isinstance(named.get("default"), str) and isinstance(named.get("tool_use", ""), str)):
        raise config.wrong("chat_template", "text, or a list with a template named 'default'")
    return {kind: named[kind] for kind in _FILES if kind in named}
