"""The order in which keys and their requests get a step's rows, and who gives up a place for whom."""

from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Generic, Protocol, TypeVar

from roundhouse.generation.scheduling.sequence import Sequence

S = TypeVar("S", bound=Sequence)
S_contra = TypeVar("S_contra", bound=Sequence, contravariant=True)

_BY_TURNS = 4  # a key's requests take turns at one part in so many of its rows; the rest is for its shortest prompts
_FAR = 16  # times as many tokens


class Offer(Protocol[S_contra]):
    def __call__(self, sequence: S_contra, rows: int, /) -> int:
        """Returns how many of the rows it takes."""


class FairQueue(Generic[S]):
    """Keys take turns at a step's rows, and what one leaves goes to the next.

    Within a key, the shortest prompts go first. So a chat starts at once, and equal prompts are answered one after
    another, not all at the end. The rows that go by turns keep every request moving.
    """

    def __init__(self) -> None:
        self._keys = OrderedDict[str, OrderedDict[object, list[S]]]()  # an idle key stays, and keeps its place

    def add(self, sequence: S) -> None:
        if sequence.owner not in self._keys:
            self._keys[sequence.owner] = OrderedDict()
            self._keys.move_to_end(sequence.owner, last=False)
        self._keys[sequence.owner].setdefault(sequence.request, []).append(sequence)

    def remove(self, sequence: S) -> None:
        requests = self._keys[sequence.owner]
        requests[sequence.request].remove(sequence)
        if not requests[sequence.request]:
            del requests[sequence.request]

    @property
    def requests(self) -> int:
        return sum(map(len, self._keys.values()))

    def share(self, rows: int, offer: Offer[S]) -> int:
        """Returns the rows that are left. One that gets only what others left keeps its turn."""
        left = rows
        for owner, requests in [each for each in self._keys.items() if each[1]]:
            before, left = left, _share_within(requests, left, offer)
            if left < before and (left or before == rows):
                self._keys.move_to_end(owner)
            if not left:
                break
        return left


def _share_within(requests: OrderedDict[object, list[S]], rows: int, offer: Offer[S]) -> int:
    firsts = (choices[0] for choices in requests.values() if not choices[0].is_decoding)
    kept = rows // _BY_TURNS if len(requests) > 1 else 0
    for prompt in sorted(firsts, key=lambda each: (each.lacking, each.rank)):
        if (rows := rows - offer(prompt, rows - kept)) == kept:
            break
    for request, choices in list(requests.items()):
        before = rows
        for choice in choices:
            if rows:
                rows -= offer(choice, rows)
        if rows < before:
            requests.move_to_end(request)
        if not rows:
            break
    return rows


class Holdings:
    """The tokens that each key and each request has running."""

    def __init__(self, running: Iterable[Sequence]) -> None:
        self._keys, self._requests = Counter[str](), Counter[object]()
        for each in running:
            self._keys[each.owner] += len(each.tokens)
            self._requests[each.request] += len(each.tokens)

    def first_to_yield(self, among: Iterable[S]) -> S | None:
        """Bulk work; or else the newest sequence of the largest request of the key that has most."""

        def excess(each: S) -> tuple[object, ...]:
            return (True, each.rank) if each.bulk else (False, *self._held(each), each.rank)

        return max(among, key=excess, default=None)

    def must_yield(self, running: Sequence, waiting: Sequence) -> bool:
        """If it then still has no less, or is far larger. So the two never trade places again."""
        if running.bulk or waiting.bulk:
            return not waiting.bulk
        level = running.owner == waiting.owner
        wanted, given = self._held(waiting)[level] + len(waiting.tokens), len(running.tokens)
        return wanted <= self._held(running)[level] - given or _FAR * wanted <= given

    def _held(self, sequence: Sequence) -> tuple[int, int]:
        return self._keys[sequence.owner], self._requests[sequence.request]
