"""Every failure as an error object: OpenAI's, or Anthropic's for its clients."""

from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from treadle.errors import HostError, TooLongError, TreadleError

BAD_REPLY = 422  # the model's mistake, which is neither the request's nor the server's

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_TYPES[BAD_REPLY] = "api_error"  # on which its clients try again
_MAX_MESSAGE = 1000

# Codes that clients act on.
TOO_LONG, NO_THREAD = "context_length_exceeded", "thread_not_found"


class ApiError(Exception):
    """A failure with its HTTP status."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message[:_MAX_MESSAGE])
        self.status, self.code, self.param, self._headers = status, code, param, headers

    @property
    def openai_body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": _TYPES.get(self.status, usual)}
        return {"error": error | {"param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        error = {"type": _ANTHROPIC_TYPES.get(self.status, usual), "message": str(self)}
        details = {"details": {"error_code": self.code}} if self.code == NO_THREAD else {}
        return {"type": "error", "error": error | details}

    def response(self, scope: Scope) -> JSONResponse:
        """The response, in the shape that the request's client expects."""
        is_messages = scope["path"].startswith("/v1/messages")
        is_anthropic = is_messages or "anthropic-version" in Headers(scope=scope)
        body = self.anthropic_body if is_anthropic else self.openai_body
        return JSONResponse(body, self.status, self._headers)


def unsupported(what: str, remedy: str) -> ApiError:
    """The refusal of a field, whose name `what` starts with."""
    return ApiError(400, f"{what} is not supported; {remedy}", param=what.split()[0])


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HostError):
        return ApiError(500, str(error))
    if isinstance(error, TreadleError):
        is_too_long = isinstance(error, TooLongError)
        return ApiError(400, str(error), code=TOO_LONG if is_too_long else None)
    if isinstance(error, ValidationError):
        return _invalid(error)
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    return ApiError(500, f"the server failed ({type(error).__name__}); see its log")


def _invalid(error: ValidationError) -> ApiError:
    # Of the alternatives of a union, the one that got furthest is the one that was meant.
    fault = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
    steps = (str(step) for step in fault["loc"] if step not in ("str", "int"))
    fields = (step for step in steps if "[" not in step and step == step.lower())  # not types
    param = ".".join(fields) or None
    message = fault["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param}: {message}" if param else message, param=param)
