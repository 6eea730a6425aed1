"""Lark rules for arguments in Gemma 4's syntax, which llguidance's `%json` cannot write."""

import json
import re
from functools import cache
from typing import Any

from ailia_py.chat.grammar.lark import json_rule, literal, search_pattern
from ailia_py.chat.grammar.schema import Schema

__all__ = ["ArgumentRules"]

MAX_UNORDERED = 6  # properties that may come in any order; each one more doubles the rules
MAX_UNORDERED_RULES = 4000  # then keys come sorted: llguidance takes 65,000 symbols at most
MAX_FREE_DEPTH = 16  # of a value that has no schema

_NOT_IN_KEY = r":{}\[\],\x00-\x1f"
_BARE_KEY = rf"""[^\s"'{_NOT_IN_KEY}]([^{_NOT_IN_KEY}]{{0,126}}[^\s{_NOT_IN_KEY}])?"""
_SCALARS = {
    "integer": "/-?(0|[1-9][0-9]{0,19})/",
    "number": r"/-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?([eE][-+]?[0-9]{1,2})?/",
    "boolean": '("true" | "false")',
    "null": '"null"',
}


class ArgumentRules:
    """Collects rules in `lines`. Its schemas are those that `enforceable` makes."""

    def __init__(self, quote: str) -> None:
        self.lines: list[str] = []
        self._quote = quote
        self._names: dict[str, str] = {}
        self._definitions: dict[str, str] = {}
        self._free: list[str] = []

    def members(self, root: Schema) -> str:
        """A tool's arguments, from after their opening brace."""
        definitions = root.get("$defs", {})
        prefix = f"d{len(self.lines)}_"
        self._definitions = {f"#/$defs/{name}": prefix + name for name in definitions}
        for name, schema in definitions.items():
            self.lines.append(f"{prefix}{name}: {self._value(schema)}")
        return self._opened(root, definitions)

    def _opened(self, node: Schema, definitions: Schema) -> str:
        if "$ref" in node:
            return self._opened(definitions[node["$ref"].rpartition("/")[2]], definitions)
        if "anyOf" in node:
            return self._rule(" | ".join(self._opened(x, definitions) for x in node["anyOf"]))
        if "enum" in node:
            return self._rule(
                " | ".join(self._constant(x).removeprefix('"{"') for x in node["enum"])
            )
        return self._object(node)

    def _rule(self, body: str, kind: str = "r") -> str:
        if body not in self._names:
            self._names[body] = f"{kind}{len(self._names)}"
            self.lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def _value(self, node: Schema) -> str:
        if "$ref" in node:
            return self._definitions[node["$ref"]]
        if "anyOf" in node:
            return self._rule(" | ".join(map(self._value, node["anyOf"])))
        if "enum" in node:
            return self._rule(" | ".join(map(self._constant, node["enum"])))
        match node.get("type"):
            case None:
                return self._any_value()
            case "object":
                return self._rule(f'"{{" {self._object(node)}')
            case "array":
                return self._array(node)
            case "string":
                return self._string(node)
            case name:
                bounded = node.keys() - {"type"}  # numbers are written as in JSON
                return self._rule(json_rule(node)) if bounded else _SCALARS[name]

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote} {literal(value) if value else ''} {self._quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            pairs = (f"{self._key(key)} {self._constant(item)}" for key, item in value.items())
            return '"{" ' + ' "," '.join(pairs) + ' "}"'
        return literal(json.dumps(value))

    def _key(self, key: str) -> str:
        return literal(key + ":") if re.fullmatch(_BARE_KEY, key) else f'{self._constant(key)} ":"'

    def _string(self, node: Schema) -> str:
        least, most = node.get("minLength", 0), node.get("maxLength", "")
        terms = [search_pattern(node["pattern"])] if "pattern" in node else []
        if not terms or least or most != "":
            terms.append(f"/(?s:.{{{least},{most}}})/")
        return self._rule(f"{self._quote} {self._rule(' & '.join(terms), 'T')} {self._quote}")

    def _array(self, node: Schema) -> str:
        least, most = node.get("minItems", 0), node.get("maxItems")
        item = self._value(node["items"])
        first = [*map(self._value, node["prefixItems"])][:most] or [item][:most]
        body = ""
        if most is None or most > len(first):
            more = "" if most is None else most - len(first)
            body = f'("," {item}){{{max(least - len(first), 0)},{more}}}'
        for index in reversed(range(len(first))):
            body = self._rule(('"," ' if index else "") + f"{first[index]} {body}")
            body += "?" * (index >= least)
        return self._rule(f'"[" {body} "]"')

    def _object(self, node: Schema) -> str:
        """The members and the closing brace."""
        names = sorted(node["properties"], key=str.lower)  # the order that the model was taught
        pairs = {
            x: self._rule(f"{self._key(x)} {self._value(node['properties'][x])}") for x in names
        }
        required = set(node["required"])
        end = {False: '"}"', True: '"}"'}  # by whether a member came before
        if node["additionalProperties"] is not False:
            extra = f"{self._other_key(names)} {self._value(node['additionalProperties'])}"
            end = {False: f'({extra} ("," {extra})*)? "}}"', True: f'("," {extra})* "}}"'}

        if len(names) > MAX_UNORDERED or len(self.lines) > MAX_UNORDERED_RULES:
            rest = end
            for name in reversed(names):
                taken = {
                    False: f"{pairs[name]} {rest[True]}",
                    True: f'"," {pairs[name]} {rest[True]}',
                }
                rest = {
                    later: self._rule(body if name in required else f"{body} | {rest[later]}")
                    for later, body in taken.items()
                }
            return rest[False]

        @cache
        def after(seen: frozenset[str]) -> str:
            comma = '"," ' if seen else ""
            options = [f"{comma}{pairs[x]} {after(seen | {x})}" for x in names if x not in seen]
            return self._rule(" | ".join(options + [end[bool(seen)]] * (required <= seen)))

        return after(frozenset())

    def _other_key(self, names: list[str]) -> str:
        listed = " | ".join(literal(name + ":") for name in names)
        return self._rule(f"/{_BARE_KEY}:/" + (f" & ~({listed})" if names else ""), "T")

    def _any_value(self) -> str:
        if not self._free:
            plain = [self._string({}), *(_SCALARS[x] for x in ("number", "boolean", "null"))]
            self._free.append(scalar := self._rule(" | ".join(plain)))
            for _ in range(MAX_FREE_DEPTH):
                item = self._free[-1]
                pair = f"{self._other_key([])} {item}"
                options = f'"[" ({item} ("," {item})*)? "]" | "{{" ({pair} ("," {pair})*)? "}}"'
                self._free.append(self._rule(f"{scalar} | {options}"))
        return self._free[-1]
