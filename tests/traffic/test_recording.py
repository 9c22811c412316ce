"""Recording, feedback and deletion, with the stock clients."""

import json
import sqlite3
from contextlib import closing

import anthropic
import openai
import pytest

from tests.servers import Server, command, wait_for

TOOLS = [{"type": "function", "function": {"name": "find", "description": "", "parameters": {"type": "object"}}}]


def chat(server, text, model="desk", client=None, **more):
    messages = [{"role": "user", "content": text}]
    return (client or server.client).chat.completions.create(model=model, messages=messages, max_tokens=3, **more)


def lines(server, *flags):
    return [json.loads(line) for line in server.run("traffic", *flags, "--json").stdout.splitlines()]


def listed(server, **wanted):
    return server.ok("POST", "/admin/traffic/list", wanted)["records"]


@pytest.fixture(scope="module")
def server(new_home, tiny):
    with Server(new_home(), f"desk={tiny}", f"quiet={tiny}", "--admin-key", "boss", key="boss") as server:
        server.ok("PATCH", "/admin/models/desk", {"record": True})
        yield server


def test_only_what_is_asked_for_is_recorded(server):
    unkept = [chat(server, "a", "quiet").id, chat(server, "b", store=False).id]
    unkept.append(server.client.responses.create(model="quiet", input="c", max_output_tokens=3, store=True).id)
    unkept.append(server.client.responses.create(model="desk", input="d", max_output_tokens=3, store=False).id)
    kept = chat(server, "e", "quiet", store=True)
    assert [each["id"] for each in listed(server)] == [kept.id]
    for identity in unkept:
        assert "is recorded" in server.refused("/v1/feedback", {"id": identity, "score": 1}, 404)
    assert "share from 0 to 1" in server.refused("/admin/models/desk", {"record": 2}, method="PATCH")


def test_every_dialect_is_recorded_under_its_answers_own_id(server):
    asked, url = [{"role": "user", "content": "Hi"}], f"http://127.0.0.1:{server.port}"
    with anthropic.Anthropic(base_url=url, api_key="boss") as client:
        ids = [client.messages.create(model="desk", messages=asked, max_tokens=3, metadata={"user_id": "ann"}).id]
    ids.append(server.client.responses.create(model="desk", input="Hi", max_output_tokens=3, user="ann").id)
    ids.append(next(iter(chunks := list(chat(server, "Hi", stream=True, tools=TOOLS, user="ann")))).id)
    body = {"model": "desk", "messages": asked, "options": {"num_predict": 3}, "user": "ann"}
    _, _, headers = server.http("POST", "/api/chat", body)
    ids.append(headers["X-Roundhouse-Id"])
    assert "X-Roundhouse-Ignored" not in headers
    found = lines(server, "desk", "--user", "ann")[::-1]
    assert [each["id"] for each in found] == ids and all(each["messages"][:-1] == asked for each in found)
    facts = found[2]["record"]
    assert facts["answer"]["content"] == "".join(each.choices[0].delta.content or "" for each in chunks)
    assert (facts["version"], facts["key"]) == (server.model("desk")["version"], "(admin)")
    assert facts["usage"]["completion_tokens"] == 3 and found[2]["tools"][0]["function"]["name"] == "find"
    assert all(server.ok("POST", "/v1/feedback", {"id": each, "score": True})["score"] == 1 for each in ids)


