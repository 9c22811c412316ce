"""Holds an answer to a schema, a pattern or a tool call, with llguidance."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from roundhouse.chat.tokenizer import Tokenizer
from roundhouse.core.errors import InvalidRequest
from roundhouse.generation.sampling.schemas import LIMITS, cause_of


class Grammar:
    """Compiled once for a request. Each choice follows its own copy."""

    def __init__(self, matcher: llguidance.LLMatcher, field: str) -> None:
        self._matcher, self._field = matcher, field

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._field)

    def allowed(self) -> NDArray[np.bool_]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(mask, bitorder="little").view(np.bool_)

    def take(self, token: int) -> bool:
        """Whether nothing can follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = cause_of(self._matcher.get_error())
            raise InvalidRequest(f"{self._field} cannot be enforced: {cause}", self._field)


def compile_grammar(tokenizer: Tokenizer, size: int, ends: Sequence[int], lark: str, field: str) -> Grammar:
    table = _table(tokenizer, size, tuple(ends))
    grammar = Grammar(llguidance.LLMatcher(table, lark, log_level=0, limits=LIMITS), field)
    grammar.allowed()  # some faults show only now
    return grammar


class _Vocabulary:
    """The tokenizer, as llguidance wants it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Collection[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, next(iter(ends), 0)
        self.tokens = [tokenizer.piece(token) for token in range(size)]
        self.special_token_ids = sorted(token for token in {*tokenizer.special.values(), *ends} if token < size)
        self._by_piece = {piece: token for token, piece in enumerate(self.tokens) if tokenizer.visible_piece(token)}

    def __call__(self, text: Any) -> list[int]:
        """Tokens for text that the grammar forces. A tokenizer that would add a space gets the longest matches."""
        data = text if isinstance(text, bytes) else text.encode()
        tokens = self._tokenizer.encode_literally(data.decode(errors="replace"))
        if b"".join(map(self._tokenizer.visible_piece, tokens)) == data:
            return tokens
        tokens = []
        while size := next((size for size in range(min(len(data), 32), 0, -1) if data[:size] in self._by_piece), 0):
            tokens.append(self._by_piece[data[:size]])
            data = data[size:]
        return tokens


@lru_cache(4)
def _table(tokenizer: Tokenizer, size: int, ends: tuple[int, ...]) -> llguidance.LLTokenizer:
    known = [token for token in dict.fromkeys(ends) if token < size]
    wrapper = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, size, known))
    return llguidance.LLTokenizer(wrapper, eos_token=known or None, slices=llguidance.LLTokenizer.json_slices())
