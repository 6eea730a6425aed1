"""Lark rules for the values of a reduced schema. A subclass says how strings and keys are written.

llguidance's `%json` serves for bounded numbers alone. It cannot write Gemma's syntax, takes keys
in one order, and masks `\\u00fc` in a key, an enum or a pattern, even with its Unicode option on.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from ailia_py.chat.grammar.characters import ANY, Characters, in_json, raw
from ailia_py.chat.grammar.lark import literal
from ailia_py.chat.grammar.numbers import constant_number, number_rule
from ailia_py.chat.grammar.pattern import PatternTerminals
from ailia_py.chat.grammar.schema_keywords import Schema

__all__ = ["JsonRules", "ValueRules", "constant_object"]

STATE_BITS = 64  # of a parametric rule, in which an object notes the keys that it has
MAX_FREE_DEPTH = 32  # of a value that has no schema
EARLY_KEY_BITS = 3  # count the unlisted keys that come while a required one is missing


class ValueRules(ABC):
    """Collects rules in `lines`. With `ordered`, required keys keep the schema's order."""

    comma = '","'

    def __init__(self, ordered: bool = False) -> None:
        self.lines: list[str] = []
        self._ordered = ordered
        self._names: dict[str, str] = {}
        self._definitions: dict[str, str] = {}
        self._free: list[str] = []
        self._roots = 0

    @abstractmethod
    def _spell(self, characters: Characters) -> str:
        """The terminal for one character of a set, inside a string."""

    @abstractmethod
    def _quoted(self, terminal: str) -> str:
        """A string whose contents are the terminal."""

    @abstractmethod
    def text(self, text: str) -> str:
        """The string that holds this text."""

    @abstractmethod
    def _key(self, name: str) -> str:
        """A key and its colon."""

    @abstractmethod
    def _other_key(self, names: list[str]) -> str:
        """Any key but these, and its colon."""

    def value(self, root: Schema) -> str:
        """The rule for a schema that `enforceable` made."""
        self._define_all(root)
        return self._value(root)

    def grammar(self, start: str) -> str:
        """The rules so far, under a start rule with this body."""
        return "\n".join([f"start: {start}", *self.lines])

    def _define_all(self, root: Schema) -> None:
        definitions = root.get("$defs", {})
        self._roots += 1
        prefix = f"d{self._roots}_"
        self._definitions = {f"#/$defs/{name}": prefix + name for name in definitions}
        for name, schema in definitions.items():
            self.lines.append(f"{prefix}{name}: {self._value(schema)}")

    def _rule(self, body: str, kind: str = "r") -> str:
        if (key := kind + body) not in self._names:
            self._names[key] = f"{kind}{len(self._names)}"
            self.lines.append(f"{self._names[key]}: {body}")
        return self._names[key]

    def _terminal(self, body: str) -> str:
        return self._rule(body, "T")

    def _raw(self, characters: Characters) -> str:
        """The terminal for one character of a set, where nothing is escaped."""
        return self._terminal(f"/{raw(characters)}/")

    def _value(self, node: Schema) -> str:
        if "$ref" in node:
            return self._definitions[node["$ref"]]
        if "anyOf" in node:
            return self._rule(" | ".join(map(self._value, node["anyOf"])))
        if "enum" in node:
            return self._enum(node["enum"])
        match node.get("type"):
            case None:
                return self._any_value()
            case "object":
                return self._rule(f'"{{" {self._members(node)}')
            case "array":
                return self._array(node)
            case "string":
                return self._string(node)
            case "boolean":
                return self._enum([True, False])
            case "null":
                return '"null"'
        return self._rule(number_rule(node))

    def _enum(self, values: list[Any]) -> str:
        return self._rule(" | ".join(map(self._constant, values)))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return '"[" ' + f" {self.comma} ".join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            return f'"{{" {self._constant_members(value)}'
        if value is None or isinstance(value, bool):
            return literal(json.dumps(value))
        return f"({constant_number(value)})"

    def _constant_members(self, value: dict[str, Any]) -> str:
        return self._members(constant_object(value))

    def _string(self, node: Schema) -> str:
        return self._quoted(self._contents(node, self._spell))

    def _contents(self, node: Schema, spell: Callable[[Characters], str]) -> str:
        """The terminal for a string's characters."""
        least, most = node.get("minLength", 0), node.get("maxLength", "")
        terms = []
        if "pattern" in node:
            terms.append(PatternTerminals(self._terminal, spell).search(node["pattern"]))
        if not terms or least or most != "":
            terms.append('""' if most == 0 else f"{spell(ANY)}{{{least},{most}}}")
        return self._terminal(" & ".join(terms))

    def _array(self, node: Schema) -> str:
        least, most = node.get("minItems", 0), node.get("maxItems")
        item = self._value(node["items"])
        first = [*map(self._value, node["prefixItems"])][:most] or [item][:most]
        body = ""
        if most is None or most > len(first):
            more = "" if most is None else most - len(first)
            body = f"({self.comma} {item}){{{max(least - len(first), 0)},{more}}}"
        for index in reversed(range(len(first))):
            body = self._rule(f"{self.comma if index else ''} {first[index]} {body}")
            body += "?" * (index >= least)
        return self._rule(f'"[" {body} "]"')

    def _members(self, node: Schema) -> str:
        """An object from after its opening brace."""
        pairs = {x: f"{self._key(x)} {self._value(y)}" for x, y in node["properties"].items()}
        extra = ""
        if node["additionalProperties"] is not False:
            extra = f"{self._other_key(list(pairs))} {self._value(node['additionalProperties'])}"
        return self._listing(pairs, set(node["required"]), extra, self.comma, '"}"')

    def _listing(
        self, pairs: dict[str, str], wanted: set[str], extra: str, comma: str, end: str
    ) -> str:
        """Some of `pairs` in any order, all those `wanted`, and `extra` ones; then `end`."""
        if not pairs:
            return self._rule(f"({extra} ({comma} {extra})*)? {end}") if extra else end

        required = [pair for name, pair in pairs.items() if name in wanted]
        optional = [pair for name, pair in pairs.items() if name not in wanted]
        steps, complete, has_room = _key_states(required, optional, extra, self._ordered)
        key = repr((steps, complete))
        if key not in self._names:
            self._names[key] = name = f"o{len(self._names)}"
            members = (f"{pair} {name}_end::{step} %if {free}" for pair, step, free in steps)
            self.lines += [
                f"{name}: {name}_member::0" + ("" if required else f" | {end}"),
                f"{name}_member::_: " + " | ".join(members),
                f"{name}_end::_: {comma} {name}_member::_ %if {has_room}",
                f"  | {end} %if {complete}",
            ]
        return self._names[key]

    def _any_value(self) -> str:
        if not self._free:
            plain = (self._value({"type": x}) for x in ("string", "number", "boolean", "null"))
            self._free.append(scalar := self._rule(" | ".join(plain)))
            for _ in range(MAX_FREE_DEPTH):
                item, comma = self._free[-1], self.comma
                pair = f"{self._other_key([])} {item}"
                array = f'"[" ({item} ({comma} {item})*)? "]"'
                members = f'"{{" ({pair} ({comma} {pair})*)? "}}"'
                self._free.append(self._rule(f"{scalar} | {array} | {members}"))
        return self._free[-1]


