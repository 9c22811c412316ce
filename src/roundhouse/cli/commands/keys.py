"""`keys` and `usage`. Keys belong to the home, and a running server sees a change at its next request."""

import json
import re
import sys
import time
from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import urlencode

import typer

from roundhouse.cli.app import Json, Port, app, call, home_database
from roundhouse.cli.display import print_table

group = typer.Typer(no_args_is_help=True, help="Make, list and revoke API keys.", rich_markup_mode=None)
app.add_typer(group, name="keys")

KeyName = Annotated[str, typer.Argument(help="Who or what uses the key.")]


@group.command()
def create(
    name: KeyName,
    admin: Annotated[bool, typer.Option("--admin", help="Let it manage models too.")] = False,
    rate: Annotated[int | None, typer.Option(help="The most requests a minute.")] = None,
    models: Annotated[list[str] | None, typer.Option(metavar="A,B", help="The only names that it may ask.")] = None,
    tokens_per_day: Annotated[int | None, typer.Option(help="Of prompts and answers together.")] = None,
    expires: Annotated[str | None, typer.Option(metavar="DATE", help="Its last day, in UTC.")] = None,
    as_json: Json = False,
) -> None:
    """Print a new key, this once. From the first key on, every request needs one."""
    from roundhouse.core.formats.dates import parse_end
    from roundhouse.pool.settings import check_name
    from roundhouse.store import keys

    names = models and [each for each in re.split(r"[,;\s]+", ",".join(models)) if each]
    for each in names or [""] * bool(models):
        check_name(each)
    end = None if expires is None else parse_end("--expires", expires)
    secret = keys.create(
        home_database(), name, "admin" if admin else "inference", rate, names or None, tokens_per_day, end
    )
    if end is not None and end <= time.time():
        print("That date has passed, so the key is refused already.", file=sys.stderr)
    print(json.dumps({"name": name, "key": secret}) if as_json else secret)


@group.command("list")
def list_keys(as_json: Json = False) -> None:
    """List the keys' names and limits."""
    from roundhouse.store import keys

    found = keys.read(home_database())
    if as_json:
        print(json.dumps({"keys": [key.shown for key in found]}))
        return
    rows = []
    for key in found:
        last = key.expires and f"{datetime.fromtimestamp(key.expires - 1, UTC):%F %R} UTC"
        limits = [key.rate, ",".join(key.models or ()), key.tokens_per_day, last]
        rows.append([key.name, key.role, *limits, datetime.fromtimestamp(key.created).date()])
    print_table(["NAME", "ROLE", "RATE", "MODELS", "TOKENS A DAY", "UNTIL", "CREATED"], rows)


@group.command()
def revoke(name: KeyName, as_json: Json = False) -> None:
    """Make a key invalid. Without its last key, a server stays closed."""
    from roundhouse.store import keys

    keys.revoke(home_database(), name)
    print(json.dumps({"name": name}) if as_json else f"Revoked {name}.")


@group.command("open")
def open_home(as_json: Json = False) -> None:
    """Let local callers in without a key again, once every key is revoked."""
    from roundhouse.store import keys

    keys.open_home(home_database())
    print(json.dumps({"open": True}) if as_json else "A server on loopback now needs no key.")


@app.command()
def usage(
    since: Annotated[str | None, typer.Option(metavar="DATE", help="The first day, in UTC.")] = None,
    key: Annotated[str | None, typer.Option(help="Only this key's.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this name's.")] = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Show requests, tokens and errors by key, name and day."""
    query = urlencode({name: each for name, each in {"since": since, "key": key, "model": model}.items() if each})
    rows = call(port, "GET", f"/admin/usage?{query}")["usage"]
    if as_json:
        print(json.dumps(rows))
        return
    counts = ("requests", "prompt_tokens", "completion_tokens", "errors")
    print_table(
        ["DAY", "KEY", "MODEL", *(each.upper().replace("_", " ") for each in counts)],
        [[row["day"], row["key"], row["model"], *(str(row[each]) for each in counts)] for row in rows],
    )
