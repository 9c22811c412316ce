"""The `roundhouse` command. Each command imports what it needs only when it runs, so that all start quickly."""

import gc
import sys


def main() -> None:
    gc.set_threshold(10_000)  # at the usual 700, collecting takes a tenth of the start, and finds nothing
    from roundhouse.cli.commands import app
    from roundhouse.core.errors import RoundhouseError

    try:
        app(prog_name="roundhouse")
    except RoundhouseError as error:
        from roundhouse.core.system.logs import printable

        sys.exit(f"Error: {printable(error.message)}")
