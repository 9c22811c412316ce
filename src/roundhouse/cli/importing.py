"""The models that another tool keeps, as bodies for `/admin/create`. Their files are linked into the store."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from roundhouse.core.engine import Report
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.formats.gguf_header import gguf_names, read_gguf
from roundhouse.engines.external.llama_server import find_program
from roundhouse.models.gguf.config import read_config
from roundhouse.store.files import blobs
from roundhouse.store.files.holds import Hold
from roundhouse.store.resolving import ollama_store
from roundhouse.store.resolving.model_files import (
    GGUF_NAME,
    PROJECTOR_NAME,
    all_files,
    single_file,
    standalone,
    stem_of,
)
from roundhouse.weights.gguf_tensors import read_parts

Body = dict[str, Any]


@dataclass(frozen=True)
class Found:
    name: str
    source: str
    read: Callable[[list[str]], Body]  # it adds notes to that list, and raises why the model is left out


class Importer:
    def __init__(self, hold: Hold, report: Report) -> None:
        self._hold, self._report = hold, report

    def of_ollama(self, folder: Path | None) -> Iterator[Found]:
        store = ollama_store.find(folder)
        for name, manifest in ollama_store.manifests(store):
            yield Found(name, f"{name} of Ollama", partial(self._manifest, store, manifest, name))

    def of_folder(self, folder: Path) -> Iterator[Found]:
        if not folder.is_dir():
            raise InvalidRequest(
                f"{folder} is not a folder. Write 'roundhouse import ollama' or name a folder of GGUF files."
            )
        if (folder / "manifests").is_dir():
            yield from self.of_ollama(folder)
            return
        present = {name for name in all_files(folder) if name.endswith(".gguf") and not Path(name).name.startswith(".")}
        firsts = standalone(present)
        stems = [stem_of(each) for each in firsts]
        for file, stem in zip(firsts, stems, strict=True):
            owner = [_word(file.rpartition("/")[0])] * (stems.count(stem) > 1 and "/" in file)
            yield Found("/".join([*owner, _word(stem)]), str(folder / file), partial(self._file, folder, file, present))

    def _file(self, folder: Path, file: str, present: set[str], notes: list[str]) -> Body:
        paths = {Path(name).name: folder / name for name in single_file("It", file, present)}
        more = _checked(paths, notes)
        return more | {"files": {name: self._link(path, None, notes) for name, path in paths.items()}}

    def _manifest(self, store: Path, manifest: Path, name: str, notes: list[str]) -> Body:
        kinds: dict[str, list[ollama_store.Layer]] = {}
        for layer in ollama_store.layers(store, manifest):
            kinds.setdefault(layer.kind, []).append(layer)
        if not kinds:
            raise ModelError("It has no weights here: it runs in Ollama's cloud.")
        if len(models := kinds.pop("model", [])) != 1:
            raise ModelError("Its weights are not one GGUF file.")
        if len(adapters := kinds.pop("adapter", [])) > 1:
            raise ModelError(f"It has {len(adapters)} adapters, and a name takes one.")
        body = _checked({GGUF_NAME: models[0].path}, notes)
        body |= {key: kinds.pop(key)[-1].text() for key in ("system", "template") if key in kinds}
        body["license"] = [each.text() for each in kinds.pop("license", [])]
        for kind, key in (("params", "parameters"), ("messages", "messages")):
            try:
                body[key] = json.loads(kinds.pop(kind)[-1].text()) if kind in kinds else None
            except (ValueError, RecursionError):
                raise ModelError(f"Its {key} are damaged.") from None
        projectors = kinds.pop("projector", [])[:1]
        notes += [f"Its {kind:.80} is left out." for kind in kinds]
        for key, layer in zip(("files", "adapters"), (*models, *adapters), strict=False):
            body[key] = {GGUF_NAME: self._link(layer.path, layer.sha256, notes)}
        for layer in projectors:
            body["files"][PROJECTOR_NAME] = self._link(layer.path, layer.sha256, notes)
        return body | ({"adapter": f"the adapter of {name}"} if adapters else {})

    def _link(self, path: Path, sha256: str | None, notes: list[str]) -> str:
        if not (stored := blobs.link(self._hold, path, sha256, self._report)):
            raise ModelError(f"{path} is damaged: it does not have its SHA-256.")
        if blobs.path_of(self._hold.home, stored).is_symlink():
            notes.append("No hard link could be made, so its files must stay where they are.")
        return stored


def _checked(paths: Mapping[str, Path], notes: list[str]) -> Body:
    """That something can run them, as far as their headers tell."""
    first = read_gguf(paths[name := gguf_names(paths)[0]], name)
    if first.is_adapter or first.is_projector:
        raise ModelError(f"It is {'an adapter' if first.is_adapter else 'a projector'}, not a model.")
    header, tensors = read_parts(paths)
    try:
        read_config(header, tensors)
        for name, tensor in tensors.items():
            if not tensor.is_readable:
                raise ModelError(f"The tensor {name} is {tensor.type}, which Roundhouse lacks.")
    except ModelError as error:
        try:
            find_program()
        except ModelError as missing:
            raise ModelError(f"{error.message} {missing.message}") from None
        notes.append(f"llama-server will run it. {error.message}")
    if any(name.startswith(("v.", "a.")) for name in tensors):
        notes.append("It reads only text here.")
    return {"truncate": "bert" in header.architecture}  # as Ollama and LM Studio do


def _word(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip(".-")[:90] or "model"
