"""A Whisper checkpoint of `transformers` as a model of CTranslate2, whose own converter needs PyTorch."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tokenizers
import xxhash

from roundhouse.core import limits
from roundhouse.core.engine import Host
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.events import Progress
from roundhouse.core.system import sandbox
from roundhouse.core.system.files import build_once, writing_to
from roundhouse.engines.speech.languages import NAMES
from roundhouse.weights.checkpoint import Checkpoint
from roundhouse.weights.json_config import Config

_FORMAT = 1  # raise it with any change to what is written
_FILES = ("model.bin", "config.json", "vocabulary.json")


def read_tokenizer(paths: Mapping[str, Path]) -> tokenizers.Tokenizer:
    """Many tuned models come with only its parts."""
    if "tokenizer.json" not in paths and not paths.keys() >= {"vocab.json", "merges.txt"}:
        raise ModelError("The model has no tokenizer.json. Copy the file from the base model.")
    try:
        if "tokenizer.json" in paths:
            return tokenizers.Tokenizer.from_str(paths["tokenizer.json"].read_text("utf-8-sig"))
        parts = tokenizers.implementations.ByteLevelBPETokenizer(str(paths["vocab.json"]), str(paths["merges.txt"]))
        added = Config.load(paths, "added_tokens.json").values
        parts.add_special_tokens(["<|endoftext|>", *sorted(added, key=added.__getitem__)])
        return tokenizers.Tokenizer.from_str(parts.to_str())
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"The tokenizer cannot be read: {error}.") from None


def converted(paths: Mapping[str, Path], digests: Mapping[str, str], host: Host, *, int8: bool) -> Path:
    """Its folder in the cache. A helper process writes it, so that the memory for that is given back."""
    checkpoint, key = Checkpoint(paths, digests), xxhash.xxh3_64_hexdigest(repr(sorted(digests.items())).encode())
    folder = host.cache / "derived" / checkpoint.anchor / f"whisper-{_FORMAT}-{'int8' if int8 else 'float32'}-{key}"

    def checksum() -> bytes:
        total = xxhash.xxh3_64()
        for name in _FILES:
            with suppress(OSError), (folder / name).open("rb") as file:
                while piece := file.read(2**20):
                    total.update(piece)
        return total.digest()

    def write(file: BinaryIO) -> None:
        host.report(Progress("Converting weights", 0, 1))
        host.reread(checkpoint.files)
        work = partial(_convert, dict(paths), dict(digests), folder, int8)
        try:
            sandbox.call(work, limits.MEDIA_SECONDS, 2**40, InvalidRequest("Its conversion ran out of memory or time."))
        except InvalidRequest as error:
            raise ModelError(error.message) from None
        file.write(checksum())
        host.report(Progress("Converting weights", 1, 1))

    return build_once(folder / "checksum", lambda path: path.read_bytes() == checksum(), write).parent


def _convert(paths: Mapping[str, Path], digests: Mapping[str, str], folder: Path, int8: bool) -> None:
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # the library would import it for nothing
    from ctranslate2.specs import WhisperSpec

    config = Config.load(paths, "config.json")
    config.only("activation_function", "gelu")
    config.only("scale_embedding", False)
    parts = ("encoder", "decoder")
    sizes = [config.count(f"{part}_{key}", most=4096) for part in parts for key in ("layers", "attention_heads")]
    spec, weights = WhisperSpec(*sizes), _Weights(Checkpoint(paths, digests), int8)
    for part in parts:
        weights.fill(getattr(spec, part), part)
    tokenizer, count = read_tokenizer(paths), len(spec.decoder.embeddings.weight)
    if (last := tokenizer.token_to_id("<|notimestamps|>")) is None or last >= count:
        raise ModelError("The tokenizer lacks Whisper's special tokens. Copy tokenizer.json from the base model.")
    times = [f"<|{index / 50:.2f}|>" for index in range(count - last - 1)]
    # The library knows a multilingual model by its one empty token.
    spec.register_vocabulary([*(tokenizer.id_to_token(index) or "" for index in range(last + 1)), *times])
    settings = Config.load(paths, "generation_config.json").with_defaults(**config.values)
    spec.config.suppress_ids = settings.counts("suppress_tokens", least=0)
    spec.config.suppress_ids_begin = settings.counts("begin_suppress_tokens", least=0)
    spec.config.lang_ids = sorted(filter(None, (tokenizer.token_to_id(f"<|{code}|>") for code in NAMES)))
    # A distilled model may list the heads of its teacher.
    every = [[layer, head] for layer in range(sizes[2]) for head in range(sizes[3])]
    listed = settings.get("alignment_heads", [])
    fits = isinstance(listed, list) and listed and all(each in every for each in listed)
    spec.config.alignment_heads = listed if fits else every[sizes[2] // 2 * sizes[3] :]
    spec.validate()
    spec.optimize()
    with writing_to(folder):
        spec.save(str(folder))


class _Weights:
    def __init__(self, checkpoint: Checkpoint, int8: bool) -> None:
        checkpoint.rename(lambda name: name.removeprefix("model."))
        self._checkpoint, self._int8 = checkpoint, int8

    def fill(self, spec: Any, part: str) -> None:
        spec.position_encodings.encodings = self._read(f"{part}.embed_positions.weight")
        self._norm(spec.layer_norm, f"{part}.layer_norm")
        if part == "encoder":
            self._linear(spec.conv1, "encoder.conv1")
            self._linear(spec.conv2, "encoder.conv2")
        else:
            self._matrix(spec.embeddings, table := self._read("decoder.embed_tokens.weight"))
            self._matrix(
                spec.projection, self._read("proj_out.weight") if "proj_out.weight" in self._checkpoint else table
            )
        for index, layer in enumerate(spec.layer):
            prefix = f"{part}.layers.{index}"
            self._attention(layer.self_attention, f"{prefix}.self_attn", "q k v", "out")
            if part == "decoder":
                self._attention(layer.attention, f"{prefix}.encoder_attn", "q", "k v", "out")
            self._norm(layer.ffn.layer_norm, f"{prefix}.final_layer_norm")
            self._linear(layer.ffn.linear_0, f"{prefix}.fc1")
            self._linear(layer.ffn.linear_1, f"{prefix}.fc2")

    def _read(self, name: str) -> Any:
        if name not in self._checkpoint:
            raise ModelError(f"The weights lack the tensor {name}, which config.json calls for.")
        return self._checkpoint.read(name)

    def _attention(self, spec: Any, name: str, *joined: str) -> None:
        self._norm(spec.layer_norm, f"{name}_layer_norm")
        for linear, letters in zip(spec.linear, joined, strict=True):
            self._linear(linear, *(f"{name}.{each}_proj" for each in letters.split()))

    def _norm(self, spec: Any, name: str) -> None:
        spec.gamma, spec.beta = self._read(f"{name}.weight"), self._read(f"{name}.bias")

    def _linear(self, spec: Any, *names: str) -> None:
        """The keys have no bias."""
        matrices = {name: self._read(f"{name}.weight") for name in names}
        self._matrix(spec, np.concatenate(list(matrices.values())))
        spec.bias = np.concatenate(
            [
                np.zeros(len(each), "f4") if "k_proj" in name else self._read(f"{name}.bias")
                for name, each in matrices.items()
            ]
        )

    def _matrix(self, spec: Any, matrix: Any) -> None:
        """Rounded one by one, so that the whole model is never held in float32."""
        if self._int8:
            rows = matrix.reshape(len(matrix), -1)
            spec.weight_scale = 127 / np.maximum(abs(rows).max(1), np.float32(1e-30))
            matrix = np.rint(rows * spec.weight_scale[:, None]).astype(np.int8).reshape(matrix.shape)
        spec.weight = matrix
