"""Keeps what is slow to make of a model file for the next process, within a size limit.

A reader must check what it gets. So nothing here is synced, and a failure costs only time.
"""

import hashlib
import math
import mmap
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ailia_kernels.cache_folder import cache_folder
from ailia_loaders.errors import InvalidInputError

__all__ = ["HUGE_PAGE", "LIMIT_VARIABLE", "Entry", "cached_bytes", "size_limit", "size_used"]

LIMIT_VARIABLE = "AILIA_PY_STARTUP_CACHE_GB"
_DEFAULT_GIGABYTES = "8"
_LEFT_FREE = 5 * 10**9  # on the disk
HUGE_PAGE = 1 << 21
_NAME = re.compile(r"[0-9a-f]{32}\.[a-z]+(\.next)?|partial")


class Entry:
    """The file of one `kind`, such as "tiles", for one `key`."""

    def __init__(self, kind: str, key: bytes) -> None:
        self.name = f"{hashlib.sha256(key).hexdigest()[:32]}.{kind}"
        self._path = _folder() / self.name
        # Windows replaces no file that is mapped, so its successor waits for a later process.
        self._next = _folder() / f"{self.name}.next"
        self._limit = size_limit()

    def map(self) -> mmap.mmap | None:
        """Its bytes, if it has any. They are copy-on-write: no edit reaches the file."""
        if not self._limit:
            return None
        with suppress(OSError):
            self._next.replace(self._path)
        with suppress(OSError):
            os.utime(self._path)  # the time of last use
        with suppress(OSError, ValueError), self._path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return None

    def drop_pages(self) -> None:
        """Have Linux read it from the disk again when it is next used."""
        if sys.platform == "linux":
            with suppress(OSError), self._path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def write(self, parts: Sequence[memoryview]) -> None:
        """Replace it by these runs of bytes, if there is room and no other process is writing."""
        size, partial = sum(map(len, parts)), _folder() / "partial"
        if size > self._limit:
            return
        from filelock import FileLock

        with suppress(OSError, NotImplementedError):  # the second from a disk that has no locks
            _folder().mkdir(parents=True, exist_ok=True)
            with FileLock(_folder() / "lock", timeout=0):
                try:
                    for path in (partial, self._next, self._path):
                        _remove(path)
                    if _make_room(size, self._limit):
                        with partial.open("xb") as file:
                            file.writelines(_whole_pages(parts))
                        partial.replace(self._next)
                        self._next.replace(self._path)
                finally:
                    _remove(partial)


def cached_bytes(kind: str, key: bytes, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, which `key` must determine. The entry begins with a checksum."""
    entry = Entry(kind, key)

    def checksum(content: bytes) -> bytes:
        return hashlib.sha256(entry.name.encode() + content).digest()

    if (stored := entry.map()) is not None:
        with stored:
            if checksum(content := stored[32:]) == stored[:32]:
                return content
    content = make()
    entry.write([memoryview(checksum(content)), memoryview(content)])
    return content


def size_limit() -> int:
    """In bytes. With 0, the cache is neither read nor written."""
    text = os.environ.get(LIMIT_VARIABLE, "").strip() or _DEFAULT_GIGABYTES
    with suppress(ValueError):
        if 0 <= (limit := float(text) * 1e9) < math.inf:
            return round(limit)
    raise InvalidInputError(
        f"{LIMIT_VARIABLE} must be a number of gigabytes, or 0 for no cache, not {text!r:.40}"
    )


def size_used() -> int:
    """In bytes."""
    return sum(status.st_size for _, status in _files())


def _folder() -> Path:
    return cache_folder() / "startup"


def _files() -> list[tuple[Path, os.stat_result]]:
    """Our own, least recently used first."""
    found = []
    for path in _folder().glob("*"):
        with suppress(OSError):  # another process has just removed it
            found += [(path, path.stat())] if _NAME.fullmatch(path.name) else []
    return sorted(found, key=lambda each: each[1].st_mtime_ns)


def _remove(path: Path) -> bool:
    with suppress(OSError):
        path.unlink()
        return True
    return False


def _make_room(size: int, limit: int) -> bool:
    used, free = size_used(), shutil.disk_usage(_folder()).free
    excess = size - min(limit - used, free - _LEFT_FREE)
    if excess > used:  # nothing is removed in vain
        return False
    for path, status in _files():
        if excess > 0 and _remove(path):
            excess -= status.st_size
    # A removed file keeps its room on the disk for as long as a process maps it.
    return excess <= 0 and shutil.disk_usage(_folder()).free - size >= _LEFT_FREE


def _whole_pages(parts: Sequence[memoryview]) -> Iterator[bytearray]:
    """Linux caches a file in huge pages only where a write covers one, and those stream faster."""
    page = bytearray()
    for part in parts:
        while part:
            room = HUGE_PAGE - len(page)
            page += part[:room]
            part = part[room:]
            if len(page) == HUGE_PAGE:
                yield page
                page = bytearray()
    yield page
