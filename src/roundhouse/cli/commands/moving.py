"""The commands that bring models over from Ollama and LM Studio."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roundhouse.cli.app import Expect, Json, Name, Port, app, call, home_database
from roundhouse.cli.commands.models import report
from roundhouse.cli.display import Bars
from roundhouse.core.errors import InvalidRequest, ModelError
from roundhouse.core.system.logs import printable

if TYPE_CHECKING:
    from roundhouse.cli.client import Client
    from roundhouse.cli.importing import Found


@app.command("import")
def import_models(
    source: Annotated[str, typer.Argument(metavar="ollama|FOLDER", help="Ollama, or a folder of GGUF files.")],
    folder: Annotated[Path | None, typer.Argument(help="Ollama's store.  [default: where it keeps it]")] = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Make a name of each model that Ollama or a folder has. Nothing is downloaded, copied or changed there."""
    from roundhouse.cli.client import connect
    from roundhouse.cli.importing import Importer
    from roundhouse.store.files.holds import Hold

    if folder and source != "ollama":
        raise InvalidRequest("Name one folder, or write 'roundhouse import ollama FOLDER'.")
    result: dict[str, dict[str, Any]] = {"imported": {}, "unchanged": {}, "left_out": {}}
    with Hold(home_database()) as hold, connect(port) as client, Bars() as bars:
        importer, there = Importer(hold, bars.report), client.call("GET", "/admin/models")["models"]
        for found in (
            importer.of_ollama(folder)
            if source == "ollama"
            else importer.of_folder(Path(source).expanduser().absolute())
        ):
            try:
                notes = _import(client, found, next((each for each in there if each["name"] == found.name), None))
                result["unchanged" if notes is None else "imported"][found.name] = notes or []
            except (InvalidRequest, ModelError) as error:
                result["left_out"][found.name] = error.message
            except OSError as error:
                result["left_out"][found.name] = f"{error.filename} cannot be read: {error.strerror}."
    if not any(result.values()):
        raise InvalidRequest(f"There is no model in {folder or source}.")
    print(json.dumps(result) if as_json else printable(_summary(result)))


def _import(client: "Client", found: "Found", there: Mapping[str, Any] | None) -> list[str] | None:
    """None if its files were imported before: what was done with the name since then stands."""
    body = found.read(notes := list[str]())
    if there and there["version"]:
        used = {*there["spec"]["files"].values(), *(there["spec"]["adapter"] or {}).values()}
        if used == {*body["files"].values(), *body.get("adapters", {}).values()}:
            return None
        if there["source"] != found.source or there["adapter"] != body.get("adapter"):
            raise InvalidRequest(f"That name already serves {there['source']}.")
    answer = client.call("POST", "/admin/create", body | {"name": found.name, "from": found.source, "load": False})
    return list(dict.fromkeys([*notes, *answer["notes"]]))


def _summary(result: Mapping[str, Mapping[str, Any]]) -> str:
    lines, names = [f"Imported {name}." for name in result["imported"]], dict[str, list[str]]()
    lines += [f"{name} is there already." for name in result["unchanged"]]
    lines += [f"Left out {name}: {reason}" for name, reason in result["left_out"].items()]
    for name, notes in result["imported"].items():
        for note in notes:
            names.setdefault(note, []).append(name)
    return "\n".join([*lines, *(f"{', '.join(each)}: {note}" for note, each in names.items())])


@app.command()
def create(
    name: Name,
    file: Annotated[Path, typer.Option("--file", "-f", help="As Ollama reads it.")] = Path("Modelfile"),
    expect: Expect = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Make a name from a Modelfile."""
    from roundhouse.core.formats.modelfile import read_modelfile
    from roundhouse.core.formats.text import read_text
    from roundhouse.pool.settings import plain_name
    from roundhouse.store.resolving.sources import anchored

    body = read_modelfile(read_text(file), str(file))
    sources, adapters = (
        [anchored(each, file.absolute().parent) for each in body.pop(key)] for key in ("from", "adapter")
    )
    if len(adapters) > 1:
        raise InvalidRequest(f"{file} has {len(adapters)} adapters, and a name takes one.")
    notes = [
        f"{key.upper()} has no effect." for key in ("renderer", "parser", "requires", "draft") if body.pop(key, None)
    ]
    notes += [f"Only the first FROM counts, so {each} is left out." for each in sources[1:]]
    body |= {"name": plain_name(name), "from": sources[0], "adapter": next(iter(adapters), None), "expect": expect}
    model = call(port, "POST", "/admin/create", body)
    model["notes"] += notes
    report(model, as_json)
    for note in () if as_json else model["notes"]:
        print(printable(note))
