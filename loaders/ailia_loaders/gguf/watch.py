"""Notices that a mapped file was written to. Reading it would give other bytes, or SIGBUS."""

import os
import weakref
from pathlib import Path

from ailia_loaders.errors import BrokenFileError

__all__ = ["FileWatch"]


class FileWatch:
    """Follows the open file and not its name, so renaming or deleting it is no change."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path, self.descriptor = path, os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor)
        self._opened = self._version()

    def check(self) -> None:
        if self._version() != self._opened:
            raise BrokenFileError(
                f"{self._path} was overwritten or truncated while it was open, so load it again. "
                "Replace a file that is in use by renaming a new one over it"
            )

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns
