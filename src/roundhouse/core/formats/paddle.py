"""The files of a Paddle inference model, and the prototxt in which Paddle Serving names its inputs and outputs."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

from roundhouse.core.errors import InvalidRequest

SERVER_CONFIG, CLIENT_CONFIG = "serving_server_conf.prototxt", "serving_client_conf.prototxt"
DTYPES = (  # by Paddle Serving's numbers. bfloat16 is given as its bits
    *("int64", "float32", "int32", "float64", "int16", "float16", "uint16", "uint8", "int8", "bool"),
    *("complex64", "complex128"),
)
TEXT = 20


def program_of(names: Collection[str]) -> tuple[str, str | None] | None:
    """The file of the graph, and that of the weights unless each weight has its own."""
    if any(name.endswith((".safetensors", ".onnx")) for name in names):
        return None
    stems = sorted(name.removesuffix(".pdiparams") for name in names if name.endswith(".pdiparams") and "/" not in name)
    pairs = [(f"{stem}{end}", f"{stem}.pdiparams") for stem in stems for end in (".json", ".pdmodel")]
    pairs += [(graph, weights) for graph in ("__model__", "model") for weights in ("__params__", "params")]
    found = next((pair for pair in pairs if all(name in names for name in pair)), None)
    return found or (("__model__", None) if "__model__" in names else None)


def files_of_model(names: Collection[str]) -> list[str]:
    """Empty if these hold none."""
    if not (program := program_of(names)):
        return []
    if program[1] is None:
        return sorted(name for name in names if "/" not in name and not name.startswith("."))
    return [name for name in (*program, SERVER_CONFIG) if name and name in names]


@dataclass(frozen=True)
class Variable:
    name: str  # in the graph
    alias: str
    type: int


@dataclass(frozen=True)
class Signature:
    feeds: tuple[Variable, ...] = ()
    fetches: tuple[Variable, ...] = ()

    @classmethod
    def read(cls, text: str, label: str) -> "Signature":
        from google.protobuf import text_format

        try:
            config = text_format.Merge(text, _messages().Config(), allow_unknown_field=True)
        except text_format.ParseError as error:
            raise InvalidRequest(f"{label} cannot be read: {error!s:.200}") from None
        feeds = (Variable(each.name, each.alias_name or each.name, each.feed_type) for each in config.feed_var)
        fetches = (Variable(each.name, each.alias_name or each.name, each.fetch_type) for each in config.fetch_var)
        return cls(tuple(feeds), tuple(fetches))


@cache
def _messages() -> Any:
    from roundhouse.core.formats.protos import messages

    variable = "1 name string, 2 alias_name string, 4 feed_type int32, 5 fetch_type int32"
    return messages(
        "configure", "proto2", {"Variable": variable, "Config": "1 feed_var Variable[], 2 fetch_var Variable[]"}
    )
