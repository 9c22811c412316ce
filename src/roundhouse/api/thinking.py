"""How each dialect's wish for reasoning becomes a request's."""

from typing import Any

from roundhouse.api.http.ignored import ignore
from roundhouse.core.requests import EFFORTS, thinking_settings


def thinking_fields(wanted: bool | str | None, budget: int | None = None) -> dict[str, Any]:
    """Of a `Generate`. An unknown effort has no effect."""
    if isinstance(wanted, str) and wanted.lower() not in EFFORTS:
        ignore(*["reasoning_effort"] * bool(wanted))
        wanted = None
    return thinking_settings(wanted, budget)
