"""Lark rules for arguments as `<parameter=KEY>` elements: a string is raw, all else is JSON."""

from typing import Any, NamedTuple

from ailia_py.chat.grammar.lark import literal
from ailia_py.chat.grammar.rules import JsonRules, constant_object
from ailia_py.chat.grammar.schema_keywords import Schema, types_of

__all__ = ["CLOSER", "Branches", "ParameterRules", "branches", "objects"]

CLOSER = "\n</parameter>"  # with its line break, so that a value may hold XML with such an element
_CLOSING_LINE = literal(CLOSER + "\n")
_ANY_TEXT: Schema = {"type": "string"}
_HOLDS_CLOSER = r"/(?s:(.*\n)?<\/parameter>.*)/"
_CONSTANTS: dict[str, list[bool | None]] = {"boolean": [True, False], "null": [None]}
_OPENINGS = {
    "object": r"\{",
    "array": r"\[",
    "integer": r"-?(0|[1-9][0-9]*)\n",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?\n",
}


class Branches(NamedTuple):
    """What a value may be, as reduced schemas with no union and no reference."""

    strings: list[Schema]
    others: list[Schema]


def branches(node: Schema, root: Schema) -> Branches:
    found, waiting, seen = Branches([], []), [node], set()
    for node in waiting:  # grows on the way
        if "$ref" in node:
            if (name := node["$ref"].rpartition("/")[2]) not in seen:
                seen.add(name)
                waiting.append(root["$defs"][name])
        elif "anyOf" in node:
            waiting += node["anyOf"]
        elif "enum" in node:
            for value in node["enum"]:
                (found.strings if isinstance(value, str) else found.others).append(
                    {"enum": [value]}
                )
        elif "type" in node:
            (found.strings if node["type"] == "string" else found.others).append(node)
        else:
            return Branches([_ANY_TEXT], [{}])
    return found


def objects(root: Schema) -> list[Schema]:
    """The objects that a tool's arguments may be."""
    return [
        constant_object(node["enum"][0]) if "enum" in node else node
        for node in branches(root, root).others
    ]


def _scalars(node: Schema) -> list[Any]:
    """The values of a branch that can be listed, unless they are objects or arrays."""
    values = node.get("enum") or _CONSTANTS.get(node["type"], [])
    return [value for value in values if not isinstance(value, dict | list)]


class ParameterRules(JsonRules):
    def parameters(self, root: Schema) -> str:
        """A tool's arguments, and the tag that closes the function."""
        self._define_all(root)
        shapes = objects(root)
        rivals: dict[str, list[Schema]] = {}  # of a string: what else its key may have in a union
        for shape in shapes:
            for name, node in shape["properties"].items():
                known = rivals.setdefault(name, [])
                known += [x for x in branches(node, root).others if x] if shapes[1:] else []
        return self._rule(" | ".join(self._elements(shape, root, rivals) for shape in shapes))

    def _elements(self, shape: Schema, root: Schema, rivals: dict[str, list[Schema]]) -> str:
        tags = {name: literal(f"<parameter={name}>\n") for name in shape["properties"]}
        pairs = {
            name: f"{tags[name]} {self._closed(branches(node, root), rivals[name])}"
            for name, node in shape["properties"].items()
        }
        extra = ""
        if (unlisted := shape["additionalProperties"]) is not False:
            tag = r"/<parameter=[^>\n]{1,128}>\n/"
            tag += f" & ~({' | '.join(tags.values())})" if tags else ""
            extra = f"{self._terminal(tag)} {self._closed(branches(unlisted, root), [])}"
        return self._listing(pairs, set(shape["required"]), extra, "", '"</function>"')

    def _closed(self, value: Branches, rivals: list[Schema]) -> str:
        """A value, through the line of its closing tag."""
        strings, others = value
        if _ANY_TEXT in strings:  # which also spells every other value
            strings, others = [_ANY_TEXT], rivals
        ways = [self._other(other) for other in others]
        if strings:
            ways.append(self._raw_string(strings, others + rivals))
        return self._rule(" | ".join(ways))

    def _other(self, node: Schema) -> str:
        if not (constants := _scalars(node)):
            return f"{self._value(node)} {_CLOSING_LINE}"
        # The templates print these as Python does.
        words = [literal(str(x)) for x in constants if x is None or isinstance(x, bool)]
        spellings = " | ".join([*map(self._constant, constants), *words])
        return self._terminal(f"({spellings}) {_CLOSING_LINE}")

    def _raw_string(self, strings: list[Schema], others: list[Schema]) -> str:
        """One terminal with its closing tag, because the lexer never gives characters back."""
        ways = (
            literal(x["enum"][0]) if "enum" in x else self._contents(x, self._raw) for x in strings
        )
        text = self._terminal(" | ".join(ways))
        # An empty value may lack its own line.
        whole = f'(({text} & ~{_HOLDS_CLOSER}) {_CLOSING_LINE} | ({text} & "") "</parameter>\\n")'
        types = {x.get("type") or min(types_of(x["enum"][0])) for x in others if not _scalars(x)}
        if types:  # for the same reason, it must not begin as a value of several terminals does
            whole += f" & ~/(?s:({'|'.join(_OPENINGS[name] for name in sorted(types))}).*)/"
        return self._terminal(whole)
