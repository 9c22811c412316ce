"""The catalogue as OpenAPI 3.1. Bodies are described by the very models that check them."""

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from roundhouse.api.http.access import FOR_INFERENCE, OPEN
from roundhouse.api.reference.catalogue import SECTIONS, Entry
from roundhouse.core.system.release import VERSION

ANSWERS = Path(__file__).with_name("answers.json")  # of a real server, by route, with lists cut short
_SCHEMAS = "#/components/schemas/"
_OWN = "Served here"
_ABOUT = (
    "A field that is not listed is named in the header X-Roundhouse-Ignored, or under /admin refused. A null is the "
    "same as leaving a field out. Answers have the shapes that each route's usual clients read. The manual gives each "
    "field's meaning and range."
)
_FAILURE = {
    "description": "A refusal or a failure. `error` has a message that names the cause; for Ollama it is that message.",
    "content": {"application/json": {"schema": {"type": "object"}}},
}


@cache
def describe() -> dict[str, Any]:
    entries = [(tag, route, entry) for tag, section in SECTIONS.items() for route, entry in section.items()]
    kinds = dict.fromkeys(kind for _, _, entry in entries for kind in _kinds(entry))
    found, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds], ref_template=_SCHEMAS + "{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    answers = json.loads(ANSWERS.read_bytes())
    for tag, route, entry in entries:
        method, path = route.split()
        operation = paths.setdefault(path, {})[method.lower()] = _operation(tag, route, entry)
        if route in answers:
            operation["responses"]["2XX"]["content"]["application/json"] = {"example": answers[route]}
        if parts := [found[kind, "validation"] for kind in _kinds(entry)]:
            operation["requestBody"] = _body(entry, parts, shared["$defs"])
    return {
        "openapi": "3.1.0",
        "info": {"title": "Roundhouse", "version": VERSION, "description": _ABOUT},
        "tags": [{"name": tag} for tag in SECTIONS],
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def with_inputs(inputs: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """With a route for each module and pipeline. `inputs` are their JSON schemas, by path."""
    whole = describe()
    paths, schemas = dict(whole["paths"]), dict(whole["components"]["schemas"])
    for number, (path, given) in enumerate(inputs.items()):
        schema = json.loads(json.dumps(given).replace('"#/$defs/', f'"{_SCHEMAS}served{number}.'))
        schemas |= {f"served{number}.{name}": each for name, each in schema.pop("$defs", {}).items()}
        usual = whole["paths"][f"/{path.split('/')[1]}/{{name}}"]["post"]
        operation = usual | {"operationId": f"served{number}", "tags": [_OWN], "parameters": usual["parameters"][1:]}
        operation["summary"] = schema.get("description", "").partition("\n")[0] or usual["summary"]
        body = {"schema": schema, "example": dict.fromkeys(schema.get("required", ()), "...")}
        paths[path] = {"post": operation | {"requestBody": {"required": True, "content": {"application/json": body}}}}
    tags = [{"name": _OWN}] * bool(inputs) + whole["tags"]
    return whole | {"tags": tags, "paths": paths, "components": whole["components"] | {"schemas": schemas}}


def _kinds(entry: Entry) -> tuple[Any, ...]:
    return entry.body if isinstance(entry.body, tuple) else (entry.body,) if entry.body else ()


def _operation(tag: str, route: str, entry: Entry) -> dict[str, Any]:
    path, text = route.split()[1], {"schema": {"type": "string"}}
    parameters = [{"name": name, "in": "path", "required": True, **text} for name in re.findall(r"{(\w+)}", path)]
    parameters += [{"name": name, "in": "query", "description": what, **text} for name, what in entry.query.items()]
    role = "inference" if path.startswith(FOR_INFERENCE) else "admin"
    return {
        "operationId": "_".join(re.findall(r"[a-z0-9]+", route.lower())),
        "summary": entry.summary,
        "tags": [tag],
        "parameters": parameters,
        "security": [] if path in OPEN else [{"key": [role]}, {}],  # a server may have no keys
        "responses": {
            "2XX": {"description": "The answer.", "content": {kind: {} for kind in entry.answers}},
            "default": _FAILURE,
        },
    }


def _body(entry: Entry, parts: list[dict[str, Any]], shared: dict[str, Any]) -> dict[str, Any]:
    schema = parts[0]
    if entry.form or len(parts) > 1:
        parts = [shared[each["$ref"].removeprefix(_SCHEMAS)] for each in parts]
        file = {"properties": {"file": {"type": "string", "format": "binary"}}, "required": ["file"]}
        parts = [file, *parts] if entry.form else parts
        schema = {"type": "object", "additionalProperties": entry.form}
        schema["properties"] = {name: each for part in parts for name, each in part["properties"].items()}
        schema["required"] = [name for part in parts for name in part.get("required", ())]
    kind = "multipart/form-data" if entry.form else "application/json"
    return {"required": True, "content": {kind: {"schema": schema, "example": entry.example}}}
