"""One caller against the rest."""

import json
import socket
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest

from benchmarks.neighbours import HARD_SHAPES, chain_of_references
from tests.servers import Server, wait_for

SETUP = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
limits.HEADER_SECONDS = limits.STALLED_CLIENT_SECONDS = limits.DATABASE_SECONDS = 2
limits.IDLE_SECONDS, limits.OPEN_BODY_BYTES = 4, 2**20
"""
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
ENDLESS = {"model": "m", "prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def server(new_home, tiny):
    env = {"ROUNDHOUSE_ADMIN_KEY": "admin", "ROUNDHOUSE_API_KEY": "loud", "ROUNDHOUSE_MAX_QUEUE": "4"}
    with Server(new_home(), f"m={tiny}", key="admin", env=env, setup=SETUP) as server:
        server.worker = server.model("m")["pids"]
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), 60)


def rest_of(connection):
    received = b""
    with suppress(ConnectionError):
        while piece := connection.recv(2**16):
            received += piece
    return received


def head(path, length, key="admin"):
    return f"POST {path} HTTP/1.1\r\nAuthorization: Bearer {key}\r\nContent-Length: {length}\r\n\r\n".encode()


def test_more_silent_connections_than_files_do_not_stop_the_service(server):
    with ExitStack() as stack:
        silent = [stack.enter_context(connect(server)) for _ in range(600)]
        assert server.ask("m") and server.ok("GET", "/health")
        assert [rest_of(each) for each in (silent[0], silent[-1])] == [b"", b""]  # pushed out, and idle for too long


@pytest.mark.parametrize(
    "start",
    [
        b"GET /health HTTP/1.1\r\nX: ",
        b"GET /",
        b"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer admin\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: ",
    ],
    ids=["header", "path", "trailer"],
)
def test_a_header_that_never_ends_is_cut_off(server, start):
    with connect(server) as connection, pytest.raises(ConnectionError):
        connection.sendall(start)
        for _ in range(2000):
            connection.sendall(b"a" * 2**14)


def test_headers_have_a_size_and_a_time(server):
    assert server.http("GET", "/health", headers={"X": "a" * 60_000})[0] == 200
    status, answer, _ = server.http("GET", "/health", headers={"X": "a" * 66_000})
    assert status == 431 and "65536 bytes" in answer["error"]["message"]
    with connect(server) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\nGET /health HTTP/1.1\r\nX")
        assert b" 408 " in rest_of(connection).partition(b"200 OK")[2]


def test_a_client_that_stops_reading_loses_its_connection_and_its_place(server):
    body = json.dumps(ENDLESS | {"n": 8, "logprobs": 20}).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(head("/v1/completions", len(body)) + body)
        wait_for(lambda: server.model("m")["requests"])
        wait_for(lambda: not server.model("m")["requests"])
        connection.settimeout(60)
        assert b"[DONE]" not in rest_of(connection)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (lambda: {f"k{n}": 0 for n in range(900_000)}, "more than 200000 fields"),
        (lambda: {f"k{n}": 0 for n in range(20_000)}, "more than 10000 fields"),
        (lambda: {"messages": [{"role": "user", "content": [{}] * 400_000}]}, "more than 200000 fields"),
        (lambda: {"messages": [0] * 900_000}, "messages[0] must be an object"),
    ],
    ids=["unknown fields", "in one object", "many objects", "wrong items"],
)
def test_a_body_of_a_great_many_parts_is_refused(server, more, cause):
    assert cause in server.refused("/v1/chat/completions", CHAT | more())


def test_a_chain_of_references_is_a_400(server):
    for strict in (True, False):
        shape = {
            "type": "json_schema",
            "json_schema": {"name": "a", "strict": strict, "schema": chain_of_references(3000)},
        }
        assert "too deep" in server.refused("/v1/chat/completions", CHAT | {"response_format": shape})
    shape["json_schema"]["schema"] = chain_of_references(50)
    assert server.ok("POST", "/v1/chat/completions", CHAT | {"response_format": shape})
    assert server.model("m")["pids"] == server.worker


@pytest.mark.parametrize(
    "shape",
    [pytest.param(each, marks=[pytest.mark.long] * ("unfold" in each or "optional" in each)) for each in HARD_SHAPES],
)
def test_no_schema_or_pattern_ends_the_worker(server, shape):
    assert server.http("POST", "/v1/chat/completions", CHAT | HARD_SHAPES[shape]())[0] in (200, 400)
    assert server.ask("m") and server.model("m")["pids"] == server.worker


def test_a_key_that_fills_the_queue_does_not_shut_out_another(server):
    loud = {"Authorization": "Bearer loud"}
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(closing(server.send("POST", "/v1/completions", ENDLESS | {"stream": False}, loud)))
        wait_for(lambda: server.model("m")["requests"] == 4)
        assert server.http("POST", "/v1/chat/completions", CHAT, loud)[0] == 429 and server.ask("m")
    wait_for(lambda: not server.model("m")["requests"])


def test_large_bodies_wait_for_room_but_not_behind_another_keys(server):
    large, loud = CHAT | {"user": "u" * 300_000}, {"Authorization": "Bearer loud"}
    with ThreadPoolExecutor() as threads:
        with connect(server) as unfinished:
            unfinished.sendall(head("/v1/completions", 2**20, "loud") + b"{")
            server.ask("m")
            waiting = threads.submit(server.http, "POST", "/v1/chat/completions", large, loud)
            assert server.ok("POST", "/v1/chat/completions", large) and server.ask("m") and not waiting.done()
        assert waiting.result()[0] == 200


@contextmanager
def locked(server):
    with closing(sqlite3.connect(server.home / "roundhouse.db", 30, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


def test_inference_goes_on_while_another_program_holds_the_databases_lock(server, tiny, other):
    upload = server.client.files.create(file=b"{}", purpose="batch").id
    server.ok("POST", "/admin/unload", {"name": "m"})
    before = sum(row["requests"] for row in server.ok("GET", "/admin/usage")["usage"])
    changes = [
        ("PUT", "/admin/models/new", {"source": str(other)}),
        ("PATCH", "/admin/models/m", {"pinned": True}),
        ("DELETE", "/admin/models/m"),
        ("DELETE", f"/v1/files/{upload}"),
        ("POST", "/v1/batches", {"input_file_id": upload, "endpoint": "/v1/embeddings"}),
        ("POST", "/admin/prune", {}),
    ]
    with ThreadPoolExecutor(len(changes)) as threads:
        with locked(server):
            refusals, asked = [threads.submit(server.http, *each) for each in changes], 0
            first = server.client.responses.create(model="m", input="Hi", max_output_tokens=16)
            second = server.client.responses.create(
                model="m", input="So?", max_output_tokens=16, previous_response_id=first.id
            )
            assert second.usage.input_tokens > 2 * first.usage.input_tokens
            while not all(each.done() for each in refusals):
                asked += bool(server.ok("GET", "/health") and server.ask("m"))
            for status, answer, _ in (each.result() for each in refusals):
                assert status == 503 and "write lock" in answer["error"]["message"]
            patient = threads.submit(server.http, "PATCH", "/admin/models/m", {"shared_cache": True})
            time.sleep(0.2)
        assert patient.result()[0] == 200
    assert [each["name"] for each in server.ok("GET", "/admin/models")["models"]] == ["m"]
    assert not server.model("m")["settings"]["pinned"] and server.client.files.retrieve(upload)
    with closing(sqlite3.connect(server.home / "roundhouse.db")) as stored:
        counts = "SELECT (SELECT count(*) FROM responses), sum(requests) FROM usage"
        wait_for(lambda: stored.execute(counts).fetchone() == (2, before + 2 + asked))
