"""What Ollama's `tags` and `show` say of a model."""

import hashlib
import json
import math
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from roundhouse.api.dispatch import Json, iso_time
from roundhouse.api.ollama.schema import parameters_of
from roundhouse.core import limits
from roundhouse.core.errors import ModelError
from roundhouse.core.formats.gguf_header import (
    FILE_TYPES,
    OLLAMA_TOWERS,
    GgufHeader,
    gguf_names,
    projector_name,
    read_gguf,
)
from roundhouse.core.formats.modelfile import parameter_lines, write_modelfile
from roundhouse.core.formats.safetensors_header import read_header
from roundhouse.core.spec import ModelSpec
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
            "format": "gguf" if gguf_names(spec.files) else "safetensors",
            "family": family,
            "families": [family],
            "parameter_size": "" if not count else f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
            "quantization_level": FILE_TYPES.get(facts.get("general.file_type", -1))
            or status.describe(pool, name)["strategy"]
            or "",
        },
    }


async def shown(pool: Pool, name: Name) -> Json:
    """Some clients ask this of every model, so a GGUF file, which says it all itself, is not loaded for it."""
    spec = name.serving[0].spec if name.serving else None
    if spec and not pool.fleet.deployment(spec).info and (parts := _parts(pool, spec)):
        context, abilities = _from_header(parts[0], spec)
    else:
        info = await pool.info(name.name)
        # RWKV also embeds, but clients offer no chat with a model that says so.
        kind = ["completion"] if "generate" in info.tasks else ["embedding"] * ("embed" in info.tasks)
        context, abilities = info.context, [*kind, *info.abilities]
    entry, facts, settings = listed(pool, name), _facts(pool, name), name.settings
    fields: Json = {key: getattr(settings, key) or "" for key in ("system", "template", "license")}
    fields |= {"messages": settings.messages or [], "parameters": parameters_of(settings)}
    return {
        **{key: entry[key] for key in ("details", "modified_at")},
        **fields,
        "modelfile": write_modelfile(fields | {"from": name.name}),
        "parameters": "\n".join(parameter_lines(fields["parameters"])),
        "model_info": facts | {f"{facts['general.architecture']}.context_length": context},
        "capabilities": abilities,
    }


def _from_header(header: GgufHeader, spec: ModelSpec) -> tuple[int, list[str]]:
    own = header.values.get(f"{header.architecture}.context_length")
    context = min(own if type(own) is int else limits.TOKENS, spec.context or limits.TOKENS)
    if spec.engine == "encoder" or header.values.get(f"{header.architecture}.pooling_type"):
        return context, ["embedding"]
    thinks = re.search(r"think|<\|channel", spec.template or str(header.values.get("tokenizer.chat_template")))
    infills = any(key.startswith(("tokenizer.ggml.fim_", "tokenizer.ggml.suffix_")) for key in header.values)
    sees = projector_name(spec.files) or (header.architecture in OLLAMA_TOWERS and header.has_tower)
    has = {"thinking": thinks, "insert": infills, "vision": spec.engine == "text" and sees}
    return context, ["completion", "tools", *filter(has.get, has)]


def _parts(pool: Pool, spec: ModelSpec) -> list[GgufHeader]:
    """What is wrong with a file is for loading it to say."""
    with suppress(OSError, ModelError):
        home = pool.instance.database.home
        return [read_gguf(blobs.path_of(home, spec.files[each]), each) for each in gguf_names(spec.files)]
    return []


def _facts(pool: Pool, name: Name) -> Json:
    spec, home = name.serving[0].spec, pool.instance.database.home
    if parts := _parts(pool, spec):
        values = parts[0].values.items()
        facts = {
            key: each for key, each in values if type(each) is int or (type(each) is float and math.isfinite(each))
        }
        count = sum(math.prod(tensor.shape) for part in parts for tensor in part.tensors.values())
        return facts | {"general.architecture": parts[0].architecture, "general.parameter_count": count}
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