def constant_object(value: dict[str, Any]) -> Schema:
    """The reduced schema that only this object fits."""
    properties = {name: {"enum": [item]} for name, item in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def _key_states(
    required: list[str], optional: list[str], extra: str, ordered: bool
) -> tuple[list[tuple[str, str, str]], str, str]:
    """How an object's state follows its keys, in llguidance's terms for parametric rules.

    Gives each member with its change of the state and the condition under which it may come; then
    the conditions that all required members are there, and that one more can come.

    A key has a bit while there are bits. Further required keys are counted, so they come in order.
    Further optional keys go unnoted. An `extra` member, whose key is not listed, comes only a few
    times before the required ones, or a model that overlooks one of those would never stop.
    """
    room = STATE_BITS - EARLY_KEY_BITS * bool(required and extra)
    if ordered:
        marked = 0
    elif (marked := len(required)) > room:
        marked = room - len(required).bit_length()
    counted = required[marked:]
    used = marked + len(counted).bit_length()
    counter, early = f"[{marked}:{used}]", f"[{room}:{STATE_BITS}]"
    noted, unnoted = optional[: room - used], optional[room - used :]
    all_required = (1 << marked) - 1 | len(counted) << marked
    complete = f"eq([0:{used}], {all_required:#x})" if required else "true"

    bits = [*enumerate(required[:marked]), *enumerate(noted, used)]
    steps = [(pair, f"set_bit({bit})", f"bit_clear({bit})") for bit, pair in bits]
    steps += [(pair, f"incr({counter})", f"eq({counter}, {i})") for i, pair in enumerate(counted)]
    steps += [(pair, "_", "true") for pair in unnoted]
    if extra:
        limited = f"incr({early})", f"or({complete}, not(is_ones({early})))"
        steps.append((extra, *(limited if required else ("_", "true"))))
    full = all_required | (1 << len(noted)) - 1 << used
    return steps, complete, "true" if unnoted or extra else f"ne(_, {full:#x})"


class JsonRules(ValueRules):
    """`colon` is the terminal between a key and its value."""

    comma = "/, ?/"

    def __init__(self, ordered: bool = False, colon: str = "/: ?/") -> None:
        super().__init__(ordered)
        self._colon = colon

    def _spell(self, characters: Characters) -> str:
        return self._terminal(f"/{in_json(characters)}/")

    def _quoted(self, terminal: str) -> str:
        return self._terminal(rf'"\"" {terminal} "\""')

    def text(self, text: str) -> str:
        return self._quoted(" ".join(self._spell(((ord(x), ord(x)),)) for x in text))

    def _enum(self, values: list[Any]) -> str:
        texts = [self.text(value) for value in values if isinstance(value, str)]
        ways = [self._constant(value) for value in values if not isinstance(value, str)]
        return self._rule(" | ".join([self._terminal(" | ".join(texts)), *ways] if texts else ways))

    def _key(self, name: str) -> str:
        return f"{self.text(name)} {self._colon}"

    def _other_key(self, names: list[str]) -> str:
        key = self._string({})
        if names:
            key = self._terminal(f"{key} & ~({' | '.join(map(self.text, names))})")
        return f"{key} {self._colon}"
