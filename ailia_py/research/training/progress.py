"""What a run shows on stderr: a bar in a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

__all__ = ["Display", "counted"]

_SECONDS_BETWEEN_LINES = 10


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Display:
    def __init__(self, shown: bool) -> None:
        self._console = Console(
            stderr=True, quiet=not shown, markup=False, emoji=False, highlight=False, soft_wrap=True
        )

    def note(self, text: str) -> None:
        self._console.print(text)

    @contextmanager
    def task(self, title: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
        """Gives a function that takes how much is done, and a remark."""
        live = self._console.is_terminal or self._console.is_jupyter
        bar = Progress(
            TextColumn(title),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            disable=not live,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=600,  # a step can take minutes
        )
        task = bar.add_task("", total=total, completed=done)
        written = time.monotonic()

        def update(done: int, remark: str) -> None:
            nonlocal written
            bar.update(task, completed=done, description=remark)
            if not live and time.monotonic() - written >= _SECONDS_BETWEEN_LINES:
                self.note(f"{title} {done:,}/{total:,} {remark}".rstrip())
                written = time.monotonic()

        if not live:
            yield update
            return
        with bar:
            yield update
