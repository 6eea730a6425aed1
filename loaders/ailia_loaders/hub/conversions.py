"""Cached conversions. Beside each is a record of the converter that wrote it, and of its bytes."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ailia_loaders import convert
from ailia_loaders.convert.writer import replacing
from ailia_loaders.errors import AiliaError
from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.termination import unwinding_on_termination

__all__ = ["CachedConversion"]

_UNRECORDED = 1  # the version of a conversion that has no record


@dataclass(frozen=True)
class CachedConversion:
    path: Path

    @property
    def _record(self) -> Path:
        return self.path.with_suffix(".json")

    def version(self) -> int | None:
        """That of the converter that wrote the file. None if it is absent or damaged."""
        if not self.path.is_file():
            return None
        try:
            record = json.loads(self._record.read_bytes())
            version, state, digest = int(record["converter"]), record["state"], record["sha256"]
        except (OSError, ValueError, LookupError, TypeError):
            return _UNRECORDED if self._opens() else None
        if state != self._state():  # changed, or only copied
            if digest != self._digest():
                return None
            with suppress(OSError):  # a read-only cache is read through each time
                self._write_record(version, digest)
        return version

    def is_current(self) -> bool:
        # A later release's is as good, and two that share a cache must not take turns at it.
        return (self.version() or 0) >= convert.VERSION

    def write(self, write: Callable[[Path], None]) -> None:
        """The file appears whole or not at all, and of several processes only one writes it."""
        from filelock import FileLock, Timeout

        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path.with_suffix(".lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            print(f"Waiting for another process to write {self.path}", file=sys.stderr, flush=True)
            lock.acquire()
        scratch = self.path.with_suffix(".partial")  # fixed, so what a killed run left is removed
        with unwinding_on_termination():
            try:
                if not self.is_current():
                    shutil.rmtree(scratch, ignore_errors=True)
                    scratch.mkdir()
                    write(scratch / self.path.name)
                    with (scratch / self.path.name).open("r+b") as file:
                        os.fsync(file.fileno())  # or a power cut leaves the size without the bytes
                    (scratch / self.path.name).replace(self.path)
                    self._write_record(convert.VERSION, self._digest())
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
                lock.release()

    def _write_record(self, version: int, digest: str) -> None:
        record = {"converter": version, "state": self._state(), "sha256": digest}
        with replacing(self._record, ()) as partial:
            partial.write_text(json.dumps(record))

    def _state(self) -> list[int]:
        status = self.path.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def _digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _opens(self) -> bool:
        try:
            GGUFFile(self.path)
        except AiliaError:
            return False
        return True
