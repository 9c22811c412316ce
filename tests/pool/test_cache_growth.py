"""Caches are charged as they grow, and give way before models do."""

import asyncio
import logging

import psutil
import pytest

from roundhouse.core.errors import NoRoom
from roundhouse.core.events import Usage
from roundhouse.core.requests import Generate
from roundhouse.pool.names.changes import Change
from roundhouse.pool.pool import Pool, PoolOptions
from roundhouse.pool.replicas import budget
from roundhouse.store.database import Database
from roundhouse.store.home import Home
from roundhouse.store.instance import Instance
from tests.checkpoints import make_model, some_tokens

pytestmark = pytest.mark.anyio

MIB = 2**20
TOKEN = 2**15 + 2**9  # bytes in the cache


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128}
    sizes |= {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 8192}
    return [make_model(tmp_path_factory.mktemp("wide"), seed=seed, **sizes) for seed in range(2)]


@pytest.fixture
async def pool(home, sources):
    pool = Pool(Instance.take(Database(Home(home)), "default"), PoolOptions({"ram": 2**32}, 2))
    async with asyncio.timeout(180):
        for name, source in zip("ab", sources, strict=True):
            await pool.change(name, Change(str(source)))
        yield pool
    await pool.close()
    pool.instance.release()


def charged(pool):
    return budget.usage(pool.fleet.placement.claims())["ram"]


def workers(pool):
    return {each.label: one.worker.pid for each in pool.fleet.deployments.values() for one in each.serving}


async def cached(pool, name, *lengths):
    """The tokens that the prefix cache had, of prompts that run at once."""
    request = Generate(prompts=[some_tokens(length, seed) for seed, length in enumerate(lengths)], max_tokens=2)
    async with pool.run(name, request) as (_, events):
        [usage] = [event async for event in events if isinstance(event, Usage)]
    assert charged(pool) <= pool.fleet.limits["ram"]
    return usage.cached_tokens


async def test_a_cache_is_charged_as_it_fills_and_is_dropped_before_a_model_is_evicted(pool, caplog):
    idle, before, crowd = charged(pool), workers(pool), [250] * 12
    process = psutil.Process(before["a"])
    resident = process.memory_info().rss
    await cached(pool, "a", *crowd)
    assert (12 * 240 - 1024) * TOKEN <= charged(pool) - idle < 1.3 * (3072 - 1024) * TOKEN
    assert await cached(pool, "a", *crowd) == 12 * 240 and process.memory_info().rss - resident > 90 * MIB

    await pool.unload("b")
    pool.fleet.limits["ram"] = idle + 24 * MIB
    for name in "baba":
        await cached(pool, name, *crowd[:6])
    assert workers(pool).keys() == {"a", "b"} and workers(pool)["a"] == before["a"]
    assert process.memory_info().rss - resident < 80 * MIB

    before = workers(pool)
    for name in "ba":  # each fits only once the other has dropped its cache
        await cached(pool, name, 1400)
    assert workers(pool) == before and "make room" not in caplog.text


async def test_a_prompt_that_does_not_fit_beside_another_model_evicts_that_and_says_so(pool, caplog):
    await cached(pool, "a", *[250] * 5)  # its own cache, which has grown, cannot make room for it
    pool.fleet.limits["ram"] = charged(pool) + MIB
    await pool.change("b", Change(settings={"pinned": True}))
    with pytest.raises(NoRoom, match="more for its KV cache"):
        await cached(pool, "a", 1550)
    await cached(pool, "a", 100)
    await pool.change("b", Change(settings={"pinned": False}))
    with caplog.at_level(logging.WARNING):
        async with pool.run("b", Generate(prompts=["Hi"], max_tokens=2)):
            waiting = asyncio.create_task(cached(pool, "a", 1550))
            await asyncio.sleep(0.5)
            assert not waiting.done()
        await waiting
    assert workers(pool).keys() == {"a"} and "Unloaded to make room for a" in caplog.text
