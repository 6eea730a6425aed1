"""A JSON Schema `pattern` as a Lark terminal, whatever way a string spells its characters.

llguidance's expressions have no look-ahead, but its terminals can be intersected and negated. So
a pattern is translated from its end, and a look-ahead is intersected with all that follows it.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ailia_py.chat.grammar.characters import ANY, Characters
from ailia_py.chat.grammar.pattern_syntax import (
    Anchor,
    Choice,
    LookAhead,
    Node,
    OneOf,
    PatternError,
    Repeat,
    parse,
)

__all__ = ["PatternTerminals", "all_of"]

MAX_ASSERTIONS = 100  # look-aheads and anchors in a row, each of which nests the terminal deeper
_EMPTY = '""'
_NOTHING = r"/[^\s\S]/"


def all_of(*patterns: str) -> str:
    """One pattern for the texts that match all of these."""
    return "^" + "".join(rf"(?=[\s\S]*(?:{pattern}))" for pattern in patterns)


class _Rest(NamedTuple):
    """Terminals for the rest of the text: when nothing has come before it, and when some has."""

    at_start: str
    later: str


class PatternTerminals:
    """`define` names a terminal's body. `spell` gives the terminal for one character of a set."""

    def __init__(self, define: Callable[[str], str], spell: Callable[[Characters], str]) -> None:
        self._define, self._spell = define, spell
        self._anything = define(f"{spell(ANY)}*")

    def search(self, pattern: str) -> str:
        """The texts in which the pattern finds a match."""
        found = self._before(parse(pattern), _Rest(self._anything, self._anything))
        return self._sequence([Repeat(OneOf(ANY), 0, None)], found).at_start

    def _sequence(self, nodes: Iterable[Node], rest: _Rest) -> _Rest:
        runs = [(plain, list(run)) for plain, run in itertools.groupby(nodes, _is_plain)]
        if sum(len(run) for plain, run in runs if not plain) > MAX_ASSERTIONS:
            raise PatternError(f"it has more than {MAX_ASSERTIONS} look-aheads and anchors")
        for plain, run in reversed(runs):
            if plain:
                rest = self._consuming(run, rest)
            else:
                for node in reversed(run):
                    rest = self._before(node, rest)
        return rest

    def _consuming(self, run: list[Node], rest: _Rest) -> _Rest:
        text = " ".join(map(self._plain, run))
        later = self._then(text, rest.later)
        if rest.at_start == rest.later or not all(map(_may_be_empty, run)):
            return _Rest(later, later)
        some = self._then(f"(({text}) & ~{_EMPTY})", rest.later)
        return _Rest(self._either([rest.at_start, some]), later)

    def _before(self, node: Node, rest: _Rest) -> _Rest:
        match node:
            case Anchor(at_start=True):
                return _Rest(rest.at_start, _NOTHING)
            case Anchor():
                return _Rest(*(self._both(_EMPTY, x) for x in rest))
            case LookAhead(body, negative):
                ahead = self._before(body, _Rest(self._anything, self._anything))
                return _Rest(*map(self._both, ("~" * negative + x for x in ahead), rest))
            case Choice(branches):
                ways = [self._sequence(branch, rest) for branch in branches]
                return _Rest(*map(self._either, zip(*ways, strict=True)))
            case Repeat(body, least, 1):
                return self._before(Choice(((body,),) if least else ((body,), ())), rest)
        raise PatternError("it repeats a look-ahead or an anchor")

    def _plain(self, node: Node) -> str:
        match node:
            case OneOf(characters):
                return self._spell(characters)
            case Repeat(body, least, most):
                counts = f"{{{least},{'' if most is None else most}}}"
                return _EMPTY if most == 0 else f"({self._plain(body)}){counts}"
        assert isinstance(node, Choice)
        return self._either(" ".join(map(self._plain, x)) or _EMPTY for x in node.branches)

    def _then(self, first: str, second: str) -> str:
        return _NOTHING if second == _NOTHING else self._define(f"{first} {second}")

    def _either(self, ways: Iterable[str]) -> str:
        possible = [way for way in ways if way != _NOTHING]
        return self._define(" | ".join(possible)) if possible else _NOTHING

    def _both(self, first: str, second: str) -> str:
        if _NOTHING in (first, second):
            return _NOTHING
        if second == self._anything and not first.startswith("~"):
            return first
        return self._define(f"{first} & {second}")


def _is_plain(node: Node) -> bool:
    """Whether it only consumes characters."""
    if isinstance(node, Choice):
        return all(map(_is_plain, itertools.chain(*node.branches)))
    return _is_plain(node.body) if isinstance(node, Repeat) else isinstance(node, OneOf)


def _may_be_empty(node: Node) -> bool:
    if isinstance(node, Choice):
        return any(all(map(_may_be_empty, branch)) for branch in node.branches)
    return isinstance(node, Repeat) and (not node.least or _may_be_empty(node.body))
