"""The arithmetic of sharing memory and cores. Pure functions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from roundhouse.core.events import Footprint
from roundhouse.core.sizes import show_size
from roundhouse.store.instance import Claims

K = TypeVar("K")


def claims_of(footprint: Footprint, owner: str) -> Claims:
    own = Counter(footprint.private) + Counter(footprint.growth)
    mapped = {f"file {key}": ("ram", size) for key, size in footprint.shared.items()}
    return mapped | {f"{owner} {resource}": (resource, size) for resource, size in own.items()}


def merge(claims: Iterable[Claims]) -> Claims:
    return {key: claim for each in claims for key, claim in each.items()}


def usage(*claims: Claims) -> Counter[str]:
    total = Counter[str]()
    for resource, size in merge(claims).values():
        total[resource] += size
    return total


def short_of(limits: Mapping[str, int], need: Claims, *held: Claims) -> str | None:
    """The first resource of `need` that would go over its limit."""
    total = usage(need, *held)
    return next((resource for resource in usage(need) if total[resource] > limits[resource]), None)


def victims(
    limits: Mapping[str, int], need: Claims, fixed: Claims, loaded: Sequence[tuple[K, Claims]]
) -> list[K] | None:
    """Who must go so that `need` fits, sparing the later in `loaded` first. None if not even all would do."""
    if short_of(limits, need, fixed):
        return None
    spared, evicted = [fixed], []
    for key, claims in reversed(loaded):
        if short_of(limits, need, claims, *spared):
            evicted.append(key)
        else:
            spared.append(claims)
    return evicted[::-1]


def explain(limits: Mapping[str, int], footprint: Footprint, fixed: Claims) -> str:
    """Why a model cannot fit beside what cannot be evicted."""
    need = claims_of(footprint, "new")
    resource = short_of(limits, need) or short_of(limits, need, fixed) or "ram"
    where = "RAM" if resource == "ram" else f"memory on {resource}"
    taken = usage(need, fixed)[resource] - usage(need)[resource]
    held = f", of which pinned models, busy pipelines and other servers hold {show_size(taken)}" if taken else ""
    growth = show_size(footprint.growth.get(resource, 0))
    return (
        f"The model needs {show_size(usage(need)[resource])} of {where} ({growth} "
        f"of it for its KV cache and buffers), but the budget is {show_size(limits[resource])}{held}. "
        "Raise --memory, lower the model's kv_cache, or choose a smaller model or strategy."
    )


def share_cores(cores: int, bulk: Sequence[bool]) -> list[int]:
    """Threads for each busy worker. One that has only bulk work gets a single thread while others have chats."""
    first = [index for index, flag in enumerate(bulk) if not flag] or list(range(len(bulk)))
    threads, spare = [1] * len(bulk), max(0, cores - len(bulk))
    for rank, index in enumerate(first):
        threads[index] += spare // len(first) + (rank < spare % len(first))
    return threads
