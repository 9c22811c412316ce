"""What Roundhouse itself needs to know of a JSON schema. A schema comes from a client, so any part may be anything."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_NESTED = ("items", "prefixItems", "additionalProperties", "additionalItems", "anyOf", "oneOf", "allOf")
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Itself and all within it. Each may be changed before the next is asked for."""
    waiting = [schema]
    while waiting:
        if isinstance(each := waiting.pop(), list):
            waiting += each
        elif isinstance(each, dict):
            yield each
            waiting += [each[key] for key in _NESTED if key in each]
            waiting += [list(each[key].values()) for key in _NAMED if isinstance(each.get(key), dict)]


def drop_nulls(schema: Any) -> None:
    """Go's clients write an absent keyword so."""
    for each in subschemas(schema):
        for key in [key for key, value in each.items() if value is None and key not in ("const", "default")]:
            del each[key]


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas of which a value fits one, with references followed."""
    waiting, found, seen = [schema], [], set[int]()
    while waiting:
        if not isinstance(each := waiting.pop(), Mapping):
            found.append(dict[str, Any]())
        elif id(each) not in seen:
            seen.add(id(each))
            options = each.get("anyOf") or each.get("oneOf") or each.get("allOf")
            if "type" not in each and isinstance(reference := each.get("$ref"), str):
                waiting.append(_target(reference, root))
            elif "type" not in each and isinstance(options, list):
                waiting += reversed(options)
            else:
                found.append(dict(each))
    return list(found)


def _target(reference: str, root: Any) -> Any:
    for step in unquote(reference).split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root


def type_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES.get(type(value), "null")


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: Any, root: Schema) -> frozenset[str]:
    """Empty if it says nothing of them."""
    types: list[Any] = []
    for each in alternatives(schema, root):
        given = each.get("type") or list(map(type_of, listed_values(each) or ()))
        types += [*(given if isinstance(given, list) else [given]), *["null"] * bool(each.get("nullable"))]
    return frozenset(each.lower() for each in types if isinstance(each, str))


def is_plain_text(schema: Any, root: Schema) -> bool:
    """Whether it is for a string, or null, that is held to no more than a length or a list."""
    shaping = {"pattern", "format", "anyOf", "oneOf", "allOf", "$ref"}
    shaped = any(each.keys() & shaping for each in alternatives(schema, root))
    return types_of(schema, root) - {"null"} == {"string"} and not shaped
