"""From a request's texts to tokens that fit the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from roundhouse.core.errors import ContextOverflow, InvalidRequest, ModelError
from roundhouse.core.tasks import Pair, Tokens
from roundhouse.engines.text.config import Config


@dataclass(frozen=True, slots=True)
class Text:
    ids: Sequence[int]
    types: Sequence[int]
    truncated: int = 0
    skip: int = 0  # leading tokens that are left out of pooling
    spans: Sequence[tuple[int, int] | None] = ()  # where each token is in the text; None for the special ones

    def __len__(self) -> int:
        return len(self.ids)


def read_tokenizer(paths: Mapping[str, Path]) -> tokenizers.Tokenizer:
    """Older BERT models come with only `vocab.txt`."""
    config = Config.load(paths, "tokenizer_config.json")
    name = "tokenizer.json" if "tokenizer.json" in paths else "vocab.txt"
    if name not in paths:
        raise ModelError("The model has neither tokenizer.json nor vocab.txt.")
    try:
        if name == "tokenizer.json":
            return tokenizers.Tokenizer.from_str(paths[name].read_text("utf-8-sig"))
        wordpiece = tokenizers.implementations.BertWordPieceTokenizer(
            str(paths[name]),
            lowercase=config.flag("do_lower_case", True),
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.flag("tokenize_chinese_chars", True),
        )
        added = Config.load(paths, "added_tokens.json").values
        wordpiece.add_tokens(sorted(added, key=added.__getitem__))
        return tokenizers.Tokenizer.from_str(wordpiece.to_str())
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"{name} cannot be read: {error}.") from None


class Texts:
    def __init__(self, tokenizer: tokenizers.Tokenizer, context: int, vocabulary: int, types: int, lower: bool) -> None:
        """A model with fewer than two `types` of token does not tell the halves of a pair apart."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if lower:
            own = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase(), *own])
        self._tokenizer, self.context, self._vocabulary, self._types = tokenizer, context, vocabulary, types

    def leading(self, prompt: str) -> int:
        """How many of a text's tokens its prompt makes, with the special ones before it."""
        encoding = self._tokenizer.encode(prompt)
        return len(encoding) - sum(encoding.special_tokens_mask[-1:]) if prompt else 0

    def encode(
        self,
        given: str | Pair | Tokens,
        field: str,
        keep: int | None,
        *,
        skip: int = 0,
        spans: bool = False,
        second: int | None = None,
    ) -> Text:
        """`keep` is a request's `truncate`, and `second` the most tokens of a pair's second text."""
        room = min(self.context, keep) if keep and keep > 0 else self.context
        if isinstance(given, Tokens):
            self._check(given, field)
            ids, types = given.ids, given.types or [0] * len(given.ids)
        else:
            # Unlike `encode`, the batch form lets go of the GIL.
            [encoding] = self._tokenizer.encode_batch(
                [(given.first, given.second) if isinstance(given, Pair) else given]
            )
            ids, types = encoding.ids, encoding.type_ids if self._types > 1 else [0] * len(encoding)
        if not ids:
            raise InvalidRequest(f"{field} is empty.", field)
        if len(ids) <= room and not (spans or second):
            return Text(ids, types, 0, skip)
        parts: Sequence[int | None] = [0] * len(ids) if isinstance(given, Tokens) else encoding.sequence_ids
        sizes = [parts.count(0), min(parts.count(1), second or len(parts))]
        if keep is None and sum(sizes) + parts.count(None) > room:
            raise ContextOverflow(
                f"{field} has {len(ids)} tokens, but the model reads {self.context}. Shorten it, or set truncate.",
                field,
            )
        kept = _kept(parts, sizes, room, field)
        offsets = encoding.offsets if spans else []
        places = [None if parts[index] is None else offsets[index] for index in kept] if spans else []
        return Text(
            [ids[index] for index in kept], [types[index] for index in kept], len(ids) - len(kept), skip, places
        )

    def _check(self, given: Tokens, field: str) -> None:
        if max(given.ids) >= self._vocabulary:
            raise InvalidRequest(
                f"{field} has the token id {max(given.ids)}, but this model's ids end at {self._vocabulary - 1}. "
                "Send text: some clients tokenise for OpenAI's models unless told not to.",
                field,
            )
        if max(given.types or [0]) >= max(1, self._types):
            raise InvalidRequest(f"{field} has a token type that this model lacks.", field)


def _kept(parts: Sequence[int | None], sizes: list[int], room: int, field: str) -> list[int]:
    """The special tokens, and the start of each text. The longer of two is cut first, as `transformers` does it."""
    if (room := room - parts.count(None)) < 0:
        raise InvalidRequest(f"{field} cannot be cut to fewer tokens than its {parts.count(None)} special ones.", field)
    short = int(sizes[1] < sizes[0])
    sizes[short] = min(sizes[short], max(room // 2, room - sizes[1 - short]))
    sizes[1 - short] = min(sizes[1 - short], room - sizes[short])
    kept = []
    for index, part in enumerate(parts):
        if part is None or sizes[part] > 0:
            kept.append(index)
        if part is not None:
            sizes[part] -= 1
    return kept
