"""A text file as editors save it."""

import codecs
import io
import os
from pathlib import Path

from ailia_loaders.errors import FileAccessError, InvalidInputError

__all__ = ["MAX_TEXT_BYTES", "decode_text", "read_text"]

MAX_TEXT_BYTES = 64 << 20


def read_text(path: str | os.PathLike[str], limit: int = MAX_TEXT_BYTES) -> str:
    """The text of the file at `path`, decoded as `decode_text` does."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror}") from error
    return decode_text(data, os.fspath(path), limit)


def decode_text(data: bytes, name: str, limit: int = MAX_TEXT_BYTES) -> str:
    """Decode `data`, of at most `limit` bytes, which error messages call `name`.

    It is UTF-8, or UTF-16 after a byte-order mark. The mark is dropped, and lines end in "\\n".
    """
    if len(data) > limit:
        raise InvalidInputError(f"{name} is larger than the limit of {limit >> 20} MiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-16" if wide else "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(
            f"{name} is not UTF-8 text (line {line}: {error.reason}); save it as UTF-8"
        ) from None
    if "\0" in text:
        raise InvalidInputError(f"{name} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
    return text
