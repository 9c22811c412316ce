"""The `roundhouse` command. Each command imports what it needs only when it runs, so that all start quickly."""

import gc
import sys


def main() -> None:
    gc.set_threshold(10_000)  # at the usual 700, collecting takes a tenth of the start, and finds nothing
    from roundhouse.cli.commands import app
    from roundhouse.core.errors import RoundhouseError, fit_to_show, is_full

    try:
        app(prog_name="roundhouse")
    except (RoundhouseError, OSError) as error:
        from roundhouse.core.system.logs import printable

        if isinstance(error, OSError) and not is_full(error):
            raise
        sys.exit(f"Error: {printable(fit_to_show(error).message)}")
