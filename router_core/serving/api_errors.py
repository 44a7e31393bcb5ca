"""Errors in OpenAI's format."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.responses import JSONResponse

from router_core.errors import InputError


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, "invalid_request", f"{param}: {message}", param)


def unsupported(param: str, advice: str = "") -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{param} is not supported. {advice}".strip(), param)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Report an `InputError` as a fault of this field of the request."""
    try:
        yield
    except InputError as error:
        raise invalid(param, str(error)) from None


def error_response(error: ApiError) -> JSONResponse:
    return JSONResponse(error.body, error.status, {"Retry-After": "1"} if error.status == 429 else None)
