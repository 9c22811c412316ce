"""The arithmetic of sharing memory and cores. Pure functions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from roundhouse.core.events import Footprint
from roundhouse.core.formats.sizes import show_size
from roundhouse.store.instance import Claims

K = TypeVar("K")

GPU = 1000  # a cluster's GPUs are counted in thousandths


@dataclass(frozen=True)
class Need:
    """What a worker asks of a machine."""

    claims: Claims  # as they would be on the server's own
    labels: Mapping[str, str] = field(default_factory=dict)
    gpus: float = 0
    local: bool = False  # it runs beside the server even if there is a cluster

    def on(self, node: str) -> Claims:
        """Each node has resources of its own, `ram@NODE` and `gpus@NODE`. There, GPUs are not divided by memory."""
        if not node:
            return self.claims
        ram = {f"{key}@{node}": (f"ram@{node}", size) for key, (kind, size) in self.claims.items() if kind == "ram"}
        owner = next((key for key in self.claims if not key.startswith("file ")), "")
        return ram | ({f"{owner} gpus@{node}": (f"gpus@{node}", round(self.gpus * GPU))} if self.gpus else {})

    @property
    def own_memory(self) -> int:
        """Without the mapped files, which other workers may share."""
        return sum(size for key, (kind, size) in self.claims.items() if kind == "ram" and not key.startswith("file "))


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


def by_kind(amounts: Mapping[str, int]) -> Counter[str]:
    """Bytes, added up over the nodes."""
    total = Counter[str]()
    for resource, size in amounts.items():
        if (kind := resource.partition("@")[0]) != "gpus":
            total[kind] += size
    return total


def short_of(limits: Mapping[str, int], need: Claims, *held: Claims) -> str | None:
    """The first resource of `need` that would go over its limit."""
    total = usage(need, *held)
    return next((resource for resource in usage(need) if total[resource] > limits.get(resource, 0)), None)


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


def explain(limits: Mapping[str, int], need: Claims, growth: Mapping[str, int], fixed: Claims) -> str:
    """Why a model cannot fit beside what cannot be evicted."""
    resource = short_of(limits, need) or short_of(limits, need, fixed) or "ram"
    (kind, _, node), asked = resource.partition("@"), usage(need)[resource]
    taken = usage(need, fixed)[resource] - asked
    if kind == "gpus":
        return f"The model needs {asked / GPU:g} GPUs, and pinned models, busy pipelines or other servers hold them."
    where = "RAM" if kind == "ram" else f"memory on {kind}"
    held = f", of which pinned models, busy pipelines and other servers hold {show_size(taken)}" if taken else ""
    return (
        f"The model needs {show_size(asked)} of {where} ({show_size(growth.get(kind, 0))} of it for its KV cache and "
        f"buffers), but the budget{' of the largest node' if node else ''} is {show_size(limits[resource])}{held}. "
        "Raise --memory, lower the model's kv_cache, or choose a smaller model or strategy."
    )


def share_cores(cores: int, bulk: Sequence[bool]) -> list[int]:
    """Threads for each busy worker. One that has only bulk work gets a single thread while others have chats."""
    first = [index for index, flag in enumerate(bulk) if not flag] or list(range(len(bulk)))
    threads, spare = [1] * len(bulk), max(0, cores - len(bulk))
    for rank, index in enumerate(first):
        threads[index] += spare // len(first) + (rank < spare % len(first))
    return threads
