"""What is known of a split while it lasts: who is on which side, and how each side's requests go."""

import hashlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from roundhouse.core import limits
from roundhouse.core.callers import Caller
from roundhouse.core.messages import Message

_TIMED = 1000  # latest requests of each side


@dataclass
class Side:
    requests: int = 0  # that were answered, or failed by no fault of their own
    errors: int = 0
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED))


class Trial:
    """Each request has a draw from 0 to 1, and goes to the newer version if that is below its share. So when the share
    grows, nobody moves back."""

    def __init__(self, versions: tuple[str, ...]) -> None:
        self.versions, self.sides = versions, defaultdict[str, Side](Side)
        self._draws = OrderedDict[bytes, float]()

    def draw(self, caller: Caller, messages: Sequence[Message], new: Callable[[], float]) -> float:
        """A user has one of their own, and a conversation that of its last answer."""
        if caller.user:
            return _as_draw(self._hash(caller, "user", caller.user))
        answered = [index for index, each in enumerate(messages) if each.role == "assistant"]
        if not answered or not (keys := self._keys(caller, messages[: answered[-1]], messages[answered[-1]].text)):
            return new()
        known = next((self._draws[key] for key in keys if key in self._draws), None)
        # After a restart, what all of its later turns have in common.
        first = next((each.text for each in messages if each.role == "user"), "")
        return _as_draw(self._hash(caller, first, messages[answered[0]].text.strip())) if known is None else known

    def remember(self, caller: Caller, messages: Sequence[Message], answer: str, draw: float) -> None:
        for key in () if caller.user else self._keys(caller, messages, answer):
            self._draws[key] = draw
            self._draws.move_to_end(key)
        while len(self._draws) > 3 * limits.CONVERSATIONS:
            self._draws.popitem(last=False)

    def _keys(self, caller: Caller, messages: Sequence[Message], answer: str) -> list[bytes]:
        """The most telling first. Clients may leave out the oldest turns, or send an answer back changed."""
        asked = [each.text for each in messages if each.role == "user"]
        forms = (["all", *asked, answer.strip()], ["last", *asked[-1:], answer.strip()], ["asked", *asked])
        return [self._hash(caller, *each) for each in forms] if asked else []

    def _hash(self, caller: Caller, *texts: str) -> bytes:
        """With the versions, so that it is not always the same people who try what is new."""
        text = "\0".join([*self.versions, caller.owner, *texts])
        return hashlib.blake2b(text.encode(errors="replace"), digest_size=12).digest()


def _as_draw(digest: bytes) -> float:
    return int.from_bytes(digest[:6]) / 2**48
