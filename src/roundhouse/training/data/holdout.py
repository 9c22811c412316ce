"""Sets examples aside to judge by."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from roundhouse.core.examples import Example

FEWEST = 10  # held-out examples that can support a verdict
FEWEST_IN_ALL = 3 * FEWEST  # so that most are left to train on
MOST = 500
_WAYS, _TURNS = 10, 8  # that follow a greeting; and the questions that are looked at


def identity(example: Example, greetings: Collection[bytes] = ()) -> bytes:
    """Examples that open with the same question are duplicates, whatever their case, spacing or answer."""
    return next((each for each in _openings(example) if each not in greetings), None) or [*_openings(example)][-1]


def prompt_hash(example: Example) -> str:
    """Which, unlike its identity, does not depend on the other examples."""
    return [*_openings(example)][-1].hex()


def greetings_of(examples: Sequence[Example]) -> set[bytes]:
    """Openings such as "Hi", after which so many conversations part ways that they say nothing of what is asked."""
    following = defaultdict[bytes, set[bytes]](set)
    for example in examples:
        for opening, longer in pairwise(_openings(example)):
            following[opening].add(longer)
    return {opening for opening, ways in following.items() if len(ways) >= _WAYS}


def _openings(example: Example) -> Iterator[bytes]:
    """The hash of its first question, of its first two, and so on."""
    asked = [each["content"] for each in example.get("messages", ()) if each["role"] == "user"]
    digest = hashlib.sha256()
    for text in asked[:_TURNS] or [example.get("text", "")]:
        digest.update(" ".join(text.casefold().split()).encode())
        yield digest.digest()
        digest.update(b"\0")


def hold_out(examples: Sequence[Example], share: float, greetings: Collection[bytes] = ()) -> set[bytes]:
    """The identities to hold out. They are chosen by hash, so a later run on much the same data holds out much the
    same ones, and the version that it competes with has not been trained on them."""
    identities = sorted({identity(each, greetings) for each in examples})
    if not share or len(identities) < FEWEST_IN_ALL:
        return set()
    return set(identities[: min(MOST, max(FEWEST, math.ceil(share * len(identities))))])
