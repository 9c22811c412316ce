"""`doctor`."""

import json

from roundhouse.cli.app import Json, app


@app.command()
def doctor(as_json: Json = False) -> None:
    """Say what this machine and this installation can do, and how to get what is missing."""
    from dataclasses import asdict

    from roundhouse.cli.system_info import examine
    from roundhouse.core.system.logs import printable

    sections = examine()
    if as_json:
        print(json.dumps({title: list(map(asdict, checks)) for title, checks in sections.items()}))
        return
    for title, checks in sections.items():
        print(title)
        for each in checks:
            print(f"  {'ok' if each.found else '--'}  {each.name:<13} {printable(each.detail)}")
            if each.advice:
                print(f"{'':20}{printable(each.advice)}")
