"""The entries of a file of chats, each with the line that it begins on."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ailia_loaders.text_file import read_text
from ailia_py.chat import Message
from ailia_py.errors import InvalidInputError

__all__ = ["ChatSource", "Entry", "is_message", "read_entries"]

ChatSource: TypeAlias = str | os.PathLike[str] | Iterable[Any]

MAX_FILE_BYTES = 2 << 30
_BETWEEN = re.compile(r"[\s,\ufeff]*")  # files that were joined have a byte-order mark each
_OPENING = re.compile(r"(?m)^[ \t\ufeff]*[{\[]")  # which no line of a table or of prose has
_DECODER = json.JSONDecoder()


class Entry(NamedTuple):
    where: str  # for messages: "chats.jsonl, line 7"
    value: Any
    folder: Path  # that its media's paths start from
    problem: str = ""  # why it has no value


def read_entries(source: ChatSource) -> list[Entry]:
    """The chats in a JSONL or JSON file, or in a collection. A lone list of messages is one."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        text = read_text(path, MAX_FILE_BYTES)
        if text.strip() and not _OPENING.search(text):
            raise InvalidInputError(f"{path.name} is not JSON; save its chats as JSONL")
        parsed = _lines(text) if _has_one_value_a_line(text) else _values(text, path.name)
        entries = [
            Entry(f"{path.name}, {where}", value, path.parent, problem)
            for where, value, problem in parsed
        ]
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        values = [source] if isinstance(source, Mapping) else source
        entries = [
            value if isinstance(value, Entry) else Entry(f"chats[{i}]", value, Path())
            for i, value in enumerate(values)
        ]
    else:
        raise InvalidInputError(f"chats are a path or a list, not a {type(source).__name__}")
    if not entries:
        raise InvalidInputError(f"there is no chat in {source!s:.200}")
    if all(is_message(entry.value) for entry in entries):
        return [entries[0]._replace(value=[entry.value for entry in entries])]
    return entries


def is_message(value: Any) -> bool:
    return isinstance(value, Message) or (
        isinstance(value, Mapping) and bool(value.keys() & {"role", "from"})
    )


def _has_one_value_a_line(text: str) -> bool:
    """The first line may be broken, so the second is asked too. Inner lines are indented."""
    lines = re.finditer(r"(?m)^(?=.*\S).*", text)
    first, second = (found[0].rstrip() if (found := next(lines, None)) else "" for _ in range(2))
    if first.lstrip() in ("[", "{"):
        return False
    return not second or any(x.startswith(("{", "[")) and not _parse(x)[1] for x in (first, second))


def _parse(line: str) -> tuple[Any, str]:
    try:
        return json.loads(line.strip().removeprefix("\ufeff").removesuffix(",")), ""
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        return None, f"it is not valid JSON: {cause} at column {error.colno}"
    except (RecursionError, ValueError) as error:
        return None, f"it cannot be read as JSON: {error}"


def _lines(text: str) -> Iterator[tuple[str, Any, str]]:
    for number, line in enumerate(text.split("\n"), 1):  # U+2028 may stand in a string
        if not line.strip():
            continue
        value, problem = _parse(line)
        if isinstance(value, list) and not any(map(is_message, value)):
            yield from ((f"line {number}, chat {i}", each, "") for i, each in enumerate(value, 1))
        else:
            yield f"line {number}", value, problem


def _values(text: str, name: str) -> Iterator[tuple[str, Any, str]]:
    """JSON that spreads over lines: an array, or one value after another."""
    place = counted = 0
    number, in_array = 1, False
    while (place := _skip(text, place)) < len(text):
        number, counted = number + text.count("\n", counted, place), place
        if text[place] == ("]" if in_array else "[") and (in_array or _is_only_value(text, place)):
            place, in_array = place + 1, not in_array
            continue
        try:
            value, place = _DECODER.raw_decode(text, place)
        except (RecursionError, ValueError) as error:
            # Nothing tells where the next chat begins, so none after it can be named or skipped.
            raise InvalidInputError(
                f"{name}: the chat that begins on line {number} is not valid JSON: {error}"
            ) from None
        yield f"line {number}", value, ""
    if in_array:
        raise InvalidInputError(f"{name} ends inside its array of chats; it may be cut short")


def _skip(text: str, place: int) -> int:
    found = _BETWEEN.match(text, place)
    return found.end() if found else place


def _is_only_value(text: str, place: int) -> bool:
    """Whether the array that begins at `place` is the whole file, or is broken."""
    if place != _skip(text, 0):
        return False
    try:
        return _skip(text, _DECODER.raw_decode(text, place)[1]) == len(text)
    except (RecursionError, ValueError):
        return True
