"""Text that arrives in pieces, for parsers that are generators: each yields when it must wait for more.

What a parser takes depends only on the whole text, so no split into pieces changes its result.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    pass


class Reader:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self._text, self._at, self.ended = text, 0, ended
        self.taken: list[str] = []  # since it was last cleared

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def add(self, text: str) -> None:
        self._text, self._at = self.rest + text, 0

    def put_back(self, text: str) -> None:
        self._text, self._at = text + self.rest, 0

    def take(self, size: int) -> str:
        self.taken.append(text := self._text[self._at : self._at + size])
        self._at += len(text)
        return text

    def next(self, size: int = 1) -> Reading[str]:
        """The next characters, which stay unread. Fewer at the end."""
        while len(self._text) - self._at < size and not self.ended:
            yield
        return self._text[self._at : self._at + size]

    def peek(self, *options: str) -> Reading[str | None]:
        """The first of these that comes next. It stays unread."""
        for option in options:
            while not self._text.startswith(option, self._at):
                if self.ended or not option.startswith(self._text[self._at : self._at + len(option)]):
                    break
                yield
            else:
                return option
        return None

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """As many as come of a class, given as `[...]*`."""
        parts = []
        while True:
            found = characters.match(self._text, self._at)
            parts.append(self.take(len(found[0]) if found else 0))
            if self._at < len(self._text) or self.ended:
                return "".join(parts)
            yield

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def skip(self, *options: str) -> Reading[str | None]:
        """Takes any space, and then one of these if it is there."""
        yield from self.space()
        if found := (yield from self.peek(*options)):
            self.take(len(found))
        return found

    def expect(self, markup: str) -> Reading[None]:
        """With any space, or none, around its words and tags."""
        for word in words_of(markup):
            if not (yield from self.skip(word)):
                raise Malformed

    def until(self, markers: tuple[str, ...], emit: Emit, *, trim: bool = False) -> Reading[str | None]:
        """Passes on all before the first marker, which stays unread. So does any space before it, with `trim`."""
        pattern, beginnings = _finders(markers)
        while True:
            found = pattern.search(self._text, self._at)
            begun = found or (None if self.ended else beginnings.search(self._text, self._at))
            text = self._text[self._at : begun.start() if begun else None]
            if text := self.take(len(text.rstrip() if trim else text)):
                emit(text)
            if found or self.ended:
                return found[0] if found else None
            yield

    def through(self, *markers: str) -> Reading[str]:
        """The text before the first marker, which must come, and is taken too."""
        parts: list[str] = []
        if not (found := (yield from self.until(markers, parts.append))):
            raise Malformed
        self.take(len(found))
        return "".join(parts)


@cache
def words_of(markup: str) -> list[str]:
    return markup.replace("><", "> <").replace("]<", "] <").split()


@cache
def _finders(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For the markers, and for the beginning of one at the end of a text."""
    beginnings = [re.escape(marker[:size]) for marker in markers for size in range(1, len(marker))]
    whole, begun = ("|".join(each) or "(?!)" for each in (map(re.escape, markers), beginnings))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")
