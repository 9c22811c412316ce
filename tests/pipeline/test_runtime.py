"""Graphs under a real server."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.pipeline.files import HEAD_LINES, noted, write
from tests.servers import Server, is_gone, wait_for

WORKERS = ["thread", "process"]


@pytest.fixture(scope="module")
def server(new_home):
    with Server(new_home()) as server:
        yield server


@pytest.fixture
def flow(server, tmp_path):
    """Serves a graph, and gives a function from a request to its result, or to its status and error."""

    def ask(query="", **values):
        status, answer, _ = server.http("POST", f"/pipelines/flow{query}", values)
        return answer if status == 200 else (status, answer["error"].get("op"), answer["error"]["code"])

    def serve(body):
        server.put("flow", write(tmp_path, body))
        return ask

    return serve


def state(server, op):
    return next(each for each in server.ok("GET", "/admin/pipelines/flow")["ops"] if each["name"] == op)


def stream(server, **values):
    text = server.http("POST", "/pipelines/flow", values, {"Accept": "text/event-stream"})[1]
    return [json.loads(each[6:]) for each in text.split("\n\n")[:-2]]


def test_fans_skips_conditions_and_maps(flow):
    ask = flow("""
    import numpy as np

    @op(read)
    def top(request):
        return {"words": request["text"].split(), "array": np.zeros(2), "nested": {"list": [b"a"]}}

    @op(top)
    async def vandal(values):
        values["array"] += 1
        values["nested"]["list"].clear()
        note("vandalised")
        return {"sum": values["array"].sum()}

    @op(top)
    def witness(values):
        until("vandalised")
        return {"array": values["array"], "nested": values["nested"]}

    @op(top, map="words", concurrency=3, worker="process", when=lambda values: values["words"] != ["skip"])
    def sizes(values):
        return {"size": len(values["words"])}

    @op(sizes)
    def total(values):
        return {"total": sum(each["size"] for each in values["results"])}

    class Last(Op):
        def init_op(self):
            self.mark = "ready"
        def preprocess(self, request, *others):
            return others
        def process(self, others):
            return {"others": others}
        def postprocess(self, result, request, *_):
            return result | {"text": request["text"], "mark": self.mark}

    last = Last(read, vandal, witness, sizes, total)
    """)
    both = [{"sum": 2}, {"array": [0, 0], "nested": {"list": ["YQ=="]}}]
    mapped = [{"results": [{"size": 3}, {"size": 1}, {"size": 2}]}, {"total": 6}]
    assert ask(text="abc d ef") == {"others": both + mapped, "text": "abc d ef", "mark": "ready"}
    assert ask(text="skip")["others"] == [*both, None, None]
    assert ask(text="")["others"][2:] == [{"results": []}, {"total": 0}]


def test_random_graphs_compute_what_their_functions_do(server, tmp_path):
    rng, body, expected = random.Random(0), "", {}
    for graph in range(4):
        body += "n0 = read\n"
        inputs = [[]] + [sorted({index - 1, *rng.choices(range(index), k=2)}) for index in range(1, 9)]
        inputs[4] = [0]
        inputs[5] = [3, 4]
        for index in range(1, 9):
            names, size = ", ".join(f"n{each}" for each in inputs[index]), rng.choice([1, 1, 3])
            value = f"{{'n': {index} + sum(each.pop('n') for each in [{names}])}}"
            result = value if size == 1 else f"[{value} for {names}, in zip({names})]"
            body += (
                f"@op({names}, concurrency={rng.randint(1, 3)}, batch_size={size}, queue_size={rng.randint(1, 4)})\n"
            )
            body += f"{rng.choice(['', 'async '])}def n{index}({names}):\n    return {result}\n"
        body += f"Pipeline('g{graph}', n8)\n"
        for start in range(60):
            values = [start]
            for index in range(1, 9):
                values.append(index + sum(values[each] for each in inputs[index]))
            expected[graph, start] = {"n": values[-1]}
    for graph in range(4):
        server.put(f"g{graph}", write(tmp_path, body), options={"pipeline": f"g{graph}"})
    with ThreadPoolExecutor(40) as clients:
        assert list(
            clients.map(lambda key: server.ok("POST", f"/pipelines/g{key[0]}", {"n": key[1]}), expected)
        ) == list(expected.values())


def test_a_failure_names_its_op_and_code_and_skips_what_follows(flow, server, tmp_path):
    ask = flow("""
    @op(read, retry=3)
    def risky(request):
        how = request.pop("how")
        note(how)
        if how == "flaky" and len(open(how).read()) == 3:
            return {}
        if how in ("none", "object"):
            return {"none": None, "object": {"a": [threading.Lock()]}}[how]
        raise {"todo": NotImplementedError, "invalid": InvalidRequest("No."), "exit": SystemExit}.get(how, KeyError)

    @op(risky)
    def last(values):
        note("reached")
        return {}
    """)
    assert ask(how="error") == ask(how="exit") == (500, "risky", "op_error")
    assert ask(how="todo") == (501, "risky", "not_implemented")
    assert ask(how="none") == ask(how="object") == (500, "risky", "type_error")
    assert ask(how="invalid") == (400, "risky", "invalid_request")
    assert "result['a'][0] is a lock" in server.refused("/pipelines/flow", {"how": "object"}, 500)
    assert [noted(tmp_path / name) for name in ("error", "todo", "reached")] == ["...", ".", ""]
    assert ask(how="flaky") == {}
    for path, body, cause in (
        ("flow", "[1]", "JSON object"),
        ("flow?timeout=soon", {}, "timeout must"),
        ("flow?x=1", {}, "x is not"),
    ):
        assert cause in server.refused(f"/pipelines/{path}", body)
    server.refused("/pipelines/absent", {}, 404)


@pytest.mark.parametrize(
    ("worker", "harm"), [("thread", "1 / 0"), ("process", "os._exit(1)"), ("process", "time.sleep(99)")]
)
def test_one_bad_item_in_a_batch_fails_alone(flow, worker, harm):
    ask = flow(f"""
    @op(read, batch_size=4, batch_wait=60, worker="{worker}", timeout={2 if "sleep" in harm else 60})
    def last(batch):
        if any(item["n"] == 0 for item in batch):
            {harm}
        return [ValueError("Nine.") if item["n"] == 9 else {{"n": item["n"], "of": len(batch)}} for item in batch]
    """)
    with ThreadPoolExecutor(4) as clients:
        *good, bad = clients.map(lambda n: ask(n=n), [1, 2, 3, 9])
        assert (good, bad) == ([{"n": n, "of": 4} for n in (1, 2, 3)], (500, "last", "op_error"))
        *good, bad = clients.map(lambda n: ask(n=n), [1, 2, 3, 0])
    assert [each["n"] for each in good] == [1, 2, 3]
    assert bad[1:] == ("last", {"1": "op_error", "o": "worker_died", "t": "timeout"}[harm[0]])


def test_a_timeout_frees_a_process(flow, server):
    ask = flow("""
    @op(read, worker="process", timeout=1)
    def last(request):
        time.sleep(request["seconds"])
        return {"pid": os.getpid()}
    """)
    before = ask(seconds=0)["pid"]
    assert ask(seconds=999) == (504, "last", "timeout")
    idle = ask(seconds=0)["pid"]
    assert idle != before and is_gone(before)
    os.kill(idle, signal.SIGKILL)
    wait_for(lambda: is_gone(idle))
    assert ask(seconds=0)["pid"] != idle
    assert server.metric("op_restarts", model="flow", op="last") == 2


def test_stuck_threads_are_counted_replaced_and_limited(flow, server, tmp_path):
    ask = flow("""
    @op(read, timeout=0.5, concurrency=4)
    def last(request):
        until(request["file"])
        return {}
    """)
    assert ask(file="go") == (504, "last", "timeout")
    assert server.metric("op_stuck_threads", model="flow") == 1
    assert ask(file=".") == {}
    with ThreadPoolExecutor(4) as clients:
        assert set(clients.map(lambda _: ask(file="go")[2], range(19))) == {"timeout"}
    assert ask(file=".") == (503, "last", "stuck")
    (tmp_path / "go").touch()
    wait_for(lambda: state(server, "last")["stuck"] == 0)
    assert ask(file=".") == {}


def test_an_op_that_dies_again_and_again_harms_only_its_own_calls(flow, tmp_path):
    ask = flow("""
    class Frail(Op):
        def init_op(self):
            assert not os.path.exists("broken")
        def process(self, request):
            if request.get("die"):
                os.kill(os.getpid(), signal.SIGKILL)
            return {"alive": True}

    @op(read, Frail(read, worker="process", retry=2, when=lambda request: "frail" in request))
    def last(request, frail):
        return {"frail": frail}
    """)
    assert ask(frail=1, die=1) == (503, "Frail", "worker_died")
    assert ask(frail=1) == {"frail": {"alive": True}}
    (tmp_path / "broken").touch()
    assert [ask(frail=1, die=1), ask(frail=1), ask()] == [(503, "Frail", "worker_died")] * 2 + [{"frail": None}]
    (tmp_path / "broken").unlink()
    wait_for(lambda: ask(frail=1) == {"frail": {"alive": True}})


def test_a_deadline_or_a_hang_up_cancels_the_whole_graph(flow, server, tmp_path):
    ask = flow("""
    @op(read)
    def polite(request):
        note("began")
        while not cancelled():
            time.sleep(0.01)
        note("ended")
        return {}

    @op(read)
    async def waiting(request):
        note("began")
        try:
            await asyncio.sleep(999)
        finally:
            note("ended")

    @op(read, worker="process")
    def busy(request):
        note(f"pid{request['n']}", str(os.getpid()))
        time.sleep(999)

    @op(polite, waiting, busy)
    def last(*_):
        note("reached")
    """)
    connection = server.send("POST", "/pipelines/flow", {"n": 1})
    pid = int(wait_for(lambda: noted(tmp_path / "began") == ".." and noted(tmp_path / "pid1")))
    assert ask("?timeout=0.2", n=2)[::2] == (504, "deadline")  # while still queued
    connection.close()
    wait_for(lambda: noted(tmp_path / "ended") == ".." and is_gone(pid))
    assert ask("?timeout=1", n=3)[::2] == (504, "deadline")
    wait_for(lambda: noted(tmp_path / "ended") == "....")
    assert not noted(tmp_path / "reached") and not noted(tmp_path / "pid2")


def test_a_slow_op_holds_back_those_before_it_and_bulk_work_gives_way(flow, server, tmp_path):
    ask = flow("""
    @op(read, queue_size=30)
    def fast(request):
        note("fast", request["kind"])
        return request

    @op(fast, queue_size=3)
    def last(request):
        until("go")
        return request
    """)
    with ThreadPoolExecutor(21) as clients:
        answers = [clients.submit(ask, "?priority=bulk", kind="b") for _ in range(20)]
        wait_for(
            lambda: (
                state(server, "fast")["waiting"] + len(noted(tmp_path / "fast")) == 20
                and state(server, "last")["waiting"] >= 3
            )
        )
        done = len(noted(tmp_path / "fast"))
        assert done <= 5
        answers.append(clients.submit(ask, kind="!"))
        wait_for(lambda: state(server, "fast")["waiting"] + len(noted(tmp_path / "fast")) == 21)
        (tmp_path / "go").touch()
        assert [each.result()["kind"] for each in answers] == ["b"] * 20 + ["!"]
    assert noted(tmp_path / "fast").index("!") <= 5


@pytest.mark.parametrize("worker", WORKERS)
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_streams(flow, server, tmp_path, worker, kind):
    ask = flow(f"""
    @op(read, worker="{worker}")
    {kind} early(request):
        yield "a"
        yield {{"text": "b", "n": 1}}

    @op(read, early, worker="{worker}", retry=3)
    {kind} last(request, early):
        note("attempts")
        assert len(open("attempts").read()) > 1
        try:
            for index in range(request["count"]):
                yield {{"text": early["text"], "n": early["n"][0] + index}}
            assert not request.get("fail")
        finally:
            note(f"closed{{request['count']}}")
    """)
    assert ask(count=2) == {"text": "abab", "n": [1, 2]}
    piece, error = stream(server, count=1, fail=True)
    assert (piece, error["error"]["op"], noted(tmp_path / "attempts")) == ({"text": "ab", "n": 1}, "last", "...")
    connection = server.send("POST", "/pipelines/flow", {"count": 10**9}, {"Accept": "text/event-stream"})
    with connection.getresponse() as response:
        response.readline()
    connection.close()
    wait_for((tmp_path / f"closed{10**9}").exists)
    assert ask(count=1) == {"text": "ab", "n": [1]}


@pytest.mark.skipif(not Path("/proc").exists(), reason="it reads /proc")
def test_large_arrays_go_through_memory_that_has_no_name(flow, server):
    ask = flow("""
    import numpy as np

    def sample():
        values = np.arange(600_000, dtype=">f4").reshape(600, 1000)
        return {"big": values.T, "more": [values[::2], np.array(3), np.zeros((0, 2)), np.array(["é"])], "n": 10**30}

    @op(read, worker="process")
    def made(request):
        return sample()

    @op(made, worker="process")
    def last(values):
        np.testing.assert_equal(values, sample())
        values["big"] += 1
        return {"pid": os.getpid()}
    """)
    named, pid = set(os.listdir("/dev/shm")), ask()["pid"]
    [memory] = [each for each in Path(f"/proc/{pid}/fd").iterdir() if "memfd:roundhouse" in os.readlink(each)]
    assert memory.stat().st_size == 3_600_000 and memory.stat().st_nlink == 0
    [worker] = server.model("flow")["pids"]
    family = [each.pid for each in psutil.Process(worker).children()]
    os.kill(worker, signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, family)))
    assert len(family) == 2 and not {
        name for name in set(os.listdir("/dev/shm")) - named if not name.startswith(("sem.", "torch"))
    }
    wait_for(lambda: isinstance(ask(), dict))


def test_swaps_under_traffic_keep_each_versions_own_code(server, tmp_path):
    body = """
    from helpers.words import WORD

    @op(read, concurrency=2, worker="process")
    def last(request):
        return {"word": WORD, "data": (pathlib.Path(__file__).parent / "data.txt").read_text()}
    """
    (tmp_path / "helpers").mkdir()
    (tmp_path / "data.txt").write_text("beside")
    words, running = {}, True

    def swap(word):
        (tmp_path / "helpers" / "words.py").write_text(f"WORD = {word!r}")
        words[server.put("flow", write(tmp_path, body))["version"]] = word

    def client():
        seen = set()
        while running:
            status, answer, headers = server.http("POST", "/pipelines/flow", {})
            seen.add((status, headers["X-Roundhouse-Version"], *answer.values()))
        return seen

    swap("one")
    with ThreadPoolExecutor(2) as clients:
        results = [clients.submit(client) for _ in range(2)]
        try:
            swap("two")
            (tmp_path / "helpers" / "words.py").write_text("WORD = (")
            assert "helpers/words.py, line 1: SyntaxError" in server.refused(
                "/admin/models/flow", {"source": str(tmp_path / "flow.py")}, method="PUT"
            )
            server.ok("POST", "/admin/rollback", {"name": "flow"})
        finally:
            running = False
    assert set.union(*(each.result() for each in results)) == {
        (200, version, word, "beside") for version, word in words.items()
    }
    assert server.ok("POST", "/pipelines/flow", {})["word"] == "one"


@pytest.mark.parametrize("worker", WORKERS)
def test_a_failing_init_refuses_the_swap_and_says_where(server, tmp_path, worker):
    body = f"class Last(Op):\n    def init_op(self):\n        open('weights.bin')\nlast = Last(read, worker={worker!r})"
    message = server.refused("/admin/models/broken", {"source": str(write(tmp_path, body))}, method="PUT")
    assert f"flow.py, line {HEAD_LINES + 3}: FileNotFoundError" in message


def test_a_file_can_be_the_body(flow, server):
    flow("last = op(read)(lambda request: {'size': len(request['data']), 'name': request['name']})")
    answer = server.http("POST", "/pipelines/flow?name=a.wav", b"\0" * 9, {"Content-Type": "audio/wav"})[1]
    assert answer == {"size": 9, "name": "a.wav"}
