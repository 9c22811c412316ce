"""Turns one choice's tokens into text that is safe to send: whole characters, and nothing that may be a stop."""

import codecs
from collections import deque
from collections.abc import Sequence

from roundhouse.core.events import Logprob
from roundhouse.generation.stops import Matcher, Pattern


class Detokenizer:
    def __init__(self, over_text: Sequence[Pattern], over_tokens: Sequence[Pattern], strip_space: bool = False) -> None:
        self._text_stops, self._token_stops = Matcher(over_text), Matcher(over_tokens)
        self._strip_space = strip_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._sent = 0  # characters
        self._held = ""
        self._starts: list[int] = []  # by token: the character in which it begins
        self._logprobs: deque[tuple[int, Logprob]] = deque()

    def push(self, token: int, piece: bytes, logprob: Logprob | None = None) -> Pattern | None:
        """Add a token. If that completes a stop, cut the text where the stop begins, and return it."""
        if self._strip_space and piece:
            piece, self._strip_space = piece.removeprefix(b" "), False
        start, text = self._sent + len(self._held), self._decoder.decode(piece)
        self._starts.append(start)
        self._held += text
        if logprob:
            self._logprobs.append((start, logprob))

        cuts = []
        if pattern := self._token_stops.feed(token):
            cuts.append((self._starts[-len(pattern.items)], pattern))
        for end, character in enumerate(text, start + 1):
            if pattern := self._text_stops.feed(character):
                cuts.append((end - len(pattern.items), pattern))
                break
        if not cuts:
            return None
        cut, pattern = min(cuts, key=lambda each: each[0])
        self._held = self._held[: cut - self._sent]
        self._logprobs = deque(entry for entry in self._logprobs if entry[0] < cut)
        return pattern

    @property
    def within_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def take(self, *, final: bool = False) -> tuple[str, list[Logprob]]:
        """What can be sent now. At the end that is everything but the bytes of an unfinished character."""
        safe = self._sent + len(self._held)
        if not final:
            tokens = self._token_stops.pending
            safe = min(safe - self._text_stops.pending, self._starts[-tokens] if tokens else safe)
        text, self._held = self._held[: safe - self._sent], self._held[safe - self._sent :]
        self._sent = safe
        logprobs = []
        while self._logprobs and (final or self._logprobs[0][0] < safe):
            logprobs.append(self._logprobs.popleft()[1])
        return text, logprobs
