"""The `roundhouse` command. Each command imports what it needs only when it runs, so that all start quickly."""

import sys


def main() -> None:
    from roundhouse.cli.app import app
    from roundhouse.cli.commands import (
        data,  # noqa: F401 (they register their commands)
        doctor,  # noqa: F401 (they register their commands)
        keys,  # noqa: F401 (they register their commands)
        models,  # noqa: F401 (they register their commands)
        modules,  # noqa: F401 (they register their commands)
        paddlehub,  # noqa: F401 (they register their commands)
        pipelines,  # noqa: F401 (they register their commands)
        run,  # noqa: F401 (they register their commands)
        serve,  # noqa: F401 (they register their commands)
        train,  # noqa: F401 (they register their commands)
    )
    from roundhouse.core.errors import RoundhouseError

    try:
        app(prog_name="roundhouse")
    except RoundhouseError as error:
        from roundhouse.core.system.logs import printable

        sys.exit(f"Error: {printable(error.message)}")
