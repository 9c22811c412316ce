"""Which files of a folder or repository make up a model or an adapter. Names are paths with forward slashes."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from roundhouse.core import limits
from roundhouse.core.errors import ModelError
from roundhouse.core.formats.diffusion import INDEX, is_xl
from roundhouse.core.formats.file_names import TEXT_MODULE_CONFIGS, TOOL_TEMPLATE
from roundhouse.core.formats.gguf_header import is_named_projector
from roundhouse.core.formats.paddle import files_of_model
from roundhouse.store.resolving.kinds import RWKV, engine_for, is_converted_whisper, read_json

ADAPTER_CONFIG = "adapter_config.json"
PROVENANCE = "roundhouse.json"
SINGLE_FILES = (".gguf", ".onnx", ".pth")
WEIGHTS = (".safetensors", *SINGLE_FILES)
GGUF_NAME = "model.gguf"  # for one that comes without a name
PROJECTOR_NAME = "mmproj.gguf"
USUAL_TAG = "Q4_K_M"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, _ADAPTER_WEIGHTS)
_TEMPLATE = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", TOOL_TEMPLATE)
_INDEX = "model.safetensors.index.json"
_SETTINGS = ("config.json", "generation_config.json", "tokenizer.json", *_TEMPLATE)
_OTHER_SETTINGS = (
    *("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json", "normalizer.json", "chat_template.json"),
    *("spiece.model", "sentencepiece.bpe.model", "spm.model", "tokenizer.model", "source.spm", "target.spm"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("modules.json", *TEXT_MODULE_CONFIGS, "config_sentence_transformers.json"),
)
_CONVERTED_WHISPER = ("config.json", "model.bin", "tokenizer.json", "vocabulary.json", "vocabulary.txt")
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def model_files(source: str, present: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """Only these are fetched: repositories often hold the same weights in several formats. Code is never among them."""
    if INDEX in present:
        return diffusion_files(source, present, fetch)
    whole = "model.safetensors" in present or _INDEX in present
    if ADAPTER_CONFIG in present:
        if _ADAPTER_WEIGHTS not in present:
            raise ModelError(
                f"{source} has no {_ADAPTER_WEIGHTS}. Pickled weights are not loaded, since they can run code."
            )
        return [ADAPTER_CONFIG, _ADAPTER_WEIGHTS, *(name for name in (*_TEMPLATE, PROVENANCE) if name in present)]
    config = read_json(fetch("config.json")) if "config.json" in present else None
    if isinstance(config, dict) and config.get("model_type") in RWKV:
        return _rwkv_files(source, present, fetch)
    if is_converted_whisper(config, present):
        return [name for name in _CONVERTED_WHISPER if name in present]
    singles = standalone(present)
    if not singles and config is None:  # a diffusion model's checkpoint, or its LoRA
        singles = sorted(name for name in present if name.endswith(".safetensors") and "/" not in name)
    if not whole and singles:
        if len(singles) > 1:
            raise ModelError(f"{source} holds {len(singles)} models. Name one, such as {source}/{singles[0]}.")
        return single_file(source, singles[0], present)
    if "config.json" not in present:
        raise ModelError(f"{source} has no config.json, so it is not a Hugging Face model.")
    if not whole:
        raise ModelError(f"{source} has no model.safetensors. Pickled weights are not loaded, since they can run code.")
    names = [name for name in _SETTINGS if name in present]
    if engine_for(source, present, fetch) != "text" or "vision_config" in (config or ()):
        names += [name for name in _OTHER_SETTINGS if name in present]
        steps = (name for name in present if re.fullmatch(r"\d+_\w+/(config\.json|model\.safetensors)", name))
        names += sorted(steps) if "modules.json" in present else []
    return [*names, *(["model.safetensors"] if "model.safetensors" in present else _shards(source, present, fetch))]


def folder_files(source: str, folder: Path) -> list[str]:
    """An adapter that lies beside whole weights is for those. In a repository, `transformers` takes it to be for the
    base that it names."""
    present = list_folder(folder)
    if paddle := files_of_model(present):  # never from a repository, since such a graph can write files
        return paddle
    names = model_files(source, present, folder.joinpath)
    if ADAPTER_CONFIG in names and "config.json" in present and present & {"model.safetensors", _INDEX}:
        return [*ADAPTER_FILES, *model_files(source, present - {ADAPTER_CONFIG}, folder.joinpath)]
    return names


def diffusion_configs(source: str, present: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """All of a diffusers folder but its weights. A checkpoint in one file has none of this."""
    if INDEX not in present:
        raise ModelError(f"{source} has no {INDEX}, so it is not a diffusers model.")
    seconds = ("", "_2") if is_xl(read_json(fetch(INDEX)), source) else ("",)
    names = [INDEX, "scheduler/scheduler_config.json", "unet/config.json", "vae/config.json"]
    for suffix in seconds:
        folder = f"tokenizer{suffix}"
        words = ("tokenizer.json",) if f"{folder}/tokenizer.json" in present else ("vocab.json", "merges.txt")
        names += [f"text_encoder{suffix}/config.json", *(f"{folder}/{name}" for name in words)]
        names += [f"{folder}/{name}" for name in _TEMPLATE[:2] if f"{folder}/{name}" in present]
    for name in (name for name in names if name not in present):
        raise ModelError(f"{source} lacks {name}.")
    return names


def diffusion_files(source: str, present: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """Of each network, the full-precision weights, or else the fp16 ones. A safety checker is not fetched."""
    names = diffusion_configs(source, present, fetch)
    for part in [name.partition("/")[0] for name in names if name.endswith("/config.json")]:
        for variant in ("", r"\.fp16"):
            ends = rf"{variant}(-\d+-of-\d+)?\.safetensors|\.safetensors\.index{variant}\.json"
            weights = sorted(filter(re.compile(rf"{part}/(diffusion_pytorch_)?model({ends})").fullmatch, present))
            if any(name.endswith(".safetensors") for name in weights):
                names += weights
                break
        else:
            raise ModelError(
                f"{source} has no safetensors file in {part}/. Pickled weights are not loaded, since they can run code."
            )
    return names


def single_file(source: str, name: str, present: Collection[str]) -> list[str]:
    """A model in one file, with what belongs to it: further parts, external weights, or a voice's settings."""
    if name not in present:
        raise ModelError(f"{source} does not exist.")
    if is_named_projector(name):
        raise ModelError(f"{source} is a projector, not a model. Name the model's own file, beside it.")
    if part := _PART.search(name):
        parts = [f"{name[: part.start()]}-{index + 1:05}-of-{part[1]}.gguf" for index in range(int(part[1]))]
        for each in parts:
            if each not in present:
                raise ModelError(f"{source} lacks its part {each}.")
        return [*parts, *_projector_of(name, present)]
    beside = (f"{name}.json", f"{name}_data", f"{name}.data") if name.endswith(".onnx") else ()
    return [name, *(each for each in beside if each in present), *_projector_of(name, present)]


