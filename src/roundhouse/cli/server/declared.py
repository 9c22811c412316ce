"""The names that the command line and the config file declare, as changes to the pool."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from roundhouse.cli.config import Config, read_config
from roundhouse.core.errors import InvalidRequest
from roundhouse.pool.names.changes import Change

if TYPE_CHECKING:
    from roundhouse.api.admin.config import ConfigFile


def changes_of(config: Config, named: Mapping[str, str]) -> dict[str, Change]:
    """`named` are the sources of the command line, which take the place of the file's."""
    declared = Change(declared=True, reason="start")
    changes = {
        name: replace(
            declared,
            source=each.source,
            adapter=each.adapter,
            settings=each.settings,
            engine=each.engine,
            options=each.options,
            command=each.command,
        )
        for name, each in config.models.items()
    }
    for name, source in named.items():
        changes[name] = replace(declared, source=source, settings=changes.get(name, declared).settings)
    return changes


def reread(running: Config, named: Mapping[str, str], path: Path | None) -> "ConfigFile":
    """What the server's flags, variables and command line say still beats the file."""
    from roundhouse.api.admin.config import ConfigFile

    if not (path := path or running.file):
        raise InvalidRequest("The server was started with no config file. Name one: roundhouse apply FILE", "file")
    config = read_config(running.flags, path)
    given = {name: each for name, each in running.models.items() if each.on_command_line}
    models = {
        name: replace(given[name], settings=each.settings, options={**given[name].options, **each.options})
        if name in given
        else each
        for name, each in config.models.items()
    }
    changes = changes_of(replace(config, models=models), {name: each for name, each in named.items() if name in models})
    return ConfigFile(path, changes, running.needs_restart_for(config))
