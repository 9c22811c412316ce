"""Short forms of `benchmarks/pool.py`."""

import psutil
import pytest

from benchmarks.traffic import kill_at_random, swap_under_traffic
from tests.servers import Server


@pytest.mark.parametrize(
    "memory", [pytest.param("8GiB", marks=pytest.mark.long), "1.5GiB"], ids=["room for both", "room for one"]
)
def test_no_request_fails_through_swaps(memory, home, tiny, other):
    with Server(home, "--memory", memory) as server:
        result = swap_under_traffic(server, [tiny, other], swaps=6, settings={"kv_cache": "1GiB"})
    assert result["failed"] == result["wrong"] == 0
    assert len(result["answers_by_version"]) == 2 and min(result["answers_by_version"]) >= 16
    assert result["most_models_in_memory"] == (2 if memory == "8GiB" else 1)


@pytest.mark.long
def test_random_kills_leave_no_hang_no_orphan_and_no_lost_record(home, tiny, other):
    result = kill_at_random(home, [tiny, other], kills=10)
    assert result["server_kills"] and result["worker_kills"] and result["answered"] and result["records"]
    assert result["hung"] == result["orphans"] == result["lost_records"] == result["wrong"] == 0


def test_sigterm_lets_open_requests_finish(home, tiny):
    with Server(home, f"m={tiny}") as server:
        workers = server.workers()
        options = {"model": "m", "prompt": "a", "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
        stream = server.client.completions.create(**options, stream=True, stream_options={"include_usage": True})
        server.process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 4000
        assert server.process.wait(60) == 0
    assert not any(map(psutil.pid_exists, workers))
