"""A GGUF file's vocabulary as `tokenizer.json`, which gives the ids that llama.cpp gives."""

import codecs
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from roundhouse.core.errors import ModelError
from roundhouse.core.formats.gguf_header import GgufHeader
from roundhouse.weights.json_config import Config

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the types of tokens

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES, _LEAD = r"\s*[\r\n]+|\s+(?!\S)|\s+", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3, _TEKKEN = ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"), ("tekken", "pixtral")
WHOLE_WORDS = (*_LLAMA3, *_TEKKEN)  # take a word that is a token whole, whatever the merges say; and have a first token
PATTERNS: dict[str, Sequence[str]] = {  # by `tokenizer.ggml.pre`: each cuts the pieces of the one before
    **dict.fromkeys(["smaug-bpe", "dbrx", *_LLAMA3], (_words("{1,3}"),)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen", "stablelm2"], (_words(""),)),
    "qwen35": [_words("", r"\p{L}\p{M}")],
    **dict.fromkeys(["smollm", "refact", "starcoder", "command-r", "exaone"], (r"\p{N}", _GPT2)),
    **dict.fromkeys(["gpt-2", "olmo", "mpt", "phi-2", "granite-docling"], (_GPT2,)),
    **dict.fromkeys(["gpt-4o", "llama4"], (_cased_words("{1,3}", f"{_SUFFIX}?"),)),
    **dict.fromkeys(_TEKKEN, (_cased_words("", ""),)),
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
}
# For files that do not say, by a token that only such a vocabulary has, or by their architecture.
_USUAL_PATTERNS = {"<|start_header_id|>": "llama-bpe", "gptoss": "gpt-4o", "mistral3": "tekken", "lfm2": "lfm2"}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_KNOWN_IDS = {"llama": {"bos": 1, "eos": 2, "unknown": 0}, "bert": {"bos": 101, "seperator": 102, "unknown": 100}}


def pre_tokenizer(name: str) -> dict[str, Any]:
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
        for each in PATTERNS[name]
    ]
    return {"type": "Sequence", "pretokenizers": [*splits, _BYTE_LEVEL]}


