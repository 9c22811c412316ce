"""Where a stop begins. Matching goes item by item, so no split of the text into tokens can change it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

from roundhouse.core.requests import Stops


@dataclass(frozen=True)
class Pattern:
    """A string or a run of tokens, with its Knuth-Morris-Pratt table."""

    stop: str | int | Sequence[int] | None  # as the request gave it
    items: Sequence[object]
    encounters: int
    fallback: Sequence[int]

    def step(self, matched: int, item: object) -> int:
        while matched and (matched == len(self.items) or self.items[matched] != item):
            matched = self.fallback[matched]
        return matched + (self.items[matched] == item)


def _pattern(stop: str | int | Sequence[int], items: Sequence[object], encounters: int) -> Pattern:
    fallback = [0, 0]
    pattern = Pattern(stop, items, encounters, fallback)
    for item in items[1:]:
        fallback.append(pattern.step(fallback[-1], item))
    return pattern


def compile_stops(stops: Stops, special: dict[str, int]) -> tuple[list[Pattern], list[Pattern]]:
    """Patterns over characters, and over tokens. A string that spells a special token, which has no text, means it."""
    counts: Iterator[int] = cycle(stops.encounters or [1])
    over_text, over_tokens = [], []
    for string in stops.strings:
        count = next(counts)
        over_text.append(_pattern(string, string, count))
        if string in special:
            over_tokens.append(_pattern(string, [special[string]], count))
    over_tokens += [_pattern(token, [token], next(counts)) for token in stops.token_ids]
    over_tokens += [_pattern(tokens, tokens, next(counts)) for tokens in stops.sequences]
    return over_text, over_tokens


class Matcher:
    """Counts each pattern's matches in a stream, overlapping ones too."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns = patterns
        self._matched = [0] * len(patterns)
        self._left = [pattern.encounters for pattern in patterns]

    def feed(self, item: object) -> Pattern | None:
        """The longest pattern whose final encounter ends with this item."""
        found = None
        for index, pattern in enumerate(self._patterns):
            self._matched[index] = pattern.step(self._matched[index], item)
            if self._matched[index] == len(pattern.items):
                self._matched[index] = pattern.fallback[-1]
                self._left[index] -= 1
                if self._left[index] == 0 and (found is None or len(pattern.items) > len(found.items)):
                    found = pattern
        return found

    @property
    def pending(self) -> int:
        """How many of the latest items could still turn out to begin a stop."""
        return max(self._matched, default=0)
