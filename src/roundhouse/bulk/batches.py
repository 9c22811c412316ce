"""OpenAI's batches. Each answer is a row of the database, so a server that was killed goes on where it was."""

import asyncio
import json
import logging
import secrets
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from roundhouse.bulk.attempts import Answer, Attempts
from roundhouse.bulk.lines import read_lines
from roundhouse.core import limits
from roundhouse.core.callers import Caller
from roundhouse.core.errors import InvalidRequest, NotFound, Overloaded, StorageError, fit_to_show
from roundhouse.core.system.files import flush, replacing, writing_to
from roundhouse.store import uploads
from roundhouse.store.instance import Instance

log = logging.getLogger(__name__)

Json = dict[str, Any]
Execute = Callable[[Caller, str, bytes], Awaitable[Answer]]  # from a route and a line to its answer

_OPEN = ("validating", "in_progress", "finalizing", "cancelling")
_BEFORE = dict.fromkeys(("in_progress", "finalizing", "cancelling"), _OPEN[:2])
_AT_ONCE = 32
_LONGEST_PAUSE = 10  # seconds between two tries at storing
_NOTE_VERSIONS = "UPDATE batches SET record = json_set(record, '$.versions', json(?)) WHERE id = ?"


class Batches:
    """A batch's record is the object that the API shows. Batches run one after another."""

    def __init__(self, instance: Instance, execute: Execute) -> None:
        self._instance, self._database, self._execute = instance.name, instance.database, execute
        rows = self._database.query("SELECT record FROM batches WHERE instance = ? ORDER BY rowid", instance.name)
        self.records: dict[str, Json] = {record["id"]: record for record in (json.loads(text) for (text,) in rows)}
        self._turn, self._tasks = asyncio.Lock(), set[asyncio.Task[None]]()
        self._moving = asyncio.Lock()
        self._answering: dict[str, asyncio.Task[None]] = {}

    def resume(self) -> None:
        for batch in self.records.values():
            if batch["status"] in _OPEN:
                self._start(batch)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def find(self, identity: str) -> Json:
        if identity not in self.records:
            raise NotFound(f"There is no batch {identity!r:.80}.", "id")
        return self.records[identity]

    async def create(self, upload: uploads.Upload, fields: Json, owner: str) -> Json:
        if sum(each["status"] in _OPEN for each in self.records.values()) >= limits.OPEN_JOBS:
            raise Overloaded(f"{limits.OPEN_JOBS} batches are open already.")
        batch = {"id": f"batch_{secrets.token_hex(12)}", "object": "batch", "input_file_id": upload.id, **fields}
        batch |= {"status": "validating", "created_at": int(time.time()), "output_file_id": None, "error_file_id": None}
        total = await asyncio.to_thread(self._take_input, upload, self._input(batch))
        batch["request_counts"] = {"total": total, "completed": 0, "failed": 0}
        row = (batch["id"], self._instance, json.dumps(batch), owner)
        try:
            await self._database.write(self._database.query, "INSERT INTO batches VALUES (?, ?, ?, ?)", *row)
        except StorageError:
            self._input(batch).unlink()
            raise
        self.records[batch["id"]] = batch
        self._start(batch)
        return batch

    async def cancel(self, batch: Json) -> None:
        """What has been answered is kept."""
        if batch["status"] not in ("validating", "in_progress", "cancelling", "cancelled"):
            raise InvalidRequest(f"The batch is {batch['status']}, so it cannot be cancelled.", "id")
        if batch["status"] in ("validating", "in_progress"):
            await self._move(batch, "cancelling")
            if answering := self._answering.get(batch["id"]):
                answering.cancel()

    def _input(self, batch: Json) -> Path:
        return self._database.home.path / "batches" / f"{batch['id']}.jsonl"

    def _take_input(self, upload: uploads.Upload, path: Path) -> int:
        """A copy, since the upload may be deleted meanwhile."""
        source = uploads.path_of(self._database, upload.id)
        if not 0 < (total := sum(1 for _ in read_lines(source))) <= limits.BATCH_LINES:
            raise InvalidRequest(f"A batch must have 1 to {limits.BATCH_LINES} lines, not {total}.", "input_file_id")
        try:
            path.hardlink_to(source)
        except OSError:
            with source.open("rb") as original, replacing(path) as copy:
                shutil.copyfileobj(original, copy)
        for each in (path, path.parent):
            flush(each)
        return total

    def _start(self, batch: Json) -> None:
        self._tasks.add(task := asyncio.create_task(self._run(batch)))
        task.add_done_callback(self._tasks.discard)

    async def _move(self, batch: Json, status: str, **fields: Any) -> None:
        """On disk first. A move that another has overtaken is not made."""
        async with self._moving:
            if batch["status"] not in _BEFORE.get(status, _OPEN):
                return
            changes = {"status": status, f"{status}_at": batch.get(f"{status}_at") or int(time.time()), "errors": None}
            await self._database.write(self._write, batch["id"], json.dumps(batch | changes | fields), status in _OPEN)
            batch |= changes | fields

    def _write(self, identity: str, record: str, is_open: bool) -> None:
        with self._database.transaction():
            self._database.query("UPDATE batches SET record = ? WHERE id = ?", record, identity)
            if not is_open:
                self._database.query("DELETE FROM batch_rows WHERE batch = ?", identity)

    async def _run(self, batch: Json) -> None:
        """While nothing can be stored, it stays open and its `errors` say why. Any other fault ends it for good."""
        fault, pause = None, 1
        while batch["status"] in _OPEN:
            try:
                await (self._move(batch, "failed", errors=fault) if fault else self._advance(batch))
            except Exception as error:
                shown = fit_to_show(error)
                batch["errors"] = {"object": "list", "data": [{"code": shown.code, "message": shown.message}]}
                fault = fault if isinstance(shown, StorageError) else batch["errors"]
                await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        self._input(batch).unlink(missing_ok=True)

    async def _advance(self, batch: Json) -> None:
        self._recount(batch)
        if batch["status"] in ("validating", "in_progress"):
            answering = self._answering[batch["id"]] = asyncio.create_task(self._answer_all(batch))
            try:
                await asyncio.wait([answering])
            finally:
                self._answering.pop(batch["id"]).cancel()
            if not answering.cancelled():
                answering.result()
        await self._move(batch, "finalizing")
        await self._database.write(lambda: None)  # behind the rows that were on their way when it was cancelled
        self._recount(batch)
        files = await asyncio.to_thread(self._write_files, batch)
        await self._move(batch, "cancelled" if batch["status"] == "cancelling" else "completed", **files)

    def _recount(self, batch: Json) -> None:
        tally = dict(
            self._database.query("SELECT ok, count(*) FROM batch_rows WHERE batch = ? GROUP BY ok", batch["id"])
        )
        batch["request_counts"] |= {"completed": tally.get(1, 0), "failed": tally.get(0, 0)}

    async def _answer_all(self, batch: Json) -> None:
        async with self._turn, asyncio.TaskGroup() as group:
            await self._move(batch, "in_progress")
            done = {
                line for (line,) in self._database.query("SELECT line FROM batch_rows WHERE batch = ?", batch["id"])
            }
            left, attempts = _labelled(self._input(batch)), Attempts()
            [(owner,)] = self._database.query("SELECT owner FROM batches WHERE id = ?", batch["id"])
            caller = Caller(owner, versions=batch.setdefault("versions", {}))

            async def work() -> None:
                for number, line, custom_id, repeated in left:
                    if number not in done:
                        ask = partial(self._execute, caller, batch["endpoint"], line)
                        await self._keep(
                            batch, number, custom_id, _REPEATED if repeated else await attempts.answer(ask)
                        )
                    await asyncio.sleep(0)

            for _ in range(_AT_ONCE):
                group.create_task(work())

    async def _keep(self, batch: Json, number: int, custom_id: str | None, answer: Answer) -> None:
        status, body = answer
        identity = f"batch_req_{batch['id'][6:]}_{number}"
        error = (
            None
            if status == 200
            else {"code": body["error"]["code"], "message": f"Line {number}: {body['error']['message']}"}
        )
        row = {"id": identity, "custom_id": custom_id, "error": error}
        row["response"] = {"status_code": status, "request_id": identity, "body": body}
        text, versions = json.dumps(row), json.dumps(batch["versions"])

        def write() -> None:
            with self._database.transaction(durable=False):
                self._database.query(
                    "REPLACE INTO batch_rows VALUES (?, ?, ?, ?)", batch["id"], number, not error, text
                )
                self._database.query(_NOTE_VERSIONS, versions, batch["id"])

        await self._database.write(write)
        batch["request_counts"]["failed" if error else "completed"] += 1

    def _write_files(self, batch: Json) -> dict[str, str]:
        files, folder, seconds = {}, self._input(batch).parent, (batch.get("output_expires_after") or {}).get("seconds")
        for ok, kind in ((True, "output"), (False, "error")):
            with writing_to(folder), tempfile.TemporaryFile(dir=folder) as file:
                last, page = (
                    0,
                    "SELECT line, row FROM batch_rows WHERE batch = ? AND ok = ? AND line > ? ORDER BY line LIMIT 500",
                )
                while rows := self._database.query(page, batch["id"], ok, last):
                    file.writelines(f"{row}\n".encode() for _, row in rows)
                    last = rows[-1][0]
                if last:
                    file.seek(0)
                    name, identity = f"{batch['id']}_{kind}.jsonl", f"file-{batch['id'][6:]}{kind}"
                    files[f"{kind}_file_id"] = uploads.add(
                        self._database, file, name, "batch_output", identity, seconds
                    ).id
        return files


_REPEATED = 400, {"error": {"code": "duplicate_custom_id", "message": "An earlier line has this custom_id."}}


def _labelled(path: Path) -> Iterator[tuple[int, bytes, str | None, bool]]:
    seen = set[int]()
    for number, line in read_lines(path):
        try:
            custom_id = json.loads(line)["custom_id"]
        except (ValueError, KeyError, TypeError, RecursionError):
            custom_id = None  # running it says what is wrong
        if isinstance(custom_id, str):
            yield number, line, custom_id, hash(custom_id) in seen
            seen.add(hash(custom_id))
        else:
            yield number, line, None, False
