"""Roundhouse serves models. In Python, start with `load`, or with `moduleinfo` to serve your own code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from roundhouse.core.callers import current_request
    from roundhouse.core.calls.callbacks import iterate
    from roundhouse.core.errors import Forbidden, InvalidRequest, ModelError, NotFound, RoundhouseError
    from roundhouse.local import Completion, Model, load
    from roundhouse.module import Module, base64_to_cv2, cv2_to_base64, moduleinfo, runnable, serving

__version__ = "0.1.0"
__all__ = [
    "Completion",
    "Forbidden",
    "InvalidRequest",
    "Model",
    "ModelError",
    "Module",
    "NotFound",
    "RoundhouseError",
    "base64_to_cv2",
    "current_request",
    "cv2_to_base64",
    "iterate",
    "load",
    "moduleinfo",
    "runnable",
    "serving",
]

# Every worker and command imports this package, so its exports are imported on first use.
_MODULES = {
    "Completion": "local",
    "Model": "local",
    **dict.fromkeys(["Forbidden", "InvalidRequest", "ModelError", "NotFound", "RoundhouseError"], "core.errors"),
    "current_request": "core.callers",
    "iterate": "core.calls.callbacks",
    **dict.fromkeys(["Module", "base64_to_cv2", "cv2_to_base64", "moduleinfo", "runnable", "serving"], "module"),
    "load": "local",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
