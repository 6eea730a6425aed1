"""What the commands show besides their results. No text is ever read as markup."""

import errno
import io
import os
import re
import stat
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from ailia_py.compat.status import Status, status_of
from ailia_py.errors import AiliaError

__all__ = [
    "console",
    "describe",
    "is_closed_pipe",
    "note",
    "prepare_streams",
    "print_table",
    "printable",
    "size",
]

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def prepare_streams() -> None:
    """Let stdout and stderr take any text: a model may write what a locale cannot."""
    # Windows gives a file or a pipe the ANSI code page. What we read is UTF-8, and so is JSON.
    wants_utf8 = sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING")
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            encoding = "utf-8" if wants_utf8 else stream.encoding
            # With UTF-8, this handler gives a file's name back as the bytes that it was.
            keeps_bytes = (stream.encoding, stream.errors) == ("utf-8", "surrogateescape")
            errors = stream.errors if keeps_bytes else "backslashreplace"
            stream.reconfigure(encoding=encoding, errors=errors)


def is_closed_pipe(error: Exception) -> bool:
    """Whether `error` says that stdout's reader has left. Windows calls that EINVAL."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        is_bare = error.filename is None and not isinstance(error, AiliaError)
        return is_bare and stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Text whose control characters are spelled out, so that it cannot command a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def note(text: str) -> None:
    """One line on stderr."""
    print(printable(" ".join(text.splitlines())), file=sys.stderr, flush=True)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], right: int = 0, fold: bool = True
) -> None:
    """A table on stdout, whose last `right` columns hold numbers. No cell is ever cut short.

    Without `fold`, none is broken to fit the terminal either, so that it can be copied.
    """
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        is_number = index >= len(headings) - right
        table.add_column(
            printable(heading), justify="right" if is_number else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(printable, row))
    screen = console()
    if not (fold and screen.is_terminal):
        screen.width = 10_000  # one row to a line, for grep
    with screen.capture() as captured:  # by itself, rich would end the program on a closed pipe
        screen.print(table)
    print("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def describe(error: Exception) -> str | None:
    """The cause of an error that the user can act on; None for any other."""
    if isinstance(error, AiliaError | OSError):
        return str(error)
    if status_of(error) == Status.MEMORY_INSUFFICIENT:
        return "out of memory; try a smaller model, --weights packed, or less --cache-memory"
    return None


def size(n_bytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if n_bytes < 1024:
            return f"{n_bytes:.4g} {unit}"
        n_bytes /= 1024
    return f"{n_bytes:,.2f} GiB"
