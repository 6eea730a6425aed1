"""Reads a call's arguments by recursive descent, as they arrive, and writes them out as JSON.

Its methods are coroutines: each `yield` waits for the next item, which is one character, or the
whole spelling of a marker token.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from ailia_py.chat.events import CallArguments, CallStart, Event
from ailia_py.chat.json_input import MAX_DEPTH
from ailia_py.errors import ReplyParseError

__all__ = ["CallReader", "Reading", "quoted", "scalar_json"]

_T = TypeVar("_T")
Reading = Generator[None, str, _T]

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null"}
_WORDS |= {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"} | {x: x for x in "\"'\\/"}


class CallReader:
    """`quote` is the token on both sides of a raw string, in formats that have one."""

    def __init__(self, emit: Callable[[Event], None], quote: str | None) -> None:
        self.count = 0
        self._emit, self._quote = emit, quote
        self._ahead: str | None = None

    def start_call(self, name: str) -> None:
        if not name:
            raise ReplyParseError("it has no name")
        self._emit(CallStart(self.count, name))
        self.count += 1

    def write(self, fragment: str) -> None:
        self._emit(CallArguments(self.count - 1, fragment))

    def take(self) -> Reading[str]:
        item, self._ahead = self._ahead, None
        return (yield) if item is None else item

    def put_back(self, item: str) -> None:
        self._ahead = item

    def peek(self) -> Reading[str]:
        """The next item that is not blank, left to be taken."""
        while (item := (yield from self.take())).isspace():
            pass
        self._ahead = item
        return item

    def skip(self, item: str) -> Reading[bool]:
        """Take the next item that is not blank, if it is this one."""
        found = (yield from self.peek()) == item
        if found:
            self._ahead = None
        return found

    def expect(self, text: str) -> Reading[None]:
        """Take `text`, as one token or spelled out."""
        if (yield from self.skip(text)):
            return
        for wanted in text:
            if (item := (yield from self.take())) != wanted:
                raise ReplyParseError(f"expected {text!r}, found {item!r}")

    def until(self, ends: str) -> Reading[str]:
        """The text before the next of these characters, or before a marker."""
        text = []
        while len(item := (yield from self.take())) == 1 and item not in ends:
            text.append(item)
        self._ahead = item
        return "".join(text)

    def key(self) -> Reading[str]:
        if (yield from self.peek()) in ('"', "'", self._quote):
            key = yield from self.text()
        elif not (key := (yield from self.until(":{}")).strip()):
            raise ReplyParseError(f"expected a key, found {self._ahead!r}")
        yield from self.expect(":")
        return key

    def text(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self._string(pieces.append)
        return "".join(pieces)

    def value(self, write: Callable[[str], None], depth: int = 0) -> Reading[None]:
        first = yield from self.peek()
        if first in ("{", "["):
            yield from self._container(write, depth + 1)
        elif first in ('"', "'", self._quote):
            write('"')
            yield from self._string(lambda piece: write(quoted(piece)[1:-1]))
            write('"')
        elif not (word := (yield from self.until(",]}")).strip()):
            raise ReplyParseError(f"expected a value, found {first!r}")
        else:
            write(scalar_json(word))

    def _container(self, write: Callable[[str], None], depth: int) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise ReplyParseError(f"it is nested deeper than {MAX_DEPTH} levels")
        opener = yield from self.take()
        closer, comma = "}" if opener == "{" else "]", ""
        write(opener)
        while not (yield from self.skip(closer)):
            write(comma + (quoted((yield from self.key())) + ":" if opener == "{" else ""))
            yield from self.value(write, depth)
            comma = ","
            if (yield from self.peek()) != closer:
                yield from self.expect(",")
        write(closer)

    def _string(self, write: Callable[[str], None]) -> Reading[None]:
        yield from self.peek()
        if (quote := (yield from self.take())) not in ('"', "'", self._quote):
            raise ReplyParseError(f"expected a string, found {quote!r}")
        while (item := (yield)) != quote:
            write((yield from self._escape()) if item == "\\" and quote != self._quote else item)

    def _escape(self) -> Reading[str]:
        if (letter := (yield)) != "u":
            return _ESCAPES.get(letter, "\\" + letter)
        units = yield from self._code_unit()
        if 0xD8 <= units[0] < 0xDC:
            yield from self.expect("\\u")
            units += yield from self._code_unit()
        try:
            return units.decode("utf-16-be")
        except UnicodeDecodeError:
            raise ReplyParseError("it holds a lone surrogate") from None

    def _code_unit(self) -> Reading[bytes]:
        digits = (yield) + (yield) + (yield) + (yield)
        if not re.fullmatch("[0-9a-fA-F]{4}", digits):
            raise ReplyParseError(f"\\u{digits} is not an escape")
        return bytes.fromhex(digits)


def scalar_json(word: str) -> str:
    """A number, or a constant of JSON or Python. Any other word is a string."""
    return word if _NUMBER.fullmatch(word) else _WORDS.get(word) or quoted(word)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
