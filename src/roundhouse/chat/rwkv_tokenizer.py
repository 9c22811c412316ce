"""RWKV's World tokenizer, which takes the longest token that matches the text's next bytes."""

import ast
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.errors import ModelError

END = "<|endoftext|>"  # token 0, which the vocabulary's file leaves out


_WORLD, _WORLD_TOKENS, _PILE_TOKENS = "rwkv_vocab_v20230424.txt", 65_536, 50_277
_PILE_REPOSITORY = "EleutherAI/pythia-70m"  # the smallest with GPT-NeoX-20B's tokenizer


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
        self.added = self.special
        self.longest_piece = max(map(len, self._tokens))

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        return [token for part in text.split(END) for token in (0, *self.encode_literally(part))][1:]

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        return [token for part in parts[::2] for token in (0, *self.encode_literally(part))][1:]

    def encode_literally(self, text: str, *, add_special: bool = False) -> list[int]:
        data, at, tokens = text.encode(), 0, []
        while at < len(data):
            for length in self._lengths.get(data[at : at + 2], (1,)):
                if (token := self._tokens.get(data[at : at + length])) is not None:
                    tokens.append(token)
                    at += length
                    break
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        return self._pieces.get(token, b"")


def find_rwkv_tokenizer(paths: Mapping[str, Path], vocab_size: int) -> Tokenizer:
    """The model's own, if it has one; else the one that its size calls for."""
    for name in ("tokenizer.json", "tokenizer.txt", _WORLD):
        if name in paths:
            return Tokenizer(paths) if name.endswith(".json") else WorldTokenizer(paths[name])
    if vocab_size >= _WORLD_TOKENS:
        package = find_spec("rwkv")  # which is not imported: it holds the file
        assert package and package.origin
        return WorldTokenizer(Path(package.origin).with_name(_WORLD))
    if vocab_size < _PILE_TOKENS:
        raise ModelError(f"No known tokenizer has {vocab_size} tokens. Give its file with the option tokenizer.")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(_PILE_REPOSITORY, "tokenizer.json")
        path = cached if isinstance(cached, str) else hf_hub_download(_PILE_REPOSITORY, "tokenizer.json")
    except Exception as error:  # the hub's own errors, and those of its HTTP library
        raise ModelError(
            f"The 20B tokenizer could not be fetched from {_PILE_REPOSITORY} ({type(error).__name__}). Give "
            "20B_tokenizer.json with the option tokenizer."
        ) from None
    return Tokenizer({"tokenizer.json": Path(path)})
