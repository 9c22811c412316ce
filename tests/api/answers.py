"""Asks a server the reference's examples. `python -m tests.api.answers` records real models' answers for it."""

import json
import tempfile
from pathlib import Path

from roundhouse.api.reference.catalogue import SECTIONS
from roundhouse.api.reference.description import ANSWERS
from tests.checkpoints import SMALL
from tests.samples import MINI
from tests.servers import Server

ENCODERS = [f"embedder={MINI}", "reranker=cross-encoder/ms-marco-MiniLM-L6-v2"]
_ENTRIES = {route: entry for section in SECTIONS.values() for route, entry in section.items()}
_SHORT = {"max_tokens": 12}
_OLLAMA = {"stream": False, "options": {"num_predict": 12}}
_ASKED = {  # with what differs from the example
    "POST /v1/chat/completions": _SHORT | {"store": True},
    "POST /v1/feedback": {},
    "GET /v1/chat/completions": {},
    "POST /v1/completions": _SHORT,
    "POST /v1/responses": {"max_output_tokens": 16},
    "POST /v1/responses/input_tokens": {},
    "POST /tokenize": {},
    "POST /detokenize": {"tokens": [200]},
    "GET /v1/models": {},
    "GET /v1/models/{name}": {},
    "POST /v1/embeddings": {},
    "POST /v1/rerank": {},
    "POST /v1/classify": {"model": "reranker"},
    "POST /v1/messages": _SHORT,
    "POST /v1/messages/count_tokens": {},
    "POST /api/chat": _OLLAMA,
    "POST /api/generate": _OLLAMA,
    "POST /api/embed": {},
    "GET /api/tags": {},
    "GET /api/ps": {},
    "GET /admin/models/{name}": {},
    "GET /admin/history/{name}": {},
    "POST /admin/traffic/list": {},
    "GET /admin/usage": {},
    "GET /admin/suggestions": {},
    "GET /health": {},
    "GET /ready": {},
    "POST /admin/keys": {},
    "GET /admin/keys": {},
}


def _shortened(value):
    if isinstance(value, dict):
        return {key: _shortened(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_shortened(each) for each in value[: 1 if value and isinstance(value[0], dict) else 3]]
    return value


def ask_all(server):
    found = {}
    for route, more in _ASKED.items():
        if route == "POST /v1/feedback":
            more = {"id": found["POST /v1/chat/completions"]["id"]}
        method, path = route.replace("{name}", "chat").split()
        example = _ENTRIES[route].example
        found[route] = _shortened(server.ok(method, path, example and example | more))
        if route == "POST /admin/keys":
            server.key, found[route]["key"] = found[route]["key"], "rh-..."
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, Server(Path(home), f"chat={SMALL}", *ENCODERS) as running:
        lines = (f"{json.dumps(route)}: {json.dumps(answer)}" for route, answer in ask_all(running).items())
        ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
