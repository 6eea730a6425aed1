"""The bytes of an image or a recording, read once, and the error if they cannot be decoded."""

import hashlib
import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path

from ailia_loaders.errors import AiliaError, FileAccessError, InvalidInputError, MediaBufferError

__all__ = ["NEEDS_EXTRA", "Content", "Encoded", "digest_of", "read_content"]

Encoded = str | os.PathLike | bytes | bytearray | memoryview

NEEDS_EXTRA = 'need the media extra: in the clone, run pip install ".[media]"'

# One slash is enough after the well-known schemes, because pathlib folds the two into one.
_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+://|(https?|ftp|file):[/\\]|data:\w+/)", re.IGNORECASE)


@dataclass(frozen=True)
class Content:
    """Kept in memory, so that a file overwritten later still decodes to what was hashed."""

    kind: str
    data: bytes = field(repr=False)
    path: Path | None = None

    @property
    def name(self) -> str:
        return f"the {self.kind} " + (f"file '{self.path}'" if self.path else "buffer")

    def undecodable(self, cause: object) -> AiliaError:
        """The error to raise for `cause`: a file and a buffer have different ailia statuses."""
        error = FileAccessError if self.path else MediaBufferError
        return error(f"cannot decode {self.name}: {cause}")


def digest_of(label: str, data: bytes) -> str:
    """The SHA-256 of `data`. `label` holds whatever, besides the bytes, decides their meaning."""
    digest = hashlib.sha256(label.encode() + b"\0")
    digest.update(data)
    return digest.hexdigest()


def read_content(kind: str, source: Encoded, max_bytes: int) -> Content:
    """Read `source`, a path or bytes, of at most `max_bytes`. `kind` is "image" or "audio"."""
    if isinstance(source, bytes | bytearray | memoryview):
        _check_size(f"the {kind} buffer", memoryview(source).nbytes, max_bytes)
        content = Content(kind, bytes(source))
    elif isinstance(source, str | os.PathLike):
        content = _read_file(kind, os.fsdecode(source), max_bytes)
    else:
        raise InvalidInputError(f"cannot read {kind} data from a {type(source).__name__}")
    if not content.data:
        raise content.undecodable("it is empty")
    return content


def _read_file(kind: str, location: str, max_bytes: int) -> Content:
    if _URL.match(location):
        raise InvalidInputError(
            f"{location[:80]!r} is a URL, and {kind} data is never fetched: "
            "pass a local path or the file's bytes"
        )
    path = Path(location)
    try:
        status = path.stat()
    except (OSError, ValueError) as error:  # ValueError: a NUL in the name
        raise _unreadable(kind, location, error) from error
    if not stat.S_ISREG(status.st_mode):  # a pipe or a device might never end
        raise _unreadable(kind, location, "it is not a regular file")
    _check_size(f"the {kind} file '{path}'", status.st_size, max_bytes)
    try:
        return Content(kind, path.read_bytes(), path)
    except OSError as error:
        raise _unreadable(kind, location, error) from error


def _unreadable(kind: str, location: str, cause: object) -> FileAccessError:
    cause = getattr(cause, "strerror", None) or cause
    return FileAccessError(f"cannot read the {kind} file '{location[:300]}': {cause}")


def _check_size(name: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InvalidInputError(f"{name} has {size:,} bytes; the limit is {max_bytes:,}")
