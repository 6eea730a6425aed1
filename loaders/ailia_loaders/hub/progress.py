"""One progress bar for any number of downloads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from huggingface_hub.utils import are_progress_bars_disabled
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

__all__ = ["download_progress"]


@contextmanager
def download_progress(title: str, n_bytes: int | None, lasting: bool) -> Iterator[Any]:
    """A `tqdm_class` for huggingface_hub, all of whose bars move one that is `n_bytes` long.

    Unless it is `lasting`, the bar shows only on a terminal, and only while it moves.
    """
    console = Console(stderr=True)
    shown = not are_progress_bars_disabled()
    moving = shown and console.is_terminal
    if shown and lasting:  # at once and unwrapped, for a log too
        console.out(title, highlight=False)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(
        TextColumn("{task.description}", markup=False),
        *columns,
        console=console,
        transient=not lasting,
        disable=not moving,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as progress:
        task = progress.add_task("" if lasting else title, total=n_bytes)
        yield _bar_class(lambda count: progress.advance(task, count))
        progress.update(task, completed=n_bytes)  # content that the cache had was never counted


def _bar_class(advance: Callable[[float], None]) -> type:
    class Bar:
        """What the HTTP and Xet back ends use of tqdm."""

        def __init__(self, initial: int = 0, **_: Any) -> None:
            advance(initial)

        def __enter__(self) -> Self:
            return self

        def update(self, count: float) -> None:
            advance(count)

        def _ignore(self, *_: Any, **__: Any) -> None:
            pass

        # With `update_transfer`, Xet opens no second bar for the compressed bytes.
        __exit__ = close = set_postfix_str = update_transfer = set_transfer_postfix_str = _ignore

    return Bar
