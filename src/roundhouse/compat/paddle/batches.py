"""Requests' arrays joined along their first axis, and a model's answer cut up again.

`NAME.lod` lists where each sample of a ragged `NAME` begins, and where the last ends.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np


def concatenated(feeds: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    if len(feeds) == 1:
        return dict(feeds[0])
    if any(feed.keys() != feeds[0].keys() for feed in feeds):
        raise ValueError("The requests of one batch have different keys.")
    joined: dict[str, Any] = {}
    for name, first in feeds[0].items():
        parts = [feed[name] for feed in feeds]
        if name.endswith(".lod"):
            joined[name] = np.concatenate([[0], *map(np.diff, parts)]).cumsum()
        elif isinstance(first, np.ndarray):
            joined[name] = np.concatenate(parts)
        else:
            joined[name] = [each for part in parts for each in (part if isinstance(part, list) else [part])]
    return joined


def sliced(answer: Mapping[str, Any], feeds: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if len(feeds) == 1:
        return [dict(answer)]
    ends, results = [0, *accumulate(map(_samples, feeds))], [dict[str, Any]() for _ in feeds]
    for name in (name for name in answer if not name.endswith(".lod")):
        value, lod = answer[name], answer.get(f"{name}.lod")
        if (len(value) if lod is None else len(lod) - 1) != ends[-1]:
            raise ValueError(f"{name} does not have a row for each of the batch's {ends[-1]} samples.")
        for result, (start, stop) in zip(results, pairwise(ends), strict=True):
            result[name] = (value[start:stop] if lod is None else value[lod[start] : lod[stop]]).copy()
            if lod is not None:
                result[f"{name}.lod"] = np.asarray(lod[start : stop + 1]) - lod[start]
    return results


def _samples(feed: Mapping[str, Any]) -> int:
    name, value = next((name, value) for name, value in feed.items() if not name.endswith(".lod"))
    if f"{name}.lod" in feed:
        return len(feed[f"{name}.lod"]) - 1
    return len(value) if isinstance(value, np.ndarray | list) else 1
