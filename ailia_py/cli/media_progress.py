"""A bar on a terminal's stderr while images and audio are encoded."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.progress import Progress

from ailia_py.progress import listening

from .terminal import console

__all__ = ["showing_media_progress"]


@contextmanager
def showing_media_progress() -> Iterator[None]:
    """The bar appears only once an encoder starts, and leaves nothing behind."""
    screen = console(stderr=True)
    bar = Progress(console=screen, transient=True, redirect_stdout=False, refresh_per_second=4)
    task = bar.add_task("Encoding media", total=1)

    def show(done: float) -> None:
        if not bar.live.is_started:
            shown.enter_context(bar)
        bar.update(task, completed=done)

    is_seen = sys.stderr.isatty() and screen.is_interactive
    with ExitStack() as shown, listening(show if is_seen else None):
        yield
