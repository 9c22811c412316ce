"""Writes what a GGUF file says of its tokenizer, template, sampling and pooling as the files of `transformers`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from roundhouse.chat.gguf_vocabulary import Vocabulary
from roundhouse.core.errors import ModelError
from roundhouse.core.formats.gguf_header import GgufHeader, gguf_names
from roundhouse.core.system.files import replacing
from roundhouse.weights.gguf_tensors import read_parts

_PREFIX = "gguf-1-"  # raise the number with any change to what is written
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|return|>", "<|call|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
)
_SAMPLING = {"temp": ("temperature", 0.8), "top_k": ("top_k", 40), "top_p": ("top_p", 0.95), "min_p": ("min_p", 0.05)}
_POOLINGS = {2: "cls", 3: "lasttoken"}
_TURNS = {  # for a file without a template, by a token of its own: before a role, after it, and after a message
    "<start_of_turn>": ("<start_of_turn>", "\n", "<end_of_turn>\n"),
    "<|turn>": ("<|turn>", "\n", "<turn|>\n"),
    "<|start_header_id|>": ("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>"),
    "<|start_of_role|>": ("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>\n"),
    "<|im_sep|>": ("<|im_start|>", "<|im_sep|>", "<|im_end|>"),
    "<|im_start|>": ("<|im_start|>", "\n", "<|im_end|>\n"),
    "<|channel|>": ("<|start|>", "<|message|>", "<|end|>"),
    "<|assistant|>": ("<|", "|>\n", "<|end|>\n"),
}
_MISTRAL = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content ~ eos_token }}"
    "{% elif m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)


def with_gguf_settings(paths: Mapping[str, Path], digests: Mapping[str, str], cache: Path) -> Mapping[str, Path]:
    """Any other model's files stay as they are. A large vocabulary takes a second or two, so they are kept."""
    if not (names := gguf_names(paths)):
        return paths
    index = cache / "derived" / digests[names[0]] / f"{_PREFIX}index.json"

    def place(name: str) -> Path:
        return index.with_name(_PREFIX + name.replace("/", "-"))

    with suppress(OSError, ValueError):
        sums = json.loads(index.read_bytes())
        if all(xxhash.xxh3_64_hexdigest(place(name).read_bytes()) == each for name, each in sums.items()):
            return {**{name: place(name) for name in sums}, **paths}
    header, tensors = read_parts(paths)
    if "token_embd.weight" not in tensors:
        raise ModelError(f"{header.name} lacks the tensor token_embd.weight.")
    files = _files(header, tensors["token_embd.weight"].shape[0])
    contents = {
        name: (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False)).encode()
        for name, each in files.items()
    }
    sums = {name: xxhash.xxh3_64_hexdigest(each) for name, each in contents.items()}
    index.parent.mkdir(parents=True, exist_ok=True)
    for name, content in (*contents.items(), ("index.json", json.dumps(sums).encode())):
        with replacing(place(name)) as file:
            file.write(content)
    return {**{name: place(name) for name in contents}, **paths}


def _files(header: GgufHeader, size: int) -> dict[str, Any]:
    vocabulary = Vocabulary(header, size)
    if vocabulary.kind == "rwkv":  # its template is llama.cpp's guess at how RWKV chats, which the family knows
        return {"tokenizer.txt": vocabulary.world_lines(), "generation_config.json": _sampling(header)}
    files: dict[str, Any] = {"tokenizer.json": vocabulary.tokenizer()}
    if "bert" in header.architecture:
        pooling = header.values.get(f"{header.architecture}.pooling_type")
        files["1_Pooling/config.json"] = {
            "pooling_mode": _POOLINGS.get(pooling, "mean") if type(pooling) is int else "mean"
        }
        return files | {"modules.json": [{"type": "Pooling", "path": "1_Pooling"}, {"type": "Normalize", "path": "2"}]}
    roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    named = {key: vocabulary.tokens[at] for key, role in roles.items() if (at := vocabulary.named(role)) is not None}
    files["tokenizer_config.json"] = named | _templates(vocabulary)
    return files | {"generation_config.json": _sampling(header) | {"eos_token_id": _end_tokens(vocabulary)}}


def _sampling(header: GgufHeader) -> dict[str, Any]:
    """The file's own, or else llama.cpp's."""
    values = {
        name: header.short_values.get(f"general.sampling.{key}", usual) for key, (name, usual) in _SAMPLING.items()
    }
    values["repetition_penalty"] = header.short_values.get("general.sampling.penalty_repeat")
    return {name: round(each, 6) if type(each) is float else each for name, each in values.items()} | {
        "do_sample": True
    }


def _end_tokens(vocabulary: Vocabulary) -> list[int]:
    """In Phi `<|end|>` ends a turn, and in gpt-oss only one of its messages."""
    spellings = [*_ENDS, *["<|end|>"] * ("<|return|>" not in vocabulary.ids)]
    ends = {
        *map(vocabulary.named, ("eos", "eot", "eom")),
        *map(vocabulary.ids.get, spellings),
        *vocabulary.listed_ends(),
    }
    return sorted(each for each in ends if each is not None)


def _templates(vocabulary: Vocabulary) -> dict[str, Any]:
    given = {"default": vocabulary.keys.get("tokenizer.chat_template") or _usual_template(vocabulary)}
    given["tool_use"] = vocabulary.keys.get("tokenizer.chat_template.tool_use")
    first = None if vocabulary.first is None else vocabulary.tokens[vocabulary.first]

    def begun(source: str) -> str:
        """llama.cpp adds the first token itself, so a file's template need not."""
        return source if not first or "bos_token" in source or first in source else "{{ bos_token }}" + source

    listed = [{"name": name, "template": begun(str(source))} for name, source in given.items() if source]
    return {"chat_template": listed} if given["default"] else {}


def _usual_template(vocabulary: Vocabulary) -> str | None:
    """Ollama keeps a model's template beside its file, and in another language."""
    if "[SYSTEM_PROMPT]" in vocabulary.ids:
        return _MISTRAL
    if not (mark := next((each for each in _TURNS if each in vocabulary.ids), None)):
        return None
    before, after, end = _TURNS[mark]
    names = {"assistant": "model", "system": "user"} if mark == "<start_of_turn>" else {}
    names = {"assistant": "model"} if mark == "<|turn>" else names
    opening, final = ("", "<|channel|>final") if mark == "<|channel|>" else (after, "")
    return (
        f"{{% set names = {names} %}}{{% for m in messages %}}{{{{ {before!r} ~ names.get(m.role, m.role) }}}}"
        f"{{{{ {final!r} if m.role == 'assistant' }}}}{{{{ {after!r} ~ m.content ~ {end!r} }}}}{{% endfor %}}"
        f"{{{{ {before!r} ~ names.get('assistant', 'assistant') ~ {opening!r} if add_generation_prompt }}}}"
    )
