"""The pool with real workers. Holding a lease open stands for an answer that takes as long as the test needs."""

import asyncio
import contextlib
import os
import shutil
import signal
from collections import Counter

import psutil
import pytest

from roundhouse.core.errors import Cancelled, InvalidRequest, ModelError, NoRoom, NotFound, Unavailable
from roundhouse.core.events import Delta
from roundhouse.core.messages import Message
from roundhouse.core.requests import Generate, Sampling, Stops
from roundhouse.pool import status
from roundhouse.pool.names.changes import Change
from roundhouse.pool.pool import Pool, PoolOptions
from roundhouse.pool.replicas import budget
from roundhouse.store.database import Database
from roundhouse.store.home import Home
from roundhouse.store.instance import Instance
from tests.checkpoints import edit, make_model
from tests.servers import is_gone

pytestmark = pytest.mark.anyio

GIB = 2**30  # each model's KV cap, which is reserved but never touched; the rest of a tiny model is small beside it


@pytest.fixture
async def pools(home):
    opened = []

    def start(room=8, instance="default", **options):
        memory = {"ram": int((room * 1.15 + 0.3) * GIB)}
        opened.append(Pool(Instance.take(Database(Home(home)), instance), PoolOptions(memory, 2, **options)))
        return opened[-1]

    async with asyncio.timeout(180):
        yield start
    for pool in opened:
        await pool.close()
        pool.instance.release()


@pytest.fixture(scope="module")
def third(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("third"), seed=2)


def put(pool, name, source, *, adapter=None, split=None, **settings):
    return pool.change(name, Change(str(source), adapter and str(adapter), {"kv_cache": GIB} | settings, split))


def request(**options):
    return Generate(prompts=["Once upon a time " * 3], max_tokens=20, stops=Stops(ignore_eos=True), **options)


async def text_of(events):
    return "".join([event.text async for event in events if isinstance(event, Delta)])


async def ask(pool, name, **options):
    async with pool.run(name, request(**options)) as (version, events):
        return version, await text_of(events)


def show(pool, name):
    return status.describe(pool, pool.names[name])


def states(pool):
    return {name: show(pool, name)["state"] for name in pool.names}


async def until(condition):
    async with asyncio.timeout(90):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_a_request_keeps_its_version_through_a_swap_and_a_rollback_undoes_it(pools, tiny, other):
    pool = pools()
    await put(pool, "m", tiny)
    first, [pid] = await ask(pool, "m"), show(pool, "m")["pids"]
    async with pool.run("m", request()) as (version, events):
        await put(pool, "m", other)
        second = await ask(pool, "m")
        assert [each["pids"] for each in status.overview(pool)["draining"]] == [[pid]]
        assert (version, await text_of(events)) == first
    assert first[0] != second[0] and first[1] != second[1]
    await until(lambda: is_gone(pid))
    assert [await ask(pool, f"m@{each[0]}") for each in (first, second, first)] == [first, second, first]
    await pool.rollback("m")
    assert await ask(pool, "m") == first
    assert await ask(pool, f"m@{second[0]}") == second  # it is kept, until a prune says otherwise
    await pool.prune(0)
    with pytest.raises(NotFound, match="has no version"):
        await ask(pool, f"m@{second[0]}")
    with pytest.raises(InvalidRequest, match="no earlier version"):
        await pool.rollback("m")


async def test_a_version_outlives_its_folder(pools, tiny, other, tmp_path):
    pool, folder = pools(), shutil.copytree(tiny, tmp_path / "model")
    await put(pool, "m", folder)
    first = await ask(pool, "m")
    shutil.copytree(other, folder, dirs_exist_ok=True)
    await put(pool, "m", folder)
    assert await ask(pool, "m") != first
    shutil.rmtree(folder)
    await pool.rollback("m")
    assert await ask(pool, "m") == first


