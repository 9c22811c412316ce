"""`POST /admin/evals`: which model is better on a file of examples."""

import asyncio
import json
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
from roundhouse.training.options import Options


class Eval(AdminBody):
    models: list[str]  # each a name, NAME@VERSION, or a URL, with #MODEL if that server has several
    data: str | list[str] | None = None  # paths on the server, or datasets' ids on Hugging Face
    file: str | None = None  # or else an upload's id
    scores: list[str] = Field(default_factory=list)
    pattern: str | None = None
    judge: str | None = None
    limit: int | None = None
    max_tokens: int | None = None
    options: dict[str, Any] = Field(default_factory=dict)  # for reading the data


def add_routes(app: FastAPI, pool: Pool) -> None:
    @app.post("/admin/evals")
    async def evaluate(request: Request) -> Response:
        run = _Run(pool, validate(Eval, await read_json(request)))
        return await follow(request, run.report(), lambda: "Reading the data", lambda: run.progress, goes_on=False)


class _Run:
    def __init__(self, pool: Pool, body: Eval) -> None:
        check_list("models", body.models, 1, limits.EVAL_MODELS)
        check_text("models", "".join([*body.models, body.judge or "", body.pattern or ""]))
        check_whole("limit", body.limit, 1, limits.EVAL_ROWS)
        check_whole("max_tokens", body.max_tokens, 1, limits.TOKENS)
        Options.read(body.options)
        self._pool, self._body = pool, body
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
        if body.file is not None and body.data is None:
            upload = uploads.find(database, body.file, "file")
            files = [(uploads.path_of(database, upload.id), upload.filename)]
        elif body.data is not None and body.file is None:
            files = await data_files("data", body.data, ["test", "validation", "train"])
        else:
            raise InvalidRequest("Give either data or file.", "data")
        order = {"files": [(str(path), label) for path, label in files], "options": body.options, "limit": body.limit}
        found: dict[str, Any] = await asyncio.to_thread(json.loads, await read_with("sample", order))
        if "error" in found:
            raise from_code(*found["error"])
        return found

    def _count(self, task: str, total: int, *contestants: Contestant | None) -> None:
        def advance() -> None:
            assert self.progress
            self.progress = Progress(task, self.progress.done + 1, total)

        self.progress = Progress(task, 0, total)
        for each in filter(None, contestants):
            each.advance = advance
