"""`apply`, `backup` and `restore`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from roundhouse.cli.app import Json, Port, app, home_database
from roundhouse.cli.display import Bars
from roundhouse.core.errors import RoundhouseError
from roundhouse.core.formats.sizes import show_size
from roundhouse.core.system.logs import printable

Backup = Annotated[Path, typer.Argument(help="A ZIP file.")]


@app.command()
def apply(
    file: Annotated[Path | None, typer.Argument(help="[default: the file that the server started with]")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what differs.")] = False,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Bring a running server's names to its config file. No request fails meanwhile."""
    from roundhouse.cli.client import Client, running
    from roundhouse.cli.config import read_config

    client = Client(running(read_config({"port": port}, file).port))
    answer = client.call("POST", "/admin/apply", {"file": file and str(file.absolute()), "dry_run": dry_run})
    print(json.dumps(answer) if as_json else printable(_differences(answer, dry_run)))
    if failed := [f"{each['name']} is unchanged: {each['error']}" for each in answer["models"] if each["error"]]:
        raise RoundhouseError("\n".join(failed))


def _differences(answer: dict[str, Any], dry_run: bool) -> str:
    lines = []
    for model in (each for each in answer["models"] if each["changes"]):
        is_new = model["changes"].get("source", [True])[0] is None
        lines.append(f"{model['name']}: {'would be ' * dry_run}{'made' if is_new else 'changed'}")
        for key, (old, new) in model["changes"].items():
            if key != "version" or new:
                lines.append(f"  {key}: {'' if is_new else f'{_shown(old)} -> '}{_shown(new)}")
    if not (lines or any(each["error"] for each in answer["models"])):
        lines.append(f"Every name of {answer['file']} is as it says.")
    if answer["not_in_file"]:
        lines.append(f"Not in the file, and left alone: {', '.join(answer['not_in_file'])}.")
    if answer["restart"]:
        lines.append(f"These need a restart: {', '.join(answer['restart'])}.")
    return "\n".join(lines)


def _shown(value: object) -> str:
    return "(none)" if value is None else json.dumps(value, ensure_ascii=False)


@app.command()
def backup(
    file: Backup,
    whole: Annotated[bool, typer.Option("--all", help="Also the models that could be downloaded again.")] = False,
    as_json: Json = False,
) -> None:
    """Write all that cannot be downloaded or made again. The server may be running."""
    from roundhouse.store.backups import writing

    with Bars() as bars:
        lacking = writing.write(home_database(), file.absolute(), bars.report, with_downloads=whole)
    size = file.stat().st_size
    print(json.dumps({"file": str(file), "bytes": size}) if as_json else f"Wrote {file}, of {show_size(size)}.")
    if lacking:
        raise RoundhouseError(f"It lacks what the home has lost or damaged: {', '.join(lacking):.2000}.")


@app.command()
def restore(file: Backup, as_json: Json = False) -> None:
    """Bring a backup into an empty home, and download what it left out."""
    from roundhouse.store.backups import restoring
    from roundhouse.store.home import Home

    with Bars() as bars:
        missing = restoring.restore(home := Home.find(), file, bars.report)
    print(json.dumps({"home": str(home.path), "missing": missing}) if as_json else f"Restored {file} into {home.path}.")
    if missing:
        lines = (f"{cause} 'roundhouse pull {source}' mends its names." for source, cause in missing.items())
        raise RoundhouseError("\n".join(["All is restored but these downloads:", *lines]))
