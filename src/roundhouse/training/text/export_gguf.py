"""Writes a version's adapter, or its merged model at Q8_0, as a GGUF file.

Where each tensor goes is not said a second time: the reader's `Translation` gives views of a file's tensors, and the
values are written through those.
"""

import math
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from roundhouse.chat.gguf_settings import with_gguf_settings
from roundhouse.chat.gguf_vocabulary_keys import vocabulary_keys
from roundhouse.core.engine import Report
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.events import Progress
from roundhouse.core.formats.gguf_header import GgufHeader, gguf_names
from roundhouse.core.messages import Message
from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.files import replacing
from roundhouse.generation.inputs.input_processor import load_input_processor
from roundhouse.models.adapters import read_adapter
from roundhouse.models.gguf.describe import OTHER_WAY, computes_alike, describe
from roundhouse.models.gguf.tensors import Translation
from roundhouse.models.registry import load_architecture
from roundhouse.runtime.architecture import Floats
from roundhouse.runtime.batch import Adapter
from roundhouse.store.files import blobs
from roundhouse.store.home import Home
from roundhouse.store.resolving.sources import without_draft
from roundhouse.weights.gguf_tensors import GgufTensor
from roundhouse.weights.json_config import Config
from roundhouse.weights.lora import Lora
from roundhouse.weights.parameters import Embedding, Linear

_F32, _Q8_0 = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.Q8_0


def export_gguf(home: Home, spec: ModelSpec, target: Path, report: Report, *, merged: bool) -> None:
    """The adapter if there is one and it is not to be `merged`, else the model."""
    if target.exists():
        raise InvalidRequest(f"{target} exists already.")
    own = gguf_names(spec.files if merged else spec.adapter or spec.files)
    is_there = len(own) == 1 and not merged and not (spec.template and not spec.adapter)
    if spec.engine != "text" and not is_there:
        raise InvalidRequest(f"Only the text engine's models are written as GGUF, and this runs on {spec.engine}.")
    try:
        with replacing(target) as draft:
            if is_there:
                shutil.copyfile(blobs.verified(home, spec.adapter or spec.files)[own[0]], draft.name)
            elif spec.adapter and not merged:
                _Export(home, spec).adapter(Path(draft.name))
            else:
                _Export(home, spec).whole(Path(draft.name), report)
    except OSError as error:
        raise InvalidRequest(f"{target} cannot be written: {error.strerror}.") from None


