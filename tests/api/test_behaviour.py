"""What a name adds to its requests."""

import pytest

from tests.samples import MINI
from tests.servers import Server, command

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
RULES = "You are the guard of the night train."
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'off' if enable_thinking is false }}"
COUNT = "Counting: one, two, three,"


@pytest.fixture(scope="module")
def server(new_home, small):
    with Server(new_home(), f"m={small}") as server:
        yield server


def copy(server, name, **settings):
    server.ok("POST", "/admin/create", {"name": name, "from": "m"})
    return change(server, name, **settings)


def change(server, name, **settings):
    return server.ok("PATCH", f"/admin/models/{name}", settings)


def prompt(server, model, messages=QUESTION):
    tokens = server.ok("POST", "/tokenize", {"model": model, "messages": messages})["tokens"]
    return server.ok("POST", "/detokenize", {"model": model, "tokens": tokens})["content"]


def test_every_dialect_gets_it(server):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Tickets, please."}]
    assert copy(server, "guard", system=RULES, messages=turns, max_tokens=3)["pids"] == server.model("m")["pids"]
    meant = [{"role": "system", "content": RULES}, *turns, *QUESTION]
    assert prompt(server, "guard") == prompt(server, "m", meant)
    assert prompt(server, "guard", [{"role": "system", "content": "No."}, *QUESTION]) == prompt(
        server, "m", meant
    ).replace(RULES, "No.")
    size, body = (
        server.ok("POST", "/tokenize", {"model": "m", "messages": meant})["count"],
        {"model": "guard", "messages": QUESTION},
    )
    chat = server.ok("POST", "/v1/chat/completions", body)["usage"]
    response = server.ok("POST", "/v1/responses", {"model": "guard", "input": QUESTION})["usage"]
    ollama = server.ok("POST", "/api/chat", body | {"stream": False})
    assert (
        (chat["prompt_tokens"], chat["completion_tokens"])
        == (response["input_tokens"], response["output_tokens"])
        == (size, 3)
    )
    assert ollama["eval_count"] == 3
    assert server.ok("POST", "/v1/messages/count_tokens", body)["input_tokens"] == size


def test_a_requests_own_limits_stand(server):
    copy(server, "counter", stop=" six", max_tokens=20, sampling={"temperature": 0})

    def answer(**more):
        found = server.ok("POST", "/v1/completions", {"model": "counter", "prompt": COUNT} | more)
        return found["choices"][0]["text"], found["usage"]["completion_tokens"]

    assert answer()[0] == " four, five,"
    assert answer(stop=" seven")[0] == " four, five, six,"
    assert [answer(stop="never", ignore_eos=True, **more)[1] for more in ({}, {"max_tokens": 22})] == [20, 22]


def test_it_is_split_swapped_and_rolled_back_with_the_version(server, small, tiny):
    first = copy(server, "desk", system=RULES, license="Free.")["version"]
    trial = change(server, "desk", system="Be brief.", split=0.5)
    assert (trial["version"], trial["settings"]["system"]) == (first, RULES)
    assert {RULES in prompt(server, "desk") for _ in range(4)} == {True, False}
    assert change(server, "desk", pinned=False)["split"] == trial["split"]
    assert "End the split" in server.refused("/admin/models/desk", {"stop": "a"}, method="PATCH")
    assert server.ok("POST", "/admin/split", {"name": "desk", "weight": 1})["settings"]["system"] == "Be brief."
    swapped = server.put("desk", tiny)["settings"]
    assert (swapped["system"], swapped["license"]) == ("Be brief.", None)
    back = server.ok("POST", "/admin/rollback", {"name": "desk", "to": first})["settings"]
    assert (back["system"], back["license"]) == (RULES, "Free.") and RULES in prompt(server, "desk")
    assert change(server, "desk", system=None, license="")["version"] == server.model("m")["version"]


def test_a_template_a_context_and_thinking(server, tmp_path):
    copy(server, "plain")
    (tmp_path / "chat.jinja").write_text(PLAIN, "utf-16")
    settings = [f"template={tmp_path / 'chat.jinja'}", "context=64", "thinking=false", "system=42", "stop=1"]
    shown = command(server.home, "set", "plain", *settings, "--port", server.port).stdout
    assert 'system = "42"\nstop = ["1"]\n' in shown and server.model("plain")["context"] == 64
    assert prompt(server, "plain") == f"system: 42\nuser: {QUESTION[0]['content']}\noff"
    assert "64 tokens" in server.refused("/v1/completions", {"model": "plain", "prompt": "word " * 80})
    for wrong, cause in (
        ({"template": "{{ .Prompt }}"}, "in Go"),
        ({"template": "{% for %}"}, "cannot be read"),
        ({"thinking": "much"}, "thinking must be"),
        ({"messages": [{"role": "tool", "content": ""}]}, "needs the role"),
        ({"system": "a" * 2**20 + "a"}, "characters together"),
        ({"stop": 3}, "stop must be a list"),
        ({"pinned": False, "split": 0.5}, "make none"),
    ):
        assert cause in server.refused("/admin/models/plain", wrong, method="PATCH")
    assert prompt(server, "plain").endswith("off")
    server.ok("DELETE", "/admin/models/plain")


def test_an_embedders_name_can_cut_long_inputs(server):
    body = {"model": "mini", "input": "word " * 900}
    server.put("mini", MINI)
    assert "set truncate" in server.refused("/v1/embeddings", body)
    change(server, "mini", truncate=True)
    assert server.ok("POST", "/v1/embeddings", body)["data"][0]["truncated_tokens"] > 0
    assert [server.http("POST", path, body | {"truncate": False})[0] for path in ("/v1/embeddings", "/api/embed")] == [
        400,
        400,
    ]
    assert "takes no template" in server.refused("/admin/models/mini", {"template": PLAIN}, method="PATCH")


def test_the_config_declares_it_and_a_restart_undoes_no_change(home, tiny):
    def start(system):
        (home / "roundhouse.toml").write_text(f'[models.m]\nsource = "{tiny}"\nsystem = "{system}"\nstop = "x"')
        return Server(home)

    with start("One.") as server:
        change(server, "m", max_tokens=5)
    with start("Two.") as server:
        model = server.model("m")
        assert [model["settings"][key] for key in ("system", "stop", "max_tokens")] == ["Two.", ["x"], 5]
        assert len(model["history"]) == 2