async def test_with_room_for_one_the_second_waits_and_neither_fails(pools, tiny, other):
    pool = pools(room=1)
    await put(pool, "b", other)
    await put(pool, "a", tiny)
    assert states(pool) == {"a": "ready", "b": "unloaded"}
    order = []

    async def ask_in_turn(name):
        await ask(pool, name)
        order.append(name)

    async with pool.run("a", request()) as (_, events):
        waiting = [asyncio.create_task(ask_in_turn(name)) for name in "bababa"]
        await asyncio.sleep(0.5)
        assert states(pool) == {"a": "draining", "b": "unloaded"} and not order
        assert await text_of(events)
    while len(order) < 6:
        assert len(psutil.Process().children()) <= 1
        await asyncio.sleep(0.01)
    await asyncio.gather(*waiting)
    assert order == list("bbbaaa")  # b is not starved, and each load serves all who waited for it


async def test_a_model_stops_yielding_when_the_waiter_hangs_up(pools, tiny, other):
    pool = pools(room=1)
    await put(pool, "b", other)
    await put(pool, "a", tiny)
    pids = show(pool, "a")["pids"]
    async with pool.run("a", request()):
        waiter = asyncio.create_task(ask(pool, "b"))
        await until(lambda: states(pool)["a"] == "draining")
        waiter.cancel()
        await ask(pool, "a")
    assert (show(pool, "a")["pids"], pool.names["b"].queue.total, pool.fleet.tickets) == (pids, 0, [])


async def test_bulk_work_does_not_push_out_a_busy_model(pools, tiny, other):
    pool = pools(room=1)
    await put(pool, "b", other)
    await put(pool, "a", tiny)
    async with pool.run("a", request()):
        bulk = asyncio.create_task(ask(pool, "b", bulk=True))
        await asyncio.sleep(0.3)
        await ask(pool, "a")
        assert not bulk.done()
    await bulk


async def test_the_least_recently_used_goes_and_a_pinned_model_stays(pools, tiny, other, third):
    pool = pools(room=2)
    await put(pool, "a", tiny)
    await put(pool, "b", other)
    await ask(pool, "a")
    await put(pool, "c", third)
    assert states(pool) == {"a": "ready", "b": "unloaded", "c": "ready"}
    await pool.change("a", Change(settings={"pinned": True}))
    await ask(pool, "b")
    assert states(pool) == {"a": "ready", "b": "ready", "c": "unloaded"}
    await pool.change("b", Change(settings={"pinned": True}))
    with pytest.raises(NoRoom, match=r"pinned models, busy pipelines and other servers hold 2\.\d\d GiB"):
        await ask(pool, "c")
    await put(pool, "b", third)  # its own swap may displace it
    assert states(pool) == {"a": "ready", "b": "ready", "c": "ready"}


async def test_a_model_that_can_never_fit_is_refused_with_the_numbers(pools, tiny, other):
    pool = pools(room=1)
    await put(pool, "a", tiny)
    async with pool.run("a", request()):  # at once: it does not wait for this
        with pytest.raises(NoRoom, match=r"needs 4\.\d\d GiB of RAM.*budget is 1\.45 GiB"):
            await put(pool, "big", other, kv_cache="4GiB")
    assert states(pool) == {"a": "ready"}


@pytest.mark.parametrize("room", [1, 2])
async def test_a_failed_swap_leaves_the_old_version_serving(room, pools, tiny, tmp_path):
    pool = pools(room)
    await put(pool, "m", tiny)
    before = await ask(pool, "m")
    make_model(tmp_path, head_dim=20)  # which fails only once it has been given memory
    swap = put(pool, "m", tmp_path)
    while not swap.done():
        assert await ask(pool, "m") == before
    with pytest.raises(ModelError, match="multiples of 16"):
        await swap
    assert show(pool, "m")["state"] == "ready" and "multiples of 16" in show(pool, "m")["error"]
    with pytest.raises(ModelError):
        await put(pool, "m", tmp_path)
    assert show(pool, "m")["state"] == "ready" and not status.unready(pool)  # with no request to bring it back


