"""Ollama's store: where it lies, and what its manifests say. Nothing there is ever written."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.store.files.blobs import read_digest
from roundhouse.store.resolving.kinds import read_json
from roundhouse.store.resolving.model_files import WEIGHTS

_MEDIA_TYPE = "application/vnd.ollama.image."
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,79}(:[\w.-]{1,80})?")
_SERVICES = ("/usr/share/ollama/.ollama", "/var/lib/ollama/.ollama", "/var/lib/ollama", "/var/snap/ollama/common")


@dataclass(frozen=True)
class Layer:
    kind: str  # model, adapter, system, params, and so on
    sha256: str
    path: Path

    def text(self) -> str:
        if self.path.stat().st_size > limits.CONFIG_BYTES:
            raise ModelError(f"Its {self.kind} has more than {limits.CONFIG_BYTES} bytes.")
        return self.path.read_bytes().decode(errors="replace")


def find(folder: Path | None = None) -> Path:
    """The folder that has `manifests`. The one above it may be named instead."""
    given = folder or os.environ.get("OLLAMA_MODELS", "").strip("\"' ")
    places = [Path(given).expanduser()] if given else [Path.home() / ".ollama", *map(Path, _SERVICES)]
    stores = [each for place in places for each in (place, place / "models") if os.path.isdir(each / "manifests")]
    if not stores:
        raise InvalidRequest(
            f"There is no store of Ollama's that this user can read in {', '.join(map(str, places))}. "
            "Name the folder that holds its manifests and blobs."
        )
    return next((each for each in stores if any(manifests(each))), stores[0]).absolute()


def manifests(store: Path) -> Iterator[tuple[str, Path]]:
    """Each with the name that Ollama's users type, less its registry."""
    for path in sorted((store / "manifests").glob("*/*/*/[!.]*")):
        owner, model, tag = path.parts[-3:]
        yield f"{owner}/{model}:{tag}".removeprefix("library/").removesuffix(":latest"), path


def layers(store: Path, manifest: Path) -> list[Layer]:
    try:
        if manifest.stat().st_size > limits.CONFIG_BYTES:
            raise TypeError
        listed = [(each["mediaType"], each["digest"]) for each in read_json(manifest)["layers"] or ()]
        digests = [(kind.removeprefix(_MEDIA_TYPE), read_digest("A layer's digest", text)) for kind, text in listed]
    except (KeyError, TypeError, AttributeError):
        raise ModelError("Its manifest is damaged.") from None
    return [Layer(kind, sha256, store / "blobs" / f"sha256-{sha256}") for kind, sha256 in digests]


def advice(source: str) -> str:
    """What to add to the refusal of a source that may be a name from Ollama's library."""
    if not _NAME.fullmatch(source) or source.endswith(WEIGHTS):
        return ""
    with suppress(InvalidRequest, OSError):
        if source.lower().removesuffix(":latest") in (name.lower() for name, _ in manifests(find())):
            return " Ollama has it on this machine: type 'roundhouse import ollama', and then use that name."
    return (
        " If it is from Ollama's library, 'roundhouse import ollama' takes over what Ollama has downloaded. Or name "
        "its GGUF repository, as in 'roundhouse run unsloth/Llama-3.2-3B-Instruct-GGUF:Q4_K_M'."
    )
