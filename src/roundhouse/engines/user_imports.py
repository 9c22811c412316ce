"""The names under which users' code imports the tools that Roundhouse replaces."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PADDLE = ("roundhouse.compat.paddle", "roundhouse.compat.paddle_early")
_HUB = ("roundhouse.module", "roundhouse.compat.paddlehub")
_PIPELINE = ("", ".operator", ".channel", ".pipeline_server", ".pipeline_client", ".proto")
_NAMES = {  # each with where its contents are looked for
    **{
        f"paddle_serving_server{build}{part}": _PADDLE
        for build in ("", "_gpu")
        for part in ("", ".web_service", *(f".pipeline{each}" for each in _PIPELINE))
    },
    **{
        f"paddlehub{part}": _HUB
        for part in ("", ".module", ".module.module", ".utils", ".utils.log", ".common", ".common.logger")
    },
}


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _NAMES and name.partition(".")[0] in _NAMES:
            raise ModuleNotFoundError(
                f"Roundhouse stands in for {name.partition('.')[0]}, but has no {name}.", name=name
            )
        return ModuleSpec(name, self, is_package=True) if name in _NAMES else None  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for source in map(importlib.import_module, reversed(_NAMES[module.__name__])):
            vars(module).update({name: getattr(source, name) for name in source.__all__})


_finder: Any = _Finder()


def provide() -> None:
    """They come before the real packages, whose classes could not be served."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