async def test_a_failed_load_can_be_retried_or_deleted(pools, tiny, tmp_path):
    pool, folder = pools(), shutil.copytree(tiny, tmp_path / "model")
    edit(folder / "config.json", hidden_act="gelu")
    for name in ("mended", "deleted"):
        with pytest.raises(ModelError, match="hidden_act"):
            task = put(pool, name, folder)
            pool.names[name].required = True  # as those of a start are; any other new name is dropped
            await task
        assert show(pool, name)["state"] == "failed" and "hidden_act" in show(pool, name)["error"]
    with pytest.raises(ModelError, match="failed to load"):
        await ask(pool, "mended")
    edit(folder / "config.json", hidden_act="silu")
    retry = put(pool, "mended", folder)
    assert await ask(pool, "mended")  # it waits for the first version
    await retry
    await pool.remove("deleted")
    assert states(pool) == {"mended": "ready"} and show(pool, "mended")["error"] is None


async def test_swaps_of_one_name_are_ordered(pools, tiny, other, third):
    pool = pools()
    await asyncio.gather(*(put(pool, "m", source) for source in (tiny, other, third)))
    model = show(pool, "m")
    assert [model["source"], *(each["source"] for each in model["history"])] == [str(third), str(other), str(tiny)]


async def test_a_model_with_a_live_request_is_not_idle(pools, tiny, other):
    pool = pools(idle_timeout=0.3)
    await put(pool, "kept", other, idle_timeout=0)
    await put(pool, "m", tiny)
    async with pool.run("m", request()) as (_, events):
        await asyncio.sleep(1)
        assert await text_of(events) and states(pool)["m"] == "ready"
    await until(lambda: states(pool) == {"kept": "ready", "m": "unloaded"})
    assert await ask(pool, "m")


@pytest.mark.long
async def test_twenty_loads_and_unloads_return_all_memory(pools, tiny):
    pool, process = pools(), psutil.Process()
    await put(pool, "m", tiny)
    await pool.unload("m")
    files, memory = process.num_fds(), process.memory_info().rss
    for _ in range(20):
        await ask(pool, "m")
        [pid] = show(pool, "m")["pids"]
        await pool.unload("m")
        assert states(pool) == {"m": "unloaded"} and not psutil.pid_exists(pid)
    assert (process.children(), pool.fleet.placement.claims()) == ([], {})
    assert process.num_fds() <= files and process.memory_info().rss - memory < 10 * 2**20


async def test_unload_and_remove_wait_for_running_requests(pools, tiny):
    pool = pools()
    await put(pool, "m", tiny)
    for change in (pool.unload, pool.remove):
        async with pool.run("m", request()) as (_, events):
            task = asyncio.ensure_future(change("m"))
            await asyncio.sleep(0.3)
            assert await text_of(events) and not task.done()
        await task
    with pytest.raises(NotFound):
        await ask(pool, "m")


async def test_a_split_sends_its_share_and_can_be_moved_won_or_dropped(pools, tiny, other):
    pool = pools()
    await put(pool, "m", tiny)
    old = await ask(pool, "m")

    async def share():
        answers = Counter([await ask(pool, "m") for _ in range(40)])
        assert len(answers) <= 2
        return 1 - answers[old] / 40

    await put(pool, "m", other, split=0.25)
    assert await share() == pytest.approx(0.25, abs=0.03)
    await pool.split("m", 0.8)
    assert await share() == pytest.approx(0.8, abs=0.03)
    await pool.split("m", 0)
    assert await share() == 0 and show(pool, "m")["history"] == []
    await put(pool, "m", other, split=0.5)
    await pool.split("m", 1)
    assert await share() == 1 and show(pool, "m")["split"] is None


async def test_replicas_share_weights_requests_and_cores(pools, tiny):
    pool = pools()
    await put(pool, "m", tiny, workers=2)
    [deployment] = pool.fleet.deployments.values()
    assert len([key for key in pool.fleet.placement.claims() if key.startswith("file")]) == 1
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(pool.run("m", request()))
        assert deployment.replicas[0].worker._threads == 2
        _, events = await stack.enter_async_context(pool.run("m", request()))
        assert [(each.leases.total(), each.worker._threads) for each in deployment.replicas] == [(1, 1), (1, 1)]
        await pool.change("m", Change(settings={"workers": 1}))
        assert await text_of(events)
    await until(lambda: len(show(pool, "m")["pids"]) == 1)


