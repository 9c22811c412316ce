"""What users did to a name outlasts restarts, edits and prunes."""

import shutil
import sqlite3

import pytest

from tests.pipeline.files import write
from tests.servers import Server, command, wait_for


def started(home, *arguments):
    server = Server(home, *arguments)
    wait_for(lambda: "Ready." in server.output())
    return server


def test_the_same_command_undoes_nothing(home, tiny, other):
    flow = write(home, "last = op(read)(lambda _: {'n': 1})")
    with started(home, f"chat={tiny}", flow) as server:
        swapped = server.put("chat", other)["version"]
    write(home, "last = op(read)(lambda _: {'n': 2})")
    with started(home, f"chat={tiny}", flow) as server:
        assert (server.ask("chat")[0], server.ok("POST", "/pipelines/flow", {})) == (swapped, {"n": 2})
        server.ok("POST", "/admin/rollback", {"name": "flow"})
        server.ok("POST", "/admin/rollback", {"name": "chat"})
    with started(home, f"chat={other}", flow) as server:
        assert (server.ask("chat")[0], server.ok("POST", "/pipelines/flow", {})) == (swapped, {"n": 1})


@pytest.mark.long
def test_an_edit_changes_only_its_key(home, tiny, other):
    table = f'[models.chat]\nsource = "{tiny}"\nsampling.top_k = 5\n'
    (home / "roundhouse.toml").write_text(table + "idle_timeout = 50\ncooldown = 7")
    with started(home) as server:
        swapped = server.put("chat", other)["version"]
        server.ok("PATCH", "/admin/models/chat", {"target_load": 3, "sampling": {"top_k": 9}})
    (home / "roundhouse.toml").write_text(table + "idle_timeout = 99")
    with started(home) as server:
        settings = server.model("chat")["settings"]
        assert server.ask("chat")[0] == swapped and settings["sampling"] == {"top_k": 9}
        assert [settings[key] for key in ("idle_timeout", "cooldown", "target_load")] == [99, 60, 3]


@pytest.fixture(scope="module")
def server(new_home):
    with Server(new_home()) as server:
        yield server


def test_a_rollback_can_be_undone_after_a_prune(server, tiny, adapters, tmp_path):
    server.put("tuned", tiny)
    server.put("tuned", tiny, adapter=str(shutil.copytree(adapters[0], tmp_path / "trained")))
    version, text = server.ask("tuned")
    shutil.rmtree(tmp_path / "trained")
    assert f"--to {version}" in command(server.home, "rollback", "tuned", "--port", server.port).stdout
    server.ok("POST", "/admin/prune", {})
    assert server.ask("tuned")[1] != text
    server.ok("POST", "/admin/rollback", {"name": "tuned", "to": version})
    assert server.ask("tuned") == (version, text)


def test_options_stay_with_their_model(server, tiny, other, adapters):
    options = {"speculate": False}
    server.put("m", tiny, options=options)
    assert server.put("m", tiny, adapter=str(adapters[0]))["spec"]["options"] == options
    assert server.put("m", other)["spec"]["options"] is None
    assert server.ok("POST", "/admin/rollback", {"name": "m"})["spec"]["options"] == options


def test_a_version_records_the_strategy_that_was_chosen_for_it(home, tiny):
    with Server(home, f"m={tiny}") as server:
        first = server.model("m")
        assert first["chosen_strategy"] == first["strategy"] and first["spec"]["strategy"] is None
        asked = server.ok("PATCH", "/admin/models/m", {"strategy": "cpu fp32"})
        assert (asked["chosen_strategy"], asked["history"][0]["chosen_strategy"]) == (None, first["strategy"])
        server.ok("POST", "/admin/rollback", {"name": "m"})
    with sqlite3.connect(home / "roundhouse.db") as connection:  # as if a GPU had since been taken out
        connection.execute("UPDATE versions SET chosen_strategy = 'cuda:7 bf16'")
    connection.close()
    with Server(home, f"m={tiny}") as server:
        wait_for(lambda: f"m first ran as cuda:7 bf16, and now runs as {first['strategy']}" in server.output())
        assert (server.model("m")["version"], server.model("m")["chosen_strategy"]) == (first["version"], "cuda:7 bf16")
