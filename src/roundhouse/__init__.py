"""Roundhouse serves language models. In Python, start with `load`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from roundhouse.callbacks import iterate
    from roundhouse.core.errors import InvalidRequest, ModelError, RoundhouseError
    from roundhouse.local import Completion, Model, load

__version__ = "0.1.0"
__all__ = ["Completion", "InvalidRequest", "Model", "ModelError", "RoundhouseError", "iterate", "load"]

# Every worker and command imports this package, so its exports are imported on first use.
_MODULES = {
    "Completion": "local",
    "InvalidRequest": "core.errors",
    "Model": "local",
    "ModelError": "core.errors",
    "RoundhouseError": "core.errors",
    "iterate": "callbacks",
    "load": "local",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
