"""Errors in each dialect's shape. SDKs retry a 5xx, so whatever the client caused is a 4xx."""

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from hotcold.chat.values import Json
from hotcold.errors import Error, InputError, PromptTooLong, WeightsLost

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_LONGEST = 500  # characters of a message, which may quote the request


class Refusal(InputError):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


def describe(error: Exception, path: str = "") -> tuple[int, Json]:
    """The status and the body, in the shape of the route at `path`."""
    status, param, code = 400 if isinstance(error, InputError) else 500, None, None
    message = str(error) if isinstance(error, Error) else "an internal error: see the server's log"
    if isinstance(error, Refusal):
        status, param, code = error.status, error.param, error.code
    elif isinstance(error, PromptTooLong):
        code = "context_length_exceeded"
    elif isinstance(error, WeightsLost):
        status, code = 503, "weights_lost"
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    if code != "model_not_found":  # which lists every model
        message = message[:_LONGEST]
    message = message.encode(errors="replace").decode()
    if "/v1/messages" in path:
        kind = _ANTHROPIC_TYPES.get(status, kind if status < 500 else "api_error")
        return status, {"type": "error", "error": {"type": kind, "message": message}}
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception, path: str = "") -> JSONResponse:
    status, body = describe(error, path)
    return JSONResponse(body, status, getattr(error, "headers", None) or _HEADERS.get(status))