def test_the_stock_client_manages_its_own_stored_completions(server):
    secrets = [server.run("keys", "create", name).stdout.split()[0] for name in ("one", "two")]
    one, two = (server.client.with_options(api_key=each) for each in secrets)
    made = [chat(server, f"Q{at}", "quiet", one, store=True, metadata={"odd": str(at % 2)}) for at in range(5)]
    stored, ids = one.chat.completions, [each.id for each in made]
    assert [each.id for each in stored.list(limit=2)] == ids and not two.chat.completions.list().data
    assert [each.id for each in stored.list(metadata={"odd": "1"}, order="desc", model="quiet")] == ids[3::-2]
    assert stored.retrieve(ids[0]).choices[0].message.content == made[0].choices[0].message.content
    assert [(each.role, each.content) for each in stored.messages.list(ids[0])] == [("user", "Q0")]
    assert stored.update(ids[0], metadata={"new": "yes"}).metadata == {"new": "yes"}
    assert [each.id for each in server.client.chat.completions.list(metadata={"new": "yes"})] == ids[:1]
    assert len(stored.list(metadata={"odd": "0"}).data) == 2
    for act in (two.chat.completions.retrieve, two.chat.completions.delete):
        with pytest.raises(openai.NotFoundError):
            act(ids[0])
    feedback = {"id": ids[0], "score": 0}
    assert server.http("POST", "/v1/feedback", feedback, {"Authorization": f"Bearer {secrets[1]}"})[0] == 404
    assert [stored.delete(each.id).deleted for each in stored.list(limit=2)] == [True] * 5 and not stored.list().data


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({}, "Give a score"),
        ({"score": 5}, "from 0 to 1"),
        ({"score": "up"}, "score"),
        ({"correction": " "}, "A correction is"),
    ],
)
def test_feedback_that_makes_no_sense_is_refused(server, given, named):
    assert named in server.refused("/v1/feedback", {"id": chat(server, "a").id, **given})


def test_an_export_is_a_dataset_in_which_nothing_bad_is_learned(server):
    for text, feedback in (("wrong", {"score": False}), ("mended", {"correction": "Better", "comment": "Typo"})):
        server.ok("POST", "/v1/feedback", {"id": chat(server, text, metadata={"score": "7"}).id, **feedback})
    (server.home / "out.jsonl").write_text(
        server.run("traffic", "desk", "--metadata", "score=7", "--since", "1h", "--json").stdout
    )
    [example] = map(json.loads, server.run("data", "preview", "out.jsonl", "--json").stdout.splitlines())
    assert [turn["content"] for turn in example["messages"]] == ["mended", "Better"] and "rejected" in example
    assert "corrected: Better" in server.run("traffic", "desk", "--verdict", "corrected").stdout
    assert len(listed(server, verdict="bad")) == 1 and not listed(server, until="2020-01-01") + listed(
        server, since="2999-01-01"
    )


def test_what_is_deleted_is_in_no_file(server):
    ids = [chat(server, f"my pin is {name}-secret " * 500, user=name).id for name in ("bea", "cem", "dov")]
    server.ok("POST", "/v1/feedback", {"id": ids[0], "correction": "bea-secret"})

    def traces():
        files = [path for path in server.home.rglob("*") if path.is_file() and "cache" not in path.parts]
        return [
            name
            for name in ("bea", "cem", "dov")
            if any(f"{name}-secret".encode() in each.read_bytes() for each in files)
        ]

    assert traces() == ["bea", "cem", "dov"]
    assert server.run("traffic", "--user", "bea", "--delete").stdout == "Deleted 1 records.\n"
    server.client.chat.completions.delete(ids[1])
    assert traces() == ["dov"] and "whose records" in server.refused("/admin/traffic/delete", {})
    server.run("traffic", "desk", "--delete")
    assert not traces() and not listed(server, name="desk") and listed(server, name="quiet")


def test_feedback_survives_a_kill_and_a_backup_and_a_locked_disk_fails_no_request(home, new_home, tiny):
    with Server(home, f"desk={tiny}", setup="limits.UNWRITTEN_TRAFFIC_BYTES = 20_000") as server:
        first = chat(server, "first", store=True).id
        assert listed(server)
        with closing(sqlite3.connect(home / "traffic.db", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            assert all(chat(server, "more", store=True).choices for _ in range(20))
            dropped = server.metric("records_total", outcome="dropped")
        page = server.ok("POST", "/admin/traffic/list", {})
        assert 0 < dropped == page["dropped"] == 21 - len(page["records"])
        server.ok("POST", "/v1/feedback", {"id": first, "correction": "Kept"})
    command(home, "backup", home / "all.zip")
    command(restored := new_home(), "restore", home / "all.zip")
    [line] = command(restored, "traffic", "desk", "--verdict", "rated", "--json").stdout.splitlines()
    assert json.loads(line)["messages"][-1]["content"] == "Kept"


def test_a_share_is_recorded(server):
    server.ok("PATCH", "/admin/models/quiet", {"record": 0.5})
    for _ in range(60):
        chat(server, "a", "quiet", user="half")
    assert 10 < len(wait_for(lambda: listed(server, user="half", limit=100))) < 50
