"""What Ollama's `tags` and `show` say of a model."""

import hashlib
import json
import math
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from roundhouse.api.dispatch import Json, iso_time
from roundhouse.core.errors import ModelError
from roundhouse.core.events import ModelInfo
from roundhouse.core.formats.safetensors_header import read_header
from roundhouse.pool import status
from roundhouse.pool.names.name import Name
from roundhouse.pool.pool import Pool
from roundhouse.store.files import blobs

_SIZES = {  # GGUF's names for those of a config
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "vocab_size": "vocab_size",
}


def listed(pool: Pool, name: Name) -> Json:
    version, home = name.serving[0], pool.instance.database.home
    spec, facts = version.spec, _facts(pool, name)
    paths = [blobs.path_of(home, digest) for digest in spec.digests]
    family, count = facts["general.architecture"], facts.get("general.parameter_count")
    return {
        **dict.fromkeys(["name", "model"], name.name),
        "modified_at": iso_time(version.created),
        "size": sum(path.stat().st_size for path in paths if path.exists()),
        "digest": hashlib.sha256(spec.to_json().encode()).hexdigest(),
        "details": {
            "parent_model": "",
            "format": "gguf" if spec.engine == "gguf" else "safetensors",
            "family": family,
            "families": [family],
            "parameter_size": "" if not count else f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
            "quantization_level": status.describe(pool, name)["strategy"] or "",
        },
    }


def shown(pool: Pool, name: Name, info: ModelInfo) -> Json:
    entry, facts = listed(pool, name), _facts(pool, name) | info.details.get("gguf", {})
    # RWKV also embeds, but clients offer no chat with a model that says so.
    kind = ["completion"] if "generate" in info.tasks else ["embedding"] * ("embed" in info.tasks)
    return {
        **{key: entry[key] for key in ("details", "modified_at")},
        **dict.fromkeys(["modelfile", "template"], ""),
        "system": name.serving[0].spec.system or "",
        "parameters": "\n".join(f"{key} {value}" for key, value in name.settings.sampling.items()),
        "model_info": facts | {f"{facts['general.architecture']}.context_length": info.context},
        "capabilities": [*kind, *info.abilities],
    }


def _facts(pool: Pool, name: Name) -> Json:
    spec, home = name.serving[0].spec, pool.instance.database.home
    paths = {file: blobs.path_of(home, digest) for file, digest in spec.files.items() if "/" not in file}
    weights = tuple(path for file, path in paths.items() if file.endswith(".safetensors"))
    return {"general.architecture": spec.engine} | _read(paths.get("config.json"), weights)


@lru_cache(256)
def _read(config: Path | None, weights: tuple[Path, ...]) -> Json:
    """Stored files never change. What is wrong with one is for loading it to say."""
    facts: Json = {}
    with suppress(OSError, ValueError, TypeError, KeyError, ModelError):
        values: dict[str, Any] = json.loads(config.read_bytes()) if config else {}
        facts["general.architecture"] = family = str(values["model_type"])
        values |= values.get("text_config") or {}
        facts |= {f"{family}.{key}": values[own] for key, own in _SIZES.items() if type(values.get(own)) is int}
        tensors = (tensor for path in weights for tensor in read_header(path, path.name)[0].values())
        facts["general.parameter_count"] = sum(math.prod(tensor.shape) for tensor in tensors)
    return facts
