"""From a request's texts to tokens that fit the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from pathlib import Path

import tokenizers

from roundhouse.core.errors import ContextOverflow, InvalidRequest, ModelError
from roundhouse.core.events import Tokenized
from roundhouse.core.requests import Generate, Tokenize
from roundhouse.core.tasks import Pair, Tokens
from roundhouse.engines.encoder.pooling import Recipe
from roundhouse.weights.json_config import Config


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
            return _as_configured(tokenizers.Tokenizer.from_str(paths[name].read_text("utf-8-sig")), config)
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


def _as_configured(tokenizer: tokenizers.Tokenizer, config: Config) -> tokenizers.Tokenizer:
    """Where the two files disagree, `transformers` goes by the tokenizer's config."""
    if isinstance(part := tokenizer.normalizer, tokenizers.normalizers.BertNormalizer):
        part.lowercase = config.flag("do_lower_case", part.lowercase)
        part.strip_accents = config.get("strip_accents", part.strip_accents)
        part.handle_chinese_chars = config.flag("tokenize_chinese_chars", part.handle_chinese_chars)
    if isinstance(splitter := tokenizer.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = config.flag("add_prefix_space", splitter.add_prefix_space)
    return tokenizer


class Texts:
    def __init__(
        self, tokenizer: tokenizers.Tokenizer, context: int, vocabulary: int, types: int, recipe: Recipe
    ) -> None:
        """A model with fewer than two `types` of token does not tell the halves of a pair apart."""
        config, self._template = recipe.tokenizer_config, recipe.template
        config.only("truncation_side", "left", "right")
        self._cuts_start = config.get("truncation_side", (tokenizer.truncation or {}).get("direction")) == "left"
        tokenizer.encode_special_tokens = config.flag("split_special_tokens")
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if recipe.lower:
            own = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase(), *own])
        self._tokenizer, self.context, self._vocabulary, self._types = tokenizer, context, vocabulary, types

    def tokenize(self, request: Tokenize) -> Tokenized:
        if isinstance(given := request.given, Generate):
            raise InvalidRequest("This model does not chat. Give it a text.", "messages")
        if isinstance(given, str):
            given = self._tokenizer.encode_batch([given], add_special_tokens=request.add_special)[0].ids
        self._check(Tokens(given or [0]), "tokens")
        pieces = [(self._tokenizer.id_to_token(each) or "").encode() for each in given]
        return Tokenized(given, pieces, self._tokenizer.decode(given, skip_special_tokens=False))

    def leading(self, prompt: str) -> int:
        """How many of a text's tokens its prompt makes, with the special ones before it."""
        encoding = self._tokenizer.encode(prompt)
        return len(encoding) - sum(encoding.special_tokens_mask[-1:]) if prompt and not self._template else 0

    def encode(
        self,
        given: str | Pair | Tokens,
        field: str,
        keep: int | None,
        *,
        prompt: str = "",
        task: str | None = None,
        skip: int = 0,
        spans: bool = False,
        second: int | None = None,
    ) -> Text:
        """`keep` is a request's `truncate`, and `second` the most tokens of a pair's second text."""
        room = min(self.context, keep) if keep and keep > 0 else self.context
        if isinstance(given, Tokens):
            self._check(given, field)
            ids, types = given.ids, given.types or [0] * len(given.ids)
        elif self._template:
            return self._encode_chat(given, field, keep, room, prompt, task, second)
        else:
            # Unlike `encode`, the batch form lets go of the GIL.
            [encoding] = self._tokenizer.encode_batch(
                [(prompt + given.first, given.second) if isinstance(given, Pair) else prompt + given]
            )
            ids, types = encoding.ids, encoding.type_ids if self._types > 1 else [0] * len(encoding)
        if not ids:
            raise InvalidRequest(f"{field} is empty.", field)
        if len(ids) <= room and not (spans or second):
            return Text(ids, types, 0, skip)
        parts: Sequence[int | None] = [0] * len(ids) if isinstance(given, Tokens) else encoding.sequence_ids
        sizes = [parts.count(0), min(parts.count(1), second or len(parts))]
        if keep is None and sum(sizes) + parts.count(None) > room:
            raise self._overflow(field, len(ids))
        if self._cuts_start:
            kept = [len(parts) - 1 - index for index in reversed(_kept(parts[::-1], sizes, room, field))]
        else:
            kept = _kept(parts, sizes, room, field)
        offsets = encoding.offsets if spans else []
        places = [None if parts[index] is None else offsets[index] for index in kept] if spans else []
        return Text(
            [ids[index] for index in kept], [types[index] for index in kept], len(ids) - len(kept), skip, places
        )

    def _encode_chat(
        self,
        given: str | Pair,
        field: str,
        keep: int | None,
        room: int,
        prompt: str,
        task: str | None,
        second: int | None,
    ) -> Text:
        """What is cut keeps the template's ending, where a model that pools its last token looks."""
        assert self._template
        if second:
            raise InvalidRequest("A model with a chat template has no max_tokens_per_doc.", "max_tokens_per_doc")
        texts = [self._template.render(given, prompt, task), *self._template.samples(given, prompt, task)]
        ids, *samples = (each.ids for each in self._tokenizer.encode_batch(texts, add_special_tokens=False))
        if not ids:
            raise InvalidRequest(f"{field} is empty.", field)
        if (excess := max(0, len(ids) - room)) and keep is None:
            raise self._overflow(field, len(ids))
        own = len(list(takewhile(bool, map(eq, *map(reversed, samples)))))
        ending = room if self._cuts_start else min(room, own)
        ids = ids[: room - ending] + ids[len(ids) - ending :] if excess else ids
        return Text(ids, [0] * len(ids), excess)

    def _overflow(self, field: str, size: int) -> ContextOverflow:
        return ContextOverflow(
            f"{field} has {size} tokens, but the model reads {self.context}. Shorten it, or set truncate.", field
        )

    def _check(self, given: Tokens, field: str) -> None:
        if max(given.ids) >= self._vocabulary:
            raise InvalidRequest(
                f"{field} has the token id {max(given.ids)}, but this model's ids end at {self._vocabulary - 1}.",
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