class _Export:
    def __init__(self, home: Home, spec: ModelSpec) -> None:
        self._home, self._spec, self._paths = home, spec, blobs.verified(home, without_draft(spec.files))
        self._model, self._base = model, base = load_architecture(self._paths, spec.files)
        self._adapter_paths = blobs.verified(home, spec.adapter or {})
        self._lora: Lora = {}
        if spec.adapter:
            linears = (each for layer in model.layers for each in layer.weights() if isinstance(each, Linear))
            self._lora, states = read_adapter(self._adapter_paths, spec.adapter, model, base, linears)
            if states:
                raise InvalidRequest("GGUF has no place for a tuned state. Export it to a folder.")
        self._tables: Mapping[str, Floats] = {}
        if base.gguf:
            self._header, self._shapes = base.gguf, {name: each.shape for name, each in base.gguf_tensors.items()}
        else:
            found = describe(model, Config.load(self._paths, "config.json"))
            self._header, self._shapes, self._tables = (
                GgufHeader(Path(), "", found.values, {}),
                found.shapes,
                found.tables,
            )
        self._translation = Translation(
            self._header, base.gguf_tensors or {name: self._places(name) for name in self._shapes}
        )

    def _places(self, name: str) -> GgufTensor:
        """Whose offsets count values, not bytes."""
        return GgufTensor(Path(), "F32", shape := self._shapes[name], 0, math.prod(shape[1:]))

    def _views(self, name: str) -> Iterator[tuple[str, GgufTensor]]:
        return ((self._model.tensor_name(own), view) for own, view in self._translation.views(name, self._places(name)))

    def adapter(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, self._header.architecture)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0)  # the factors are scaled already
        for name in (name for name in self._shapes if name.endswith(".weight")):
            for letter, factor in zip("ab", self._factors(name), strict=False):
                writer.add_tensor(f"{name}.lora_{letter}", factor)
        for step in (
            writer.write_header_to_file,
            writer.write_kv_data_to_file,
            writer.write_tensors_to_file,
            writer.close,
        ):
            step()

    def _factors(self, name: str) -> tuple[Floats, ...]:
        """The projections that one matrix joins each get ranks of their own."""
        parts = [
            (view, found) for own, view in self._views(name) if (found := self._lora.get(own.removesuffix(".weight")))
        ]
        if not parts:
            return ()
        *stack, outputs, inputs = (1, *self._shapes[name])[-max(2, len(self._shapes[name])) :]
        starts, ranks = [], Counter[int]()
        for view, factors in parts:
            starts.append((matrix := view.offset // (outputs * inputs), ranks[matrix]))
            ranks[matrix] += factors.rank
        count, rank = math.prod(stack), max(ranks.values())
        down, up = np.zeros((count, rank, inputs), np.float32), np.zeros((count * outputs, rank), np.float32)
        for (view, factors), (matrix, first) in zip(parts, starts, strict=True):
            down[matrix, first : first + factors.rank] = _tiled(view, factors.down())
            up[view.offset // inputs + _rows(view), first : first + factors.rank] = factors.up() / view.factor
        return down.reshape(*stack, rank, inputs), up.reshape(*stack, outputs, rank)

    def whole(self, path: Path, report: Report) -> None:
        writer, kinds = gguf.GGUFWriter(path, self._header.architecture), self._kinds()
        self._add_keys(writer)
        for name, table in self._tables.items():
            writer.add_tensor_info(name, table.shape, table.dtype, table.nbytes)
        for name, kind in kinds.items():
            shape = gguf.quants.quant_shape_to_byte_shape(self._shapes[name], kind)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kind)
        for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_ti_data_to_file):
            step()
        for table in self._tables.values():
            writer.write_tensor_data(table)
        for done, (name, kind) in enumerate(kinds.items()):
            report(Progress("Writing", done, len(kinds)))
            is_used = any(self._views(name))
            writer.write_tensor_data(
                gguf.quantize(self._merged(name), kind) if is_used else self._base.gguf_tensors[name].blocks()
            )
        writer.close()
        if not computes_alike(self._model, load_architecture({"model.gguf": path}, {"model.gguf": ""})[0]):
            raise ModelError(f"The model's config has a setting that Roundhouse cannot write as GGUF. {OTHER_WAY}")

    def _kinds(self) -> dict[str, gguf.GGMLQuantizationType]:
        """What the engine does not use, such as a part that sees, stays as it is."""
        large = (
            each
            for each in self._model.weights()
            if isinstance(each, Embedding) or (isinstance(each, Linear) and not each.exact)
        )
        matrices = {name for each in large for name, shape in each.tensors() if shape[1:] and shape[1] % 32 == 0}
        kinds = {}
        for name in self._shapes:
            if used := {own for own, _ in self._views(name)}:
                kinds[name] = _Q8_0 if used <= matrices else _F32
            else:
                kinds[name] = gguf.GGMLQuantizationType[self._base.gguf_tensors[name].type]
        return kinds

    def _merged(self, name: str) -> Floats:
        stored = self._base.gguf_tensors.get(name)
        values = np.array(stored.read()) if stored else np.zeros(self._shapes[name], np.float32)
        for own, view in self._views(name):
            addends = [] if stored else [self._base.read(own)]
            if factors := self._lora.get(own.removesuffix(".weight")):
                addends.append(factors.up() @ factors.down())
            for addend in addends:
                rows = values.ravel()[view.offset :].reshape(-1, view.row_bytes)
                chosen = slice(view.shape[0]) if view.order is None else view.order
                rows[chosen] += _tiled(view, addend).reshape(-1, view.row_bytes) / view.factor
        return values

    def _add_keys(self, writer: gguf.GGUFWriter) -> None:
        spec, base = self._spec, self._base.gguf
        processor = load_input_processor(
            with_gguf_settings(self._paths, spec.files, self._home.cache), self._model, spec.template
        )
        template, processor = processor.chat.source, processor.adapted(Adapter(b""), self._adapter_paths)
        chat, keys = processor.chat, dict[str, tuple[Any, ...]]()
        if base:
            fields = gguf.GGUFReader(base.path).fields.items()
            keys = {
                key: (each.contents(), *each.types) for key, each in fields if not key.startswith(("GGUF.", "split."))
            }
        else:
            values = dict(self._header.values) | vocabulary_keys(
                self._paths["tokenizer.json"], self._model.embedding.num_embeddings
            )
            first = processor.tokenizer.encode("", add_special=True)[:1]
            if chat.available:  # llama.cpp would put it before a chat too
                begun = chat.encode(chat.render([Message("user", ["Hello"])], {}))[:1]
                first = first if first == begun else []
            named = {
                role: processor.tokenizer.special.get(chat.named_tokens.get(f"{role}_token", ""))
                for role in ("bos", "eos")
            }
            ends = list(dict.fromkeys([*processor.answer_ends[:1], *reversed(processor.answer_ends)]))
            ids = named | dict(zip(["bos"], first, strict=False)) | dict(zip(["eos", "eot", "eom"], ends, strict=False))
            values |= {f"tokenizer.ggml.{role}_token_id": each for role, each in ids.items() if each is not None}
            values["tokenizer.ggml.add_bos_token"] = bool(first)
            kind = gguf.GGUFValueType
            keys = {
                key: (each, kind.UINT32 if type(each) is int else kind.get_type(each)) for key, each in values.items()
            }
        if chat.available and (not base or spec.template or chat.source != template):
            keys["tokenizer.chat_template"] = chat.source, gguf.GGUFValueType.STRING
        for key, typed in keys.items():
            if (
                key
                not in (
                    "general.architecture",
                    "general.alignment",
                    "general.file_type",
                    "general.quantization_version",
                )
                and typed[0] != []
            ):
                writer.add_key_value(key, *typed)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)


def _rows(view: GgufTensor) -> Any:
    return np.arange(view.shape[0]) if view.order is None else view.order


def _tiled(view: GgufTensor, values: Floats) -> Floats:
    """With their columns in the file's order."""
    if not view.tiling:
        return values
    return values.reshape(len(values), -1, *view.tiling).swapaxes(1, 2).reshape(values.shape)
