"""Drafts from a sequence's own text: what followed the last time that it ended like this."""

from collections.abc import Iterator, Sequence
from itertools import cycle

_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32)  # of the endings that are looked for
_BELIEF = 4  # proposals that the first estimate of a length's success counts as


def _grade(length: int) -> int:
    return min(length, _LENGTHS[-1]).bit_length()


class NgramProposer:
    """One sequence's. Every draft is scored against what came, whether or not a step tried it."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, since Python searches text quickly
        self._draft, self._matched = "", 0
        grades = range(_grade(_LENGTHS[-1]) + 1)
        self._tried = [float(_BELIEF)] * len(grades)
        self._right = [_BELIEF * 2**grade / (2**grade + 10) for grade in grades]

    def propose(self, tokens: Sequence[int], most: int) -> Iterator[tuple[int, float]]:
        """Tokens, each with the chance that it and all before it are right."""
        self._catch_up(tokens)
        text, end = self._text, 0
        for length in _LENGTHS:
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            end, self._matched = start + length, length
        self._draft, chance = text[end : end + most] if end else "", 1.0
        # A drafted token that reaches the end of the text goes on into itself.
        for length, character in zip(range(self._matched, self._matched + most), cycle(self._draft), strict=False):
            chance *= self._right[_grade(length)] / self._tried[_grade(length)]
            yield ord(character), chance

    def _catch_up(self, tokens: Sequence[int]) -> None:
        new = "".join([chr(token % 0x110000) for token in tokens[len(self._text) :]])
        for length, (drafted, came) in enumerate(zip(cycle(self._draft), new, strict=False), self._matched):
            self._tried[_grade(length)] += 1
            self._right[_grade(length)] += drafted == came
            if drafted != came:
                break
        self._text += new
