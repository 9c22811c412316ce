import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from roundhouse import iterate


@pytest.fixture(autouse=True)
def no_leaked_thread():
    yield
    assert [thread for thread in threading.enumerate() if thread.name == "iterate"] == []


def count(limit, log, *, step=1, callback):
    try:
        for number in range(0, limit, step):
            log.append(callback(number))
    finally:
        log.append("ended")
    return "done"


def test_it_starts_late_runs_in_lockstep_and_returns():
    log = []
    numbers = iterate(count, 4, log, step=2)
    assert not any(thread.name == "iterate" for thread in threading.enumerate())
    with pytest.raises(TypeError):
        numbers.send("too early")
    assert (next(numbers), log) == (0, [])
    assert (numbers.send("a"), log) == (2, ["a"])
    with pytest.raises(StopIteration) as end:
        next(numbers)
    assert (end.value.value, log) == ("done", ["a", None, "ended"])


def test_errors_travel_both_ways():
    def stubborn(callback):
        try:
            callback(1)
        except KeyError:
            callback("caught")
        raise OSError("from the function")

    numbers = iterate(stubborn)
    assert (next(numbers), numbers.throw(KeyError())) == (1, "caught")
    with pytest.raises(OSError, match="from the function"):
        next(numbers)
    numbers = iterate(stubborn)
    next(numbers)
    with pytest.raises(IndexError):
        numbers.throw(IndexError())


@pytest.mark.parametrize("how", ["closed", "dropped", "collected"])
def test_abandoning_it_ends_the_function(how):
    log = []
    holder = [iterate(count, 10**9, log)]
    next(holder[0])
    if how == "closed":
        holder[0].close()
    elif how == "collected":
        holder.append(holder)
    del holder
    if how == "collected":
        gc.collect()
    assert log == ["ended"]


def test_ignoring_the_close_is_an_error():
    def deaf(callback):
        try:
            callback(1)
        except GeneratorExit:
            callback(2)

    numbers = iterate(deaf)
    next(numbers)
    with pytest.raises(RuntimeError, match="ignored GeneratorExit"):
        numbers.close()


def test_the_callback_may_come_from_several_threads():
    def parallel(callback):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(callback, range(50)))

    assert sorted(iterate(parallel)) == list(range(50))
    numbers = iterate(parallel)
    next(numbers)
    numbers.close()
