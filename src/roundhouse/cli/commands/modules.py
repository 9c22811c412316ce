"""`install`, `uninstall` and `modules`. They work on the home itself, since no request may bring in code."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from roundhouse.cli.app import Json, app, home_database, packages_of
from roundhouse.cli.display import Bars, print_table
from roundhouse.core.errors import ModelError, NotFound


def _facts(module: Any) -> dict[str, Any]:
    return {"name": module.name, "version": module.version, "summary": module.summary, "created": module.created}


@app.command()
def install(folder: Annotated[Path, typer.Argument(help="It holds a module.py.")], as_json: Json = False) -> None:
    """Register a module, to serve it as NAME or NAME==VERSION. This imports its code."""
    from roundhouse.core import environments
    from roundhouse.engines.user_module.loading import INFO, find_class
    from roundhouse.store.files.holds import Hold
    from roundhouse.store.resolving import modules

    sys.dont_write_bytecode, database, folder = True, home_database(), folder.expanduser().resolve()
    environments.activate(packages_of(folder / "module.py"))
    with redirect_stdout(sys.stderr):
        info = getattr(find_class(folder), INFO)
    with Hold(database) as hold:
        try:
            with Bars() as bars:
                files = modules.store_folder(hold, folder, bars.report)
        except OSError as error:
            raise ModelError(f"{folder} could not be stored: {error.strerror or error}.") from None
        module = modules.install(database, info["name"], info["version"], str(info["summary"] or ""), files)
    print(json.dumps(_facts(module)) if as_json else f"Installed {module.name}=={module.version}.")


@app.command()
def uninstall(
    module: Annotated[str, typer.Argument(help="NAME==VERSION, or NAME for every version.")], as_json: Json = False
) -> None:
    """Forget a module. A name that serves it keeps its files."""
    from roundhouse.store import garbage
    from roundhouse.store.resolving import modules

    if not (found := modules.matching(database := home_database(), module)):
        raise NotFound(f"No module {module!r} is installed.")
    for each in found:
        modules.remove(database, each)
    garbage.collect(database, {digest for each in found for digest in each.files.values()})
    names = ", ".join(f"{each.name}=={each.version}" for each in found)
    print(json.dumps({"modules": list(map(_facts, found))}) if as_json else f"Uninstalled {names}.")


@app.command("modules")
def list_modules(as_json: Json = False) -> None:
    """List the installed modules."""
    from roundhouse.store.resolving import modules

    found = modules.read(home_database())
    if as_json:
        print(json.dumps({"modules": list(map(_facts, found))}))
    else:
        print_table(["NAME", "VERSION", "SUMMARY"], [[each.name, each.version, each.summary] for each in found])
