"""`roundhouse run MODULE ARGS`, as PaddleHub's `hub run`."""

import sys
from pathlib import Path

from roundhouse.cli.app import home_database, packages_of
from roundhouse.cli.display import Bars


def run_module(source: str, arguments: list[str]) -> bool:
    """Print what its `@runnable` method returns. False if the source is no module."""
    from roundhouse.core import environments
    from roundhouse.store.resolving import modules, sources

    if sources.is_module(folder := Path(source).expanduser().absolute()):
        packages = packages_of(folder / "module.py")
    elif found := modules.matching(database := home_database(), source):
        folder = found[-1].folder(database.home)
        with Bars() as bars:
            packages = environments.of_version(folder, database.home.cache, bars.report)
    else:
        return False
    from roundhouse.engines.user_code import loading
    from roundhouse.engines.user_module.loading import RUNNABLE, find_class, make, marked_method

    environments.activate(packages)
    sys.dont_write_bytecode = True
    name, _ = marked_method(kind := find_class(folder := folder.resolve()), RUNNABLE)
    with loading(name, folder):
        try:
            result = getattr(make(kind, {}), name)(arguments)
        except SystemExit as end:  # its parser's, after the help or a mistake
            result = end
    if isinstance(result, SystemExit):
        raise result
    print(result)
    return True
