"""Reads a JSON body within the limits, into a pydantic model, with errors that name the field."""

import asyncio
import json
import re
from dataclasses import replace
from functools import cache
from itertools import chain
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from roundhouse.api.http.ignored import ignore
from roundhouse.api.http.room import SMALL
from roundhouse.core import limits
from roundhouse.core.callers import ABOUT_CALLER
from roundhouse.core.checks import is_too_deep
from roundhouse.core.errors import InvalidRequest, TooLarge
from roundhouse.core.formats.text import whole_characters

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed[\xa0-\xbf]")
_TOO_MANY = f"The body has more than {limits.FIELDS} fields, objects and lists."
_KINDS = {"string": "text", "int": "a whole number", "float": "a number", "bool": "true or false", "list": "a list"}


class Body(BaseModel):
    """What clients send. A null is the same as leaving a field out, and so is "" for one that is not text."""

    model_config = ConfigDict(strict=True, extra="ignore", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        takes_text = _keys(cls)
        given = ((key, value) for key, value in data.items() if value != "" or takes_text.get(key, True))
        return {key: whole(value) for key, value in given if value is not None}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        """A list stops at its first wrong item. Otherwise each of a million would get an error of its own."""
        parts: list[Any] = [schema := handler(source)]
        for part in parts:
            if isinstance(part, dict) and part.get("type") == "list":
                part["fail_fast"] = True
            parts += part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else ()
        return schema


class AdminBody(Body):
    """These routes have no clients that cannot be changed, and a mistyped key must not turn a trial into a swap."""

    model_config = ConfigDict(extra="forbid")


@cache
def _keys(model: type[Body]) -> dict[str, bool]:
    """Each, with whether it takes any text."""
    keys = {}
    for name, field in model.model_fields.items():
        kinds = get_args(field.annotation) if get_origin(field.annotation) in (Union, UnionType) else [field.annotation]
        keys[field.alias or name] = str in kinds or Any in kinds
    return keys


def whole(value: Any) -> Any:
    """Go writes a million as 1e+06, and Python's clients 8192 as 8192.0."""
    if isinstance(value, list) and float in map(type, value):
        return list(map(whole, value))
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 2**63 else value


B = TypeVar("B", bound=Body)


def only(*accepted: object) -> Any:
    """For a feature that is not implemented, but that clients send with a value that switches it off."""

    def check(value: object) -> object:
        if value not in accepted:
            raise ValueError("Roundhouse does not implement this")
        return value

    return AfterValidator(check)


async def read_json(request: Request, *, any_fields: bool = False) -> dict[str, Any]:
    """A user's own code takes `any_fields`, which the server does not look at."""
    raw = await read_bytes(request, limits.BODY_BYTES)
    if "held" in request.scope:
        await request.scope["room"].pace(request.scope, len(raw))
    if (
        not any_fields
        and raw.count(b":") > limits.FIELDS
        and _STRING.sub(b"", raw, limits.FIELDS).count(b":") > limits.FIELDS
    ):
        raise InvalidRequest(_TOO_MANY)
    body = parse_json(raw)
    request.scope["asked"] = body.get("model")  # to which a refusal is counted
    request.scope["store"] = body.get("store")
    if request.scope["store"] is False:
        request.scope["caller"] = replace(request.scope["caller"], stores=False)
    if not body.keys().isdisjoint(ABOUT_CALLER):
        metadata = body["metadata"] if isinstance(body.get("metadata"), dict) else {}
        users = (body.get("user"), body.get("safety_identifier"), metadata.get("user_id"))  # the last is Anthropic's
        user = next((str(each) for each in users if type(each) in (str, int) and each != ""), None)
        request.scope["caller"] = replace(request.scope["caller"], user=user, metadata=metadata)
    return body


async def read_bytes(request: Request, limit: int) -> bytes:
    too_large, scope = f"The body is over the limit of {limit} bytes.", request.scope
    if (size := int(scope["named_headers"].get("content-length", 0))) > limit:
        raise TooLarge(too_large)
    if 0 < size <= SMALL and scope.get("has_arrived"):  # as is usual, and then no clock need be set
        if (message := await request.receive())["type"] != "http.request":
            raise ClientDisconnect
        return bytes(message["body"])
    raw, room = bytearray(), scope.get("room")
    try:
        async with asyncio.timeout(limits.BODY_SECONDS) as patience:
            async for piece in request.stream():
                raw += piece
                if len(raw) > limit:
                    raise TooLarge(too_large)
                if room and max(size, len(raw)) > SMALL and "held" not in scope:
                    patience.reschedule(None)
                    await room.take(scope, size or limit)
                    patience.reschedule(asyncio.get_running_loop().time() + limits.BODY_SECONDS)
    except TimeoutError:
        raise InvalidRequest(f"The body did not arrive within {limits.BODY_SECONDS} seconds.") from None
    if "held" in scope:
        scope["room"].keep(scope, len(raw))
    return bytes(raw)


def parse_json(raw: bytes) -> dict[str, Any]:
    # Counted before parsing, which would hold up every other request for as long as it took.
    if (
        _separators(raw) > limits.JSON_VALUES
        and _separators(_STRING.sub(b"", raw, limits.JSON_VALUES)) > limits.JSON_VALUES
    ):
        raise InvalidRequest(f"The body has more than {limits.JSON_VALUES} JSON values.")
    too_deep = f"The body is nested more than {limits.JSON_DEPTH} levels deep."
    try:
        body = json.loads(raw)
    except RecursionError:
        raise InvalidRequest(too_deep) from None
    except ValueError as error:
        raise InvalidRequest(f"The body is not valid JSON: {error!s:.200}.") from None
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.")
    if is_too_deep(body):
        raise InvalidRequest(too_deep)
    return dict(whole_characters(body)) if _SURROGATE.search(raw) else body


def validate(model: type[B], body: dict[str, Any]) -> B:
    """The fields that the model does not have are reported as ignored."""
    _check_fields(body)
    try:
        _report_unknown(valid := model.model_validate(body), body, "")
        return valid
    except ValidationError as failure:
        problems = failure.errors(include_url=False, include_input=False)
    problem = max(problems, key=lambda each: len(each["loc"]))  # of a union's branches, the one that got furthest
    field, value = "", body
    for step in problem["loc"]:  # which also names a union's branches: keep only what is in the body
        inside = step in value if isinstance(value, dict) else isinstance(value, list) and isinstance(step, int)
        if inside or (problem["type"] == "missing" and step == problem["loc"][-1]):
            field += f"[{step}]" if isinstance(step, int) else f".{step:.100}"
            value = value[step] if inside else value  # type: ignore[index]
    field = field.lstrip(".")
    complaints = {"missing": "is required", "extra_forbidden": "is not a field of this route"}
    complaints |= {f"{kind}_type": f"must be {words}" for kind, words in _KINDS.items()}
    complaints["model_type"] = "must be an object"
    detail = problem["msg"].removeprefix("Value error, ").replace("Input should be", "it must be").rstrip(".")
    raise InvalidRequest(
        f"{field or 'The body'} {complaints.get(problem['type'], f'is wrong: {detail}')}.", field or None
    )


def _check_fields(body: dict[str, Any]) -> None:
    """Each takes microseconds of Python, during which no other request is served."""
    level: list[Any] = [body]
    count = 0
    while level:
        sizes = [len(each) for each in level if type(each) is dict]
        if max(sizes, default=0) > limits.OBJECT_FIELDS:
            raise InvalidRequest(f"The body has an object with more than {limits.OBJECT_FIELDS} fields.")
        if (count := count + len(level) + sum(sizes)) > limits.FIELDS:
            raise InvalidRequest(_TOO_MANY)
        children = chain.from_iterable(each.values() if type(each) is dict else each for each in level)
        level = [each for each in children if type(each) in (dict, list)]


def _report_unknown(valid: Any, given: Any, where: str) -> None:
    if isinstance(valid, Body) and isinstance(given, dict):
        known = _keys(type(valid))
        for key, value in given.items():
            if key not in known:
                ignore(*[where + key] * (value is not None))
            elif isinstance(value, dict | list):
                _report_unknown(vars(valid).get(key), value, f"{where}{key}.")
    elif isinstance(valid, list) and valid and isinstance(valid[0], Body):
        for each in zip(valid, given, strict=True):
            _report_unknown(*each, where)


def _separators(raw: bytes) -> int:
    return sum(map(raw.count, (b",", b"[", b"{")))
