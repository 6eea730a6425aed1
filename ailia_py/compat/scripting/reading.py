"""Reads JSON that people write by hand, and says where and why it is wrong."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from ailia_py.chat.json_input import kind_of
from ailia_py.errors import AiliaError, InvalidInputError, ScriptError

__all__ = ["check_keys", "located", "objects_in", "one_of", "path_matches", "value_of"]

_GAP = re.compile(r"(?:\s+|(?:#|//).*)*+")  # blanks and comments
_KINDS = {str: "a string", bool: "true or false", list: "an array", dict: "an object"}
_KINDS |= {int: "a whole number", float: "a number"}


@contextmanager
def located(where: str) -> Iterator[None]:
    """Report the block's errors as faults of the place `where`."""
    try:
        yield
    except ScriptError:
        raise
    except AiliaError as error:
        raise ScriptError(f"{where}: {error}") from None


def objects_in(text: str, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object in the `text` of file `name`, after its place. One may span several lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_unique)
    start, end, number = 0, 0, 1
    while (following := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        number, start = number + text.count("\n", start, following), following
        with located(where := f"{name}, line {number}"):
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                line = "" if error.lineno == number else f"line {error.lineno}, "
                cause = f"{error.msg.removesuffix(' at')} at {line}column {error.colno}"
                raise InvalidInputError(f"this is not JSON: {cause}") from None
            except (RecursionError, ValueError) as error:
                raise InvalidInputError(str(error)) from None
            if not isinstance(value, dict):
                raise InvalidInputError(f"expected an object in braces, not {kind_of(value)}")
        yield where, value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def one_of(word: str, known: Collection[str], what: str) -> str:
    """`word`, if it is among the `known`."""
    if word in known:
        return word
    spellings = {each.lower(): each for each in known}
    close = get_close_matches(word[:100].lower(), spellings, 1, 0.7)
    hint = f"did you mean {spellings[close[0]]!r}?" if close else f"use {', '.join(known)}"
    raise InvalidInputError(f"{word[:100]!r} is not {what}; {hint}")


def check_keys(entry: Mapping[str, Any], known: Collection[str], owner: str) -> None:
    for key in entry:
        one_of(key, known, f"a key of {owner}")


def value_of(entry: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    """`entry[key]`, which is of that `kind` and not negative; `default` if absent or null."""
    if (value := entry.get(key)) is None:
        return default
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise InvalidInputError(f"{key} must be {_KINDS[kind]}, not {kind_of(value)}")
    if kind in (int, float) and not 0 <= value < 2**32:
        raise InvalidInputError(f"{key} must be from 0 to {2**32 - 1:,}, not {value}")
    return value


def path_matches(path: str, pattern: str) -> bool:
    """Whether `pattern`, a text or a glob, fits `path` or its end from some folder on."""
    path, pattern = (text.replace("\\", "/").removeprefix("./") for text in (path, pattern))
    depth = pattern.count("/") + 1
    tail = "/".join(path.split("/")[-depth:])
    return tail == pattern or fnmatchcase(tail, pattern)
