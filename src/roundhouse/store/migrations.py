"""The steps that bring any earlier home up to date."""

import json
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from roundhouse.core.spec import ModelSpec
from roundhouse.core.system.files import replacing
from roundhouse.store.home import Home

Migrations = Sequence[Sequence[str | Callable[[sqlite3.Connection, Home], None]]]
"""Each is a list of statements and functions, which run in one transaction. A function must be safe to run again."""


def _list_downloads(connection: sqlite3.Connection, _: Home) -> None:
    """Schema 3 noted only that no other tool had a revision's weights. Its small files may have been another's."""
    for source, files, commit in connection.execute("SELECT source, files, revision FROM pulls").fetchall():
        folder = "--".join(["models", *re.split("[/@]", source)[:2]])
        for name, digest in json.loads(files).items():
            if commit and name.endswith((".safetensors", ".gguf", ".onnx", ".pth", ".bin")):
                row = (f"{folder}/snapshots/{commit}/{name}", digest)
                connection.execute("REPLACE INTO downloads VALUES (?, ?)", row)


def _allow_aliases(connection: sqlite3.Connection, home: Home) -> None:
    """Where the Hugging Face cache shared a file between repositories, its blob took Xet's hash for its SHA-256."""
    for (files,) in connection.execute("SELECT files FROM pulls"):
        for digest in json.loads(files).values():
            with replacing(home.aliases / digest):
                pass


def _structure_declarations(connection: sqlite3.Connection, _: Home) -> None:
    """Schema 3 kept a version's id and the settings, and only of the config file."""
    for instance, name, declared in connection.execute("SELECT instance, name, declared FROM names").fetchall():
        wanted, settings = json.loads(declared) if declared else (None, {})
        rows = connection.execute(
            "SELECT spec FROM versions WHERE instance = ? AND name = ? ORDER BY position", (instance, name)
        )
        specs = [ModelSpec(**json.loads(spec)) for (spec,) in rows]
        earlier: object = {"earlier": [wanted] if wanted else [spec.version for spec in specs], "settings": settings}
        connection.execute(
            "UPDATE names SET declared = ? WHERE instance = ? AND name = ?", (json.dumps(earlier), instance, name)
        )


def _close_if_keyed(connection: sqlite3.Connection, home: Home) -> None:
    if connection.execute("SELECT 1 FROM keys").fetchall():
        with replacing(home.closed):
            pass


def _drop_unchecked_weights(_: sqlite3.Connection, home: Home) -> None:
    """They have no checksum, so they are packed again under another name."""
    for path in home.cache.glob("derived/*/packed-*.bin"):
        with suppress(OSError):
            path.unlink()


def _itemise_conversations(connection: sqlite3.Connection, _: Home) -> None:
    """Schema 3 kept each response's whole conversation, its own output too, as a chat's messages."""
    for (identity,) in connection.execute("SELECT id FROM responses").fetchall():
        row = connection.execute("SELECT response, input FROM responses WHERE id = ?", [identity]).fetchone()
        response, messages = map(json.loads, row)
        items = [item for message in messages for item in _items_of(message)]
        del items[max(0, len(items) - len(response.get("output", ()))) :]
        items = [{"id": f"item_{identity[-24:]}{index:x}", **item} for index, item in enumerate(items)]
        connection.execute("UPDATE responses SET input = ? WHERE id = ?", (json.dumps(items), identity))


