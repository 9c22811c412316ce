"""What a module's code imports. It mirrors `paddlehub.module.module`, and is what that name imports."""

import base64
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from roundhouse.core import limits
from roundhouse.core.checks import check_number, check_text, check_whole
from roundhouse.core.errors import ModelError
from roundhouse.core.formats.uris import read_base64
from roundhouse.engines.user_module.loading import INFO, RUNNABLE, SERVING, Serving, find_class, make

__all__ = ["Module", "base64_to_cv2", "cv2_to_base64", "moduleinfo", "runnable", "serving"]

C = TypeVar("C", bound=type)
F = TypeVar("F", bound=Callable[..., Any])


class _Loader(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is Module:
            return _load(*args, **kwargs)
        return super().__call__(*args, **kwargs) if args else make(cls, kwargs)


class Module(metaclass=_Loader):
    """An optional base class. Called itself, as `Module(name=, version=, **init_args)` or `Module(directory=)`, it
    loads a module into this process."""

    directory: str
    name: str
    version: str

    def __init__(self, *_: Any, name: object = None, directory: object = None, version: object = None) -> None:
        """Takes what PaddleHub's base class does, for code that calls it."""


def _load(
    name: str | None = None,
    directory: str | os.PathLike[str] | None = None,
    version: str | None = None,
    **init_args: Any,
) -> Any:
    from roundhouse.store.database import Database
    from roundhouse.store.home import Home
    from roundhouse.store.resolving import modules

    if directory is not None:
        return make(find_class(Path(directory).expanduser().resolve()), init_args)
    home = Home.find()
    if not (found := modules.matching(Database(home), f"{name}=={version}" if version else str(name))):
        raise ModelError(f"No module {name!r} is installed. Run: roundhouse install FOLDER")
    return make(find_class(found[-1].folder(home)), init_args)


def moduleinfo(
    name: str,
    version: str,
    author: str | None = None,
    author_email: str | None = None,
    summary: str | None = None,
    type: str | None = None,
    meta: "type[Any] | None" = None,
) -> Callable[[C], C]:
    """Mark a module's class. `meta` is a class whose methods it gains, a serving method among them."""
    check_text("name", name)
    check_text("version", version)
    facts = {"name": name, "version": version, "author": author, "author_email": author_email, "summary": summary}

    def mark(kind: C) -> C:
        if meta and not issubclass(kind, meta):
            kind = _with_base(kind, meta)
        setattr(kind, INFO, facts)
        for key, value in (facts | {"type": type}).items():
            setattr(kind, key, value)
        return kind

    return mark


def _with_base(kind: C, base: type) -> Any:
    import types

    return types.new_class(kind.__name__, (kind, base), {}, lambda body: body.update(__module__=kind.__module__))


def serving(method: Any = None, /, *, batch: str | None = None, batch_size: int = 32, batch_wait: float = 0.0) -> Any:
    """Mark the method that answers requests. A generator's values are streamed.

    `batch` names an argument that is a list, for which the method returns a list. Requests are then joined, up to
    `batch_size` items, waiting up to `batch_wait` seconds for more.
    """
    check_whole("batch_size", batch_size, 1, limits.ITEMS, required=True)
    check_number("batch_wait", batch_wait, 0, 60, required=True)

    def mark(function: F) -> F:
        setattr(getattr(function, "__func__", function), SERVING, Serving(batch, batch_size, batch_wait))
        return function

    return mark(method) if method else mark


def runnable(method: F) -> F:
    """Mark the method that `roundhouse run MODULE ARGS` calls, with the arguments as a list."""
    setattr(getattr(method, "__func__", method), RUNNABLE, True)
    return method


def base64_to_cv2(text: str) -> Any:
    """A picture's file, in base64 or as a data URI, as a height × width × 3 array of BGR bytes."""  # noqa: RUF002
    import numpy as np

    from roundhouse.core.pictures import read_picture

    data = read_base64("The image", text)
    return np.ascontiguousarray(np.asarray(read_picture(data, "The image"))[:, :, ::-1])


def cv2_to_base64(image: Any) -> str:
    """An array of BGR or grey bytes, as a JPEG in base64."""
    import numpy as np
    from PIL import Image

    pixels, file = np.clip(np.rint(image), 0, 255).astype(np.uint8), io.BytesIO()
    if pixels.ndim == 3:
        pixels = pixels[:, :, 0] if pixels.shape[2] == 1 else pixels[:, :, 2::-1]
    Image.fromarray(np.ascontiguousarray(pixels)).save(file, "JPEG", quality=95)
    return base64.b64encode(file.getvalue()).decode()
