"""How each dialect's wish for reasoning becomes a request's."""

from typing import Any

from roundhouse.api.http.ignored import ignore
from roundhouse.core.requests import EFFORTS


def thinking_fields(wanted: bool | str | None, budget: int | None = None) -> dict[str, Any]:
    """Of a `Generate`. `wanted` may be an effort. Off is also a budget of 0, since many templates have no switch."""
    if isinstance(wanted, str) and wanted.lower() not in EFFORTS:
        ignore(*["reasoning_effort"] * bool(wanted))
        wanted = None
    effort = wanted.lower() if isinstance(wanted, str) else "none" if wanted is False or budget == 0 else None
    options: dict[str, Any] = {"reasoning_effort": effort} if effort else {}
    if wanted is not None or budget is not None:
        options["enable_thinking"] = effort != "none"
    return {"template_options": options, "thinking_budget": 0 if effort == "none" else None if budget == -1 else budget}
