"""The command-line application, and the options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import roundhouse
from roundhouse.cli.overview import Overview

if TYPE_CHECKING:
    from roundhouse.store.database import Database

app = typer.Typer(
    cls=Overview, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)

Source = Annotated[str, typer.Argument(help="A Hugging Face id, a folder, a file, an installed module or a URL.")]
Name = Annotated[str, typer.Argument(help="A model's name.")]
Port = Annotated[int | None, typer.Option("--port", "-p", help="The server's port.  [default: 8866]")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Strategy = Annotated[str | None, typer.Option(help="Where and how a model runs, such as 'cpu fp32i8' or 'cuda fp16'.")]
Expect = Annotated[str | None, typer.Option(metavar="VERSION", help="Change nothing unless the name serves this.")]
Shadow = Annotated[bool | None, typer.Option("--shadow", help="Send it only copies: of all requests, or of --split.")]
Auto = Annotated[bool | None, typer.Option("--auto/--no-auto", help="End the split once the difference is clear.")]
Adapter = Annotated[str | None, typer.Option(help="A LoRA adapter for it, in PEFT's format.")]


def call(port: int | None, method: str, path: str, body: object = None, *, live: bool = False) -> Any:
    """One request to the server, which must be `live`, or else may be a temporary one."""
    from roundhouse.cli.client import Client, connect, running

    if live:
        return Client(running(port)).call(method, path, body)
    with connect(port) as client:
        return client.call(method, path, body)


def packages_of(script: Path) -> Path | None:
    """Install what a module's or a pipeline's script depends on, for a command that imports it."""
    from roundhouse.cli.display import Bars
    from roundhouse.core import environments
    from roundhouse.store.home import Home
    from roundhouse.store.resolving import requirements

    with Bars() as bars:
        lock = requirements.locked(home := Home.find(), script, bars.report) if script.is_file() else None
        return lock and environments.installed(lock, home.cache, script.parent, bars.report)


def home_database() -> "Database":
    from roundhouse.store.database import Database
    from roundhouse.store.home import Home

    return Database(Home.find())


def _show_version(asked: bool) -> None:
    if asked:
        print(roundhouse.__version__)
        raise typer.Exit


@app.callback()
def root(version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False) -> None:
    """Serve models, swap them under traffic, chain them into pipelines and fine-tune them."""
