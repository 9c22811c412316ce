"""Which engine a model's own files call for."""

import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from roundhouse.core.errors import ModelError
from roundhouse.core.formats.diffusion import CHECKPOINT, INDEX
from roundhouse.core.formats.gguf_header import gguf_names, read_gguf
from roundhouse.core.formats.paddle import program_of

# The `ARCHITECTURES` of `models/registry.py`, which the server cannot import.
NATIVE_TEXT = (
    *("llama", "mistral", "ministral", "ministral3", "qwen2", "qwen3", "qwen3_vl_text", "smollm3", "phi3", "gpt_oss"),
    *("granite", "granitemoe", "granitemoeshared", "granitemoehybrid", "granite_swa", "granitemoe_swa"),
    *("mixtral", "qwen3_moe", "olmoe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "lfm2", "lfm2_moe", "lfm3"),
    *("gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text", "qwen3_vl_moe_text"),
)
# And the `TOWERS`.
NATIVE_VISION = ("idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "gemma3", "gemma4")
RWKV = ("rwkv", "rwkv5", "rwkv6", "rwkv7")
_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification", "ForImageClassification")
_ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForImageTextToText", "MTModel")


def engine_for(source: str, present: Collection[str], fetch: Callable[[str], Path]) -> str:
    if INDEX in present or CHECKPOINT in present:
        return "image"
    if program_of(present):
        return "paddle"
    if "config.json" not in present:
        if any(name.endswith(".pth") for name in present):
            return "text"
        if names := gguf_names(present):  # either hands it to llama-server if it must
            header = read_gguf(fetch(names[0]), names[0])
            return "encoder" if "bert" in header.architecture else "text"
        return "piper" if any(name.endswith(".onnx.json") for name in present) else "onnx"
    config = read_json(fetch("config.json"))
    if not isinstance(config, dict):
        raise ModelError(f"config.json of {source} is not a valid JSON object.")
    kind, classes = config.get("model_type"), config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    if "modules.json" in present or name.endswith((*_CLASSIFIERS, "ForImageClassificationWithTeacher")):
        return "encoder"
    if kind in (*NATIVE_TEXT, *NATIVE_VISION, *RWKV) and not name.endswith("Model") and not _needs_transformers(config):
        return "text"
    if kind == "whisper" or is_converted_whisper(config, present):
        return "whisper"
    if name.endswith(_GENERATORS) or config.get("is_encoder_decoder"):
        return "transformers"
    if not name or name.endswith(_ENCODERS):
        return "encoder"
    raise ModelError(
        f"{source} is a {name:.100}, for which Roundhouse has no engine. It can be served from a module or as ONNX."
    )


def is_converted_whisper(config: object, present: Collection[str]) -> bool:
    """For CTranslate2, whose model.bin is no pickle."""
    return "model.bin" in present and isinstance(config, dict) and "suppress_ids" in config


def _needs_transformers(config: Mapping[str, Any]) -> bool:
    """For Granite's Mamba layers, or for weights that were quantised in another way."""
    method = quantized.get("quant_method") if isinstance(quantized := config.get("quantization_config"), dict) else None
    layers = str(config.get("layer_types") or "mamba") if config.get("model_type") == "granitemoehybrid" else ""
    return method not in (None, "mxfp4", "fp8") or "mamba" in layers or "linear_attention" in layers


def is_rwkv(paths: Mapping[str, Path]) -> bool:
    """Of a model that the text engine runs."""
    if names := gguf_names(paths):
        return read_gguf(paths[names[0]], names[0]).architecture in RWKV
    return "config.json" not in paths or read_json(paths["config.json"]).get("model_type") in RWKV


def read_json(path: Path) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None
