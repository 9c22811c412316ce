"""From the times of a window's tokens to its words and sentences."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_ENDS = re.compile(r"""(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\bSt)[.!?…。！？؟।]["'”’»)」]*$""")  # noqa: RUF001
_CLAUSE = re.compile(r"[,;:，、；]$")  # noqa: RUF001
_OPENS = "\"'“‘¿¡([{«「-"  # noqa: RUF001
_LONG_PAUSE, _LONG, _LONGEST = 1.0, 6, 12  # seconds: after the second a comma ends a segment, after the third any word


@dataclass
class Word:
    text: str
    tokens: list[int]
    start: float
    end: float


def words_of(pieces: Sequence[Word], pauses: Sequence[tuple[float, float]]) -> list[Word]:
    """Punctuation joins its word, and takes no time.

    The alignment gives every moment to some word. Of one that a pause parts, only the longest part is kept.
    """
    words, opening = list[Word](), None
    for piece in pieces:
        if opening:
            piece, opening = (
                Word(opening.text + piece.text, opening.tokens + piece.tokens, opening.start, piece.end),
                None,
            )
        if re.search(r"\w", piece.text) and not (words and words[-1].text[-1:] in "-.,:" and _is_glued(piece)):
            words.append(piece)
        elif words and not (piece.text[:1] == " " and piece.text.strip() in _OPENS):
            words[-1].text, words[-1].tokens = words[-1].text + piece.text, words[-1].tokens + piece.tokens
            words[-1].end = piece.end if _is_glued(piece) else words[-1].end
        else:
            opening = piece
    for word in words:
        edges = [min(max(edge, word.start), word.end) for pause in pauses for edge in pause]
        parts = zip([word.start, *edges[1::2]], [*edges[::2], word.end], strict=True)
        word.start, word.end = max(parts, key=lambda part: part[1] - part[0])
    return [*words, opening] if opening else words


def _is_glued(piece: Word) -> bool:
    """As in 4.50 or well-known."""
    return piece.text[:1].isascii() and piece.text[:1].isalnum()


def sentences_of(words: Sequence[Word]) -> Iterator[list[Word]]:
    own: list[Word] = []
    for word in words:
        if own:
            last, length = own[-1], own[-1].end - own[0].start
            is_long = length > _LONGEST or (length > _LONG and _CLAUSE.search(last.text))
            if is_long or _ENDS.search(last.text) or word.start - last.end > _LONG_PAUSE:
                yield own
                own = []
        own.append(word)
    if own:
        yield own
