"""`traffic` and `split`: what a name has answered, and how the two sides of its split are doing."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Any

import typer

from roundhouse.cli.app import Auto, Expect, Json, Name, Port, app, call
from roundhouse.cli.commands.models import report
from roundhouse.cli.display import brief, print_table
from roundhouse.core import limits
from roundhouse.core.errors import InvalidRequest
from roundhouse.core.system.logs import printable

Since = Annotated[str | None, typer.Option(help="Of the traffic: from this date or time on, or such as 7d.")]
Until = Annotated[str | None, typer.Option(help="Of the traffic: through this date or time.")]
MinScore = Annotated[float | None, typer.Option(help="Of the traffic: what is corrected, or has this score or more.")]
Metadata = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="Of the traffic: what has this metadata.")
]
_LISTED = 20


def read_metadata(pairs: Sequence[str]) -> dict[str, str]:
    for pair in (pair for pair in pairs if "=" not in pair):
        raise InvalidRequest(f"Write --metadata {pair}=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs)


@app.command()
def traffic(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(help="A model's name.  [default: all]")] = None,
    since: Since = None,
    until: Until = None,
    min_score: MinScore = None,
    metadata: Metadata = None,
    verdict: Annotated[str | None, typer.Option(help="rated, unrated, good, bad or corrected.")] = None,
    user: Annotated[str | None, typer.Option(help="As the requests said.")] = None,
    version: str | None = None,
    identity: Annotated[str | None, typer.Option("--id", help="Of one answer.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help=f"[default: {_LISTED}, or all with --json]")] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete them for good, instead.")] = False,
    port: Port = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line for each, which train and eval read.")] = False,
) -> None:
    """List recorded conversations, the latest first. The setting record=true keeps a name's."""
    from roundhouse.core.examples import written

    wanted = {key: context.params[key] for key in ("name", "since", "until", "min_score", "verdict", "user", "version")}
    wanted |= {"id": identity, "metadata": read_metadata(metadata or [])}
    if delete and limit:
        raise InvalidRequest("--delete takes no --limit: it deletes all that the other flags choose.")
    if delete:
        answer = call(port, "POST", "/admin/traffic/delete", wanted)
        print(json.dumps(answer) if as_json else f"Deleted {answer['deleted']} records.")
    elif as_json:
        for line in _lines(port, wanted, limit or sys.maxsize):
            print(json.dumps(line))
    else:
        rows = []
        for line in _lines(port, wanted, limit or _LISTED):
            facts, (*_, asked, said) = line["record"], line["messages"]
            score = None if facts["score"] is None else f"{facts['score']:g}"
            texts = [written(asked) if isinstance(asked["content"], str) else "(a picture)", written(facts["answer"])]
            feedback = f"corrected: {brief(written(said), 30)}" if facts["corrected"] else score
            rows.append([f"{datetime.fromtimestamp(facts['time']):%F %T}", line["id"], *map(brief, texts), feedback])
        print_table(["WHEN", "ID", "PROMPT", "ANSWER", "FEEDBACK"], rows)


def _lines(port: int | None, wanted: Mapping[str, Any], left: int) -> Iterator[dict[str, Any]]:
    from roundhouse.cli.client import connect

    with connect(port) as client:
        page: dict[str, Any] = {"next": None}
        while left:
            body = {**wanted, "limit": min(left, limits.TRAFFIC_PAGE), "after": page["next"]}
            yield from (page := client.call("POST", "/admin/traffic/list", body))["records"]
            left = left - len(page["records"]) if page["next"] else 0
    if page["dropped"]:
        print(
            f"{page['dropped']} more were dropped since the server started: the disk could not take them.",
            file=sys.stderr,
        )


@app.command()
def split(
    name: Name,
    weight: Annotated[
        float | None, typer.Argument(help="The newer version's share: 1 keeps it alone, 0 drops it.")
    ] = None,
    auto: Auto = None,
    expect: Expect = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Show how the two sides of a split are doing; or move it, or end it."""
    if weight is not None or auto is not None:
        report(
            call(port, "POST", "/admin/split", {"name": name, "weight": weight, "auto": auto, "expect": expect}),
            as_json,
        )
        return
    found = call(port, "GET", f"/admin/split/{name}")
    if as_json:
        print(json.dumps(found))
        return
    shares = [
        f"{1 - found['weight']:.0%}",
        f"{found['weight']:.0%}" if found["shadow"] is None else f"copies of {found['shadow']:.0%}",
    ]
    rows = [
        [
            each["version"],
            share,
            str(each["requests"]),
            _shown(each["error_rate"], ".1%"),
            _shown(each["median_seconds"], ".2f"),
            str(each["ratings"]),
            _shown(each["feedback"], ".0%"),
        ]
        for each, share in zip(found["sides"], shares, strict=True)
    ]
    print(printable(found["verdict"]), *["It ends by itself once a difference is clear."] * found["auto"], end="\n\n")
    print_table(["VERSION", "SHARE", "REQUESTS", "ERRORS", "MEDIAN SECONDS", "RATINGS", "FEEDBACK"], rows)


def _shown(estimate: Sequence[float] | None, form: str) -> str:
    return "{} ({} to {})".format(*(format(each, form) for each in estimate)) if estimate else ""
