import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from roundhouse.api.openai.responses.schema import CountBody, Item
from roundhouse.bulk.batches import Batches
from roundhouse.core import limits
from roundhouse.core.errors import NotFound, RoundhouseError
from roundhouse.core.messages import FunctionCall, Image, Message
from roundhouse.pool.settings import Settings
from roundhouse.store import keys, responses
from roundhouse.store.database import Database
from roundhouse.store.home import Home
from roundhouse.store.instance import Instance
from roundhouse.store.migrations import MIGRATIONS
from roundhouse.store.resolving import modules
from roundhouse.training.jobs import Jobs

NEXT = ["ALTER TABLE keys ADD COLUMN note TEXT DEFAULT 'migrated'"]


def test_every_schema_has_a_stored_sample():
    assert len(list(Path(__file__).parent.glob("schema-*.sql"))) == len(MIGRATIONS)


@pytest.mark.parametrize("dump", sorted(Path(__file__).parent.glob("schema-*.sql")), ids=lambda path: path.stem)
def test_what_any_release_stored_opens_whole(dump, tmp_path):
    with sqlite3.connect(tmp_path / "roundhouse.db") as connection:
        connection.executescript(dump.read_text())
    database = Database(Home(tmp_path))
    instance = Instance.take(database, "default")
    jobs = [(job.served_as, job.options) for job in Jobs(instance).read().values()]
    assert jobs == ([] if dump.stem == "schema-1" else [("support", {"epochs": 2})])
    installed = [(each.name, each.version, each.files) for each in modules.read(database)]
    assert installed == ([] if dump.stem < "schema-3" else [("shout", "1.2.0", {"shout/module.py": "ab" * 32})])
    assert list(Batches(instance, None).records) == ([] if dump.stem < "schema-3" else ["batch_1"])
    record = instance.read_names()["team/support:v2"]
    assert Settings(**record.settings) == Settings(workers=2, pinned=True, sampling={"temperature": 0.5})
    assert [(each.spec.version, each.adapter) for each in record.versions] == [
        ("99391a5bf322", None),
        ("036410dbf815", "org/lora"),
    ]
    assert record.split == 0.25 and len(instance.kept_examples("team/support:v2")) == (dump.stem >= "schema-6")
    assert [(key.name, key.hash, key.role, key.rate) for key in keys.read(database)] == [
        ("ops", keys.fingerprint("rh-sample"), "admin", 60)
    ]


def test_a_migration_keeps_the_data_and_runs_once_under_concurrent_starts(tmp_path):
    keys.create(Database(Home(tmp_path)), "app", "inference", None)
    with ThreadPoolExecutor(6) as pool:
        found = pool.map(
            lambda _: Database(Home(tmp_path), [*MIGRATIONS, NEXT]).query("SELECT name, note FROM keys"), range(6)
        )
    assert list(found) == [[("app", "migrated")]] * 6
    with pytest.raises(RoundhouseError, match="newer Roundhouse"):
        Database(Home(tmp_path))


def test_a_thread_that_ends_leaves_no_file_open(tmp_path):
    database, counts = Database(Home(tmp_path)), []
    for _ in range(20):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(keys.read, database).result()
        counts.append(sum(str(tmp_path) in each.path for each in psutil.Process().open_files()))
    assert counts[-1] == counts[0]


def test_a_failed_migration_changes_nothing(tmp_path):
    Database(Home(tmp_path))
    with pytest.raises(RoundhouseError, match="syntax"):
        Database(Home(tmp_path), [*MIGRATIONS, [*NEXT, "NONSENSE"]])
    assert "note" not in [column[1] for column in Database(Home(tmp_path)).query("PRAGMA table_info(keys)")]


def test_a_damaged_file_is_named_and_left_alone(tmp_path):
    (tmp_path / "roundhouse.db").write_text("not a database" * 100)
    with pytest.raises(RoundhouseError, match=r"roundhouse\.db cannot be opened"):
        Database(Home(tmp_path))
    assert (tmp_path / "roundhouse.db").read_text() == "not a database" * 100


def test_a_stored_response_is_not_handed_to_a_later_key_of_its_name(tmp_path):
    with sqlite3.connect(tmp_path / "roundhouse.db") as connection:
        connection.executescript(Path(__file__).with_name("schema-3.sql").read_text())
        for name, made in (("before", 1798100000), ("after", 1798300000)):  # the key `ops` lies between them
            row = (name, int(time.time()), json.dumps({"id": name, "created_at": made}))
            connection.execute("INSERT INTO responses VALUES (?, 'ops', ?, 0, ?, '[]')", row)
    database, owner = Database(Home(tmp_path)), keys.fingerprint("rh-sample").hex()
    assert responses.find(database, owner, "after", "id")["id"] == "after"
    with pytest.raises(NotFound):
        responses.find(database, owner, "before", "id")
    assert len(database.query("SELECT id FROM responses")) == 2 and database.home.closed.exists()