def _projector_of(name: str, present: Collection[str]) -> list[str]:
    """One that is named after the model; or any, if all the models that lie with it are the same one."""

    def model_of(file: str) -> str:
        return stem_of(file).removesuffix(quantization_of(file)).lower().removesuffix("ud-").strip("-._") or file

    near = [each for each in present if each.rpartition("/")[0] in ("", name.rpartition("/")[0])]
    is_alone = {model_of(each) for each in standalone(near) if each.endswith(".gguf")} == {model_of(name)}
    found = [each for each in filter(is_named_projector, near) if is_alone or model_of(name) in each.lower()]
    found.sort(key=lambda each: (quantization_of(each).upper() not in ("F16", "BF16"), len(each), each))
    return found[: name.endswith(".gguf")]


def chosen_files(
    repository: str, choice: str | None, present: Collection[str], fetch: Callable[[str], Path]
) -> list[str]:
    """Of a repository. The `choice` is a file, or the tag by which llama.cpp and Ollama choose a GGUF file."""
    if choice and choice.endswith(WEIGHTS):
        return single_file(f"{repository}/{choice}", choice, present)
    models = [name for name in standalone(present) if name.endswith(".gguf")]
    if choice in (None, "latest"):
        if len(models) < 2 or any(name.endswith(".safetensors") for name in present) or not tagged(models, USUAL_TAG):
            return model_files(repository, present, fetch)
        choice = USUAL_TAG
    if not (found := tagged(models, choice or "")):
        tags = ", ".join(sorted({quantization_of(name) for name in models})) or "no GGUF file"
        raise ModelError(f"{repository} has no file with the tag {choice}. It has {tags:.1000}.")
    if len(plainest := [name for name in found if len(name) == len(found[0])]) > 1:
        raise ModelError(f"{repository} has {len(plainest)} such files. Name one, such as {repository}/{found[0]}.")
    return single_file(repository, found[0], present)


