"""Splits and shadows between two small pipelines, each of which says which it is."""

import json
from collections import Counter

import pytest

from tests.pipeline.files import write
from tests.servers import Server, wait_for


@pytest.fixture(scope="module")
def server(new_home):
    with Server(new_home()) as server:
        for name in ("old", "new"):
            write(server.home, f"@op(read)\ndef last(request): return {{'text': '{name}'}}", f"{name}.py")
        yield server


def on_trial(server, name, *flags):
    server.put(name, server.home / "old.py", record=True)
    server.run("swap", name, "new.py", *flags)


def ask(server, name, *texts, **more):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    answer = server.client.chat.completions.create(model=name, messages=messages, **more)
    return answer.choices[0].message.content, answer.id


def test_users_and_conversations_stay_on_their_side(server):
    on_trial(server, "sticky", "--split", 0.3)
    talks = [["Hi", ask(server, "sticky", "Hi")[0]] for _ in range(20)]
    for turn in range(3):
        for talk in talks:
            talk += [f"More {turn}", ask(server, "sticky", *talk, f"More {turn}")[0]]
    assert Counter(tuple(talk[1::2]) for talk in talks) == {("new",) * 4: 6, ("old",) * 4: 14}
    for number in range(10):  # a client that changes the answer, and one that drops the first turns
        side, _ = ask(server, "sticky", f"Q{number}")
        assert ask(server, "sticky", f"Q{number}", "changed", "And?")[0] == side
        assert ask(server, "sticky", "And?", side, "So?")[0] == side
    before = {user: {ask(server, "sticky", text, user=str(user))[0] for text in "ab"} for user in range(60)}
    assert 4 < list(before.values()).count({"new"}) < 33 and all(len(each) == 1 for each in before.values())
    server.run("split", "sticky", 0.6)
    assert all(ask(server, "sticky", "c", user=str(user))[0] == "new" for user in before if before[user] == {"new"})


@pytest.mark.parametrize(("liked", "outcome"), [("new", "promoted"), ("old", "rolled back")])
@pytest.mark.long
def test_a_split_shows_its_sides_and_ends_by_itself(server, liked, outcome):
    on_trial(server, liked, "--split", 0.5)
    for _ in range(40):
        side, identity = ask(server, liked, "Hi")
        server.ok("POST", "/v1/feedback", {"id": identity, "score": side == liked})
    report = json.loads(server.run("split", liked, "--json").stdout)
    assert [(each["requests"], each["errors"], each["ratings"]) for each in report["sides"]] == [(20, 0, 20)] * 2
    assert report["sides"][liked == "new"]["feedback"] == pytest.approx([1, 0.839, 1], abs=1e-3)
    assert "100% (84% to 100%)" in server.run("split", liked).stdout and server.model(liked)["split"]
    server.run("split", liked, "--auto")
    wait_for(lambda: not server.model(liked)["split"])
    assert ask(server, liked, "Hi")[0] == liked and f"{outcome} by itself" in server.run("history", liked).stdout


def test_a_shadow_gets_copies_that_callers_never_see(server):
    on_trial(server, "shade", "--shadow")
    server.run("set", "shade", "record=false")
    answers = [ask(server, "shade", f"Q{number}") for number in range(12)]
    assert {text for text, _ in answers} == {"old"} == {ask(server, "shade", "Private", store=False)[0]}
    for _, identity in answers:
        server.ok("POST", "/v1/feedback", {"id": identity, "correction": "new"})
    wait_for(lambda: "to 12 of the 12 corrected ones" in server.ok("GET", "/admin/split/shade")["verdict"])
    records = server.ok("POST", "/admin/traffic/list", {"name": "shade"})["records"]
    assert [each["record"]["shadow"]["message"]["content"] for each in records] == ["new"] * 12
    candidate = f"shade@{server.model('shade')['split']['version']}"
    models = json.loads(server.run("eval", "shade", candidate, "--from", "shade", "--json").stdout)["models"]
    assert [(each["scores"]["exact_match"], each["tokens_per_second"]) for each in models] == [(0, None), (1, None)]
    assert "no feedback to go by" in server.refused("/admin/split", {"name": "shade", "auto": True})
    assert server.ok("POST", "/admin/split", {"name": "shade", "weight": 0.5})["split"]["shadow"] is None
