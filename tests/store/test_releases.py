"""Homes that releases wrote, by `write_home.py`."""

import json
import sqlite3
import tarfile
from pathlib import Path

import pytest

from tests.servers import Server, wait_for
from tests.store.write_home import observe


def within(old, new):
    """`new` without the keys that later releases have added."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(old[key], new[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(within, old, new))
    return new


@pytest.mark.parametrize("archive", sorted(Path(__file__).with_name("homes").iterdir()), ids=lambda path: path.name)
def test_a_home_of_a_release_opens_whole(archive, tmp_path, cache):
    with tarfile.open(archive) as files:
        for entry in files:
            (path := tmp_path / entry.name).parent.mkdir(parents=True, exist_ok=True)
            if not entry.isdir():
                path.write_bytes(files.extractfile(entry).read())
    home, facts = tmp_path / "home", json.loads((tmp_path / "facts.json").read_text())
    for job in facts["seen"]["jobs"]:
        job["folder"] = str(home / "jobs" / job["id"])
    (home / "cache").mkdir()
    (home / "cache/kernels").symlink_to(cache / "kernels")
    with sqlite3.connect(home / "roundhouse.db") as connection:  # or the response would expire in 30 days
        connection.execute("UPDATE responses SET created = unixepoch()")
    connection.close()
    # It starts with its config file, which names the model that `chat` was swapped away from.
    with Server(home, key=facts["admin"]) as server:
        wait_for(lambda: "Ready." in server.output())
        expected, seen = facts["seen"], observe(server, facts["user"], facts["response"])
        assert seen.pop("logprobs") == {
            key: pytest.approx(each, abs=0.05) for key, each in expected.pop("logprobs").items()
        }
        assert all(expected.values()) and within(expected, seen) == expected
        assert server.http("GET", f"/v1/responses/{facts['response']}")[0] == 404  # it is another key's
        assert server.ok("POST", "/admin/prune", {}) and server.ask("support")[0] == server.model("support")["version"]
        assert server.ok("POST", "/admin/rollback", {"name": "chat"})["source"] == f"{facts['folder']}/first"
    assert not any(path.stat().st_mode & 0o077 for path in (home, home / "roundhouse.db", *home.glob("logs/*")))
