"""JSON as callers pass it, text or Python objects, checked against the stated limits."""

import json
import math
from collections.abc import Mapping
from typing import Any

from ailia_py.errors import InvalidInputError

__all__ = [
    "MAX_DEPTH",
    "checked_text",
    "field",
    "kind_of",
    "load_json",
    "plain_json",
    "well_formed",
]

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
MAX_JSON_LENGTH = 1 << 29  # Base64 media travels inside a history

_KINDS = {
    type(None): "null",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
    Mapping: "an object",
}


def kind_of(value: object) -> str:
    """What JSON calls the type of `value`, for an error message."""
    return _KINDS.get(type(value), f"a {type(value).__name__}")


def checked_text(text: str, where: str) -> str:
    """The text with surrogate pairs joined; half a pair is no character and is refused."""
    if text.isascii():
        return str.__str__(text)
    try:
        return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le")
    except UnicodeDecodeError:
        raise InvalidInputError(f"{where} holds a lone surrogate, which is not text") from None


def well_formed(value: Any, depth: int = 0) -> Any:
    """A copy of JSON with U+FFFD for each half of a surrogate pair, which JavaScript cuts leave."""
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    if depth > MAX_DEPTH:  # refused by whatever reads it
        return value
    if isinstance(value, list):
        return [well_formed(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {well_formed(key): well_formed(item, depth + 1) for key, item in value.items()}
    return value


def field(owner: Mapping[str, Any], key: str, kind: type, where: str, required: bool = True) -> Any:
    """`owner[key]`, of the given type. An optional key may be absent or null."""
    value = owner.get(key)
    if value is None and not required:
        return None
    if key not in owner:
        raise InvalidInputError(f"{where}.{key} is missing")
    if not isinstance(value, (list, tuple) if kind is list else kind):
        raise InvalidInputError(f"{where}.{key} must be {_KINDS[kind]}, not {kind_of(value)}")
    return value


def load_json(text: str, where: str) -> Any:
    """Parse `text`. Errors call it `where`."""
    if len(text) > MAX_JSON_LENGTH:
        raise InvalidInputError(f"{where} is longer than {MAX_JSON_LENGTH:,} characters")

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON value")

    def number(digits: str) -> float | str:
        return value if math.isfinite(value := float(digits)) else digits  # 1e999 is valid JSON

    try:
        value = json.loads(text.removeprefix("\ufeff"), parse_constant=refuse, parse_float=number)
    except RecursionError:
        raise InvalidInputError(f"{where} is nested deeper than {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise InvalidInputError(f"{where} is not valid JSON: {error}") from None
    level, depth = [value], 0
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        if depth > MAX_DEPTH:
            raise InvalidInputError(f"{where} is nested deeper than {MAX_DEPTH} levels")
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return value


def plain_json(value: Any, where: str) -> Any:
    """A copy made only of JSON's own types, so the caller may change or free the original."""
    count = 0

    def copy(item: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES:
            raise InvalidInputError(f"{where} holds more than {MAX_VALUES:,} values")
        if isinstance(item, str):
            return checked_text(item, where)
        if isinstance(item, float) and not math.isfinite(item):
            raise InvalidInputError(f"{where} holds {item}, which is not a JSON number")
        if item is None or isinstance(item, int | float):
            return item
        if depth >= MAX_DEPTH:
            raise InvalidInputError(f"{where} is nested deeper than {MAX_DEPTH} levels")
        if isinstance(item, list | tuple):
            return [copy(element, depth + 1) for element in item]
        if not isinstance(item, Mapping):
            raise InvalidInputError(f"{where} holds {kind_of(item)}, which is not JSON")
        if not all(isinstance(key, str) for key in item):
            raise InvalidInputError(f"{where} holds an object key that is not a string")
        return {copy(key, depth): copy(element, depth + 1) for key, element in item.items()}

    return copy(value, 0)
