"""Each call's way past the harness: the script may fail it, and the trace hears of it."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ailia_py.compat.scripting.calls import Call, plain
from ailia_py.compat.scripting.harness import current, read_variables
from ailia_py.compat.status import InjectedError, detail_of, status_of
from ailia_py.errors import ScriptError

__all__ = ["NO_HANDLE", "CallLog", "intercept", "is_heard"]


class CallLog:
    """Records the calls on the handle with that number."""

    def __init__(self, handle: int | None) -> None:
        self.handle = handle
        self._thread = threading.local()

    @contextmanager
    def recording(self, name: str, /, **arguments: Any) -> Iterator[Call]:
        """The call `name`, whose `result` the block fills in."""
        if (call := vars(self._thread).pop("announced", None)) is not None:
            call.arguments |= arguments
            yield call
            return
        call = Call(name, self.handle, arguments)
        try:
            if self.handle is None or name == "OpenModelFile":
                read_variables(look_at_script=name == "Create")
            yield call
        except BaseException as error:
            call.status, call.detail = status_of(error).name, detail_of(error)
            if isinstance(error, InjectedError):
                call.cause = "line"
            elif isinstance(error, ScriptError):
                call.cause = "script"
                _complain(call.detail)
            raise
        finally:
            _report(call)

    @contextmanager
    def making(self, name: str, /, **arguments: Any) -> Iterator[Call]:
        """`recording`, for a call that the script may fail before it has done anything."""
        with self.recording(name, **arguments) as call:
            intercept(call)
            yield call

    @contextmanager
    def announcing(self, name: str) -> Iterator[None]:
        """`recording`, whose call the first `recording` within the block takes for its own.

        So the C boundary, which knows the function and refuses bad pointers, shares one record
        with the session, which knows the arguments and results.
        """
        with self.recording(name) as call:
            self._thread.announced = call
            try:
                yield
            finally:
                self._thread.announced = None


NO_HANDLE = CallLog(None)


def is_heard() -> bool:
    """Whether results that cost something are worth working out."""
    return current().listener is not None


def intercept(call: Call) -> None:
    """Let the script delay `call`, or make it fail."""
    if (script := current().script) is not None:
        script.intercept(call.name, plain(call.arguments.get("path")))


def _report(call: Call) -> None:
    if (listener := current().listener) is None:
        return
    call.arguments, call.result = plain(call.arguments), plain(call.result)
    try:
        listener(call)
    except ScriptError as error:
        _complain(str(error))
        raise


@lru_cache(maxsize=1)  # an app may try again on every frame
def _complain(message: str) -> None:
    """Apps drop statuses and details, so a fault of the test's own set-up also goes to stderr."""
    logging.getLogger("ailia_py.scripts").error("ailia-py: %s", message)
