"""Reads a JSON Schema `pattern`: ECMAScript's syntax, and what pydantic's users add to it."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from ailia_py.chat.grammar.characters import ANY, Characters, complement, union

__all__ = ["Anchor", "Choice", "LookAhead", "Node", "OneOf", "PatternError", "Repeat", "parse"]

MAX_PATTERN_LENGTH = 20_000
MAX_GROUP_DEPTH = 40
MAX_REPEAT = 100_000


class PatternError(ValueError):
    """The pattern is malformed, or needs more than a finite automaton."""


@dataclass(frozen=True)
class OneOf:
    characters: Characters


@dataclass(frozen=True)
class Anchor:
    at_start: bool


@dataclass(frozen=True)
class Choice:
    branches: tuple[tuple[Node, ...], ...]


@dataclass(frozen=True)
class Repeat:
    body: Node
    least: int
    most: int | None


@dataclass(frozen=True)
class LookAhead:
    body: Choice
    negative: bool


Node = OneOf | Anchor | Choice | Repeat | LookAhead


def _listed(text: str) -> Characters:
    return union((ord(x), ord(x)) for x in text)


_LINE_ENDS = _listed("\n\r\u2028\u2029")
_BLANKS = _listed("\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff")
_CLASSES = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": union([*_LINE_ENDS, *_BLANKS, (0x2000, 0x200A)]),
}
_CONTROLS = dict(zip("0tnvfrb", "\0\t\n\v\f\r\b", strict=True))
_SHORTHANDS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(pattern: str) -> Choice:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise PatternError(f"it is longer than {MAX_PATTERN_LENGTH:,} characters")
    return _Parser(pattern).choice("", 0)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._place = pattern, 0

    def _take(self, expression: str) -> re.Match[str] | None:
        if match := re.compile(expression, re.DOTALL).match(self._pattern, self._place):
            self._place = match.end()
        return match

    def _unexpected(self) -> PatternError:
        rest = self._pattern[self._place :]
        return PatternError(f"{rest[:4]!r} is not supported there" if rest else "it ends early")

    def choice(self, flags: str, depth: int) -> Choice:
        """Up to and including the group's closing parenthesis, or to the end at depth 0."""
        if depth > MAX_GROUP_DEPTH:
            raise PatternError(f"its groups are nested deeper than {MAX_GROUP_DEPTH} levels")
        branches: list[list[Node]] = [[]]
        while not self._take(r"\)" if depth else r"\Z"):
            if self._take(r"\|"):
                branches.append([])
            elif match := self._take(r"\(\?([isu]+)\)"):
                flags += match[1]
            else:
                branches[-1].append(self._repeated(self._atom(flags, depth)))
        return Choice(tuple(map(tuple, branches)))

    def _repeated(self, node: Node) -> Node:
        if match := self._take(r"([*+?])\??"):
            return Repeat(node, *_SHORTHANDS[match[1]])
        if not (match := self._take(r"\{([0-9]{1,20})(,?)([0-9]{0,20})\}\??")):
            return node
        least = int(match[1])
        most = int(match[3]) if match[3] else None if match[2] else least
        if least > min(MAX_REPEAT, least if most is None else most):
            raise PatternError(f"the count {match[0]} is out of range")
        return Repeat(node, least, most and min(most, MAX_REPEAT))

    def _atom(self, flags: str, depth: int) -> Node:
        if match := self._take(r"(\^|\\A)|\$|\\[zZ]"):
            return Anchor(bool(match[1]))
        if match := self._take(r"\(\?([=!])"):
            return LookAhead(self.choice(flags, depth + 1), match[1] == "!")
        if match := self._take(r"\((?:\?([isu]*):|\?P?<\w+>|(?!\?))"):
            return self.choice(flags + (match[1] or ""), depth + 1)
        if self._take(r"\."):
            return OneOf(ANY if "s" in flags else complement(_LINE_ENDS))
        if self._take(r"(?=[()*+?]|\\b|\{[0-9]*,?[0-9]+,?\})"):
            raise self._unexpected()
        bracket = self._take(r"\[(\^?)")
        characters = self._class() if bracket else self._character()
        if "i" in flags:
            characters = _in_either_case(characters)
        return OneOf(complement(characters) if bracket and bracket[1] else characters)

    def _class(self) -> Characters:
        ranges: list[tuple[int, int]] = []
        while not self._take(r"\]"):
            posix = self._take(r"\[:[a-z]+:\]")
            first = _named(f"(?a)[{posix[0]}]") if posix else self._character()
            if _is_single(first) and self._take(r"-(?!\]|\\[dwspDWSP])"):
                low, high = first[0][0], self._character()[0][0]
                if low > high:
                    raise PatternError("a range of characters runs backwards")
                first = ((low, high),)
            ranges += first
        return union(ranges)

    def _character(self) -> Characters:
        if match := self._take(r"\\([dwsDWS])|\\([pP])(\{[\w =-]+\}|\w)"):
            letter = match[1] or match[2]
            found = _CLASSES[letter.lower()] if match[1] else _named(rf"\p{match[3]}")
            return complement(found) if letter.isupper() else found
        if match := self._take(r"\\u(?i:(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2}))"):
            return _listed(bytes.fromhex(match[1] + match[2]).decode("utf-16-be"))
        if match := self._take(r"\\(?:x(H{2})|u(H{4})|[xu]\{(H{1,5}|10H{4})\})".replace("H", _HEX)):
            code = int(match[1] or match[2] or match[3], 16)
            return ((code, code),)
        if match := self._take(r"\\(0(?![0-9])|[tnvfrb])"):
            return _listed(_CONTROLS[match[1]])
        if match := self._take(r"\\([^A-Za-z0-9])|([^\\])"):
            return _listed(match[1] or match[2])
        raise self._unexpected()


_HEX = "[0-9a-fA-F]"


def _is_single(characters: Characters) -> bool:
    return len(characters) == 1 and characters[0][0] == characters[0][1]


@functools.lru_cache(256)
def _named(expression: str) -> Characters:
    """The characters of a Unicode property or a POSIX class."""
    import numpy as np
    import regex

    everything = np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    try:
        runs = regex.finditer(f"{expression}+", everything)
    except regex.error:
        raise PatternError(f"{expression} names no class of characters") from None
    return tuple((run.start(), run.end() - 1) for run in runs)


@functools.lru_cache(256)
def _in_either_case(characters: Characters) -> Characters:
    cased = (range(max(low, a), min(high, b) + 1) for low, high in characters for a, b in _CASED)
    others = (chr(code).swapcase() for run in cased for code in run)
    return union([*characters, *((ord(x), ord(x)) for x in others if len(x) == 1)])


_CASED = ((0x41, 0x2DFF), (0xA640, 0xABBF), (0xFF21, 0xFF5A))
