"""The `roundhouse` command. Each command imports what it needs only when it runs, so that all start quickly."""

import sys


def main() -> None:
    from roundhouse.cli import chat, data, doctor, keys, manage, modules, paddlehub, pipelines, serve, train  # noqa: F401 (they register their commands)
    from roundhouse.cli.app import app
    from roundhouse.core.errors import RoundhouseError

    try:
        app(prog_name="roundhouse")
    except RoundhouseError as error:
        from roundhouse.core.logs import printable

        sys.exit(f"Error: {printable(error.message)}")
