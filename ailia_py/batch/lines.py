"""The input's lines, each with an id that names its result in the output."""

import codecs
import hashlib
import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ailia_py.chat.json_input import kind_of, load_json
from ailia_py.errors import FileAccessError, InvalidInputError
from ailia_py.server import CHAT_URL, MAX_BODY_BYTES

__all__ = ["ID_PREFIX", "Line", "read_lines", "texts_of"]

ID_PREFIX = "batch_req_"
_MAX_LENGTH = MAX_BODY_BYTES


class Line(NamedTuple):
    id: str
    number: int
    custom_id: str | int | None = None
    url: Any = None
    body: Any = None
    problem: tuple[str, str] | None = None  # a code and a message, if it is no request


def texts_of(path: Path) -> Iterator[tuple[str, int, str]]:
    """The id, number and text of each line that is not blank.

    An id comes from the text, so it outlasts other lines being added, removed or moved.
    """
    repeats: Counter[bytes] = Counter()
    for number, text in enumerate(_split(path), 1):
        if text:
            digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:12]
            repeats[digest] += 1
            yield f"{ID_PREFIX}{digest.hex()}_{repeats[digest]}", number, text


def read_lines(path: Path) -> Iterator[Line]:
    """Each request in the JSONL file at `path`. A line that is none has a `problem`."""
    first_use: dict[str | int, int] = {}
    for id, number, text in texts_of(path):
        line = Line(id, number)
        try:
            entry = _entry(text)
        except InvalidInputError as error:
            yield line._replace(problem=("invalid_json_line", str(error)))
            continue
        custom_id = entry.get("custom_id")
        if custom_id is None or type(custom_id) not in (str, int):
            message = f"custom_id must be a string, not {kind_of(custom_id)}"
            yield line._replace(problem=("invalid_custom_id", message))
        elif (first := first_use.setdefault(custom_id, number)) != number:
            # With no custom_id of its own, this result cannot be taken for the first one's.
            message = f"custom_id {custom_id!r:.200} is already used on line {first}"
            yield line._replace(problem=("duplicate_custom_id", message))
        elif str(entry.get("method", "POST")).upper() != "POST":
            yield Line(id, number, custom_id, problem=("invalid_method", "method must be POST"))
        else:
            yield Line(id, number, custom_id, entry.get("url", CHAT_URL), entry.get("body"))


def _entry(text: str) -> dict[str, Any]:
    if len(text) > _MAX_LENGTH:
        raise InvalidInputError(f"the line is longer than {_MAX_LENGTH:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidInputError("the line is not UTF-8 text; save the file as UTF-8") from None
    if not isinstance(entry := load_json(text, "the line"), dict):
        raise InvalidInputError(f"the line must hold one object, not {kind_of(entry)}")
    return {key: value for key, value in entry.items() if value is not None}  # null is absent


def _split(path: Path) -> Iterator[str]:
    """Of a line past the limit, only enough is kept to tell that it is."""
    if path.exists() and not path.is_file():
        raise FileAccessError(f"{path} is not a regular file, and a batch's input is read twice")
    try:
        with path.open("rb") as raw:
            wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            file = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", "surrogateescape")
            while text := file.readline(_MAX_LENGTH + 1):
                if len(text) <= _MAX_LENGTH or text.endswith("\n"):
                    yield text.strip(" \t\n\ufeff")
                    continue
                while (rest := file.readline(1 << 20)) and not rest.endswith("\n"):
                    pass
                yield text
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise FileAccessError(f"cannot read {path}: {cause}") from error
