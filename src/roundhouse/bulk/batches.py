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
from roundhouse.core.errors import InvalidRequest, NotFound, Overloaded, fit_to_show
from roundhouse.core.system.files import flush
from roundhouse.store import uploads
from roundhouse.store.instance import Instance

log = logging.getLogger(__name__)

Json = dict[str, Any]
Execute = Callable[[Caller, str, bytes], Awaitable[Answer]]  # from a route and a line to its answer

_OPEN = ("validating", "in_progress", "finalizing", "cancelling")
_AT_ONCE = 32
_NOTE_VERSIONS = "UPDATE batches SET record = json_set(record, '$.versions', json(?)) WHERE id = ?"


class Batches:
    """A batch's record is the object that the API shows. Batches run one after another."""

    def __init__(self, instance: Instance, execute: Execute) -> None:
        self._instance, self._database, self._execute = instance.name, instance.database, execute
        rows = self._database.query("SELECT record FROM batches WHERE instance = ? ORDER BY rowid", instance.name)
        self.records: dict[str, Json] = {record["id"]: record for record in (json.loads(text) for (text,) in rows)}
        self._turn, self._tasks = asyncio.Lock(), set[asyncio.Task[None]]()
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
        self._database.query("INSERT INTO batches VALUES (?, ?, ?, ?)", *row)
        self.records[batch["id"]] = batch
        self._start(batch)
        return batch

    def cancel(self, batch: Json) -> None:
        """What has been answered is kept."""
        if batch["status"] not in ("validating", "in_progress", "cancelling", "cancelled"):
            raise InvalidRequest(f"The batch is {batch['status']}, so it cannot be cancelled.", "id")
        if batch["status"] in ("validating", "in_progress"):
            self._move(batch, "cancelling")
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
            shutil.copyfile(source, path)
        for each in (path, path.parent):
            flush(each)
        return total

    def _start(self, batch: Json) -> None:
        self._tasks.add(task := asyncio.create_task(self._run(batch)))
        task.add_done_callback(self._tasks.discard)

    def _move(self, batch: Json, status: str, **fields: Any) -> None:
        changes = {"status": status, f"{status}_at": batch.get(f"{status}_at") or int(time.time()), **fields}
        self._database.query("UPDATE batches SET record = ? WHERE id = ?", json.dumps(batch | changes), batch["id"])
        batch |= changes

    async def _run(self, batch: Json) -> None:
        query, counts = self._database.query, batch["request_counts"]
        tally = dict(query("SELECT ok, count(*) FROM batch_rows WHERE batch = ? GROUP BY ok", batch["id"]))
        counts |= {"completed": tally.get(1, 0), "failed": tally.get(0, 0)}
        try:
            if batch["status"] in ("validating", "in_progress"):
                answering = self._answering[batch["id"]] = asyncio.create_task(self._answer_all(batch))
                try:
                    await asyncio.wait([answering])
                finally:
                    self._answering.pop(batch["id"]).cancel()
                if not answering.cancelled():
                    answering.result()
            if batch["status"] != "cancelling":
                self._move(batch, "finalizing")
            await asyncio.to_thread(self._finish, batch)
        except Exception as error:  # such as a full disk. On disk it stays open, so the next start goes on with it.
            problem = {"code": (shown := fit_to_show(error)).code, "message": shown.message}
            batch |= {
                "status": "failed",
                "failed_at": int(time.time()),
                "errors": {"object": "list", "data": [problem]},
            }

    async def _answer_all(self, batch: Json) -> None:
        async with self._turn, asyncio.TaskGroup() as group:
            self._move(batch, "in_progress")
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
                        self._keep(batch, number, custom_id, _REPEATED if repeated else await attempts.answer(ask))
                    await asyncio.sleep(0)

            for _ in range(_AT_ONCE):
                group.create_task(work())

    def _keep(self, batch: Json, number: int, custom_id: str | None, answer: Answer) -> None:
        status, body = answer
        identity = f"batch_req_{batch['id'][6:]}_{number}"
        error = (
            None
            if status == 200
            else {"code": body["error"]["code"], "message": f"Line {number}: {body['error']['message']}"}
        )
        row = {"id": identity, "custom_id": custom_id, "error": error}
        row["response"] = {"status_code": status, "request_id": identity, "body": body}
        with self._database.transaction(durable=False):
            self._database.query(
                "INSERT INTO batch_rows VALUES (?, ?, ?, ?)", batch["id"], number, not error, json.dumps(row)
            )
            self._database.query(_NOTE_VERSIONS, json.dumps(batch["versions"]), batch["id"])
        batch["request_counts"]["failed" if error else "completed"] += 1

    def _finish(self, batch: Json) -> None:
        files = {}
        for ok, kind in ((True, "output"), (False, "error")):
            with tempfile.TemporaryFile(dir=self._input(batch).parent) as file:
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
                    files[f"{kind}_file_id"] = uploads.add(self._database, file, name, "batch_output", identity).id
        with self._database.transaction():
            self._database.query("DELETE FROM batch_rows WHERE batch = ?", batch["id"])
            self._move(batch, "cancelled" if batch["status"] == "cancelling" else "completed", **files)
        self._input(batch).unlink(missing_ok=True)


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
