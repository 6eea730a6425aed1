import io
from typing import NamedTuple

import pytest

from ailia_py.cli import execute


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def complaint(self):
        """The one line of a command that failed."""
        assert self.status != 0 and self.out == ""
        [line] = self.err.splitlines()
        assert line.startswith("ailia-py: ")
        return line


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, with `stdin` piped or `typed` lines from a terminal."""

    def run(*arguments, stdin=b"", typed=None):
        data = stdin if typed is None else "".join(f"{line}\n" for line in typed).encode()
        stream = io.TextIOWrapper(io.BytesIO(data), "utf-8")
        stream.isatty = lambda: typed is not None
        monkeypatch.setattr("sys.stdin", stream)
        capsys.readouterr()
        return Outcome(execute([str(argument) for argument in arguments]), *capsys.readouterr())

    return run
