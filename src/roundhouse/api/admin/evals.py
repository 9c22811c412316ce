"""`POST /admin/evals`: which model is better on a file of examples."""

import asyncio
import json
from dataclasses import replace
from itertools import islice
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import Field

from roundhouse.api.admin.datasets import data_files, read_with
from roundhouse.api.admin.following import follow
from roundhouse.api.http.body import AdminBody, read_json, validate
from roundhouse.core import limits
from roundhouse.core.checks import check_list, check_text, check_whole
from roundhouse.core.errors import InvalidRequest, from_code
from roundhouse.core.events import Progress
from roundhouse.evals import comparison
from roundhouse.evals.asking import Contestant
from roundhouse.evals.cases import cases_of
from roundhouse.evals.comparison import Scoring
from roundhouse.evals.contestants import contestant_of
from roundhouse.pool.pool import Pool
from roundhouse.store import uploads
from roundhouse.store.traffic import Filter
from roundhouse.traffic.examples import is_approved, to_judge
from roundhouse.traffic.filters import read_filter
from roundhouse.traffic.recorder import Recorder
from roundhouse.training.options import Options

_RECORDS = 500


class Eval(AdminBody):
    models: list[str]  # each a name, NAME@VERSION, or a URL, with #MODEL if that server has several
    data: str | list[str] | None = None  # paths on the server, or datasets' ids on Hugging Face
    file: str | None = None  # or else an upload's id
    traffic: str | None = Field(default=None, alias="from")  # or else a name, whose latest records are used
    scores: list[str] = Field(default_factory=list)
    pattern: str | None = None
    judge: str | None = None
    limit: int | None = None
    max_tokens: int | None = None
    options: dict[str, Any] = Field(default_factory=dict)  # for reading the data


def add_routes(app: FastAPI, pool: Pool, recorder: Recorder) -> None:
    @app.post("/admin/evals")
    async def evaluate(request: Request) -> Response:
        run = _Run(pool, recorder, validate(Eval, await read_json(request)))
        return await follow(request, run.report(), lambda: "Reading the data", lambda: run.progress, goes_on=False)


class _Run:
    def __init__(self, pool: Pool, recorder: Recorder, body: Eval) -> None:
        check_list("models", body.models, 1, limits.EVAL_MODELS)
        check_text("models", "".join([*body.models, body.judge or "", body.pattern or ""]))
        check_whole("limit", body.limit, 1, limits.EVAL_ROWS)
        check_whole("max_tokens", body.max_tokens, 1, limits.TOKENS)
        Options.read(body.options)
        self._pool, self._recorder, self._body = pool, recorder, body
        self.progress: Progress | None = None

    async def report(self) -> dict[str, Any]:
        body, contestants = self._body, [await contestant_of(self._pool, each) for each in self._body.models]
        judge = await contestant_of(self._pool, body.judge) if body.judge else None
        scoring = Scoring(body.scores, body.pattern, judge, body.max_tokens)
        found = await self._read()
        places, examples = zip(*found["examples"], strict=True)
        if not (cases := await asyncio.to_thread(cases_of, examples)):
            raise InvalidRequest("The data is plain text, which has no prompts to answer.", "data")
        if not (scoring.asked or any(each.turn for each in cases)):
            raise InvalidRequest(
                "The data has no answers to compare with. Name their column with --answer-column, or give --judge, "
                "--pattern or --score valid_json.",
                "scores",
            )
        results = []
        for name, contestant in zip(body.models, contestants, strict=True):
            self._count(f"Asking {name}", len(cases) * (2 if judge else 1), contestant, judge)
            results.append(result := await comparison.run(contestant, cases, scoring))
            if all(each.error for each in result.answers):
                raise InvalidRequest(f"{name} answered nothing: {result.answers[0].error}", "models")
            if all(each is None for each in result.main):
                cause = "said neither yes nor no" if scoring.asked[0] == "judge" else "applies to none of the examples"
                raise InvalidRequest(f"The score {scoring.asked[0]} {cause}.", "scores")
        report = await asyncio.to_thread(comparison.report, body.models, cases, places, results)
        for model, contestant in zip(report["models"], contestants, strict=True):
            model["version"] = contestant.spec.version
        return report | {"notes": found["notes"]}

    async def _read(self) -> dict[str, Any]:
        body, database = self._body, self._pool.instance.database
        if sum(each is not None for each in (body.data, body.file, body.traffic)) != 1:
            raise InvalidRequest("Give one of data, file and from.", "data")
        if body.traffic is not None:
            await self._recorder.flush()
            return await asyncio.to_thread(
                self._recorded, read_filter(body.options | {"name": self._pool.resolved(body.traffic)})
            )
        if body.file is not None:
            upload = uploads.find(database, body.file, "file")
            files = [(uploads.path_of(database, upload.id), upload.filename)]
        else:
            files = await data_files("data", body.data or [], ["test", "validation", "train"])
        order = {"files": [(str(path), label) for path, label in files], "options": body.options, "limit": body.limit}
        found: dict[str, Any] = await asyncio.to_thread(json.loads, await read_with("sample", order))
        if "error" in found:
            raise from_code(*found["error"])
        return found

    def _recorded(self, wanted: Filter) -> dict[str, Any]:
        """Without a judge or a pattern, only answers that people approved or corrected can be scored."""
        body = self._body
        is_open = body.judge or body.pattern or "valid_json" in (body.scores or ())
        records = self._recorder.records.each(wanted if is_open else replace(wanted, verdict="rated"))
        usable = (
            (each.id, example) for each in records if (is_open or is_approved(each)) and (example := to_judge(each))
        )
        if not (examples := list(islice(usable, body.limit or _RECORDS))):
            raise InvalidRequest(
                f"{wanted.name} has no recorded answer{' that is approved or corrected' * (not is_open)}.", "from"
            )
        return {
            "examples": examples,
            "notes": [f"The latest {len(examples)} records were used, with the answers that they have."],
        }

    def _count(self, task: str, total: int, *contestants: Contestant | None) -> None:
        def advance() -> None:
            assert self.progress
            self.progress = Progress(task, self.progress.done + 1, total)

        self.progress = Progress(task, 0, total)
        for each in filter(None, contestants):
            each.advance = advance
