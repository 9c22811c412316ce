"""Failures in users' own code, as errors that say where."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from roundhouse.core.errors import REFUSALS, ModelError, RoundhouseError

_folder = Path()  # of the code that this process has loaded


@contextmanager
def loading(what: str, folder: Path) -> Iterator[None]:
    global _folder
    _folder = folder
    try:
        yield
    except ModelError:
        raise
    except (Exception, SystemExit) as error:
        cause = error.msg if isinstance(error, SyntaxError) else error
        kind = "" if isinstance(error, RoundhouseError) else f"{type(error).__name__}: "
        raise ModelError(f"{place_of(error) or what}: {kind}{cause!s:.500}") from None


def place_of(error: BaseException) -> str | None:
    """The last line of the user's files that the failure went through. Their folder may also hold libraries."""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    lines += [(error.filename or "", error.lineno or 0)] if isinstance(error, SyntaxError) else []
    for name, line in reversed(lines):
        if Path(name).is_relative_to(_folder) and not _is_library(Path(name)):
            return f"{Path(name).relative_to(_folder)}, line {line}"
    return None


def _is_library(path: Path) -> bool:
    return "site-packages" in path.relative_to(_folder).parts or path.is_relative_to(Path(__file__).parents[1])


def refusal_of(error: BaseException) -> str | None:
    return next((code for code, kind in REFUSALS.items() if isinstance(error, kind)), None)


def message_of(error: BaseException) -> str:
    """For the client. The log gets only its type and its place, and nothing of a refusal."""
    if not refusal_of(error):
        logging.getLogger("roundhouse").warning("The code raised", exc_info=error)
    return (str(error) or type(error).__name__)[:2000].encode(errors="replace").decode()
