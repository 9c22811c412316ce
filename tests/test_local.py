import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import roundhouse
from tests.checkpoints import SMALL
from tests.servers import is_gone, wait_for


def finish(stream):
    pieces = []
    while True:
        try:
            pieces.append(next(stream))
        except StopIteration as end:
            assert "".join(pieces) == end.value.text
            return end.value


def test_a_real_model_chats_and_continues(home):
    tasks = set()
    with roundhouse.load(SMALL, progress=lambda task, *_: tasks.add(task)) as model:
        answer = finish(model.chat("What is the capital of France?", max_tokens=7))
        assert (answer.text, answer.finish_reason) == ("The capital of France is Paris.", "length")
        counted = finish(model.generate("1, 2, 3, 4, 5, 6,", stop=", 9", max_tokens=30))
        assert (counted.text, counted.finish_reason, model.context) == (" 7, 8", "stop", 8192)
    assert "Packing weights" in tasks
    with pytest.raises(roundhouse.RoundhouseError, match="unloaded"):
        next(model.chat("Hello"))


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_abandoning_a_stream_cancels_its_work(how, home, tiny):
    with roundhouse.load(tiny) as model:
        stream = model.generate("a", ignore_eos=True, max_tokens=32_000)
        next(stream)
        if how == "closed":
            stream.close()
        del stream
        wait_for(lambda: not model._worker._link._calling)
        finish(model.generate("b", max_tokens=3))  # the worker has seen the cancellation by now
        worker = psutil.Process(model._worker.pid)
        assert worker.cpu_percent(0.5) < 20


def test_threads_share_a_model_and_an_adapter_changes_it(home, tiny, adapters):
    def ask(model, seed):
        return finish(model.generate([5, 6], seed=seed, temperature=1, max_tokens=30, ignore_eos=True)).text

    with roundhouse.load(tiny) as model, roundhouse.load(adapters[0]) as tuned, ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda seed: ask(model, seed), range(8)))
        assert together == [ask(model, seed) for seed in range(8)]
        assert len({*together, ask(tuned, 0)}) == 9


def test_bad_input_is_named(home, tiny, tmp_path):
    with pytest.raises(roundhouse.ModelError, match=r"no config\.json"):
        roundhouse.load(tmp_path)
    with roundhouse.load(tiny) as model:
        with pytest.raises(TypeError, match="temprature"):
            model.chat("Hi", temprature=1)
        with pytest.raises(roundhouse.InvalidRequest, match="temperature"):
            model.chat("Hi", temperature=float("nan"))
        with pytest.raises(roundhouse.InvalidRequest, match="token id 999"):
            next(model.generate([999]))


def test_a_dropped_model_ends_its_worker_and_a_dead_worker_ends_its_streams(home, tiny):
    pid = roundhouse.load(tiny)._worker.pid
    wait_for(lambda: is_gone(pid))
    model = roundhouse.load(tiny)
    stream = model.generate("a", ignore_eos=True)
    next(stream)
    os.kill(model._worker.pid, signal.SIGKILL)
    with pytest.raises(roundhouse.RoundhouseError, match="killed"):
        list(stream)


def test_a_script_may_end_in_mid_stream(home, tiny):
    script = f"""
import roundhouse
model = roundhouse.load({str(tiny)!r})
stream, numbers = model.generate("a", ignore_eos=True), roundhouse.iterate(lambda callback: callback(1))
next(stream), next(numbers), print(model._worker.pid)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    wait_for(lambda: is_gone(int(result.stdout)))
