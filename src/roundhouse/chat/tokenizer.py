"""A model's `tokenizer.json`: text to tokens, and each token to its bytes."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from roundhouse.core.errors import ModelError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level vocabularies spell the printable Latin-1 bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_TO_BYTE = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, paths: Mapping[str, Path]) -> None:
        if "tokenizer.json" not in paths:
            raise ModelError(
                "The model has no tokenizer.json. transformers writes one: "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
            )
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(paths["tokenizer.json"].read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"tokenizer.json cannot be read: {error}.") from None
        self._tokenizer.no_truncation()  # files saved after training often carry these
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in added.items() if token.special}
        self.added = {token.content: index for index, token in added.items()}
        self._special_ids = set(self.special.values())
        self._pieces: dict[int, bytes] = {}
        self._byte_level = self._byte_fallback = False
        self._space = "▁"
        self.strips_space = False  # whether decoding drops the space before a text's first word
        decoder = self._tokenizer.decoder
        self._read_decoder(json.loads(decoder.__getstate__()) if decoder else {"type": None})

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        # Unlike `encode`, the batch form lets go of the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)

    def encode_literally(self, text: str, *, add_special: bool = False) -> list[int]:
        """Tokens for text in which a special token's spelling is only text."""
        return list(self._literal.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """Every second part is a special token, and the others are only text.

        They are encoded as one text, since a token may take the spaces beside it, and a text's start is special too.
        """
        aliases = self._aliases
        text = "".join(aliases[part] if index % 2 else part for index, part in enumerate(parts))
        meant = {self._literal.token_to_id(aliases[part]): self.special[part] for part in set(parts[1::2])}
        return [meant.get(token, token) for token in self.encode_literally(text)]

    def encode_exactly(self, text: str) -> list[int]:
        """For the middle of a text, where no space may be put before it."""
        tokens = self.encode(text)
        return tokens[1:] if tokens and self.piece(tokens[0]) == b" " and text[0] != " " else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """With the special tokens spelt out."""
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def piece(self, token: int) -> bytes:
        """Empty for the rows with which a model pads its vocabulary."""
        if token not in self._pieces:
            self._pieces[token] = self._to_bytes(self._tokenizer.id_to_token(token) or "")
        return self._pieces[token]

    def visible_piece(self, token: int) -> bytes:
        return b"" if token in self._special_ids else self.piece(token)

    @cached_property
    def longest_piece(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(alias, lstrip=each.lstrip, rstrip=each.rstrip, normalized=each.normalized)
                for each in tokenizer.get_added_tokens_decoder().values()
                if (alias := self._aliases.get(each.content))
            ]
        )
        return tokenizer

    @cached_property
    def _aliases(self) -> dict[str, str]:
        """For each special token, a spelling that no one can guess."""
        secret = secrets.token_hex(12)
        return {spelling: f"<{secret}-{token}>" for spelling, token in self.special.items()}

    def _read_decoder(self, decoder: Mapping[str, Any]) -> None:
        match decoder:
            case {"type": "Sequence", "decoders": steps}:
                for step in steps:
                    self._read_decoder(step)
            case {"type": "ByteLevel"}:
                self._byte_level = True
            case {"type": "ByteFallback"}:
                self._byte_fallback = True
            case {"type": "Replace", "pattern": {"String": space}, "content": " "}:
                self._space = space
            case {"type": "Metaspace", "replacement": space, "prepend_scheme": scheme}:
                self._space, self.strips_space = space, scheme != "never"
            case {"type": "Strip", "content": " ", "start": 0 | 1 as start, "stop": 0}:
                self.strips_space = bool(start)
            case {"type": "Fuse"}:
                pass
            case _:
                raise ModelError(
                    f"tokenizer.json has the decoder {decoder['type']}, which Roundhouse does not implement."
                )

    def _to_bytes(self, spelling: str) -> bytes:
        if self._byte_level:
            spelled = all(character in _TO_BYTE for character in spelling)  # an added token need not be
            return bytes(map(_TO_BYTE.__getitem__, spelling)) if spelled else spelling.encode()
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        return spelling.replace(self._space, " ").encode()
