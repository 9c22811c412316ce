"""`roundhouse keys`. They belong to the home, and a running server sees a change at its next request."""

import json
from datetime import datetime
from typing import Annotated

import typer

from roundhouse.cli.app import Json, app, home_database
from roundhouse.cli.display import print_table

group = typer.Typer(no_args_is_help=True, help="Make, list and revoke API keys.", rich_markup_mode=None)
app.add_typer(group, name="keys")

KeyName = Annotated[str, typer.Argument(help="Who or what uses the key.")]


@group.command()
def create(
    name: KeyName,
    admin: Annotated[bool, typer.Option("--admin", help="Let it manage models too.")] = False,
    rate: Annotated[int | None, typer.Option(help="The most requests a minute.")] = None,
    as_json: Json = False,
) -> None:
    """Print a new key, this once. From the first key on, every request needs one."""
    from roundhouse.store import keys

    secret = keys.create(home_database(), name, "admin" if admin else "inference", rate)
    print(json.dumps({"name": name, "key": secret}) if as_json else secret)


@group.command("list")
def list_keys(as_json: Json = False) -> None:
    """List the keys' names."""
    from roundhouse.store import keys

    found = keys.read(home_database())
    if as_json:
        print(
            json.dumps(
                {"keys": [{"name": k.name, "role": k.role, "rate": k.rate, "created": k.created} for k in found]}
            )
        )
    else:
        rows = [[key.name, key.role, key.rate, datetime.fromtimestamp(key.created).date()] for key in found]
        print_table(["NAME", "ROLE", "RATE", "CREATED"], rows)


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
