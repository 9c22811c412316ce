"""The annotations of users' functions, as checks of their input and as its JSON schema.

Pydantic does both. It is imported only for code that has annotations.
"""

import dataclasses
import inspect
import json
import logging
import math
import typing
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from roundhouse.core.callers import ABOUT_CALLER
from roundhouse.core.checks import unknown_key
from roundhouse.core.errors import InvalidRequest

Schema = dict[str, Any]

_NOT_JSON = (math.inf, -math.inf, math.nan)
_SHOWN = 5  # of an input's problems


class Kind:
    """One annotation."""

    def __init__(self, annotation: Any, adapter: Any) -> None:
        self.annotation, self.adapter = annotation, adapter

    @classmethod
    def of(cls, annotation: Any) -> "Kind | None":
        """None for what Pydantic has no check for, such as an array."""
        if annotation is Any:
            return None
        try:
            from pydantic import PydanticUserError, TypeAdapter
        except ImportError:
            logging.warning("The code's own Pydantic is older than version 2, so its annotations are not checked.")
            return None
        try:
            return cls(annotation, TypeAdapter(annotation))
        except PydanticUserError as error:
            if error.code == "typed-dict-version":
                logging.warning("Before Python 3.12, a TypedDict is checked only if it is from typing_extensions.")
            return None

    def read(self, value: Any, *where: str) -> Any:
        from pydantic import ValidationError

        try:
            return self.adapter.validate_python(value)
        except ValidationError as failure:
            problems = failure.errors(include_url=False, include_input=False)[:_SHOWN]
        fields = [".".join(map(str, (*where, *each["loc"]))) for each in problems]
        told = (
            f"{field or 'The input':.200}: {each['msg']:.300}." for field, each in zip(fields, problems, strict=True)
        )
        raise InvalidRequest(" ".join(told), fields[0] or None)


def annotation_of(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    """`Any` if there is none, or if it names what was imported only for a type checker."""
    if parameter.annotation is parameter.empty:
        return Any
    holder, names = SimpleNamespace(__annotations__={"it": parameter.annotation}), inspect.unwrap(function)
    try:
        return typing.get_type_hints(holder, getattr(names, "__globals__", {}), include_extras=True)["it"]
    except Exception:  # a string may be any expression
        return Any


def has_class(annotation: Any) -> bool:
    """Whether it asks for a Pydantic model or a dataclass, which JSON data is not until it has been converted."""
    is_model = isinstance(annotation, type) and hasattr(annotation, "model_validate")
    is_data = isinstance(annotation, type) and dataclasses.is_dataclass(annotation)
    return is_model or is_data or any(map(has_class, typing.get_args(annotation)))


def schemas_of(kinds: Sequence[Kind]) -> tuple[list[Schema], Schema]:
    """One for each, and the `$defs` that they share. A type that JSON cannot describe is left open."""
    if not kinds:
        return [], {}
    from pydantic import TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema

    class Lenient(GenerateJsonSchema):
        def handle_invalid_for_json_schema(self, *_: Any, **__: Any) -> Schema:
            return {}

    found, shared = TypeAdapter.json_schemas(
        [(index, "validation", each.adapter) for index, each in enumerate(kinds)], schema_generator=Lenient
    )
    data = json.dumps([[found[index, "validation"] for index in range(len(kinds))], shared], default=str)
    parts, shared = json.loads(data, parse_constant=lambda _: None)  # a default may be infinite
    return parts, shared


def merged_schema(kinds: Sequence[Kind]) -> Schema | None:
    """Of an object that is read as each of these."""
    parts, shared = schemas_of(kinds)
    branches = (branch for each in parts for branch in each.get("anyOf", [each]) if branch.get("type") != "null")
    parts = [shared["$defs"][each["$ref"].rpartition("/")[2]] if "$ref" in each else each for each in branches]
    if len(parts) > len(kinds):
        return {"anyOf": parts, **shared} if len(kinds) == 1 else None
    properties = {name: each for part in parts for name, each in part.get("properties", {}).items()}
    required = list(dict.fromkeys(name for part in parts for name in part.get("required", ())))
    return {**parts[0], "properties": properties, "required": required, **shared} if parts else None


class Arguments:
    """A function's keyword arguments. `preset` ones have a value if a request gives none."""

    def __init__(self, function: Callable[..., Any], preset: Mapping[str, Any]) -> None:
        every = inspect.signature(function).parameters.values()
        self._about, self._takes_any = inspect.getdoc(function), any(each.kind is each.VAR_KEYWORD for each in every)
        self._named = {each.name: each for each in every if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
        self._required = [
            name for name, each in self._named.items() if each.default is each.empty and name not in preset
        ]
        kinds = {name: Kind.of(annotation_of(function, each)) for name, each in self._named.items()}
        self._kinds = {name: kind for name, kind in kinds.items() if kind}
        self._classes = {name: kind for name, kind in self._kinds.items() if has_class(kind.annotation)}
        self._preset = preset

    def read(self, given: dict[str, Any], *, strict: bool) -> dict[str, Any]:
        """Unless `strict`, only what must be converted is checked: PaddleHub's modules are often loosely annotated."""
        if not self._takes_any:  # these are for `current_request`
            given = {name: each for name, each in given.items() if name in self._named or name not in ABOUT_CALLER}
        if strict:
            for name in (each for each in given if each not in self._named and not self._takes_any):
                raise unknown_key(name, name, list(self._named))
            for name in (each for each in self._required if each not in given):
                raise InvalidRequest(f"{name} is required.", name)
        for name, kind in (self._kinds if strict else self._classes).items():
            if name in given and not (given[name] is None and self._named[name].default is None):
                given[name] = kind.read(given[name], name)
        return given

    def schema(self) -> Schema:
        """What `preset` holds may be an owner's secret, so it is not shown."""
        parts, shared = schemas_of(list(self._kinds.values()))
        properties: dict[str, Schema] = {name: {} for name in self._named} | dict(zip(self._kinds, parts, strict=True))
        for name, each in self._named.items():
            if (
                type(each.default) in (str, int, float, bool)
                and each.default not in _NOT_JSON
                and name not in self._preset
            ):
                properties[name] = {**properties[name], "default": each.default}
        about = {"description": self._about} if self._about else {}
        return {"type": "object", **about, "properties": properties, "required": self._required, **shared}
