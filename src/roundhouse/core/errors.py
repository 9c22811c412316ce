"""The errors that may reach a user. Each dialect maps them once."""

import errno
import logging
import os
import secrets
from collections.abc import Mapping
from typing import Any, ClassVar


class RoundhouseError(Exception):
    """A failure whose message names the cause and is fit to show to a client."""

    code: ClassVar[str] = "internal_error"

    def __init__(self, message: str, field: str | None = None, details: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.field = field
        self.details = details or {}


class InvalidRequest(RoundhouseError, ValueError):
    """The request is wrong; `field` says where."""

    code = "invalid_request"


class ContextOverflow(InvalidRequest):
    """The prompt and the answer do not fit the model's context."""

    code = "context_length_exceeded"


class TooLarge(InvalidRequest):
    """The request's body is over the limit."""

    code = "request_too_large"


class WrongTask(InvalidRequest):
    """The model is of another kind than the request is for."""

    code = "wrong_task"


class CodeFailed(RoundhouseError):
    """A module raised, and the message is that of its exception. Its `details` are a refusal's `code`, or a `place`."""

    code = "code_failed"


class OpFailed(RoundhouseError):
    """A step of a pipeline failed. Its `details` are the arguments of `of`, in their order."""

    code = "op_failed"

    @classmethod
    def of(cls, op: str, code: str, cause: str, number: int | None = None, place: str | None = None) -> "OpFailed":
        """Code that does not know its op leaves that empty. `number` is a dialect's, and `place` a file and a line."""
        message = f"The op {op!r} failed: {cause}" if op else cause
        return cls(message, None, {"op": op, "code": code, "cause": cause, "number": number, "place": place})


class Unauthorized(RoundhouseError):
    """The caller gave no valid key."""

    code = "invalid_api_key"


class Forbidden(RoundhouseError):
    """The caller may not do this."""

    code = "forbidden"


class NotFound(RoundhouseError):
    """What the request names is not there."""

    code = "model_not_found"


class Conflict(RoundhouseError):
    """The name serves another version than the change expects."""

    code = "version_conflict"


class OtherKind(Conflict):
    """The new version does none of the tasks that the swap asks for."""

    code = "other_kind"


class Cancelled(Conflict):
    """An admin called the change off before it took effect."""

    code = "cancelled"


class StorageError(RoundhouseError):
    """Nothing can be stored for now. What was stored is whole."""

    code = "storage_error"


class DiskFull(StorageError):
    code = "disk_full"

    @classmethod
    def under(cls, path: object) -> "DiskFull":
        return cls(f"No space is left on the disk that holds {path}. Free some: 'roundhouse prune' may.")


class DatabaseBusy(StorageError):
    code = "database_locked"


class Overloaded(RoundhouseError):
    """The queue is full; the same request can succeed later."""

    code = "queue_full"


class RateLimited(Overloaded):
    """The key has made too many requests."""

    code = "rate_limit_exceeded"
    retry_after = 1  # seconds


class QuotaSpent(RateLimited):
    """The key has used its tokens for the day."""

    code = "insufficient_quota"


class ModelError(RoundhouseError):
    """A model cannot be found, read or run as it was asked to."""

    code = "model_error"


class NoRoom(ModelError):
    """The model cannot fit the memory budget."""

    code = "insufficient_memory"


class Unavailable(RoundhouseError):
    """The model's worker is gone."""

    code = "model_unavailable"


class NodeLost(Unavailable):
    """The machine that the worker ran on died or was cut off, which no request is to blame for."""

    code = "node_lost"


REFUSALS = {"invalid_request": InvalidRequest, "forbidden": Forbidden, "not_found": NotFound}
"""What users' code raises to refuse a request, by the code that the client is told."""


def from_code(code: str, message: str, field: str | None, details: Mapping[str, Any] | None = None) -> RoundhouseError:
    """Rebuild an error that crossed a process boundary."""
    kinds = [RoundhouseError]
    for kind in kinds:
        if kind.code == code:
            return kind(message, field, details)
        kinds.extend(kind.__subclasses__())
    return RoundhouseError(message, field)


def is_full(error: object) -> bool:
    """Whether an error, or its text, says that a disk is full. Libraries in Rust and C++ give only the text."""
    numbers = (errno.ENOSPC, errno.EDQUOT)
    return getattr(error, "errno", None) in numbers or any(os.strerror(each) in str(error) for each in numbers)


def fit_to_show(error: BaseException) -> RoundhouseError:
    """An unexpected error may hold paths or other users' text. So the client gets an id, the log its place, and only
    an admin its message, which is the detail `unexpected`."""
    if isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(cause := error.__cause__ if isinstance(error, ModelError) else error, OSError) and is_full(cause):
        return DiskFull.under(cause.filename or "the home")
    if isinstance(error, RoundhouseError):
        return error
    error_id, kind = secrets.token_hex(4), type(error).__name__
    logging.getLogger("roundhouse").error("Unexpected error %s", error_id, exc_info=error)
    details = {"unexpected": f"{kind}: {error!s:.2000}".encode(errors="replace").decode()}
    return RoundhouseError(f"An unexpected {kind}. The server's log has it under the id {error_id}.", None, details)


def let_go(error: BaseException | None) -> None:
    """Of the requests in its frames, which refer to the error in turn, and so would wait for a rare full collection."""
    for _ in range(8):
        if error:
            error.__traceback__, error = None, error.__context__
