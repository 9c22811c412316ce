"""The `external` engine's entry point: a URL, or a command that starts a server."""

import os
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError, Unavailable
from roundhouse.core.events import Footprint, ModelInfo
from roundhouse.core.spec import ModelSpec
from roundhouse.engines.external.relay import Relay
from roundhouse.engines.external.server_process import Managed
from roundhouse.engines.external.upstream import Upstream
from roundhouse.engines.options import WORKER_BYTES, declared_memory
from roundhouse.weights.json_config import read_options


class ExternalBlueprint:
    def __init__(self, spec: ModelSpec, host: Host) -> None:
        if not (spec.url or spec.command):
            raise ModelError("The external engine needs a URL or a command.")
        self._spec, self._host = spec, host
        self._options = read_options(spec, "model", "api_key_env", *(["memory"] if spec.command else []))
        self._key = _key(self._options.get("api_key_env"))
        self.footprint = declared_memory(self._options, host, Footprint({"ram": WORKER_BYTES}))

    def load(self) -> Relay:
        if url := self._spec.url:
            upstream = Upstream(url, self._key, local=urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1"))
            try:
                models, backend = upstream.models(), urlsplit(url).netloc
            except Unavailable as error:
                raise ModelError(f"{url}: {error}") from None
        else:
            assert self._spec.command
            self._server = Managed(self._spec.command, self._key, {}, quiet=False)
            upstream, backend = self._server.upstream, os.path.basename(self._spec.command[0])
            models = self._server.wait(self._host.report)
        model = _choose(models, self._options.get("model"))
        context, tasks = model.get("max_model_len") or 0, ("generate", "embed", "rerank", "tokenize")
        info = ModelInfo(
            "external", "its own", backend, context, True, "another server runs it", {}, tasks, {}, ["tools"]
        )
        return Relay(upstream, model, info)


def _key(variable: object) -> str | None:
    """A key stays out of the stored spec. Only a variable that is named as a key can be sent anywhere."""
    if variable is None:
        return None
    if not isinstance(variable, str) or not variable.endswith("_API_KEY") or variable == "ROUNDHOUSE_API_KEY":
        raise ModelError(
            "api_key_env must name a variable of the server's that ends in _API_KEY, such as VLLM_API_KEY."
        )
    if not os.environ.get(variable):
        raise ModelError(f"The server was started without the variable {variable}.")
    return os.environ[variable]


def _choose(models: Sequence[dict[str, Any]], asked: object) -> dict[str, Any]:
    found = [model for model in models if asked in (None, model["id"])]
    if len(found) != 1:
        there = ", ".join(model["id"] for model in models) or "no model"
        raise ModelError(f"That server has {there:.500}. Name one of its models with the option model.")
    return found[0]
