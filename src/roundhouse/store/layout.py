"""Which files of a folder or repository make up a model or an adapter."""

import json
from collections.abc import Callable, Collection
from pathlib import Path

from roundhouse.core.errors import ModelError

ADAPTER_CONFIG = "adapter_config.json"
PROVENANCE = "roundhouse.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TEMPLATE = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_INDEX = "model.safetensors.index.json"
_SETTINGS = ("config.json", "generation_config.json", "tokenizer.json", *_TEMPLATE)


def model_files(source: str, present: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """Only these are fetched: repositories often hold the same weights in several formats."""
    if ADAPTER_CONFIG in present and not ("model.safetensors" in present or _INDEX in present):
        if _ADAPTER_WEIGHTS not in present:
            raise ModelError(
                f"{source} has no {_ADAPTER_WEIGHTS}. Pickled weights are not loaded, since they can run code."
            )
        return [ADAPTER_CONFIG, _ADAPTER_WEIGHTS, *(name for name in (*_TEMPLATE, PROVENANCE) if name in present)]
    if "config.json" not in present:
        raise ModelError(f"{source} has no config.json, so it is not a Hugging Face model.")
    settings = [name for name in _SETTINGS if name in present]
    if "model.safetensors" in present:
        return [*settings, "model.safetensors"]
    if _INDEX not in present:
        raise ModelError(f"{source} has no model.safetensors. Pickled weights are not loaded, since they can run code.")
    try:
        shards = sorted(set(json.loads(fetch(_INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ModelError(f"{_INDEX} of {source} does not hold a weight_map from tensors to files.") from None
    for shard in shards:
        if shard not in present or not shard.endswith(".safetensors"):
            raise ModelError(f"{source} lacks the safetensors file {shard!r}, which its {_INDEX} names.")
    return [*settings, _INDEX, *shards]
