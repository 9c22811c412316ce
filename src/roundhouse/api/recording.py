"""Hands a finished conversation, of any dialect, to the recorder and to a shadow."""

import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from starlette.requests import Request

from roundhouse.api.http.ignored import heed
from roundhouse.core import limits
from roundhouse.core.callers import ABOUT_CALLER
from roundhouse.core.events import Usage
from roundhouse.core.requests import Generate
from roundhouse.pool.pool import Pool
from roundhouse.store.traffic import Record
from roundhouse.traffic.filters import kept_metadata
from roundhouse.traffic.service import Traffic

HEADER = "X-Roundhouse-Id"
_RECORD_BYTES = 2000  # in memory, beside its texts

Keep = Callable[[Callable[[], Sequence[dict[str, Any]]], Usage], None]
"""Takes what makes the choices, and the usage."""


def keeper(pool: Pool, http: Request, request: Generate, identity: str, *, is_completion: bool) -> Keep | None:
    """For a request that has been given its version. None if it is not to be kept."""
    facts, caller, store = http.scope["facts"], http.scope["caller"], http.scope.get("store")
    name, is_raw = pool.names.get(facts["model"]), request.messages is None
    if not (name and name.record) or (
        is_raw and not (len(request.prompts) == 1 and isinstance(request.prompts[0], str))
    ):
        return None
    traffic: Traffic = http.app.state.traffic
    if name.settings.record or name.trial or (store is True and is_completion):
        heed("store", *ABOUT_CALLER)
    is_present = facts["version"] == name.serving[0].spec.version
    is_shadowed = is_present and random.random() < (name.record.shadow or 0) and traffic.shadows.has_room
    if store is False or not (
        is_shadowed or (store is True and is_completion) or random.random() < name.settings.record
    ):
        return None
    began, version = time.time(), facts["version"]

    def keep(choices: Callable[[], Sequence[dict[str, Any]]], usage: Usage) -> None:
        def record() -> Record:
            turns = (
                [{"role": "user", "content": request.prompts[0]}]
                if is_raw
                else [each.as_openai() for each in request.messages or ()]
            )
            counts = {key: getattr(usage, key) for key in ("prompt_tokens", "completion_tokens", "cached_tokens")}
            optional = {
                "tools": [tool.definition() for tool in request.tools.offered],
                "raw": is_raw or request.continue_final,
            }
            optional["template_options"] = dict(request.template_options)
            body: dict[str, Any] = {
                "messages": turns,
                "choices": choices(),
                "usage": counts,
                "seconds": round(ended - began, 4),
            }
            body |= {key: value for key, value in optional.items() if value}
            user, metadata = (
                caller.user and caller.user[: limits.METADATA_CHARACTERS],
                kept_metadata(caller.metadata or {}),
            )
            return Record(
                identity, name.name, version, caller.owner, caller.key, user, ended, is_completion, metadata, body
            )

        ended, texts = time.time(), sum(len(each.text) for each in request.messages or ())
        size = (
            _RECORD_BYTES
            + max(texts, int(http.scope["named_headers"].get("content-length", 0)))
            + 100 * usage.completion_tokens
        )
        if traffic.recorder.add(name.name, record, size) and is_shadowed:
            traffic.shadows.send(name, identity, request, caller.owner)

    return keep
