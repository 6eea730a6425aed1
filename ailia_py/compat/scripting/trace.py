"""Writes calls to a trace. It only ever appends, and only to a file that is a trace."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from ailia_py.compat.scripting.calls import VERSION, Call
from ailia_py.errors import ScriptError

__all__ = ["TraceFile"]


class TraceFile:
    """Each line is written whole and at once, so a crash loses none and processes can share it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._begin_run()

    def write(self, call: Call) -> None:
        with self._writing():
            if not self._path.exists():  # a test has removed it, to start afresh
                self._begin_run()
            self._append(_line(call.to_json() | {"run": self._run}))

    def _begin_run(self) -> None:
        with self._writing():
            header = self._check_existing() + _line(
                {"version": VERSION, "recorded_by": _recorder()}
            )
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # Where the header lies tells this run from all others, without a lock.
            self._run = self._append(header)

    def _append(self, data: bytes) -> int:
        """Where `data` now starts; 0 in a pipe."""
        with open(self._path, "ab", buffering=0, opener=_open_appending) as file:
            if file.write(data) != len(data):
                raise OSError("the disk is full")
            return max(0, file.tell() - len(data)) if file.seekable() else 0

    def _check_existing(self) -> bytes:
        """What must come before a new line."""
        if not self._path.is_file() or not self._path.stat().st_size:
            return b""
        with self._path.open("rb") as file:
            try:
                header = json.loads(file.readline(1000).decode("utf-8-sig"))
            except (ValueError, RecursionError):
                header = None
            if not isinstance(header, dict) or "recorded_by" not in header:
                cause = "it does not begin as a trace does"
            elif header.get("version") != VERSION:
                cause = f"it is a trace of version {header.get('version')}, not {VERSION}"
            else:
                file.seek(-1, os.SEEK_END)
                return b"" if file.read(1) == b"\n" else b"\n"
        raise ScriptError(f"the trace is not written to {self._path}: {cause}. Name a new file")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise ScriptError(f"cannot write the trace {self._path}: {cause}") from None


def _open_appending(path: str, flags: int) -> int:
    if sys.platform != "win32":
        return os.open(path, flags, 0o666)
    # There O_APPEND is a seek and then a write, between which another process may write.
    import _winapi
    import msvcrt

    append_and_query, share_all, open_always = 0x100084, 7, 4
    handle = _winapi.CreateFile(path, append_and_query, share_all, 0, open_always, 0, 0)
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _line(entry: dict[str, Any]) -> bytes:
    # A path that is not UTF-8 holds surrogates, which come out as JSON's own escapes.
    return json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _recorder() -> str:
    try:
        return f"ailia-py {version('ailia-py')}"
    except PackageNotFoundError:
        return "ailia-py"
