"""The one thread that computes for the C functions, and how it stops when the host exits."""

import ctypes
import sys
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress

__all__ = ["halt", "hand_over"]

_idents: list[int] = []
_executor = ThreadPoolExecutor(1, "ailia-llm", lambda: _idents.append(threading.get_ident()))
_busy = threading.Lock()
_exiting: Future[None] = Future()


def hand_over(call: Callable[[], None]) -> None:
    """Run `call` on the computing thread, and wait for it.

    OpenMP keeps a team of threads for each thread that computes, and a second team slows both
    severalfold.
    """
    try:
        future = _executor.submit(_compute, call)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
        call()  # executors stop when Python's main thread ends, though other threads go on
        return
    wait([future, _exiting], return_when=FIRST_COMPLETED)
    future.result(timeout=0)


def _compute(call: Callable[[], None]) -> None:
    with _busy:
        call()


class _Halt(BaseException):
    """Stops for good the thread that it is raised in. Unwinding PyTorch's import would abort."""

    def __init__(self) -> None:
        with suppress(RuntimeError):  # the call may just have ended
            _busy.release()
        threading.Event().wait()


@ctypes.CFUNCTYPE(None)
def halt() -> None:
    """Let waiting callers go, and return once PyTorch is out of use for good."""
    _exiting.set_result(None)
    while not _busy.acquire(timeout=0.005):
        # It is raised at the thread's next bytecode, so the operation in progress ends first.
        ident = ctypes.c_ulong(_idents[0])
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(_Halt))
        if "torch" not in sys.modules:  # there is nothing to wait for in a script's delay
            return
