"""ailia's status codes, and the one place where an exception becomes one."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from ailia_py import errors

__all__ = ["AiliaLLMError", "InjectedError", "Status", "detail_of", "reported", "status_of"]


class Status(IntEnum):
    SUCCESS = 0
    INVALID_ARGUMENT = -1
    ERROR_FILE_API = -2
    INVALID_VERSION = -3
    BROKEN = -4
    MEMORY_INSUFFICIENT = -5
    THREAD_ERROR = -6
    INVALID_STATE = -7
    CONTEXT_FULL = -8
    ERROR_BUFFER_API = -9
    PARSE_ERROR = -10
    UNIMPLEMENTED = -15
    OTHER_ERROR = -128


AILIA_LLM_STATUS_SUCCESS = Status.SUCCESS.value
AILIA_LLM_STATUS_INVALID_ARGUMENT = Status.INVALID_ARGUMENT.value
AILIA_LLM_STATUS_ERROR_FILE_API = Status.ERROR_FILE_API.value
AILIA_LLM_STATUS_INVALID_VERSION = Status.INVALID_VERSION.value
AILIA_LLM_STATUS_BROKEN = Status.BROKEN.value
AILIA_LLM_STATUS_MEMORY_INSUFFICIENT = Status.MEMORY_INSUFFICIENT.value
AILIA_LLM_STATUS_THREAD_ERROR = Status.THREAD_ERROR.value
AILIA_LLM_STATUS_INVALID_STATE = Status.INVALID_STATE.value
AILIA_LLM_STATUS_CONTEXT_FULL = Status.CONTEXT_FULL.value
AILIA_LLM_STATUS_ERROR_BUFFER_API = Status.ERROR_BUFFER_API.value
AILIA_LLM_STATUS_PARSE_ERROR = Status.PARSE_ERROR.value
AILIA_LLM_STATUS_UNIMPLEMENTED = Status.UNIMPLEMENTED.value
AILIA_LLM_STATUS_OTHER_ERROR = Status.OTHER_ERROR.value

_STATUS_OF = {
    errors.InvalidInputError: Status.INVALID_ARGUMENT,
    errors.FileAccessError: Status.ERROR_FILE_API,
    errors.BrokenFileError: Status.BROKEN,
    errors.StateError: Status.INVALID_STATE,
    errors.ContextFullError: Status.CONTEXT_FULL,
    errors.MediaBufferError: Status.ERROR_BUFFER_API,
    errors.ReplyParseError: Status.PARSE_ERROR,
    errors.UnsupportedError: Status.UNIMPLEMENTED,
}
# PyTorch's CPU allocator, CUDA, cuBLAS and C++ all raise a RuntimeError, each in its own words.
_NO_MEMORY = re.compile(
    "can't allocate memory|not enough memory|out of memory|ALLOC_FAILED|bad[_ ]alloc"
)
_PAGING_FILE_TOO_SMALL = 1455  # Windows's error for a map that would pass its limit


class AiliaLLMError(RuntimeError):
    """A call failed with the status `code`."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(f"{message} code:{int(code)}")
        self.message, self.code = message, int(code)

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (self.message, self.code)


class InjectedError(errors.AiliaError):
    """A failure that a script asks for. `status` is ailia's, or an HTTP status for the server."""

    def __init__(self, detail: str, status: int) -> None:
        super().__init__(detail, status)
        self.status = status

    def __str__(self) -> str:
        return self.args[0]


@contextmanager
def reported() -> Iterator[None]:
    """Turn any failure within the block into an `AiliaLLMError`."""
    try:
        yield
    except Exception as error:
        raise AiliaLLMError(detail_of(error), status_of(error)) from error


def detail_of(error: BaseException) -> str:
    """What `GetErrorDetail` says of `error`."""
    if isinstance(error, KeyboardInterrupt):
        return "the call was interrupted"
    return (
        str(error) if isinstance(error, errors.AiliaError) else f"{type(error).__name__}: {error}"
    )


def status_of(error: BaseException) -> Status:
    """The status that ailia's functions return for `error`."""
    if isinstance(error, InjectedError):
        return Status(error.status) if error.status < 0 else Status.OTHER_ERROR
    if _is_out_of_memory(error) or _is_out_of_memory(error.__cause__):
        return Status.MEMORY_INSUFFICIENT
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return Status.THREAD_ERROR
    found = (status for kind, status in _STATUS_OF.items() if isinstance(error, kind))
    return next(found, Status.OTHER_ERROR)


def _is_out_of_memory(error: BaseException | None) -> bool:
    return (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or getattr(error, "winerror", None) == _PAGING_FILE_TOO_SMALL
        or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))
    )