async def test_settings_apply_from_the_next_request(pools, tiny):
    pool = pools()
    await put(pool, "m", tiny)
    greedy, sampled = await ask(pool, "m"), await ask(pool, "m", sampling=Sampling(temperature=2, seed=5))
    async with pool.run("m", request()) as (version, events):
        await pool.change("m", Change(settings={"sampling": {"temperature": 2, "seed": 5}}))
        assert (version, await text_of(events)) == greedy
    assert await ask(pool, "m") == sampled != greedy == await ask(pool, "m", sampling=Sampling(temperature=0))
    await pool.change("m", Change(settings={"strategy": "cpu fp32", "sampling": {"seed": None}}))
    assert (show(pool, "m")["strategy"], show(pool, "m")["settings"]["sampling"]) == ("cpu fp32", {"temperature": 2})
    await pool.rollback("m")
    assert (show(pool, "m")["strategy"], show(pool, "m")["settings"]["strategy"]) == ("cpu fp32i8", None)


async def test_adapters_are_names_on_one_worker(pools, tiny, other, adapters, tmp_path):
    pool = pools()
    await put(pool, "base", tiny)
    pids = show(pool, "base")["pids"]
    await put(pool, "one", tiny, adapter=adapters[0])
    await put(pool, "two", adapters[1])  # alone, it names its own base
    names = ["base", "one", "two"]
    alone = [await ask(pool, name) for name in names]
    assert len({text for _, text in alone}) == 3  # so no cached page has crossed between them
    assert await asyncio.gather(*(ask(pool, name) for name in names * 3)) == alone * 3
    async with pool.run("one", request()) as (version, events):
        await put(pool, "one", tiny, adapter=adapters[1])
        assert (await ask(pool, "one"), (version, await text_of(events))) == (alone[2], alone[1])
    [replica] = pool.fleet.deployment(pool.names["base"].serving[0].spec).replicas
    assert replica.attached() == [alone[2][0]]

    with pytest.raises(ModelError, match="another base"):
        await put(pool, "one", other, adapter=adapters[0])
    edit(shutil.copytree(adapters[0], tmp_path / "dora") / "adapter_config.json", use_dora=True)
    with pytest.raises(ModelError, match="use_dora"):
        await put(pool, "one", tmp_path / "dora")
    (shutil.copytree(adapters[0], tmp_path / "own") / "chat_template.jinja").write_text("Once upon a time " * 3)
    await put(pool, "one", tmp_path / "own")
    chat = Generate(messages=[Message("user", ["x"])], max_tokens=20, stops=Stops(ignore_eos=True))
    async with pool.run("one", chat) as (_, events):
        assert await text_of(events) == alone[1][1]
    await pool.remove("base")
    assert await ask(pool, "two") == alone[2] and show(pool, "two")["pids"] == pids


@pytest.mark.parametrize("how", ["a cancelled add", "a removal under a request"])
async def test_an_adapters_files_stay_until_a_worker_has_read_them(pools, tiny, adapters, how):
    pool = pools()
    await put(pool, "base", tiny)
    [replica], [pid] = pool.fleet.deployment(pool.names["base"].serving[0].spec).replicas, show(pool, "base")["pids"]
    blobs = set(pool.instance.database.home.blobs.iterdir())
    if how == "a removal under a request":
        await put(pool, "one", tiny, adapter=adapters[0])
        expected = await ask(pool, "one")
        await pool.unload("one")
    os.kill(pid, signal.SIGSTOP)
    try:
        is_add = how == "a cancelled add"
        work = put(pool, "one", tiny, adapter=adapters[0]) if is_add else asyncio.create_task(ask(pool, "one"))
        await until(lambda: replica.adapters)
        [attaching] = replica.adapters.values()
        if is_add:
            pool.names["one"].cancel()
        ending = work if is_add else asyncio.create_task(pool.remove("one"))
        await asyncio.wait([ending], timeout=0.5)  # time enough to delete them too soon
    finally:
        os.kill(pid, signal.SIGCONT)
    assert (await attaching).private["ram"]
    if is_add:
        with pytest.raises(Cancelled):
            await work
    else:
        assert await work == expected and await ending
    assert set(pool.instance.database.home.blobs.iterdir()) == blobs


