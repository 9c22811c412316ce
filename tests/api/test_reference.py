"""The OpenAPI description is whole, and true to the routes."""

import json
import re
from unittest.mock import MagicMock

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI

from roundhouse.api.app import create_app
from roundhouse.api.reference.description import ANSWERS, describe
from tests.api.answers import ENCODERS, ask_all
from tests.servers import Server

OPERATIONS = [
    (method.upper(), path, operation)
    for path, each in describe()["paths"].items()
    for method, operation in each.items()
]


def test_it_is_openapi_and_has_every_route_and_no_other():
    OpenAPI.model_validate(describe())
    pool = MagicMock()
    for action in ("load", "unload", "rollback"):
        getattr(pool, action).__name__ = action
    app = create_app(pool, *(MagicMock() for _ in range(6)))
    routes = {
        (method, each.path.replace(":path", ""))
        for each in app.routes
        if each.include_in_schema
        for method in each.methods
    }
    assert routes == {(method, path) for method, path, _ in OPERATIONS}


@pytest.mark.parametrize("operation", [each for _, _, each in OPERATIONS if "requestBody" in each])
def test_each_example_fits_its_schema(operation):
    [(kind, body)] = operation["requestBody"]["content"].items()
    example = body["example"] | ({} if kind == "application/json" else {"file": "bytes"})
    jsonschema.validate(example, body["schema"] | {"components": describe()["components"]})


def test_each_route_asks_for_the_key_that_is_described(home):
    with Server(home, "--api-key", "for-inference-only", "--admin-key", "for-everything") as server:
        assert server.ok("GET", "/openapi.json") == describe()
        for method, path, operation in OPERATIONS:
            target, roles = re.sub(r"{\w+}", "x", path), [each["key"] for each in operation["security"] if each]
            assert (server.http(method, target)[0] == 401) == bool(roles), path
            status = server.http(method, target, headers={"Authorization": "Bearer for-inference-only"})[0]
            assert (status == 403) == (roles == [["admin"]]), path


def test_the_answers_that_it_shows_have_the_fields_of_todays(home, tiny):
    def fields(value, depth):
        value = {**value, "incomplete_details": None} if isinstance(value, dict) else value  # by the answer's length
        value = value[0] if isinstance(value, list) and value else value
        return (
            {key: fields(each, depth - 1) for key, each in value.items()} if depth and isinstance(value, dict) else None
        )

    with Server(home, f"chat={tiny}", *ENCODERS, env={"OLLAMA_MODELS": str(home)}) as server:
        assert fields(ask_all(server), 3) == fields(json.loads(ANSWERS.read_text()), 3)
