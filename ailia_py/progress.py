"""Tells a listener how far the encoders are. Each level of the work knows only its own parts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

__all__ = ["listening", "part", "report"]

Listener = Callable[[float], object]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Within `with`, `listener` hears the share, from 0 to 1, of this thread's encoding."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(done: float) -> None:
    """Say that the share `done` of the innermost part is finished."""
    if (listener := _listener.get()) is not None:
        listener(done)


@contextmanager
def part(index: int, count: int) -> Iterator[None]:
    """What `with` holds is number `index` of `count` equal parts of the work around it."""
    whole = _listener.get()
    with listening(whole and (lambda done: whole((index + done) / count))):
        report(0)
        yield
        report(1)
