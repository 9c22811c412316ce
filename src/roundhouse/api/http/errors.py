"""Errors as HTTP answers, in OpenAI's shape, which the admin routes share."""

from typing import Any

from starlette.responses import JSONResponse

from roundhouse.core import callers, errors

_STATUS: dict[type[Exception], int] = {
    errors.InvalidRequest: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.Overloaded: 429,
    errors.ModelError: 503,
    errors.Unavailable: 503,
    errors.StorageError: 503,
    errors.DiskFull: 507,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 413: {"Connection": "close"}, 429: {"Retry-After": "1"}}


_OF_CODE = {  # of what users' code did
    **dict.fromkeys(["invalid_request", "model_refused"], 400),
    "forbidden": 403,
    "not_found": 404,
    "insufficient_quota": 429,
    "not_implemented": 501,
    "timeout": 504,
    "deadline": 504,
    **dict.fromkeys(["model_error", "remote_error"], 502),
    **dict.fromkeys(["worker_died", "model_unavailable", "stuck"], 503),
}


def status_of(error: errors.RoundhouseError) -> int:
    if isinstance(error, errors.OpFailed | errors.CodeFailed):
        return _OF_CODE.get(error.details.get("code", ""), 500)
    return next((_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS), 500)


def error_body(error: errors.RoundhouseError, status: int | None = None) -> dict[str, Any]:
    status = status or status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    message, field = (text and text.encode(errors="replace").decode() for text in (error.message, error.field))
    shown = ("op", "code", "place") if callers.current.get().admin else ("op", "code")
    of_op = {key: error.details[key] for key in shown if error.details.get(key) is not None}
    return {"error": {"message": message, "type": kind, "param": field, "code": error.code, **of_op}}


def anthropic_body(error: errors.RoundhouseError, status: int | None = None) -> dict[str, Any]:
    status, fields = status or status_of(error), error_body(error, status)["error"]
    kind = {404: "not_found_error", 413: "request_too_large"}.get(
        status, fields["type"] if status < 500 else "api_error"
    )
    return {"type": "error", "error": {"type": kind, "message": fields["message"]}}


def headers_of(error: errors.RoundhouseError, status: int) -> dict[str, str] | None:
    """The stock SDKs send a request again after any 5xx, unless they are told that it cannot help."""
    if isinstance(error, errors.RateLimited):
        lasts = {"x-should-retry": "false"} if isinstance(error, errors.QuotaSpent) else {}
        return {"Retry-After": str(error.retry_after), **lasts}
    lasting = status in (409, 500, 501, 507) or type(error) is errors.ModelError
    lasting |= error.details.get("code") == errors.QuotaSpent.code
    return {"x-should-retry": "false"} if lasting else _HEADERS.get(status)


def error_response(error: errors.RoundhouseError, status: int | None = None, path: str = "") -> JSONResponse:
    """In the shape that the clients of `path` read."""
    status = status or status_of(error)
    body = anthropic_body(error, status) if path.startswith("/v1/messages") else error_body(error, status)
    return JSONResponse(
        {"error": body["error"]["message"]} if path.startswith("/api/") else body, status, headers_of(error, status)
    )
