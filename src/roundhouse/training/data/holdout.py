"""Sets examples aside to judge by."""

import hashlib
import math
from collections.abc import Sequence

from roundhouse.training.data.examples import Example

FEWEST = 10  # held-out examples that can support a verdict
FEWEST_IN_ALL = 3 * FEWEST  # so that most are left to train on
_MOST = 500


def identity(example: Example) -> bytes:
    """Examples that open with the same question are duplicates, whatever their case, spacing or answer."""
    opening = example.get("text") or next(
        (each["content"] for each in example["messages"] if each["role"] == "user"), ""
    )
    return hashlib.sha256(" ".join(opening.casefold().split()).encode()).digest()


def hold_out(examples: Sequence[Example], share: float) -> set[bytes]:
    """The identities to hold out. They are chosen by hash, so a later run on much the same data holds out much the
    same ones, and the version that it competes with has not been trained on them."""
    identities = sorted(set(map(identity, examples)))
    if not share or len(identities) < FEWEST_IN_ALL:
        return set()
    return set(identities[: min(_MOST, max(FEWEST, math.ceil(share * len(identities))))])
