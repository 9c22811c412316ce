"""`roundhouse eval`."""

import json
import os
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from roundhouse.cli.app import Json, Port, app, call
from roundhouse.cli.commands.data import (
    AnswerColumn,
    Encoding,
    IgnoreColumns,
    PromptColumn,
    Sheet,
    SkipInvalid,
    SystemColumn,
)
from roundhouse.cli.display import brief, print_table
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system.logs import printable

_READING = ("prompt_column", "answer_column", "system_column", "ignore_columns", "sheet", "encoding", "skip_invalid")
_WIDEST = 12  # labels in a confusion table that is printed


@app.command("eval")
def evaluate(
    context: typer.Context,
    given: Annotated[
        list[str], typer.Argument(metavar="NAME... FILE", help="Names, NAME@VERSION or URLs; then the data.")
    ],
    scores: Annotated[
        list[str] | None,
        typer.Option("--score", help="Such as exact_match; the first decides.  [default: all that apply]"),
    ] = None,
    source: Annotated[
        str | None, typer.Option("--from", help="Instead of a file, this name's recorded traffic.")
    ] = None,
    pattern: Annotated[str | None, typer.Option(help="A regular expression that an answer should match.")] = None,
    judge: Annotated[str | None, typer.Option(help="A model that says whether each answer is right.")] = None,
    limit: Annotated[int | None, typer.Option(help="Use only so many examples, drawn by chance.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="[default: about twice the expected answer]")] = None,
    rows: Annotated[int, typer.Option(min=0, help="How many of the rows that differ to show.")] = 10,
    prompt_column: PromptColumn = None,
    answer_column: AnswerColumn = None,
    system_column: SystemColumn = None,
    ignore_columns: IgnoreColumns = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    skip_invalid: SkipInvalid = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Score what models answer to a file's examples, and say which is better."""
    from roundhouse.training.data.sources import anchored

    first = next((index for index, each in enumerate(given) if index and os.path.isfile(each)), len(given) - 1)
    if not (first := len(given) if source else first):
        raise InvalidRequest("Write: roundhouse eval NAME [NAME ...] FILE")
    body: dict[str, Any] = {
        "models": given[:first],
        "data": list(map(anchored, given[first:])) or None,
        "from": source,
        "scores": scores or [],
    }
    body |= {key: context.params[key] for key in ("pattern", "judge", "limit", "max_tokens")}
    options = {key: context.params[key] for key in _READING if context.params[key]}
    report = call(port, "POST", "/admin/evals", {**body, "options": options})
    for note in report["notes"]:
        print(printable(note), file=sys.stderr)
    print(json.dumps(report)) if as_json else _print(report, rows)


def _print(report: Mapping[str, Any], most: int) -> None:
    models, names = report["models"], [each["name"] for each in report["models"]]
    print(printable(report["verdict"]), end="\n\n")
    lines = [[name.replace("_", " "), *(_score(each, name) for each in models)] for name in models[0]["scores"]]
    lines.append(
        ["tokens a second", *(each["tokens_per_second"] and f"{each['tokens_per_second']:.0f}" for each in models)]
    )
    lines.append(["median seconds", *(f"{each['median_seconds']:.2f}" for each in models)])
    troubles = {"cut": "answers cut short", "errors": "errors"}
    lines += [
        [label, *(each[key] for each in models)] for key, label in troubles.items() if any(each[key] for each in models)
    ]
    print_table(["SCORE (95% INTERVAL)", *names], lines)
    for model in models:
        if model["first_error"]:
            print(printable(f"\nThe first error of {model['name']}: {model['first_error']}"))
        if (table := model["confusion"]) and len(table) <= _WIDEST:
            said = [*dict.fromkeys([*table, *(label for row in table.values() for label in row)])]
            print(printable(f"\nWhat {model['name']} answered:"))
            cells = [[brief(label, 20), *map(row.get, said)] for label, row in table.items()]
            print_table(["EXPECTED", *(printable(brief(each, 12)) for each in said)], cells)
    if shown := report["differences"][:most]:
        print(f"\n{len(shown)} of the {report['differing']} answers that {'differ' if names[1:] else 'are not right'}:")
        cells = [[each["row"], *map(brief, [each["prompt"], each["expected"], *each["answers"]])] for each in shown]
        print_table(["ROW", "PROMPT", "EXPECTED", *names], cells)


def _score(model: Mapping[str, Any], name: str) -> str:
    if name not in model["scores"]:
        return ""
    return "{:.1%} ({:.1%} to {:.1%})".format(model["scores"][name], *model["intervals"][name])