class Vocabulary:
    def __init__(self, header: GgufHeader, size: int) -> None:
        """Ollama lists more tokens than some models have, whose `size` is that of the embedding."""
        self._header, self.keys = header, Config(header.name, header.short_values)
        self.kind = (
            "gemma4" if header.architecture == "gemma4" and self._get("model") == "llama" else str(self._get("model"))
        )
        self.tokens: list[str] = header.array("tokenizer.ggml.tokens", str)[:size]
        self._types = header.array("tokenizer.ggml.token_type", int)[:size] or [NORMAL] * len(self.tokens)
        if not self.tokens or len(self._types) != len(self.tokens):
            raise ModelError(
                f"{header.name} is damaged: tokenizer.ggml.tokens is empty, or token_type does not fit it."
            )
        self.ids = {token: index for index, token in enumerate(self.tokens)}

    def _get(self, key: str, default: Any = None) -> Any:
        return self.keys.get(f"tokenizer.ggml.{key}", default)

    def named(self, role: str) -> int | None:
        index = self._get(f"{role}_token_id", _KNOWN_IDS.get(self.kind, {}).get(role))
        return index if type(index) is int and 0 <= index < len(self.tokens) else None

    def listed_ends(self) -> list[int]:
        return [
            each for each in self._header.array("tokenizer.ggml.eos_token_ids", int) if 0 <= each < len(self.tokens)
        ]

    @cached_property
    def pre(self) -> str:
        usual = (
            name for mark, name in _USUAL_PATTERNS.items() if mark in self.ids or mark == self._header.architecture
        )
        return next(usual, "default") if (given := str(self._get("pre") or "default")) == "default" else given

    @property
    def first(self) -> int | None:
        """The token that is put before a text."""
        usual = self.kind in ("llama", "gemma4", "bert") or self.pre in WHOLE_WORDS
        wanted = self.kind == "gemma4" or self.keys.flag("tokenizer.ggml.add_bos_token", usual)
        return self.named("bos") if wanted else None

    def world_lines(self) -> str:
        """As RWKV's own file has them. GGUF spells bytes as Python does."""
        try:
            rows = [
                (at, codecs.escape_decode(each)[0]) for at, each in enumerate(self.tokens) if self._types[at] == NORMAL
            ]
        except ValueError as error:
            raise ModelError(f"{self.keys.name} is damaged at the key tokenizer.ggml.tokens: {error}.") from None
        return "".join(f"{index} {piece!r} {len(piece)}\n" for index, piece in rows)

    def tokenizer(self) -> dict[str, Any]:
        makers = {
            "gpt2": self._byte_level,
            "llama": self._sentencepiece,
            "gemma4": self._sentencepiece,
            "bert": self._wordpiece,
        }
        if self.kind not in makers:
            raise (
                self.keys.unsupported("tokenizer.ggml.model")
                if self._get("model")
                else self.keys.wrong("tokenizer.ggml.model", "given")
            )
        phi = self._header.architecture == "phi3" and self.kind == "llama"  # whose tokens take the spaces after them
        added = [
            {"id": index, "content": token, "special": kind != USER_DEFINED, "normalized": False, "single_word": False}
            | {"lstrip": False, "rstrip": phi and token not in ("<unk>", "<s>", "<|endoftext|>")}
            for index, (token, kind) in enumerate(zip(self.tokens, self._types, strict=True))
            if kind in (UNKNOWN, CONTROL, USER_DEFINED) and token and self.ids[token] == index
        ]
        return {"version": "1.0", "added_tokens": added, "post_processor": self._wrapping()} | makers[self.kind]()

    def _wrapping(self) -> dict[str, Any]:
        first, last = self.first, self.named("eos") if self._get("add_eos_token") else None
        if self.kind == "bert":
            first, last = self.named("cls") or self.named("bos"), self.named("seperator")  # spelt so
        before, after = (
            [] if each is None else [{"SpecialToken": {"id": str(each), "type_id": 0}}] for each in (first, last)
        )
        one, other = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        used = {
            str(each): {"id": str(each), "ids": [each], "tokens": [self.tokens[each]]}
            for each in {first, last}
            if each is not None
        }
        layouts = {"single": [*before, one, *after], "pair": [*before, one, *after, other, *after]}
        return {"type": "TemplateProcessing", "special_tokens": used} | layouts

    def _merges(self) -> list[tuple[str, str]]:
        ids, listed = self.ids, self._header.array("tokenizer.ggml.merges", str)
        pairs = ((each[:at], each[at + 1 :]) for each in listed if (at := each.find(" ", 1)) > 0)
        return [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]

    def _byte_level(self) -> dict[str, Any]:
        if self.pre not in PATTERNS:
            raise self.keys.unsupported("tokenizer.ggml.pre")
        return {
            "model": {
                "type": "BPE",
                "vocab": self.ids,
                "merges": self._merges(),
                "ignore_merges": self.pre in WHOLE_WORDS,
            },
            "pre_tokenizer": pre_tokenizer(self.pre),
            "decoder": _BYTE_LEVEL,
        }

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins any two neighbours that make a token, the one with the best score first."""
        ids, scores = self.ids, self._header.array("tokenizer.ggml.scores", (float, int))
        if len(scores) < len(self.tokens):
            raise ModelError(f"{self.keys.name} is damaged: tokenizer.ggml.scores does not fit its tokens.")
        normal = (token for token, index in ids.items() if self._types[index] == NORMAL and len(token) <= 256)
        ranked = sorted(normal, key=lambda token: -scores[ids[token]])
        cuts = ((token[:at], token[at:]) for token in ranked for at in range(len(token) - 1, 0, -1))
        return [(left, right) for left, right in cuts if left in ids and right in ids]

    def _sentencepiece(self) -> dict[str, Any]:
        spaced = self.keys.flag("tokenizer.ggml.add_space_prefix", self.kind == "llama")
        merges = self._merges() if self.kind == "gemma4" else self._merges_by_score()
        marking = [
            *[{"type": "Prepend", "prepend": "▁"}] * spaced,
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]
        decoders = [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        return {
            "model": {"type": "BPE", "vocab": self.ids, "merges": merges, "byte_fallback": True},
            "normalizer": {"type": "Sequence", "normalizers": marking},
            "decoder": {"type": "Sequence", "decoders": [*decoders, *[strip] * spaced]},
        }

    def _wordpiece(self) -> dict[str, Any]:
        """The file marks the pieces that begin a word, where BERT marks the others."""
        spellings = (
            token if kind in (CONTROL, UNKNOWN) else token[1:] if token.startswith("▁") else f"##{token}"
            for token, kind in zip(self.tokens, self._types, strict=True)
        )
        lower, unknown = (
            self.keys.flag("tokenizer.ggml.normalizer.lowercase", True),
            self.tokens[self.named("unknown") or 0],
        )
        accents = self.keys.flag("tokenizer.ggml.normalizer.strip_accents", lower)
        model = {
            "type": "WordPiece",
            "vocab": {token: index for index, token in enumerate(spellings)},
            "unk_token": unknown,
        }
        return {
            "model": model | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
            "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
            | {"lowercase": lower, "strip_accents": accents},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        }
