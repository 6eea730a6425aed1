"""Lets `finally` blocks remove half-written files when the process is told to end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["unwinding_on_termination"]

_NAMES = "SIGTERM", "SIGHUP", "SIGBREAK"  # the last is Ctrl-Break, on Windows
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """SIGTERM or SIGHUP leaves the block as Ctrl-C would, and only then ends the process.

    A signal that the program handles or ignores is left to it. Only the main thread gets signals.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    taken = [n for n in _SIGNALS if on_main_thread and signal.getsignal(n) == signal.SIG_DFL]
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # a second one must not interrupt the cleaning
            raise KeyboardInterrupt

    try:
        for number in taken:
            signal.signal(number, interrupt)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
            raise SystemExit(128 + received[0])  # a container's first process outlives the signal
