"""Lets whoever runs an encoder do other work between its blocks. On a CPU it takes seconds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from .progress import report

__all__ = ["between_blocks", "with_pauses"]

Block = TypeVar("Block")

_work: ContextVar[Callable[[], object] | None] = ContextVar("work", default=None)


@contextmanager
def between_blocks(work: Callable[[], object] | None) -> Iterator[None]:
    """Within `with`, an encoder that this thread runs calls `work` before each of its blocks."""
    token = _work.set(work)
    try:
        yield
    finally:
        _work.reset(token)


def with_pauses(blocks: Iterable[Block]) -> Iterator[Block]:
    """An encoder's `blocks`, each of which counts for an equal share of its progress."""
    blocks = list(blocks)
    for index, block in enumerate(blocks):
        report(index / len(blocks))
        if (work := _work.get()) is not None:
            with between_blocks(None):
                work()
        yield block
