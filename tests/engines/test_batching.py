import asyncio
import random
import threading
from contextlib import nullcontext

import pytest

from roundhouse.core import callers
from roundhouse.engines.batching import Batcher

pytestmark = pytest.mark.anyio


class Work:
    """Holds its first batch until it is let go, so that the others queue in a known order."""

    def __init__(self):
        self.batches, self.started, self.go = [], threading.Event(), threading.Event()

    def __call__(self, items):
        self.started.set()
        self.go.wait()
        self.batches.append(items)
        if "bad" in items:
            raise ValueError("bad")
        return [item.upper() for item in items]

    async def queue(self, batcher, *requests):
        first = asyncio.create_task(batcher.run(["first"]))
        await asyncio.to_thread(self.started.wait)
        tasks = [asyncio.create_task(batcher.run(items, **options)) for items, options in requests]
        await asyncio.sleep(0)
        return first, tasks


async def test_requests_take_turns_and_bulk_gets_what_is_left():
    batcher = Batcher(work := Work(), nullcontext, 4)
    _, tasks = await work.queue(batcher, (["x", "y"], {"bulk": True}), (list("abcdef"), {}), (["q"], {}))
    work.go.set()
    assert await asyncio.gather(*tasks) == [["X", "Y"], list("ABCDEF"), ["Q"]]
    assert work.batches[1:] == [list("aqbc"), list("defx"), ["y"]]


async def test_a_bad_item_fails_its_own_request_and_a_cancelled_one_never_runs():
    batcher = Batcher(work := Work(), nullcontext, 8)
    _, tasks = await work.queue(batcher, (["a"], {}), (["b", "bad"], {}), (["gone"], {}), (["c"], {}))
    tasks[2].cancel()
    await asyncio.wait([tasks[2]])
    work.go.set()
    a, bad, _, c = await asyncio.gather(*tasks, return_exceptions=True)
    assert (a, str(bad), c) == (["A"], "bad", ["C"])
    assert not any("gone" in batch for batch in work.batches)


async def test_any_mix_keeps_order_limits_and_groups():
    rng, work = random.Random(0), Work()
    batcher = Batcher(work, nullcontext, 5, size=len, capacity=20)
    groups = [rng.choice("ab") for _ in range(60)]
    requests = [([g * rng.randint(1, 25) for _ in range(rng.randint(1, 9))], {"group": g}) for g in groups]
    _, tasks = await work.queue(batcher, *requests)
    work.go.set()
    assert await asyncio.gather(*tasks) == [[item.upper() for item in items] for items, _ in requests]
    for batch in work.batches[1:]:
        assert len(batch) <= 5 and len(set("".join(batch))) == 1
        assert len(batch) == 1 or len("".join(batch)) <= 20
    assert max(map(len, work.batches)) > 1


async def test_keys_take_turns_before_their_requests_do():
    work = Work()
    batcher = Batcher(work, nullcontext, 4)
    first = asyncio.create_task(batcher.run(["first"]))
    await asyncio.to_thread(work.started.wait)
    tasks = []
    for owner, items in [*[("loud", ["x"])] * 20, ("quiet", ["q", "q"])]:
        callers.current.set(callers.Caller(owner))
        tasks.append(asyncio.create_task(batcher.run(items)))
    await asyncio.sleep(0)
    work.go.set()
    await asyncio.gather(first, *tasks)
    assert work.batches[1] == ["x", "q", "x", "q"]
