"""One polite client, against callers that each once held up the rest. All is on loopback, and bounded in time.

python -m benchmarks.neighbours [PART ...]

`alone` has two callers by themselves, `together` all at once, `training` a job beside a crowd, and `usage` the cost of
counting.
"""

import argparse
import asyncio
import http.client
import io
import json
import random
import resource
import socket
import sqlite3
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import count, cycle, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import load
from roundhouse.core.system import machine
from tests.checkpoints import REAL, SMALL
from tests.samples import MINI, sentences
from tests.servers import Server, command, wait_for

Json = dict[str, Any]
_HELLO = [{"role": "user", "content": "Hello"}]


def chain_of_references(length: int) -> Json:
    links = {f"d{n}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def _linked(length: int, link: Callable[[Json], Json]) -> Json:
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return _schema({"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "integer"}}})


def _schema(schema: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


HARD_SHAPES: dict[str, Callable[[], Json]] = {
    "bare references": lambda: _linked(9000, lambda link: link),
    "alternatives": lambda: _linked(3000, lambda link: {"anyOf": [link, {"type": "null"}]}),
    "intersections that unfold": lambda: _linked(40, lambda link: {"allOf": [{"anyOf": [link, link]}] * 2}),
    "a loop": lambda: _schema({"allOf": [{"$ref": "#"}]}),
    "optional properties": lambda: _schema({"type": "object", "properties": {f"p{n}": {} for n in range(9000)}}),
    "items that unfold": lambda: _schema({"type": "array", "minItems": 10**9}),
    "nested groups": lambda: {"guided_regex": "(" * 100_000 + "a" + ")" * 100_000},
    "a long pattern": lambda: {"guided_regex": "a?b*" * 100_000},
    "repeats": lambda: {"guided_regex": "((a{1000}){1000}){1000}"},
    "long choices": lambda: {"guided_choice": ["a" * 400_000, "a" * 400_000 + "b"]},
}


class Callers:
    """Each public method is one round of a caller, which is repeated until the run ends."""

    def __init__(self, server: Server, key: str) -> None:
        self._server, self._headers = server, {"Authorization": f"Bearer {key}"}
        self.over, self.statuses, self._open = threading.Event(), Counter[int](), set[socket.socket]()
        self._fields = json.dumps({"model": "m", "messages": _HELLO, **{f"k{n}": 0 for n in range(900_000)}}).encode()
        self._huge = json.dumps({"model": "m", "prompt": "so many words " * 1_000_000}).encode()

    def _post(self, body: Json | bytes, path: str = "/v1/completions") -> None:
        with closing(self._server.send("POST", path, body, self._headers)) as connection:
            self._open.add(connection.sock)
            connection.sock.settimeout(None)
            if not self.over.is_set():
                (response := connection.getresponse()).read()
                self.statuses[response.status] += 1

    def long_prompt(self) -> None:
        self._post({"model": "m", "prompt": random.choices(range(100, 40_000), k=8000), "max_tokens": 16})

    def many_choices(self) -> None:
        self._post({"model": "m", "prompt": str(random.random()), "n": 128, "max_tokens": 64, "ignore_eos": True})

    def deep_schema(self) -> None:
        self._post({"model": "m", "messages": _HELLO, **_schema(chain_of_references(3000))}, "/v1/chat/completions")
        self.over.wait(1)

    def unknown_fields(self) -> None:
        self._post(self._fields, "/v1/chat/completions")
        self.over.wait(2)

    def huge_prompt(self) -> None:
        self._post(self._huge)
        self.over.wait(5)

    def silent_connections(self) -> None:
        with ExitStack() as stack:
            for _ in range(1100):
                stack.enter_context(socket.create_connection(("127.0.0.1", self._server.port)))
            self.over.wait()

    def endless_header(self) -> None:
        with socket.create_connection(("127.0.0.1", self._server.port)) as connection, suppress(ConnectionError):
            connection.sendall(b"GET /health HTTP/1.1\r\nX: ")
            while not self.over.is_set():
                connection.sendall(b"a" * 4096)
        self.over.wait(0.1)

    def unread_stream(self) -> None:
        body = {"model": "m", "prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True, "logprobs": 20}
        with closing(self._server.send("POST", "/v1/completions", body, self._headers)):
            self.over.wait()

    def database_lock(self) -> None:
        with closing(sqlite3.connect(self._server.home / "roundhouse.db", 60, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            self.over.wait(10)
        self.over.wait(5)

    def parquet_preview(self) -> None:
        import pyarrow.parquet

        values = pyarrow.DictionaryArray.from_arrays([0] * 2000, ["a" * 2**20])
        pyarrow.parquet.write_table(
            pyarrow.table({"text": values}), file := io.BytesIO(), store_schema=False, compression="zstd"
        )
        upload = self._server.client.files.create(file=("a.parquet", file.getvalue()), purpose="fine-tune").id
        self.statuses[self._server.http("POST", "/admin/datasets/preview", {"file": upload})[0]] += 1
        self.over.wait(20)

    @contextmanager
    def running(self, names: Sequence[str]) -> Iterator[None]:
        def repeat(name: str) -> None:
            while not self.over.is_set():
                with suppress(OSError, http.client.HTTPException):
                    getattr(self, name)()

        threads = [threading.Thread(target=repeat, args=[name]) for name in names for _ in range(_COPIES.get(name, 1))]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.over.set()
            for connection in list(self._open):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            for thread in threads:
                thread.join()


_COPIES = {"many_choices": 2, "huge_prompt": 24}
_CALLERS = [name for name in vars(Callers) if not name.startswith(("_", "running"))]


def _first_token(server: Server, key: str, number: int) -> float | None:
    """None if the request failed."""
    chat = [{"role": "user", "content": f"Name {number} rivers."}]
    body = {"model": "m", "messages": chat, "max_tokens": 2, "stream": True, "ignore_eos": True}
    began, first, lines = time.perf_counter(), None, []
    with (
        suppress(OSError),
        closing(server.send("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {key}"})) as link,
    ):
        for line in link.getresponse():
            lines.append(line.strip())
            if (
                not first
                and line.startswith(b"data: {")
                and json.loads(line[6:]).get("choices", [{}])[0].get("delta", {}).get("content")
            ):
                first = time.perf_counter() - began
    return first if b"data: [DONE]" in lines and not any(b'"error"' in line for line in lines) else None


def _contend(server: Server, keys: Sequence[str], names: Sequence[str], seconds: float, label: str) -> None:
    callers, firsts, peak = Callers(server, keys[0]), list[float | None](), 0
    with callers.running(names):
        time.sleep(2)
        end, root = time.monotonic() + seconds, psutil.Process(server.process.pid)
        for number in count():
            firsts.append(_first_token(server, keys[1], number))
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in (root, *root.children(recursive=True))))
            if time.monotonic() > end:
                break
            time.sleep(random.uniform(0, 0.2))
    wait_for(lambda: not server.model("m")["requests"])
    times = [each for each in firsts if each is not None]
    middle, high = np.percentile(times, [50, 99])
    print(
        f"{label}: {len(firsts) - len(times)} of {len(firsts)} failed; first token {middle:.2f} s, 99th percentile "
        f"{high:.2f} s; {peak / 2**20:.0f} MiB; the callers got {dict(callers.statuses)}",
        flush=True,
    )


@contextmanager
def _serving(home: Path) -> Iterator[tuple[Server, list[str]]]:
    keys = [command(home, "keys", "create", f"{name}{time.time_ns()}").stdout.strip() for name in ("loud", "polite")]
    usual = "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (1024, 4096))"
    with Server(home, f"m={REAL}", key="admin", env={"ROUNDHOUSE_ADMIN_KEY": "admin"}, setup=usual) as server:
        worker = server.model("m")["pids"]
        yield server, keys
        assert server.model("m")["pids"] == worker, "the worker was restarted"


def alone(home: Path) -> None:
    with _serving(home) as (server, keys):
        _contend(server, keys, [], 10, "Nobody else")
        for name in ("long_prompt", "many_choices"):
            _contend(server, [keys[0]] * 2, [name], 30, f"{name}, with the same key")


def together(home: Path) -> None:
    with _serving(home) as (server, keys):
        _contend(server, keys, _CALLERS, 150, "All callers")


def training(home: Path) -> None:
    """A job's steps and processor time, alone and then beside 16 clients who never pause."""
    rows = zip(2 * sentences(1024), cycle("ABC"))
    (data := home / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": a, "completion": b}) + "\n" for a, b in rows)
    )
    with Server(home, f"m={REAL}", f"base={SMALL}") as server:
        crowd = replace(load.WORKLOADS["crowd"], requests=128)
        usual = load.rate(server.port, ["m"], crowd, 0)
        job = server.ok("POST", "/admin/jobs", {"base": "base", "data": str(data), "name": "tuned"})["id"]

        def state() -> tuple[float, float, Json]:
            tree = [each for each in psutil.Process(server.process.pid).children(recursive=True) if each.nice() > 0]
            return (
                time.monotonic(),
                sum(sum(each.cpu_times()[:2]) for each in tree),
                server.ok("GET", f"/admin/jobs/{job}")["progress"],
            )

        wait_for(lambda: server.ok("GET", f"/admin/jobs/{job}")["progress"], 300)
        states = [state()]
        time.sleep(20)
        states.append(state())
        rate = load.rate(server.port, ["m"], crowd, 1)
        states.append(state())
    for label, (before, after) in zip(("Alone", "Beside the crowd"), pairwise(states), strict=True):
        seconds, steps = after[0] - before[0], after[2]["step"] - before[2]["step"]
        share = (after[1] - before[1]) / seconds / machine.cores()
        print(
            f"{label}: {60 * steps / seconds:.1f} steps a minute, {share:.0%} of the cores; "
            f"giving way: {after[2]['giving_way']}"
        )
    print(f"The crowd had {rate / usual:.2f} of its usual rate")


# Each reading of the usage gives the processor time that counting has taken, and switches it off or on again.
_SWITCHED = """
import time
from roundhouse.pool.telemetry import usage
state = {"on": True, "seconds": 0.0}
def switched(work):
    def timed(*arguments, **more):
        began = time.thread_time()
        if state["on"]:
            work(*arguments, **more)
        state["seconds"] += time.thread_time() - began
    return timed
for name in ("count", "check", "_read_today"):
    setattr(usage.Accounts, name, switched(getattr(usage.Accounts, name)))
usage.usage.add = switched(usage.usage.add)
async def rows(*_):
    state["on"] = not state["on"]
    return [dict(state)]
usage.Accounts.rows = rows
"""


def usage(home: Path) -> None:
    """One server, with counting and without by turns. That is noisy, so the time of counting is added up too."""
    from benchmarks.embeddings import embed_all

    with Server(home, f"m={REAL}", f"e={MINI}", setup=_SWITCHED) as server:
        texts, seeds, spent = sentences(1024), count(), 0.0
        works = {
            "crowd": lambda: load.rate(server.port, ["m"], load.WORKLOADS["crowd"], next(seeds)),
            "embeddings": lambda: asyncio.run(embed_all(server.port, "e", texts, 1))[0],
        }
        for name, work in works.items():
            ratios, seconds, before = [], 0.0, spent
            for _ in range(7):
                began = time.perf_counter()
                counted = work()
                seconds += time.perf_counter() - began
                server.ok("GET", "/admin/usage")
                ratios.append(counted / work())
                spent = server.ok("GET", "/admin/usage")["usage"][0]["seconds"]
            print(f"{name}: {load.spread(ratios)} of the rate without; {(spent - before) / seconds:.2%} of a core")


def main() -> None:
    parts = {each.__name__: each for each in (alone, together, training, usage)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=list(parts))
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as home:
            parts[name](Path(home))


if __name__ == "__main__":
    main()
