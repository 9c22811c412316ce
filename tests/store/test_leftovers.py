"""What a failed change, `rm` and `prune` leave; and a disk that is full."""

import io
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import pytest

from roundhouse.core.errors import NotFound
from roundhouse.core.system.files import draft_of, has_no_room
from roundhouse.store import garbage, uploads
from roundhouse.store.database import Database
from roundhouse.store.home import Home
from tests.checkpoints import SMALL, edit
from tests.pipeline.files import write
from tests.servers import Server, wait_for
from tests.training.test_jobs import submit, table, until


def names(server):
    return [each["name"] for each in server.ok("GET", "/admin/models")["models"]]


def stored(home, pattern="blobs/*"):
    return sorted(home.glob(pattern))


def test_a_new_name_that_fails_leaves_nothing(home, tiny, tmp_path):
    shutil.copytree(tiny, folder := tmp_path / "odd")
    edit(folder / "config.json", hidden_size=7)
    broken = write(tmp_path, f"first = ModelOp('brought', read, source={str(tiny)!r})\nlast = ModelOp('absent', first)")
    with Server(home, env={"HF_HUB_OFFLINE": "1"}) as server:
        for source in (folder, "nobody/nothing", broken):
            server.refused("/admin/models/new", {"source": str(source)}, method="PUT")
        assert "error" in server.http("POST", "/api/pull", {"model": "nobody/nothing"})[1]
        assert names(server) == stored(home) == stored(home, "cache/derived/*") == []
        assert 'model="new"' not in server.ok("GET", "/metrics")


def test_a_pipelines_models_go_with_the_last_pipeline_that_has_them(home, tiny, other, tmp_path):
    ops = f"first = ModelOp('a', read, source={str(tiny)!r})\nlast = ModelOp('b', first, source={str(other)!r})"
    with Server(home) as server:
        for name in ("one", "two"):
            server.put(name, write(tmp_path, ops))
        server.ok("PATCH", "/admin/models/b", {"system": "Now it is mine."})
        server.ok("DELETE", "/admin/models/one")
        assert names(server) == ["a", "b", "two"]
    with Server(home) as server:
        assert server.ok("DELETE", "/admin/models/two")["freed"] > (tiny / "model.safetensors").stat().st_size
        assert names(server) == ["b"] and server.ask("b")


def test_prune_removes_the_packed_weights_of_a_version_that_is_gone(home, tiny):
    with Server(home, f"m={tiny}", "--strategy", "cpu fp32") as server:
        first = stored(home, "cache/derived/*/*.bin")
        server.ok("PATCH", "/admin/models/m", {"strategy": "cpu fp32i8"})
        both = stored(home, "cache/derived/*/*.bin")
        assert server.ok("POST", "/admin/prune", {})["freed"] == 0 and len(both) == 2
        server.ok("POST", "/admin/prune", {"keep": 0})
        assert stored(home, "cache/derived/*/*.bin") == [each for each in both if each not in first] and server.ask("m")


def test_prune_removes_drafts_as_soon_as_their_writer_is_gone(home):
    database, folders = Database(Home(home)), [home / each for each in ("blobs", "uploads", "backups")]
    script = "import sys, roundhouse.core.system.files as f\nfor d in sys.argv[1:]: f.draft_of(f.Path(d, 'a')).touch()"
    subprocess.run([sys.executable, "-c", script, *folders], check=True)
    (live := draft_of(home / "blobs" / "new")).touch()
    assert len(stored(home, "*/*.part")) == 4
    garbage.collect(database)
    assert stored(home, "*/*.part") == [live]


def test_an_upload_expires(home, monkeypatch):
    with Server(home) as server:
        expiry = {"anchor": "created_at", "seconds": 3600}
        brief, lasting = (
            server.client.files.create(file=b"a", purpose="batch", **more) for more in ({"expires_after": expiry}, {})
        )
        assert (brief.expires_at, lasting.expires_at) == (brief.created_at + 3600, None)
        with pytest.raises(Exception, match=r"expires_after\[seconds\] must be a whole number"):
            server.client.files.create(file=io.BytesIO(b"a"), purpose="batch", expires_after=expiry | {"seconds": 0})
    monkeypatch.setattr(time, "time", lambda: brief.expires_at)
    with pytest.raises(NotFound):
        uploads.find(database := Database(Home(home)), brief.id)
    assert garbage.collect(database) == 1 and [each.name for each in stored(home, "uploads/*")] == [lasting.id]


