"""The one place where an exception becomes an HTTP status and OpenAI's error object."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from ailia_py.errors import AiliaError, BrokenFileError, ContextFullError

__all__ = ["ApiError", "api_error", "blaming"]

_MESSAGE_LENGTH = 1000  # a message may quote what the client sent
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """A refusal: `param` is the path of the field at fault, and `code` OpenAI's name for it."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message[:_MESSAGE_LENGTH])
        self.param, self.status, self.code = param and param[:_MESSAGE_LENGTH], status, code

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def api_error(error: Exception, field: str | None = None) -> ApiError:
    """What a client is told of `error`. `field` is the part of the request being worked on."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        return _from_validation(error)
    if isinstance(error, ContextFullError):
        return ApiError(str(error), field, code="context_length_exceeded")
    if isinstance(error, AiliaError) and not isinstance(error, BrokenFileError):
        path = field and re.match(rf"{field}(\[\d+\]|\.\w+)*", str(error))
        return ApiError(str(error), path[0] if path else field)
    logging.getLogger(__name__).error("a request failed", exc_info=error)
    return ApiError(f"the server failed: {type(error).__name__}: {error}", status=500)


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Report the package's errors within the block as faults of the request's `field`."""
    try:
        yield
    except AiliaError as error:
        raise api_error(error, field) from error


def _from_validation(error: ValidationError) -> ApiError:
    first = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    param = "".join(steps).removeprefix(".").removesuffix(".[key]")
    if first["type"] in ("extra_forbidden", "none_required"):
        return ApiError(f"{param} is not supported", param, code="unsupported_parameter")
    if first["type"] == "missing":
        return ApiError(f"{param} is missing", param, code="missing_required_parameter")
    cause = first["msg"].removeprefix("Value error, ")
    if first["type"] == "model_type":
        cause = "Input should be an object"
    return ApiError(f"{param or 'the body'}: {cause}", param or None, code="invalid_value")
