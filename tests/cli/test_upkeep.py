"""History, `expect`, `apply`, backups and the container."""

import json
import os
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tomli_w
import yaml

from benchmarks.traffic import Traffic
from roundhouse.cli.config import read_config
from tests.checkpoints import SMALL, edit
from tests.pipeline.files import write
from tests.servers import Server, command

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_history_says_when_by_whom_and_why(home, tiny, other):
    secret = command(home, "keys", "create", "ops", "--admin").stdout.strip()
    with Server(home, f"m={tiny}", key=secret) as server:
        first, second = server.model("m")["version"], server.put("m", other, split=0.25)["split"]["version"]
        server.ok("POST", "/admin/split", {"name": "m", "weight": 1})
        server.ok("PATCH", "/admin/models/m", {"pinned": True})  # which makes no version
        third = server.ok("PATCH", "/admin/models/m", {"system": "Be brief."})["version"]
        server.run("rollback", "m", "--to", first)
        server.ok("POST", "/admin/prune", {"keep": 1})
    history = json.loads(command(home, "history", "m", "--json").stdout)["history"]
    assert [(each["version"], each["split"], each["key"], each["reason"]) for each in history] == [
        (first, None, "(local)", "rollback"),
        (third, None, "ops", "set"),
        (second, None, "ops", "split"),
        (second, 0.25, "ops", "swap"),
        (first, None, None, "start"),
    ]
    assert re.findall("serving|kept|gone", command(home, "history", "m").stdout) == [
        "serving",
        "gone",
        "kept",
        "kept",
        "kept",
    ]


def test_every_change_takes_the_version_that_it_expects(home, tiny, other):
    with Server(home, f"m={tiny}") as server:
        old, new = server.model("m")["version"], server.put("m", other)["version"]
        for method, path, body in [
            ("PUT", "/admin/models/m", {"source": str(tiny)}),
            ("PUT", "/admin/models/absent", {"source": str(tiny)}),
            ("PATCH", "/admin/models/m", {"pinned": True}),
            ("DELETE", "/admin/models/m", {}),
            ("POST", "/admin/create", {"name": "m", "from": "m", "system": "No."}),
            ("POST", "/admin/split", {"name": "m", "weight": 1}),
            *(("POST", f"/admin/{each}", {"name": "m"}) for each in ("rollback", "load", "unload")),
        ]:
            assert f"not '{old}'" in server.refused(path, body | {"expect": old}, 409, method)
        assert server.http("DELETE", f"/admin/models/m?expect={old}")[0] == 409
        assert f"serves the version {new}" in server.run("rm", "m", "--expect", old, check=False).stderr
        [model] = server.ok("GET", "/admin/models")["models"]
        assert (model["version"], model["error"], model["settings"]["pinned"]) == (new, None, False)
        with ThreadPoolExecutor() as threads:
            rivals = threads.map(
                lambda n: server.http("PATCH", "/admin/models/m", {"system": str(n), "expect": new})[0], range(4)
            )
        assert sorted(rivals) == [200, 409, 409, 409]


