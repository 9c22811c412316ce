"""The `gguf` engine's entry point: a managed `llama-server`."""

import os
import re
import secrets
import shutil
import subprocess

from roundhouse.chat.formats import reasoning_format_of
from roundhouse.core.engine import Host
from roundhouse.core.errors import ModelError
from roundhouse.core.events import Footprint, ModelInfo
from roundhouse.core.formats.gguf_header import gguf_names, read_gguf
from roundhouse.core.spec import LLAMA_SERVER_OPTIONS, ModelSpec
from roundhouse.engines.external.llama_slots import Slots
from roundhouse.engines.external.relay import Relay
from roundhouse.engines.external.server_process import Managed
from roundhouse.engines.options import WORKER_BYTES, only_segment
from roundhouse.weights.json_config import read_options

_USUAL_CONTEXT = 8192  # at most, unless an option says otherwise: llama-server takes the memory for all of it at once
_BUFFER_BYTES = 300 * 2**20
_RANKING = 4  # llama.cpp's pooling type for a reranker


class GgufBlueprint:
    def __init__(self, spec: ModelSpec, host: Host, reason: str = "") -> None:
        """`reason` is why one of the own engines does not run it."""
        options, paths, self._reason = read_options(spec, *LLAMA_SERVER_OPTIONS), host.locate(spec.files), reason
        if not (names := gguf_names(paths)):
            raise ModelError("The gguf engine needs a .gguf file.")
        metadata = read_gguf(paths[names[0]], names[0]).short_values
        architecture = metadata.get("general.architecture")

        def size(key: str, default: int) -> int:
            return value if type(value := metadata.get(f"{architecture}.{key}")) is int and value > 0 else default

        self._host, self._segment = host, only_segment(spec, "cpu fp32") if spec.strategy else None
        self._context = options.count("context", min(size("context_length", 2048), _USUAL_CONTEXT))
        self._context = min(spec.context, size("context_length", spec.context)) if spec.context else self._context
        self._slots = options.count("concurrency", 4, most=256)
        self._logits = not str(architecture).startswith("qwen3")  # whose reranker gives the chance of "yes"
        pooling = size("pooling_type", 0)
        self._task = "generate" if not pooling else "rerank" if pooling == _RANKING else "embed"
        thinks = reasoning_format_of(spec.template or str(metadata.get("tokenizer.chat_template", "")))
        self._abilities = ["tools", *["thinking"] * bool(thinks)] if self._task == "generate" else []
        self._command = [
            *(
                find_program(),
                "--model",
                str(host.folder(spec.files) / names[0]),
                "--host",
                "127.0.0.1",
                "--port",
                "{port}",
            ),
            *("--threads", str(host.cores), "--ctx-size", str(self._context), "--kv-unified"),
            *("--parallel", str(self._slots), "--no-webui", "--no-slots"),
            *("--cache-ram", "0"),  # or it keeps up to 8 GiB of old prompts, outside the budget
            *self._task_flags(),
            *(("--chat-template", spec.template) if spec.template else ()),
        ]
        heads = size("attention.head_count", 1)
        width = size("attention.key_length", size("embedding_length", 0) // heads) * size(
            "attention.head_count_kv", heads
        )
        cache = 4 * size("block_count", 0) * width * self._context
        weights = {spec.files[name]: paths[name].stat().st_size for name in names}
        self.footprint = Footprint({"ram": WORKER_BYTES + cache}, {"ram": _BUFFER_BYTES}, weights)

    def _task_flags(self) -> list[str]:
        if self._task == "generate":
            return ["--jinja"]
        whole_text = ["--batch-size", str(self._context), "--ubatch-size", str(self._context)]
        return ["--reranking" if self._task == "rerank" else "--embeddings", *whole_text]

    def load(self) -> Relay:
        key, segment = secrets.token_urlsafe(32), self._segment  # other users of this machine can reach loopback too
        environment, placement = {"LLAMA_API_KEY": key}, []
        if segment:
            placement = ["--device", "none"] if segment.device.endswith("cpu") else ["--n-gpu-layers", "999"]
            placement += [] if segment.gpu is None else ["--device", f"CUDA{segment.gpu}"]
        self._server = Managed([*self._command, *placement], key, environment, quiet=True)
        try:
            [model, *_] = self._server.wait(self._host.report)
        except ModelError as error:
            raise ModelError(f"{self._reason} {error.message}".lstrip()) from None
        strategy = segment.device if segment else "its own"
        reason, chat = self._reason.removesuffix(".") or "asked for", self._task == "generate"
        tasks = [self._task, "tokenize"]
        info = ModelInfo("gguf", strategy, "llama-server", self._context, chat, reason, {}, tasks, {}, self._abilities)
        return Relay(self._server.upstream, model, info, Slots(self._slots), logits=self._logits)


def has_gpu() -> bool:
    """Whether a llama-server is installed that finds one."""
    try:
        listed = subprocess.run([find_program(), "--list-devices"], capture_output=True, timeout=60).stdout
    except (ModelError, OSError, subprocess.TimeoutExpired):
        return False
    return bool(re.search(rb"^\s+(?!BLAS|CPU)\w+: .*MiB", listed, re.MULTILINE))


def find_program() -> str:
    if found := shutil.which(os.environ.get("ROUNDHOUSE_LLAMA_SERVER") or "llama-server"):
        return found
    raise ModelError(
        "It needs llama.cpp's llama-server, which is not on the server's PATH. Install it with "
        "'conda install -c conda-forge llama.cpp', 'brew install llama.cpp' or 'winget install llama.cpp', "
        "or give its path in ROUNDHOUSE_LLAMA_SERVER."
    )
