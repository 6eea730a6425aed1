"""A handle is a number that is never used again, so a destroyed one is known as such."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import Array, addressof, c_char, create_string_buffer
from functools import cache
from itertools import count

from ailia_py.compat.session import Session
from ailia_py.compat.status import detail_of
from ailia_py.errors import InvalidInputError

__all__ = ["Handle", "destroy", "error_detail", "find_handle", "new_handle", "without_handle"]

_UNKNOWN = "the handle is NULL, destroyed, or not from ailiaLLMCreate"
_null_detail = _UNKNOWN


class Handle(Session):
    def __init__(self) -> None:
        super().__init__()
        self.details: dict[str, Array[c_char]] = {}  # those that the caller may still point to
        # By thread: another thread's call must not free a text that is being read.
        self.latest_details: dict[int, Array[c_char]] = {}


_handles: dict[int, Handle] = {}
_numbers = count(0x10000, 16)


def new_handle() -> int:
    _handles[number := next(_numbers)] = Handle()
    return number


def find_handle(number: int) -> Handle:
    if (handle := _handles.get(number)) is None:
        raise InvalidInputError(_UNKNOWN)
    return handle


def destroy(number: int) -> None:
    if (handle := _handles.pop(number, None)) is not None:
        handle.close()


@contextmanager
def without_handle() -> Iterator[None]:
    """A call that takes no handle. If it fails, the detail of NULL says why."""
    global _null_detail
    _null_detail = _UNKNOWN
    try:
        yield
    except Exception as error:
        _null_detail = detail_of(error)
        raise


def error_detail(number: int) -> int:
    """The address of the text."""
    if (handle := _handles.get(number)) is None:
        return addressof(_kept(_UNKNOWN if number else _null_detail))
    with handle.lock:
        text = create_string_buffer(handle.error_detail.encode(errors="backslashreplace"))
        text = handle.details.setdefault(handle.error_detail, text)
        handle.latest_details[threading.get_ident()] = text
    return addressof(text)


@cache
def _kept(text: str) -> Array[c_char]:
    return create_string_buffer(text.encode(errors="backslashreplace"))
