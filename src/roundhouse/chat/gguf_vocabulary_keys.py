"""The keys by which a GGUF file describes a `tokenizer.json`."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from roundhouse.chat.gguf_vocabulary import (
    BYTE,
    CONTROL,
    NORMAL,
    PATTERNS,
    UNUSED,
    USER_DEFINED,
    WHOLE_WORDS,
    Vocabulary,
    pre_tokenizer,
)
from roundhouse.core.errors import ModelError
from roundhouse.core.formats.gguf_header import GgufHeader

_PROBE = (
    "It's 12345 o'clock, DON'T  wait!\r\n\n\tdef f(x):\n    return {'camelCase': [1.5e-3]}/\n\n"
    "狐狸跳过了懒狗。 naïve ½ 🦊 नमस्ते  $x+=y^2  "
)


def vocabulary_keys(path: Path, size: int) -> dict[str, Any]:
    """For an embedding of `size` rows. They are read back, and must give the same ids."""
    original = tokenizers.Tokenizer.from_file(str(path))
    described = json.loads(original.to_str())
    model, tokens, types = described["model"], [f"[PAD{each}]" for each in range(size)], [UNUSED] * size
    if model["type"] != "BPE" or max(original.get_vocab().values()) >= size:
        raise ModelError("Roundhouse writes only BPE vocabularies that fit the embedding as GGUF.")
    for token, index in model["vocab"].items():
        tokens[index], types[index] = token, BYTE if re.fullmatch("<0x[0-9A-F]{2}>", token) else NORMAL
    for each in described["added_tokens"]:
        tokens[each["id"]], types[each["id"]] = each["content"], CONTROL if each["special"] else USER_DEFINED
    ways: list[dict[str, Any]]
    if model["byte_fallback"]:
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
        scores = [-float(ranks.get(each, len(model["merges"]))) for each in tokens]
        tokens = [
            each.replace("▁", " ") if kind == USER_DEFINED else each for each, kind in zip(tokens, types, strict=True)
        ]
        ways = [
            {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": each} for each in (True, False)
        ]
    else:
        merges = [" ".join(each) for each in model["merges"]]
        names = sorted(PATTERNS, key=lambda name: (name in WHOLE_WORDS) != model["ignore_merges"])
        ways = [{"model": "gpt2", "pre": each, "merges": merges} for each in names if _cuts_alike(each, original)][:1]
    for way in ways:
        keys = {f"tokenizer.ggml.{key}": each for key, each in (way | {"tokens": tokens, "token_type": types}).items()}
        again = tokenizers.Tokenizer.from_str(
            json.dumps(Vocabulary(GgufHeader(path, path.name, keys, {}), size).tokenizer())
        )
        if again.encode(_PROBE, add_special_tokens=False).ids == original.encode(_PROBE, add_special_tokens=False).ids:
            return keys
    raise ModelError("The model's tokenizer cuts text in a way that Roundhouse cannot write as GGUF.")


def _cuts_alike(name: str, original: tokenizers.Tokenizer) -> bool:
    bare = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "pre_tokenizer": pre_tokenizer(name)}
    one, other = original.pre_tokenizer, tokenizers.Tokenizer.from_str(json.dumps(bare)).pre_tokenizer
    return bool(one and one.pre_tokenize_str(_PROBE) == other.pre_tokenize_str(_PROBE))