@pytest.mark.long
def test_apply_brings_the_names_to_the_file_under_traffic(home, tiny, other, tmp_path):
    def declare(models, **keys):
        (home / "roundhouse.toml").write_text(tomli_w.dumps({**keys, "models": models}))

    def apply(*flags, check=True):
        answer = json.loads(server.run("apply", "--json", *flags, check=check).stdout)
        return answer | {each["name"]: each["error"] or each["changes"] for each in answer["models"]}

    shutil.copytree(other, folder := tmp_path / "model")
    declare({"m": {"source": str(tiny), "pinned": True, "sampling": {"seed": 1}}}, max_queue=500)
    with Server(home, "--max-queue", 900) as server:
        assert "is as it says" in server.run("apply").stdout
        server.put("extra", tiny)
        server.ok("PATCH", "/admin/models/m", {"cooldown": 5})
        models = {"m": {"source": str(folder), "sampling": {"seed": 2}}, "new": {"source": str(tiny), "system": "Hi."}}
        declare(models, max_queue=7, idle_timeout=600)
        before, shown = server.ok("GET", "/admin/models")["models"], server.run("apply", "--dry-run").stdout
        for line in (
            "m: would be changed",
            "sampling.seed: 1 -> 2",
            "new: would be made",
            "alone: extra.",
            "restart: idle_timeout.",
        ):
            assert line in shown
        assert server.ok("GET", "/admin/models")["models"] == before
        with Traffic(server.port, 4) as traffic:
            traffic.wait_for_answers(4)
            assert apply()["m"].keys() == {"source", "version", "pinned", "sampling.seed"}
            traffic.wait_for_answers(8)
        assert (traffic.failed, len({each[0] for each in traffic.answers})) == (0, 2)
        version = server.model("m")["version"]
        assert server.model("m")["settings"]["cooldown"] == 5 and server.model("new")["settings"]["system"] == "Hi."
        assert apply("--dry-run")["m"] == apply()["m"] == {}

        server.put("m", tiny, sampling={"seed": 3})  # by hand
        assert apply("--dry-run")["m"] == (undone := apply()["m"]) and undone["version"][1] == version
        edit(folder / "config.json", model_type="nonsense")
        blobs = sorted((home / "blobs").iterdir())
        assert apply("--dry-run", check=False)["m"] and sorted((home / "blobs").iterdir()) == blobs
        assert "nonsense" in apply(check=False)["m"] and server.ask("m")[0] == version
        assert server.ok("GET", "/admin/history/m")["history"][0]["reason"] == "apply"
        assert "only 'roundhouse apply'" in server.refused("/admin/apply", {}, 403)


def everything(server, response):
    def answer(name):
        return server.ok("POST", "/pipelines/flow", {"a": 1}) if name == "flow" else server.ask(name)

    models = [each for each in server.ok("GET", "/admin/models")["models"] if each["name"] != "churn"]
    kept = [{key: each[key] for key in ("name", "spec", "settings", "history", "undone")} for each in models]
    files = {
        each.id: server.client.files.content(each.id).text
        for each in server.client.files.list()
        if each.filename == "kept"
    }
    histories = [server.ok("GET", f"/admin/history/{each['name']}") for each in models]
    return (
        kept,
        histories,
        files,
        [answer(each["name"]) for each in models],
        server.ok("GET", f"/v1/responses/{response}"),
    )


def test_a_backup_taken_under_traffic_and_changes_restores_whole(new_home, tiny, other, adapters, tmp_path):
    home, restored, file = new_home(), new_home(), tmp_path / "home.zip"
    shutil.copytree(other, folder := tmp_path / "gone")
    with Server(home, f"m={folder}") as server:
        server.put("m", tiny)
        server.put("tuned", tiny, adapter=str(adapters[0]), system="Be brief.")
        server.put("flow", write(tmp_path, "last = read"))
        server.client.files.create(file=("kept", b"question,answer"), purpose="fine-tune")
        response = server.client.responses.create(model="m", input="Hi", max_output_tokens=16).id
        expected = everything(server, response)
        time.sleep(1.5)  # usage is written down once a second
        with Traffic(server.port, 4) as traffic, ThreadPoolExecutor() as threads:
            backup = threads.submit(command, home, "backup", file)
            while not backup.done():
                upload = server.client.files.create(file=b"passing", purpose="batch").id
                server.put("churn", tiny, adapter=str(adapters[1]))
                server.ok("DELETE", "/admin/models/churn")
                server.client.files.delete(upload)
        assert backup.result() and not traffic.failed and not file.stat().st_mode & 0o077
        assert "A server runs" in command(home, "restore", file, check=False).stderr
    assert "is not empty: it has names" in command(home, "restore", file, check=False).stderr
    for gone in (home, folder):
        shutil.rmtree(gone)
    command(restored, "restore", file)
    with Server(restored) as server:
        assert server.ok("GET", "/admin/usage")["usage"] and everything(server, response) == expected
        assert all(server.client.files.content(each.id).text for each in server.client.files.list())
        assert all(server.ask(each.id) for each in server.client.models.list() if each.id == "churn")
        assert server.ok("POST", "/admin/rollback", {"name": "m"})["source"] == str(folder)


