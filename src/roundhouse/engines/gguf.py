"""Chooses what runs a GGUF file: one of the own engines, or else `llama-server`."""

from roundhouse.core import strategy
from roundhouse.core.engine import Blueprint, Host, Planner
from roundhouse.core.errors import ModelError
from roundhouse.core.formats.file_names import DRAFT
from roundhouse.core.formats.gguf_header import gguf_names, read_gguf
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system import machine


def own_or_llama_server(own: Planner, spec: ModelSpec, host: Host) -> Blueprint:
    if not (names := gguf_names(spec.files)):
        return own(spec, host)
    paths = host.locate(spec.files)
    for name in names:  # no engine can run a damaged file
        read_gguf(paths[name], name)
    if reason := _why_on_a_gpu(spec):
        return _llama_server(spec, host, reason)
    try:
        return own(spec, host)
    except ModelError as error:
        if any(name.startswith(DRAFT) for name in spec.files) or read_gguf(paths[names[0]], names[0]).is_adapter:
            raise
        return _llama_server(spec, host, error.message)


def _why_on_a_gpu(spec: ModelSpec) -> str | None:
    segments = strategy.parse(spec.strategy) if spec.strategy else []
    on_a_gpu = not segments[0].device.endswith("cpu") if segments else machine.gpu_is_likely()
    if len(segments) > 1 or not on_a_gpu:
        return None
    from roundhouse.engines.external.llama_server import has_gpu  # slow to import

    return "llama-server can use the GPU with the file's own types." if has_gpu() else None


def _llama_server(spec: ModelSpec, host: Host, reason: str) -> Blueprint:
    from roundhouse.engines.external.llama_server import GgufBlueprint

    try:
        return GgufBlueprint(spec, host, reason)
    except ModelError as error:
        raise ModelError(f"{reason} Nor can llama-server run it. {error.message}") from None
