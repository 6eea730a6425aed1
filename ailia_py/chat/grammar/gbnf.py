"""llama.cpp's grammar language, GBNF, as llguidance's Lark.

llguidance has a converter, but it makes a terminal of every rule that can be one, and its lexer
gives nothing back: `[a-z]+` in one rule then swallows the "x" that the next must begin with. So
either the whole grammar is one terminal here, or each character is.
"""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from ailia_py.chat.grammar.characters import ANY, Characters, complement, raw, union
from ailia_py.errors import InvalidInputError

__all__ = ["gbnf_rules"]

MAX_LENGTH = 1 << 18
MAX_NESTING = 24  # of brackets; llguidance's own parser stops at 30
MAX_DEPTH = 1000  # of rules and brackets: llguidance takes up to 4 KB of the native stack for each
MAX_REPEATS = 100_000

_TOKEN = re.compile(
    r"""(?P<blank>[\s\ufeff]+|\#[^\r\n]*)
    |(?P<rule>[\w-]+)\s*::=
    |(?P<name>[\w-]+)
    |"(?P<text>(?:[^"\\]|\\.)*+)"
    |\[(?P<set>(?:[^\]\\]|\\.)*+)\]
    |(?P<repeat>[*+?]|\{\s*[0-9]{1,9}\s*(?:,\s*[0-9]{0,9}\s*)?\})
    |(?P<sign>[.()|])
    |(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def gbnf_rules(source: str, start: str) -> str:
    """Lark rules in which the one called `start` matches what the `root` of `source` does."""
    if len(source) > MAX_LENGTH:
        raise InvalidInputError(f"grammar is longer than {MAX_LENGTH:,} characters")
    rules = _rules(source)
    uses = _reached(rules)
    depths = {name: _nesting(rules[name]) for name in uses}
    try:
        order = list(TopologicalSorter(uses).static_order())
    except CycleError:  # a path may lead through every rule that names another
        depth, is_terminal = sum(depths[name] for name in uses if uses[name]), False
    else:
        sizes: dict[str, int] = {}
        for name in order:
            depths[name] += max((depths[used] for used in uses[name]), default=0)
            written = (sizes[each[0]] if each["name"] else len(each[0]) for each in rules[name])
            sizes[name] = min(sum(written), MAX_LENGTH + 1)
        # A terminal is compiled with its rules written out, which may double it at each level.
        depth, is_terminal = depths["root"], sizes["root"] <= MAX_LENGTH
    if depth > MAX_DEPTH:
        raise InvalidInputError(f"grammar has rules that may nest over {MAX_DEPTH:,} levels deep")
    names = {name: f"{'RULE' if is_terminal else 'rule'}_{i}" for i, name in enumerate(uses)}
    lines = [f"{names[name]}: {_expression(rules[name], names)}" for name in uses]
    return "\n".join([f"{start}: {names['root']}", *lines])


def _rules(source: str) -> dict[str, list[re.Match[str]]]:
    """Each rule's tokens. As in llama.cpp, a second definition replaces the first."""
    rules: dict[str, list[re.Match[str]]] = {}
    body: list[re.Match[str]] | None = None
    for token in _TOKEN.finditer(source):
        if token["rule"]:
            rules[token["rule"]] = body = []
        elif token["other"] in ("<", "!"):
            raise _error(token, "tokens in angle brackets are not supported")
        elif token["other"]:
            raise _error(token, "this is not GBNF, or is never closed")
        elif not token["blank"]:
            if body is None:
                raise _error(token, "a rule such as `root ::=` must come first")
            body.append(token)
    if "root" not in rules:
        raise InvalidInputError("grammar has no rule called root")
    return rules


def _reached(rules: dict[str, list[re.Match[str]]]) -> dict[str, set[str]]:
    """The rules that `root` leads to, each with those that it names."""
    uses: dict[str, set[str]] = {}
    waiting = ["root"]
    while waiting:
        if (name := waiting.pop()) not in uses:
            named = [token for token in rules[name] if token["name"]]
            if missing := [token for token in named if token[0] not in rules]:
                raise _error(missing[0], "no rule has this name")
            waiting += (token[0] for token in named)
            uses[name] = {token[0] for token in named}
    return uses


def _nesting(tokens: list[re.Match[str]]) -> int:
    """At least the levels that a rule takes: its own, its brackets', and repeated repeats'."""
    depth = deepest = 1
    stacked = sum(bool(a["repeat"] and b["repeat"]) for a, b in pairwise(tokens))
    for token in tokens:
        depth += (token[0] == "(") - (token[0] == ")")
        if (deepest := max(deepest, depth + stacked)) > MAX_NESTING:
            raise _error(token, f"this rule is nested deeper than {MAX_NESTING} levels")
    return deepest


def _expression(tokens: list[re.Match[str]], names: dict[str, str]) -> str:
    groups: list[list[list[str]]] = [[[]]]  # for each open bracket, its alternatives' items
    for token in tokens:
        items = groups[-1][-1]
        if token["repeat"]:
            if not items:
                raise _error(token, "nothing comes before it to repeat")
            items[-1] = _repeated(items[-1], token)
        elif token[0] == "(":
            groups.append([[]])
        elif token[0] == "|":
            groups[-1].append([])
        elif token[0] == ")":
            if len(groups) == 1:
                raise _error(token, "no bracket is open")
            group = groups.pop()
            groups[-1][-1].append(f"({_alternatives(group)})")
        else:
            items.append(names[token[0]] if token["name"] else _characters(token))
    if len(groups) > 1:
        raise _error(tokens[-1], "the rule ends with a bracket open")
    return _alternatives(groups[0])


def _alternatives(group: list[list[str]]) -> str:
    return " | ".join(" ".join(items) or '""' for items in group)


def _repeated(item: str, token: re.Match[str]) -> str:
    item = f"({item})" if item[-1] in "*+?}" else item
    if not (counts := [int(digits) for digits in re.findall("[0-9]+", token[0])]):
        return item + token[0]
    if counts[0] > counts[-1] or counts[-1] > MAX_REPEATS:
        raise _error(token, f"the counts must rise, and be at most {MAX_REPEATS:,}")
    if len(counts) == 1 and "," in token[0]:
        return f"{item}{{{counts[0]},}}"
    return f"{item}{{{counts[0]},{counts[-1]}}}" if counts[-1] else '""'


def _characters(token: re.Match[str]) -> str:
    if token["text"] is not None:
        codes = [_code(each, token) for each in _CHARACTER.findall(token["text"])]
        return "(" + _alternatives([[f"/{raw(((code, code),))}/" for code in codes]]) + ")"
    characters: Characters = ANY
    if (inside := token["set"]) is not None:
        characters = union(_ranges(inside.removeprefix("^"), token))
        characters = complement(characters) if inside.startswith("^") else characters
    return f"/{raw(characters)}/"


def _ranges(inside: str, token: re.Match[str]) -> Iterator[tuple[int, int]]:
    spellings = _CHARACTER.findall(inside)[::-1]
    while spellings:
        low = high = _code(spellings.pop(), token)
        if len(spellings) > 1 and spellings[-1] == "-":
            spellings.pop()
            high = _code(spellings.pop(), token)
        if low > high:
            raise _error(token, "a range runs backwards")
        yield low, high


def _code(spelling: str, token: re.Match[str]) -> int:
    if len(spelling) > 2:
        if (code := int(spelling[2:], 16)) > 0x10FFFF:
            raise _error(token, f"{spelling} is no character")
        return code
    if len(spelling) == 2 and spelling[1].isalnum() and spelling[1] not in _ESCAPES:
        raise _error(token, f"{spelling} is no escape of GBNF")
    return ord(_ESCAPES.get(spelling[1:], spelling[-1]))


def _error(token: re.Match[str], cause: str) -> InvalidInputError:
    line = token.string.count("\n", 0, token.start()) + 1
    return InvalidInputError(f"grammar, line {line}, at {token[0][:40]!r}: {cause}")