def tagged(names: Collection[str], tag: str) -> list[str]:
    """The GGUF files whose names end in it, the shortest first."""
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}(-00001-of-\d+)?\.gguf$", re.IGNORECASE)
    return sorted(filter(pattern.search, names), key=lambda name: (len(name), name))


def stem_of(name: str) -> str:
    """Of a GGUF file, or of any of its parts."""
    return _PART.sub("", name.rpartition("/")[2]).removesuffix(".gguf")


def quantization_of(name: str) -> str:
    return re.split(r"[-.]", stem_of(name))[-1]


def standalone(names: Collection[str]) -> list[str]:
    """The files that are a model each, or a model's first part."""
    firsts = (name for name in names if not _PART.search(name) or "-00001-of-" in name)
    return sorted(name for name in firsts if name.endswith(SINGLE_FILES) and not is_named_projector(name))


def list_folder(folder: Path) -> set[str]:
    """What is in it, and one level below."""
    names = {path.name for path in folder.iterdir() if path.is_file()}
    return names | {f"{path.parent.name}/{path.name}" for path in folder.glob("[!.]*/*") if path.is_file()}


def all_files(folder: Path) -> list[str]:
    """Everything, for code that may read any of it; but no hidden folder, bytecode or virtual environment."""
    names: list[str] = []
    for root, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__pycache__")) and not Path(root, name, "pyvenv.cfg").exists()
        ]
        names += [path.relative_to(folder).as_posix() for name in files if (path := Path(root, name)).is_file()]
        if len(names) > limits.FOLDER_FILES:
            raise ModelError(f"{folder} has more than {limits.FOLDER_FILES} files.")
    return sorted(names)


def _rwkv_files(source: str, present: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """These often come only as PyTorch's files, of which the text engine reads nothing but the tensors."""
    if "model.safetensors" in present or _INDEX in present:
        weights = ["model.safetensors"] if "model.safetensors" in present else _shards(source, present, fetch)
    elif not (weights := sorted(name for name in present if re.fullmatch(r"pytorch_model[\w-]*\.bin", name))):
        raise ModelError(f"{source} has no model.safetensors or pytorch_model.bin.")
    return [*(name for name in (*_SETTINGS, "rwkv_vocab_v20230424.txt") if name in present), *weights]


def _shards(source: str, present: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    try:
        shards = sorted(set(read_json(fetch(_INDEX))["weight_map"].values()))
    except (KeyError, TypeError, AttributeError):
        raise ModelError(f"{_INDEX} of {source} does not hold a weight_map from tensors to files.") from None
    for shard in shards:
        if shard not in present or not shard.endswith(".safetensors"):
            raise ModelError(f"{source} lacks the safetensors file {shard!r}, which its {_INDEX} names.")
    return [_INDEX, *shards]
