"""Lays examples end to end with no padding, and their common start only once."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, islice, takewhile
from typing import Any

from roundhouse.generation.inputs.training_labels import Segment

_SAMPLED_BATCHES = 300


@dataclass(frozen=True)
class Pack:
    tokens: list[int]
    positions: list[int]
    owners: list[int]  # which example a token belongs to; -1 for all
    rows: list[int]  # the tokens whose logits are needed
    targets: list[int]
    weights: list[float]
    pairs: list[int | None]  # that each target belongs to
    anchors: list[float]  # infinite for a target that is to become as likely as it can

    def padded(self) -> list[list[int]]:
        """For a recurrent model: each example by itself, filled up at its end, which no earlier token can see."""
        shared, rows = self.owners.count(-1), [list[int]() for _ in range(max(0, *self.owners) + 1)]
        for token, owner in zip(self.tokens[shared:], self.owners[shared:], strict=True):
            rows[owner].append(token)
        longest = max(map(len, rows))
        return [[*self.tokens[:shared], *row, *[0] * (longest - len(row))] for row in rows]

    @property
    def places(self) -> tuple[list[int], list[int]]:
        """Where `rows` lie in `padded`: their examples, and their positions."""
        return [max(0, self.owners[row]) for row in self.rows], [self.positions[row] for row in self.rows]


def units_of(segments: Sequence[Segment]) -> list[list[Segment]]:
    """What a batch counts, and a pack does not part: a segment, or all those of a pair."""
    groups = groupby(enumerate(segments), lambda each: -1 - each[0] if each[1].pair is None else each[1].pair)
    return [[segment for _, segment in group] for _, group in groups]


def batches(segments: Sequence[Segment], size: int, epochs: int, seed: int) -> Iterator[list[list[Segment]]]:
    """Of units. The same for the same seed, so a resumed run carries on exactly where it was."""
    units = units_of(segments)
    for epoch in range(epochs):
        order = random.Random(f"{seed} {epoch}").sample(units, len(units))
        yield from (order[start : start + size] for start in range(0, len(order), size))


def packs(units: Sequence[Sequence[Segment]], limit: int, *, padded: bool = False) -> Iterator[Pack]:
    """Examples of like length go together, up to `limit` tokens, since a mask costs the square of a pack."""
    group: list[Segment] = []
    for unit in sorted(units, key=length_of):
        size = (len(group) + len(unit)) * (length_of(unit) // len(unit)) if padded else _size([*group, *unit])
        if group and size > limit:
            yield _pack(group)
            group = []
        group += unit
    if group:
        yield _pack(group)


def sampled_batches(segments: Sequence[Segment], job: Mapping[str, Any], *, padded: bool = False) -> list[list[Pack]]:
    """The job's first, each as its packs."""
    some = islice(batches(segments, job["batch_size"], job["epochs"], job["seed"]), _SAMPLED_BATCHES)
    return [list(packs(batch, job["pack_tokens"], padded=padded)) for batch in some]


def sampled_packs(segments: Sequence[Segment], job: Mapping[str, Any], *, padded: bool = False) -> list[Pack]:
    """Enough of them to find about the largest: those of the first batches, and the longest example's."""
    longest = max(units_of(segments), key=length_of)
    return [*chain(*sampled_batches(segments, job, padded=padded)), *packs([longest], 0)]


def length_of(unit: Sequence[Segment]) -> int:
    return sum(len(each.tokens) - 1 for each in unit)


def _shared(group: Sequence[Segment]) -> list[int]:
    columns = zip(*(each.tokens[:-1] for each in group), strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def _size(group: Sequence[Segment]) -> int:
    return sum(len(each.tokens) - 1 for each in group) - len(_shared(group)) * (len(group) - 1)


def _pack(group: Sequence[Segment]) -> Pack:
    shared = len(start := _shared(group))
    pack = Pack(start, list(range(shared)), [-1] * shared, [], [], [], [], [])
    for owner, segment in enumerate(group):
        offset, own = len(pack.tokens) - shared, segment.tokens[shared:-1]  # the last token predicts nothing
        pack.tokens.extend(own)
        pack.positions.extend(range(shared, shared + len(own)))
        pack.owners.extend([owner] * len(own))
        pack.rows.extend(label - 1 + (offset if label > shared else 0) for label in segment.labels)
        pack.targets.extend(segment.tokens[label] for label in segment.labels)
        pack.weights.extend(segment.weights or [1] * len(segment.labels))
        pack.pairs.extend([segment.pair] * len(segment.labels))
        pack.anchors.extend(segment.anchors or [math.inf] * len(segment.labels))
    return pack