@pytest.mark.long
def test_downloads_are_left_out_and_fetched_again_and_keys_stay(new_home, small, tmp_path):
    home, file, offline = new_home(), tmp_path / "home.zip", {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    secret = command(home, "keys", "create", "shop", "--models", "m").stdout.strip()
    with Server(home, key="admin", env={"ROUNDHOUSE_ADMIN_KEY": "admin"}) as server:
        server.ok("POST", "/admin/create", {"name": "m", "from": SMALL, "load": False})
    command(home, "backup", file)
    assert file.stat().st_size < 100_000
    refusal = command(new_home(), "restore", file, check=False, env=offline)
    assert refusal.returncode and f"roundhouse pull {SMALL}@{small.name}" in refusal.stderr
    command(restored := new_home(), "restore", file)
    assert {each.name for each in restored.glob("blobs/*")} == {each.name for each in home.glob("blobs/*")}
    with Server(restored, key=secret) as server:
        assert [each.id for each in server.client.models.list()] == ["m"] and server.http(
            "GET", "/v1/models", None, {"Authorization": ""}
        )[0] == 401


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("cut", "is damaged"),
        ("flipped", "is damaged"),
        ("escape", "which no backup has"),
        ("newer", "newer Roundhouse"),
    ],
)
def test_a_bad_backup_is_named_and_leaves_the_home_empty(new_home, tmp_path, damage, cause):
    home, restored, file = new_home(), new_home(), tmp_path / "home.zip"
    command(home, "keys", "create", "shop")
    command(home, "backup", file)
    whole = file.read_bytes()
    if damage in ("cut", "flipped"):
        at = whole.index(b"roundhouse.db") + 200
        file.write_bytes(whole[:-50] if damage == "cut" else whole[:at] + b"flip" + whole[at + 4 :])
    elif damage == "escape":
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr("jobs/../../escaped", "")
    else:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("backup.json", '{"format": 2}')
    assert cause in command(restored, "restore", file, check=False).stderr
    assert not (restored / "closed").exists() and not list(restored.glob("backups/*"))
    with sqlite3.connect(restored / "roundhouse.db") as database:
        assert not database.execute("SELECT * FROM keys").fetchall()


def test_a_backup_does_not_write_over_another_file(home, tmp_path):
    (file := tmp_path / "thesis.zip").write_text("Years of work")
    assert (
        "no earlier backup" in command(home, "backup", file, check=False).stderr and file.read_text() == "Years of work"
    )


def test_the_variables_of_a_kubernetes_service_are_no_settings(monkeypatch):
    for name in ("ROUNDHOUSE_PORT", "ROUNDHOUSE_RWKV_PORT"):
        monkeypatch.setenv(name, "tcp://10.0.0.7:9000")
    assert (read_config({}).port, read_config({}).rwkv_port) == (8866, None)


def test_the_containers_health_check_and_volume(home):
    """No container is run: its check is, against a server that has its variables."""
    steps = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    variables = dict(each.split("=") for line in re.findall("^ENV (.*)", steps, re.M) for each in shlex.split(line))
    check = [sys.executable, *json.loads(re.search(r"^HEALTHCHECK .* CMD (.*)", steps, re.M)[1])[1:]]
    [volume] = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["roundhouse"]["volumes"]
    assert all(
        os.path.commonpath([variables[each], volume.split(":")[1]]) != "/" for each in ("ROUNDHOUSE_HOME", "HF_HOME")
    )
    assert re.findall("^USER (.*)", steps, re.M)[-1] not in ("root", "0")
    with Server(home, env={"ROUNDHOUSE_ADMIN_KEY": "secret"}) as server:
        check[-1] = check[-1].replace("8866", str(server.port))
        assert subprocess.call(check) == 0
    assert subprocess.call(check, stderr=subprocess.DEVNULL) == 1
