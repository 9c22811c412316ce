"""RWKV's World tokenizer, which takes the longest token that matches the text's next bytes."""

import ast
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.errors import ModelError

END = "<|endoftext|>"  # token 0, which the vocabulary's file leaves out


class WorldTokenizer(Tokenizer):
    """Each line of the file is a token's id, its Python literal, and its length in bytes."""

    def __init__(self, path: Path) -> None:
        try:
            rows = [
                line.rstrip("\r").split(" ", 1)
                for line in path.read_bytes().decode("utf-8-sig").split("\n")
                if line.strip()
            ]
            values = ast.literal_eval(f"[{','.join(rest.rpartition(' ')[0] for _, rest in rows)}]")
            pieces = {
                int(row[0]): each.encode() if isinstance(each, str) else b"" + each
                for row, each in zip(rows, values, strict=True)
            }
        except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError) as error:
            raise ModelError(
                f"The vocabulary is not in the form of rwkv_vocab_v20230424.txt: {error!s:.200}."
            ) from None
        self._tokens = {piece: token for token, piece in pieces.items()}
        if any(bytes([byte]) not in self._tokens for byte in range(256)):
            raise ModelError("The vocabulary lacks a token for some single byte.")
        lengths: defaultdict[bytes, set[int]] = defaultdict(set)
        for piece in self._tokens:
            lengths[piece[:2]].add(len(piece))
        self._lengths = {start: [*sorted(each, reverse=True), 1] for start, each in lengths.items()}
        self._pieces = {0: END.encode()} | pieces
        self.special, self._special_ids, self.strips_space = {END: 0}, {0}, False
        self.longest_piece = max(map(len, self._tokens))

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        return [token for part in text.split(END) for token in (0, *self.encode_literally(part))][1:]

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        return [token for part in parts[::2] for token in (0, *self.encode_literally(part))][1:]

    def encode_literally(self, text: str) -> list[int]:
        data, at, tokens = text.encode(), 0, []
        while at < len(data):
            for length in self._lengths.get(data[at : at + 2], (1,)):
                if (token := self._tokens.get(data[at : at + length])) is not None:
                    tokens.append(token)
                    at += length
                    break
        return tokens

    def piece(self, token: int) -> bytes:
        return self._pieces.get(token, b"")
