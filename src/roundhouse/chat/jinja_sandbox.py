"""Jinja for templates that strangers wrote: no way to Python's objects, and bounds on time and size."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from roundhouse.core import limits

_DEADLINE = "roundhouse deadline"  # no template can spell this name


class TooSlow(TemplateError):
    pass


class Template:
    def __init__(self, source: str) -> None:
        self.source = source
        environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Marks])
        environment.filters.update(tojson=_to_json, _bounded=_bounded, _timed=_timed)
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        del environment.globals["lipsum"], environment.filters["center"]
        tree = _Guards().visit(environment.parse(source))
        tree.set_environment(environment)
        self._template = environment.from_string(tree)

    def render(self, variables: Mapping[str, object]) -> str:
        parts, size = [], 0
        for part in self._template.generate({**variables, _DEADLINE: time.monotonic() + limits.TEMPLATE_SECONDS}):
            parts.append(part)
            _check_size(size := size + len(part))
        return "".join(parts)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, times in ((left, right), (right, left)):
            if operator == "*" and isinstance(times, int) and isinstance(value, str | list | tuple):
                _check_size(len(value) * times)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > 4096:
                _refuse("it makes a number of more than 4096 bits")
        return super().call_binop(context, operator, left, right)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        pads = attr in ("center", "ljust", "rjust", "zfill", "expandtabs")  # each makes a string of any length at once
        return not pads and super().is_safe_attribute(obj, attr, value)


class _Marks(Extension):
    """`{% generation %}` marks the assistant's text for trainers; here it only passes it on."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Guards(NodeTransformer):
    """Checks the clock in every loop and after every call, and the size of whatever can grow."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if isinstance(
            node, nodes.CallBlock | nodes.FilterBlock | nodes.AssignBlock
        ):  # their heads must stay as they are
            node.body = [self.visit(child) for child in node.body]
            return node
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_timed", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, nodes.Add | nodes.Concat | nodes.Call | nodes.Filter):
            return nodes.Filter(node, "_bounded", [], [], None, None, lineno=node.lineno)
        return node


@pass_context
def _bounded(context: Context, value: Any) -> Any:
    if time.monotonic() > context[_DEADLINE]:
        raise TooSlow(f"it runs for more than {limits.TEMPLATE_SECONDS} seconds")
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


@pass_context
def _timed(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    return (_bounded(context, item) for item in items)


def _check_size(size: int) -> None:
    if size > limits.PROMPT_CHARACTERS:
        _refuse(f"it makes more than {limits.PROMPT_CHARACTERS} characters or items")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