def _items_of(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if isinstance(content := message.get("content") or "", list):
        content = [
            {"type": "input_text", "text": part["text"]}
            if part["type"] == "text"
            else {"type": "input_image", "image_url": part["image_url"]["url"]}
            for part in content
        ]
    if reasoning := message.get("reasoning_content"):
        yield {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}
    if message["role"] == "tool":
        yield {"type": "function_call_output", "call_id": message.get("tool_call_id", ""), "output": content}
    elif content or not (reasoning or message.get("tool_calls")):
        yield {"type": "message", "role": message["role"], "content": content}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _begin_history(connection: sqlite3.Connection, _: Home) -> None:
    """With the versions that each name has. Nothing says who made them, or why."""
    versions = connection.execute(
        """SELECT instance, name, created, spec, source, adapter, iif(position = (
            SELECT max(position) FROM versions WHERE instance = names.instance AND name = names.name AND NOT undone
        ), split, NULL) FROM versions JOIN names USING (instance, name) ORDER BY NOT undone, position"""
    )
    for instance, name, created, spec, source, adapter, split in versions.fetchall():
        row = (instance, name, created, ModelSpec(**json.loads(spec)).version, split, source, adapter)
        connection.execute("INSERT INTO history VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL)", row)


# The schema's version is the number of migrations applied. Add to the end; never edit one that was released.
MIGRATIONS: Migrations = [
    [
        """CREATE TABLE names (
            instance TEXT NOT NULL, name TEXT NOT NULL, settings TEXT NOT NULL, split REAL, declared TEXT,
            PRIMARY KEY (instance, name))""",
        # A name's versions, oldest first. The last serves, beside the one before it if there is a split.
        """CREATE TABLE versions (
            instance TEXT NOT NULL, name TEXT NOT NULL, position INTEGER NOT NULL,
            spec TEXT NOT NULL, source TEXT NOT NULL, adapter TEXT, created INTEGER NOT NULL,
            PRIMARY KEY (instance, name, position), FOREIGN KEY (instance, name) REFERENCES names ON DELETE CASCADE)""",
        # `revision` is set if Roundhouse downloaded it into the Hugging Face cache, and so may remove it.
        "CREATE TABLE pulls (source TEXT PRIMARY KEY, files TEXT NOT NULL, revision TEXT)",
        """CREATE TABLE keys (
            name TEXT PRIMARY KEY, hash BLOB NOT NULL, role TEXT NOT NULL, rate INTEGER, created INTEGER NOT NULL)""",
        # These two hold only while their instance runs.
        "CREATE TABLE holds (instance TEXT NOT NULL, digest TEXT NOT NULL)",
        "CREATE TABLE reservations (instance TEXT NOT NULL, key TEXT NOT NULL, resource TEXT NOT NULL, bytes INTEGER)",
    ],
    [
        "ALTER TABLE pulls ADD COLUMN commit_hash TEXT",
        """CREATE TABLE uploads (
            id TEXT PRIMARY KEY, filename TEXT NOT NULL, purpose TEXT NOT NULL, bytes INTEGER, created INTEGER)""",
        # `base` is a ModelSpec and `record` a Job, both as JSON.
        """CREATE TABLE jobs (
            id TEXT PRIMARY KEY, instance TEXT NOT NULL, status TEXT NOT NULL,
            base TEXT NOT NULL, record TEXT NOT NULL)""",
        """CREATE TABLE job_events (
            id INTEGER PRIMARY KEY AUTOINCREMENT, job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
            created INTEGER NOT NULL, message TEXT NOT NULL, step INTEGER, data TEXT)""",
        "CREATE INDEX job_events_by_job ON job_events (job, id)",
    ],
    [
        """CREATE TABLE modules (
            name TEXT NOT NULL, version TEXT NOT NULL, summary TEXT NOT NULL, files TEXT NOT NULL,
            created INTEGER NOT NULL, PRIMARY KEY (name, version))""",
        # `record` is OpenAI's batch object, and `row` a line of its output. The rows go once that is written.
        "CREATE TABLE batches (id TEXT PRIMARY KEY, instance TEXT NOT NULL, record TEXT NOT NULL)",
        """CREATE TABLE batch_rows (
            batch TEXT NOT NULL, line INTEGER NOT NULL, ok INTEGER NOT NULL, row TEXT NOT NULL,
            PRIMARY KEY (batch, line))""",
        # `response` is OpenAI's object, and `messages` the conversation through it, as a chat's.
        """CREATE TABLE responses (
            id TEXT PRIMARY KEY, owner TEXT NOT NULL, created INTEGER NOT NULL, total INTEGER NOT NULL,
            response TEXT NOT NULL, messages TEXT NOT NULL)""",
    ],
    [
        # Versions that were rolled back, or dropped from a split. They come after the others, the latest last.
        "ALTER TABLE versions ADD COLUMN undone INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE versions ADD COLUMN chosen_strategy TEXT",
        _structure_declarations,
        "DELETE FROM holds",
        "ALTER TABLE holds RENAME COLUMN instance TO holder",
        # What Roundhouse put in the Hugging Face cache, and so may remove. A relative path starts at that cache.
        "CREATE TABLE downloads (path TEXT PRIMARY KEY, digest TEXT)",
        _list_downloads,
        "ALTER TABLE pulls DROP COLUMN revision",
        _allow_aliases,
        _drop_unchecked_weights,
        _close_if_keyed,
        # An owner was a key's name, and is now its hash. A key that may be younger than a response does not get it.
        """UPDATE responses SET owner = coalesce(
            (SELECT lower(hex(hash)) FROM keys
                WHERE name = responses.owner AND keys.created < json_extract(response, '$.created_at')),
            'name:' || owner) WHERE owner != ''""",
        # A response has only the items of its own request, and continues the `previous` one.
        "ALTER TABLE responses RENAME COLUMN total TO bytes",
        "ALTER TABLE responses RENAME COLUMN messages TO input",
        "ALTER TABLE responses ADD COLUMN previous TEXT",
        "ALTER TABLE responses ADD COLUMN hidden INTEGER NOT NULL DEFAULT 0",
        _itemise_conversations,
        "UPDATE responses SET bytes = length(response) + length(input)",
        "CREATE TABLE response_bytes (owner TEXT PRIMARY KEY, bytes INTEGER NOT NULL)",
        "INSERT INTO response_bytes SELECT owner, sum(bytes) FROM responses GROUP BY owner",
        "CREATE INDEX responses_by_owner ON responses (owner) WHERE NOT hidden",
        "CREATE INDEX responses_by_age ON responses (created) WHERE NOT hidden",
        "CREATE INDEX responses_by_previous ON responses (previous)",
        "ALTER TABLE batches ADD COLUMN owner TEXT NOT NULL DEFAULT ''",
    ],
    [
        "DROP TABLE reservations",
        "ALTER TABLE keys ADD COLUMN models TEXT",
        "ALTER TABLE keys ADD COLUMN tokens_per_day INTEGER",
        "ALTER TABLE keys ADD COLUMN expires INTEGER",
        "ALTER TABLE uploads ADD COLUMN expires INTEGER",
        "ALTER TABLE names ADD COLUMN made_for TEXT NOT NULL DEFAULT '[]'",
        # A `key` or a `model` is empty for requests that had none.
        """CREATE TABLE usage (
            day TEXT NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL, requests INTEGER NOT NULL,
            prompt_tokens INTEGER NOT NULL, completion_tokens INTEGER NOT NULL, errors INTEGER NOT NULL,
            PRIMARY KEY (day, key, model)) WITHOUT ROWID""",
        """CREATE TABLE history (
            instance TEXT NOT NULL, name TEXT NOT NULL, time INTEGER NOT NULL, version TEXT NOT NULL, split REAL,
            source TEXT NOT NULL, adapter TEXT, key TEXT, reason TEXT)""",
        "CREATE INDEX history_by_name ON history (instance, name)",
        _begin_history,
    ],
    [
        # The examples on which a name's next versions must not get worse, as a list in JSON.
        """CREATE TABLE kept_examples (
            instance TEXT NOT NULL, name TEXT NOT NULL, examples TEXT NOT NULL, PRIMARY KEY (instance, name))""",
        "ALTER TABLE names ADD COLUMN shadow REAL",
        "ALTER TABLE names ADD COLUMN auto INTEGER NOT NULL DEFAULT 0",
        # What each version that has been loaded is for, as JSON, by the id of its base.
        "CREATE TABLE traits (instance TEXT PRIMARY KEY, traits TEXT NOT NULL)",
    ],
]
