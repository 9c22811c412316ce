"""What a worker must do, however it is started."""

import os
import signal
from pathlib import Path

import pytest

from roundhouse.core.errors import InvalidRequest, ModelError, RoundhouseError, Unavailable
from roundhouse.core.events import Delta, Progress
from roundhouse.core.requests import Generate
from roundhouse.core.spec import ModelSpec
from roundhouse.store.home import Home
from roundhouse.workers.link import WINDOW
from roundhouse.workers.nodes import Here
from roundhouse.workers.process import Worker
from tests.servers import is_gone

pytestmark = pytest.mark.anyio


async def other_model(name, request, scope):
    yield Delta(0, f"{name} got {request.prompts[0]} and {request.prompts[1]}")


def install_scripted(folder):
    """The PYTHONPATH with which a worker finds that engine."""
    (info := folder / "scripted-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: scripted\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[roundhouse.engines]\nscripted = scripted:Scripted\n")
    return os.pathsep.join([str(folder), str(Path(__file__).parent)])


@pytest.fixture
def reservation(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", install_scripted(tmp_path))
    return Here(Home(tmp_path))


@pytest.fixture
async def worker(tmp_path, reservation, request):
    patience = getattr(request, "param", 60)
    worker = await Worker.plan(
        ModelSpec("scripted", {}), Home(tmp_path), {}, other_model, patience, reservation=reservation
    )
    reports = []
    await worker.load(reports.append)
    assert reports == [Progress("Warming", 1, 1)]
    yield worker
    await worker.stop()
    assert is_gone(worker.pid)


async def ask(worker, *prompts):
    return "".join([event.text async for event in worker.run(Generate(prompts=prompts))])


async def test_a_slow_reader_holds_up_only_its_own_call_and_closing_cancels(worker):
    endless = worker.run(Generate(prompts=["count"]))
    assert (await anext(endless)).text == "0"
    worker.grant(7)
    assert await ask(worker, "report") == f"{WINDOW} 0 7"
    assert [int((await anext(endless)).text) for _ in range(500)] == list(range(1, 501))
    await endless.aclose()
    assert (await ask(worker, "report")).split()[1] == "1"


async def test_a_worker_can_call_back(worker):
    assert await ask(worker, "forward", [1, 2]) == "other got forward and [1, 2]"


async def test_errors_keep_their_kind_and_unexpected_ones_their_secrets(worker):
    with pytest.raises(InvalidRequest) as refusal:
        await ask(worker, "refuse")
    assert (refusal.value.message, refusal.value.field) == ("No.", "prompt")
    with pytest.raises(RoundhouseError, match=r"KeyError.* id \w{8}") as failure:
        await ask(worker, "break")
    assert "secret" not in failure.value.message


async def test_a_worker_whose_gpu_refuses_all_work_ends(worker):
    with pytest.raises(Unavailable, match="status 1"):
        await ask(worker, "break the GPU")


async def test_a_death_ends_open_and_later_calls(worker):
    endless = worker.run(Generate(prompts=["count"]))
    await anext(endless)
    for doomed in ("exit", "report"):
        with pytest.raises(Unavailable, match="status 3"):
            await ask(worker, doomed)
    with pytest.raises(Unavailable):
        [event async for event in endless]


@pytest.mark.parametrize("worker", [3], indirect=True)
@pytest.mark.parametrize("how", ["a step never ends", "the process is frozen"])
async def test_a_hung_worker_is_ended(worker, how):
    if how == "the process is frozen":
        os.kill(worker.pid, signal.SIGSTOP)
    with pytest.raises(Unavailable, match="hung"):
        await ask(worker, "stick")


async def test_an_unknown_engine_is_named(tmp_path, reservation):
    with pytest.raises(ModelError, match=r"'absent'.*text"):
        await Worker.plan(ModelSpec("absent", {}), Home(tmp_path), {}, reservation=reservation)