@pytest.fixture(scope="module")
def disk(tmp_path_factory, cache):
    """A home on a small file system of its own."""
    home = tmp_path_factory.mktemp("disk")
    if (
        sys.platform != "linux"
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", home], capture_output=True).returncode
    ):
        pytest.skip("mounting a file system needs root")
    (home / "cache").mkdir()
    (home / "cache" / "kernels").symlink_to(cache / "kernels")
    yield home
    subprocess.run(["umount", "--lazy", home], check=True)


@contextmanager
def filled(home, free=0):
    with (home / "filler").open("ab", buffering=0) as file:
        with suppress(OSError):
            while file.write(bytes(2**16)):
                pass
        file.truncate(file.tell() - free)
    try:
        yield
    finally:
        (home / "filler").unlink()


def test_a_write_on_a_full_disk_uses_no_more_of_the_reserve_than_it_needs(disk):
    with closing(Database(Home(disk))) as database, filled(disk):
        for _ in range(3):
            with database.transaction():
                database.query("REPLACE INTO traits VALUES ('another instance', ?)", os.urandom(2**16).hex())
            assert has_no_room(disk) and (disk / "reserve").stat().st_size > 3 * 2**20


def test_a_full_disk_is_named_and_all_works_once_there_is_room(disk, tiny, other, adapters):
    def upload():
        return server.client.files.create(file=os.urandom(2**20), purpose="batch")

    with Server(disk, f"m={tiny}", env={"HF_HUB_CACHE": str(disk / "hub")}) as server:
        server.put("spare", tiny, adapter=str(adapters[0]))
        server.ok("POST", "/admin/unload", {"name": "m"})
        before = stored(disk)
        with filled(disk):
            assert server.ask("m") and server.ok("GET", "/health")
            with pytest.raises(Exception, match=f"507.*No space is left on the disk that holds {disk}/uploads"):
                upload()
            assert f"No space is left on the disk that holds {disk}" in server.refused(
                "/admin/models/new", {"source": str(other)}, 507, "PUT"
            )
            assert names(server) == ["m", "spare"] and stored(disk) == before and not stored(disk, "uploads/*")
        with filled(disk, 2**20):
            assert f"holds {disk}/hub" in server.refused("/admin/models/new", {"source": SMALL}, 507, "PUT")
        server.ok("PATCH", "/admin/models/m", {"cooldown": 9})
        with filled(disk):
            assert server.ok("DELETE", "/admin/models/spare")["freed"]  # which the reserve has room to record
        assert upload() and server.put("new", other) and server.ask("new")


@pytest.mark.long
def test_a_batch_waits_through_a_full_disk_and_a_restart(disk, tiny):
    body = {"model": "m", "prompt": "a", "max_tokens": 60, "ignore_eos": True, "logprobs": 20}
    lines = "".join(json.dumps({"custom_id": str(number), "body": body}) + "\n" for number in range(100))
    with Server(disk, f"m={tiny}") as server:
        upload = server.client.files.create(file=lines.encode(), purpose="batch").id
        with filled(disk, 2**19):
            batch = server.client.batches.create(
                input_file_id=upload, endpoint="/v1/completions", completion_window="24h"
            ).id
            stuck = wait_for(lambda: (found := server.client.batches.retrieve(batch)).errors and found)
            assert stuck.status in ("in_progress", "finalizing") and f"holds {disk}" in stuck.errors.data[0].message
            assert server.ask("m")
            server.close()
    with Server(disk) as server:
        done = wait_for(lambda: (found := server.client.batches.retrieve(batch)).status == "completed" and found)
        assert not done.errors and len(server.client.files.content(done.output_file_id).text.splitlines()) == 100
        server.client.files.delete(done.output_file_id)


@pytest.mark.long
def test_a_job_that_fills_the_disk_fails_for_good_with_the_cause(disk, tiny, tmp_path):
    data = table(tmp_path / "words.csv")
    with Server(disk, f"base={tiny}") as server:
        job = submit(server, data, "tuned", checkpoint_seconds=1, epochs=100)
        until(server, job, lambda found: found["progress"])
        with filled(disk):
            failed = until(server, job)
            server.close()
    assert failed["status"] == "failed" and f"No space is left on the disk that holds {disk}/jobs" in failed["error"]
    with Server(disk) as server:
        assert server.ok("GET", f"/admin/jobs/{job}")["error"] == failed["error"]
        assert until(server, again := submit(server, data, "tuned"))["promoted"]
        assert server.ok("GET", "/admin/history/tuned")["history"][0]["reason"] == f"job {again}"