def test_a_key_pushes_out_only_its_own_responses(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RESPONSE_BYTES", 1000)
    database = Database(Home(tmp_path))
    responses.add(database, "quiet", {"id": "kept"}, [], [])
    for number in range(20):
        responses.add(database, "loud", {"id": f"{number:02}"}, ["x" * 300], [])
    assert [each for (each,) in database.query("SELECT id FROM responses ORDER BY rowid")] == [
        "kept",
        "17",
        "18",
        "19",
    ]
    monkeypatch.setattr(limits, "RESPONSE_SECONDS", -1)
    responses.add(database, "loud", {"id": "late"}, [], [])
    assert not database.query("SELECT id FROM responses")


def test_a_chain_of_responses_stores_each_turn_once_and_outlives_its_start(tmp_path):
    database, items = Database(Home(tmp_path)), []
    for number in range(300):
        response = {"id": f"r{number}", "previous_response_id": f"r{number - 1}", "output": [f"answer {number}"]}
        responses.add(database, "", response, [f"question {number}"], items)
        items += [f"question {number}", f"answer {number}"]
    [(stored,)] = database.query("SELECT sum(length(response) + length(input)) FROM responses")
    assert stored < 300 * 100 and database.query("SELECT bytes FROM response_bytes") == [(stored,)]
    for number in range(299):
        responses.remove(database, f"r{number}")
    with pytest.raises(NotFound):
        responses.find(database, "", "r0", "id")
    assert responses.input_of(database, "r299") == items[:-1]
    responses.remove(database, "r299")
    assert not database.query("SELECT 1 FROM responses") and database.query("SELECT bytes FROM response_bytes") == [
        (0,)
    ]
    responses.add(database, "", {"id": "late", "previous_response_id": "r299"}, ["more"], items)  # it was under way
    assert responses.input_of(database, "late") == [*items, "more"]


def test_a_conversation_that_schema_3_stored_goes_on_as_it_was(tmp_path):
    call, picture = FunctionCall("c", "f", '{"a": 1}'), Image(b"\x89PNG")
    before = [
        Message("user", ["Look.", picture]),
        Message("assistant", ["Wait."], [call], "Hm."),
        Message("tool", ["Rain."], tool_call_id="c"),
    ]
    output = [{"type": "message", "role": "assistant", "content": "Wet."}]
    with sqlite3.connect(tmp_path / "roundhouse.db") as connection:
        connection.executescript(Path(__file__).with_name("schema-3.sql").read_text())
        messages = [each.as_openai() for each in (*before, Message("assistant", ["Wet."]))]
        row = (int(time.time()), json.dumps({"id": "r", "output": output}), json.dumps(messages))
        connection.execute("INSERT INTO responses VALUES ('r', '', ?, 0, ?, ?)", row)
    items = list(map(Item.model_validate, responses.input_of(Database(Home(tmp_path)), "r")))
    assert CountBody(model="m").request(items).messages == before


@pytest.mark.parametrize("existing", [False, True])
def test_a_home_is_private(tmp_path, existing):
    home = Home(tmp_path / "home")
    if existing:
        (home.path / "logs").mkdir(parents=True)
        for path in (home.database, home.log(1)):
            path.touch(0o644)
    keys.create(Database(home), "app", "inference", None)
    paths = [home.path, *home.path.glob("roundhouse.db*"), home.blobs, *home.path.glob("logs/*")]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


def test_a_migration_first_keeps_a_copy(tmp_path):
    with sqlite3.connect(tmp_path / "roundhouse.db") as connection:
        connection.executescript(Path(__file__).with_name("schema-3.sql").read_text())
        before = list(connection.iterdump())
    history = Instance.take(Database(Home(tmp_path)), "default").history("team/support:v2")
    assert [(each.version, each.split) for each in history] == [("036410dbf815", 0.25), ("99391a5bf322", None)]
    with sqlite3.connect(tmp_path / "backups" / "schema-3.db") as copy:
        assert list(copy.iterdump()) == before and copy.execute("PRAGMA user_version").fetchone() == (3,)