@pytest.mark.parametrize("begun", [False, True])
async def test_a_cancelled_add_ends_the_process_that_sizes_its_model(pools, tiny, caplog, begun):
    pool, before = pools(), set(psutil.Process().children())
    work = put(pool, "m", tiny)
    await until(lambda: any(each.sizing for each in pool.fleet.deployments.values()))
    if begun:
        await until(lambda: set(psutil.Process().children()) - before)
        [sizing] = set(psutil.Process().children()) - before
        sizing.suspend()  # so that it cannot end by itself
    pool.names["m"].cancel()
    with pytest.raises(Cancelled):
        await work
    assert not set(psutil.Process().children()) - before and not pool.fleet.deployments
    await put(pool, "m", tiny)
    assert (await ask(pool, "m"))[1] and "ERROR" not in {record.levelname for record in caplog.records}


async def test_a_crash_fails_its_requests_and_the_worker_comes_back_later_each_time(pools, tiny, caplog):
    pool = pools()
    await put(pool, "m", tiny)
    expected = await ask(pool, "m")
    for _ in range(3):
        async with pool.run("m", request()) as (_, events):
            os.kill(show(pool, "m")["pids"][0], signal.SIGKILL)
            with pytest.raises(Unavailable, match="killed"):
                await text_of(events)
        await until(lambda: "killed" in status.unready(pool).get("m", ""))
        await until(lambda: not status.unready(pool))  # with no request to ask for it
        assert await ask(pool, "m") == expected
    assert [record.restart_in for record in caplog.records if hasattr(record, "restart_in")] == [0.25, 0.5, 1]


async def test_a_pinned_split_with_room_for_one_fails_no_request(pools, tiny, other):
    pool = pools(room=1)
    await put(pool, "m", tiny, pinned=True)
    await put(pool, "m", other, split=0.5, strategy="cpu fp32")
    assert len({await ask(pool, "m") for _ in range(4)}) == 2
    await pool.split("m", 0)
    assert show(pool, "m")["settings"]["strategy"] is None


async def test_a_crashed_model_whose_room_was_taken_does_not_block_readiness(pools, tiny, other):
    pool = pools(room=1)
    await put(pool, "b", other)
    await put(pool, "a", tiny)
    async with pool.run("a", request()):
        waiter = asyncio.create_task(ask(pool, "b"))
        await until(lambda: states(pool)["a"] == "draining")
        os.kill(show(pool, "a")["pids"][0], signal.SIGKILL)
        await waiter
    await until(lambda: not status.unready(pool))
    assert await ask(pool, "a")


async def test_a_deadline_covers_the_wait_for_memory(pools, tiny, other):
    pool = pools(room=1)
    await put(pool, "b", other)
    await put(pool, "a", tiny)
    async with pool.run("a", request()):
        with pytest.raises(Unavailable, match=r"within 0\.2 seconds"):
            await pool.run("b", Generate(prompts=["a"], stops=Stops(max_time=0.2))).__aenter__()


async def test_servers_of_one_home_share_the_budget(pools, tiny, other):
    first, second = pools(room=1), pools(room=1, instance="second")
    await put(first, "m", tiny)
    assert second.names == {} and budget.usage(second.instance.others_claims()) == budget.usage(
        first.fleet.placement.claims()
    )
    with pytest.raises(NoRoom, match="other servers"):
        await put(second, "m", other)
    await first.unload("m")
    await put(second, "m", other)
