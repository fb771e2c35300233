"""Every failure as OpenAI's error object."""

from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from treadle.errors import HostError, TooLongError, TreadleError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_MESSAGE = 1000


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
        super().__init__(message)
        self.status, self._code, self._param, self._headers = status, code, param, headers

    @property
    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind, message = _TYPES.get(self.status, usual), str(self)[:_MAX_MESSAGE]
        return {
            "error": {"message": message, "type": kind, "param": self._param, "code": self._code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self._headers)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HostError):
        return ApiError(500, str(error))
    if isinstance(error, TreadleError):
        is_too_long = isinstance(error, TooLongError)
        return ApiError(400, str(error), code="context_length_exceeded" if is_too_long else None)
    if isinstance(error, ValidationError):
        return _invalid(error)
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    return ApiError(500, f"the server failed ({type(error).__name__}); see its log")


def _invalid(error: ValidationError) -> ApiError:
    # Of the alternatives of a union, the one that got furthest is the one that was meant.
    fault = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
    steps = (str(step) for step in fault["loc"] if step not in ("str", "int"))
    param = (
        ".".join(step for step in steps if "[" not in step and step == step.lower()) or None
    )  # less the types' names
    message = fault["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param}: {message}" if param else message, param=param)
