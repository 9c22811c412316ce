import random

from roundhouse.core.events import Footprint
from roundhouse.pool.replicas import budget


def test_a_mapped_file_counts_once_and_each_worker_by_itself():
    footprint = Footprint({"ram": 10, "cuda:0": 7}, {"ram": 5}, {"weights": 100})
    assert budget.usage(budget.claims_of(footprint, "a"), budget.claims_of(footprint, "b")) == {
        "ram": 130,
        "cuda:0": 14,
    }


def test_eviction_goes_in_order_and_only_where_it_helps():
    limits = {"ram": 100, "cuda:0": 100}
    loaded = [
        (name, {name: claim}) for name, claim in {"gpu": ("cuda:0", 90), "old": ("ram", 40), "new": ("ram", 40)}.items()
    ]
    assert budget.victims(limits, {"x": ("ram", 20)}, {}, loaded) == []
    assert budget.victims(limits, {"x": ("ram", 50)}, {}, loaded) == ["old"]
    assert budget.victims(limits, {"x": ("cuda:0", 50)}, {}, loaded) == ["gpu"]
    assert budget.victims(limits, {"x": ("ram", 50)}, {"pinned": ("ram", 51)}, loaded) is None


def test_the_victims_are_enough_and_none_is_needless():
    rng, limits = random.Random(0), {"ram": 100}
    for _ in range(500):
        need, *loaded = [
            budget.claims_of(Footprint({"ram": rng.randint(1, 40)}, shared={rng.choice("abc"): 20}), str(owner))
            for owner in range(6)
        ]
        evicted = budget.victims(limits, need, {}, list(enumerate(loaded)))
        kept = [claims for index, claims in enumerate(loaded) if index not in evicted]
        assert not budget.short_of(limits, need, *kept)
        assert all(budget.short_of(limits, need, *kept, loaded[index]) for index in evicted)


def test_cores_are_shared_out():
    assert [budget.share_cores(8, [False] * workers) for workers in (0, 1, 3)] == [[], [8], [3, 3, 2]]
    assert budget.share_cores(2, [False] * 3) == [1, 1, 1]
    assert [budget.share_cores(8, bulk) for bulk in ([True, False], [True, True])] == [[1, 7], [4, 4]]
