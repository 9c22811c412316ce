"""Failures in users' own code, as errors that say where."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from roundhouse.core.errors import ModelError, RoundhouseError


@contextmanager
def loading(what: str, folder: Path) -> Iterator[None]:
    """Names the last line of the user's files that the failure went through."""
    try:
        yield
    except ModelError:
        raise
    except (Exception, SystemExit) as error:
        lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        lines += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
        own = [
            f"{Path(name).relative_to(folder)}, line {line}"
            for name, line in lines
            if Path(name).is_relative_to(folder)
        ]
        cause = error.msg if isinstance(error, SyntaxError) else error
        kind = "" if isinstance(error, RoundhouseError) else f"{type(error).__name__}: "
        raise ModelError(f"{own[-1] if own else what}: {kind}{cause!s:.500}") from None


def message_of(error: BaseException) -> str:
    """For the client. The log gets only its type and its place."""
    logging.getLogger("roundhouse").warning("The code raised", exc_info=error)
    return (str(error) or type(error).__name__)[:2000].encode(errors="replace").decode()
