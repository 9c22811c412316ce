"""The files in a job's folder."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from roundhouse.core.system.files import replacing


def write_lines(path: Path, items: Iterable[Mapping[str, Any]]) -> None:
    with replacing(path) as file:
        file.writelines(json.dumps(item).encode() + b"\n" for item in items)


def read_lines(path: Path) -> list[Any]:
    with path.open("rb") as lines:
        return list(map(json.loads, lines))


def base_of(job: Mapping[str, Any]) -> tuple[str, str | None]:
    """From `job.toml`: the source and the revision that an adapter's config names."""
    revision = job.get("base_revision")
    return job["base"].partition("@")[0] if revision else job["base"], revision
