"""Reduces a JSON Schema to the part that sampling can be held to, in every reply format.

Each node of the result is one of: `{}`, `$ref`, `anyOf`, `enum`, or one `type` with that type's
keywords. An object that lists properties takes no others unless the schema asks for them.
"""

import functools
import itertools
from typing import Any

from ailia_py.chat.grammar.lark import can_start, check_grammar, json_rule
from ailia_py.chat.grammar.pattern import all_of
from ailia_py.chat.grammar.pattern_syntax import PatternError
from ailia_py.chat.grammar.rules import JsonRules
from ailia_py.chat.grammar.schema_keywords import (
    BY_TYPE,
    FORMATS,
    UNENFORCED,
    Schema,
    SchemaError,
    constraints,
    disjoint,
    ends,
    resolve,
    types_of,
)
from ailia_py.chat.json_input import MAX_DEPTH
from ailia_py.errors import InvalidInputError

__all__ = ["Schema", "enforceable"]

MAX_SCHEMA_NODES = 10_000
MAX_DEFINITIONS = 500
MAX_COUNT = 100_000  # of items or characters; no reply is that long


def enforceable(schema: Schema, strict: bool, where: str) -> Schema:
    """A keyword that cannot be enforced is left out, and a malformed part leaves its value free.

    With `strict`, either is refused by name.
    """
    return _Reducer(schema, strict).reduce_all(where)


class _Reducer:
    def __init__(self, root: Schema, strict: bool) -> None:
        self._root, self._strict = root, strict
        self._names: dict[str, str] = {}
        self._waiting: list[tuple[str, Any, str]] = []
        self._nodes = 0

    def reduce_all(self, where: str) -> Schema:
        result = self._reduce(self._root, where, 0)
        if not result and "object" in str(self._root.get("type")).lower():
            result = self._reduce({"type": "object"}, where, 0)
        definitions = {}
        for name, target, place in self._waiting:  # grows on the way
            definitions[name] = self._reduce(target, place, 0, inline=True)
        # A definition can be written out once one of its ways needs only finished ones.
        finished: set[str] = set()
        while waiting := [x for x in self._waiting if x[0] not in finished]:
            if more := {name for name, _, _ in waiting if ends(definitions[name], finished)}:
                finished |= more
                continue
            name, _, place = waiting[-1]
            if self._strict:
                raise SchemaError(f"{place}: it requires itself, so its value never ends")
            definitions[name] = {}
        return result | {"$defs": definitions} if definitions else result

    def _give_up(self, keyword: str, where: str, why: str = "") -> None:
        if self._strict:
            raise InvalidInputError(
                f"{where}: the keyword {keyword!r} cannot be enforced{why}; "
                "remove it, or turn strict off"
            )

    def _count(self, where: str, depth: int) -> None:
        self._nodes += 1
        if self._nodes > MAX_SCHEMA_NODES:
            raise InvalidInputError(f"{where}: the schema has over {MAX_SCHEMA_NODES:,} parts")
        if depth > MAX_DEPTH:
            raise SchemaError(
                f"{where:.200}: the schema is only a $ref to itself, "
                f"or is nested deeper than {MAX_DEPTH} levels"
            )

    def _reduce(self, schema: Any, where: str, depth: int, inline: bool = False) -> Schema:
        """With `inline`, references are followed until an object or array, which finds loops."""
        try:
            return self._reduce_sound(schema, where, depth, inline)
        except SchemaError:
            if self._strict:
                raise
            return {}

    def _reduce_sound(self, schema: Any, where: str, depth: int, inline: bool) -> Schema:
        node = constraints(schema, where, not self._strict)
        if node.keys() == {"$ref"} and not inline:
            return self._reference(node["$ref"], where)
        if "$ref" in node and not inline and depth > MAX_DEPTH // 4:
            self._give_up("$ref", where, " with other keywords beside it, this deep")
            return self._reference(node["$ref"], where)
        node = self._flatten(node, where, depth)
        if node.get("type") == []:
            raise SchemaError(f"{where}: no value has all of its types")
        for keyword in UNENFORCED:
            if keyword in node:
                self._give_up(keyword, where)
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                return self._union(node, keyword, where, depth)
        if "enum" in node:
            return self._enum(node, where)
        types = node.get("type") or [
            name for name, keys in BY_TYPE.items() if name != "integer" and node.keys() & set(keys)
        ]
        branches = [self._typed(name, node, where, depth) for name in dict.fromkeys(types)]
        return {"anyOf": branches} if len(branches) > 1 else branches[0] if branches else {}

    def _reference(self, reference: str, where: str) -> Schema:
        if reference not in self._names:
            if len(self._names) == MAX_DEFINITIONS:
                raise InvalidInputError(
                    f"{where}: more than {MAX_DEFINITIONS} definitions are used"
                )
            target = resolve(self._root, reference, where)
            self._names[reference] = name = f"d{len(self._names)}"
            place = where.partition(".properties.")[0] + reference[1:].replace("/", ".")
            self._waiting.append((name, target, place))
        return {"$ref": f"#/$defs/{self._names[reference]}"}

    def _flatten(self, node: Schema, where: str, depth: int) -> Schema:
        """The node with its `$ref` and `allOf` merged in."""
        self._count(where, depth)
        others = list(node.get("allOf", ()))
        if "$ref" in node:
            others.append(resolve(self._root, node["$ref"], where))
        node = {key: value for key, value in node.items() if key not in ("$ref", "allOf")}
        for other in others:
            flat = self._flatten(constraints(other, where, not self._strict), where, depth + 1)
            node = self._merge(node, flat, where)
        return node

    def _merge(self, first: Schema, second: Schema, where: str) -> Schema:
        merged = second | first
        for key in first.keys() & second.keys():
            a, b = first[key], second[key]
            if a == b:
                continue
            if key == "properties":
                both = {name: {"allOf": [a[name], b[name]]} for name in a if name in b}
                merged[key] = a | b | both
            elif key == "required":
                merged[key] = a + b
            elif key == "type":
                a, b = (x + ["integer"] * ("number" in x) for x in (a, b))
                merged[key] = [name for name in a if name in b]
            elif key == "enum":
                merged[key] = [value for value in a if value in b]
            elif key == "pattern":
                merged[key] = all_of(a, b)
            elif key.startswith(("min", "exclusiveMin")):
                merged[key] = max(a, b)
            elif key.startswith(("max", "exclusiveMax")):
                merged[key] = min(a, b)
            else:
                self._give_up(key, where, " when it is given twice")
        for closed in (first, second):
            if closed.get("additionalProperties") is False and "properties" in merged:
                listed = closed.get("properties", {})
                merged["properties"] = {
                    name: value for name, value in merged["properties"].items() if name in listed
                }
        return merged

    def _union(self, node: Schema, keyword: str, where: str, depth: int) -> Schema:
        rest = {key: value for key, value in node.items() if key != keyword}
        flats, branches = [], []
        for index, branch in enumerate(node[keyword]):
            place = f"{where}.{keyword}[{index}]"
            if branch is False:
                continue
            own = constraints(branch, place, not self._strict)
            flat = self._merge(self._flatten(own, place, depth + 1), rest, place)
            if flat.get("type") == [] or flat.get("enum") == []:
                continue
            flats.append(flat)
            if not rest and own.keys() == {"$ref"} and not flat.keys() & {"anyOf", "oneOf"}:
                branches.append(self._reference(own["$ref"], place))
            else:
                branches.append(self._reduce(flat, place, depth + 1, inline=True))
        if not branches:
            raise SchemaError(f"{where}: no value fits any branch of {keyword}")
        pairs = itertools.combinations(flats, 2)
        if keyword == "oneOf" and self._strict and not all(disjoint(*pair) for pair in pairs):
            self._give_up(keyword, where, " on branches that may overlap")
        return {"anyOf": branches} if all(branches) else {}

    def _enum(self, node: Schema, where: str) -> Schema:
        values = [x for x in node["enum"] if types_of(x) & set(node.get("type", BY_TYPE))]
        if not values:
            raise SchemaError(f"{where}: no value of its enum has its type")
        for keyword in sorted(node.keys() & set(itertools.chain(*BY_TYPE.values())) - {"format"}):
            self._give_up(keyword, where, " beside enum or const")
        return {"enum": values}

    def _typed(self, name: str, node: Schema, where: str, depth: int) -> Schema:
        result: Schema = {"type": name}
        result |= {key: node[key] for key in BY_TYPE[name] if key in node}
        for key in result.keys() & {"minItems", "maxItems", "minLength", "maxLength"}:
            result[key] = int(result[key])
            if result[key] > MAX_COUNT and key.startswith("min"):
                raise InvalidInputError(f"{where}.{key} is above the limit of {MAX_COUNT:,}")
            result[key] = min(result[key], MAX_COUNT)
        if name == "object":
            self._object(result, "patternProperties" in node, where, depth + 1)
        elif name == "array":
            self._array(result, where, depth + 1)
        elif name == "string":
            self._string(result, where)
        elif name in ("number", "integer"):
            self._number(result, where)
        return result

    def _object(self, node: Schema, patterned: bool, where: str, depth: int) -> None:
        listed = node.get("properties", {})
        required = list(dict.fromkeys(node.get("required", ())))
        extra = True if patterned else node.get("additionalProperties", not listed and not required)
        unlisted = node.get("additionalProperties", True)
        properties = listed | {name: unlisted for name in required if name not in listed}
        if forbidden := [name for name in required if properties[name] is False]:
            raise SchemaError(f"{where}: {forbidden[0]!r} is both required and forbidden")
        if any(value is False for value in properties.values()):
            extra = False
        node["properties"] = {
            name: self._reduce(value, f"{where}.properties.{name}", depth)
            for name, value in properties.items()
            if value is not False
        }
        node["required"] = required
        node["additionalProperties"] = extra is not False and self._reduce(
            extra, f"{where}.additionalProperties", depth
        )

    def _array(self, node: Schema, where: str, depth: int) -> None:
        node["prefixItems"] = prefix = [
            self._reduce(item, f"{where}.prefixItems[{index}]", depth)
            for index, item in enumerate(node.get("prefixItems", ()))
        ]
        if (items := node.get("items", True)) is False:
            items, node["maxItems"] = True, min(len(prefix), node.get("maxItems", len(prefix)))
        node["items"] = self._reduce(items, f"{where}.items", depth)
        if node.get("minItems", 0) > node.get("maxItems", MAX_COUNT):
            raise SchemaError(f"{where}: minItems is above the most items it can have")

    def _string(self, node: Schema, where: str) -> None:
        if node.get("minLength", 0) > node.get("maxLength", MAX_COUNT):
            raise SchemaError(f"{where}: minLength is above maxLength")
        name, pattern = node.pop("format", None), node.pop("pattern", None)
        lengths = node.get("minLength", 0), node.get("maxLength")
        # zod names formats of its own, and gives each one's meaning as the pattern.
        if name is not None and name not in FORMATS and pattern is None:
            self._give_up("format", where, f" as {name!r}")
        wanted = [f"^({FORMATS[name]})$"] if name in FORMATS else []
        if pattern is not None:
            if problem := _pattern_problem(pattern, *lengths):
                self._give_up("pattern", where, f" ({problem})")
            else:  # it stands alone where the two exclude each other, as zod's times with no zone
                wanted = [*(all_of(x, pattern) for x in wanted), pattern]
        if usable := next((x for x in wanted if not _pattern_problem(x, *lengths)), None):
            node["pattern"] = usable
        elif wanted and pattern is None:
            self._give_up("format", where, f" as {name!r} at that length")

    def _number(self, node: Schema, where: str) -> None:
        low = max(node.get(key, -float("inf")) for key in ("minimum", "exclusiveMinimum"))
        high = min(node.get(key, float("inf")) for key in ("maximum", "exclusiveMaximum"))
        if low > high:
            raise SchemaError(f"{where}: minimum is above maximum")
        if len(node) == 1 or not check_grammar(f"start: {json_rule(node)}"):
            return
        for key in BY_TYPE["number"]:
            if key in node and check_grammar(
                f"start: {json_rule({'type': node['type'], key: node[key]})}"
            ):
                self._give_up(key, where, f" at {node[key]}")
                del node[key]
        if problem := check_grammar(f"start: {json_rule(node)}"):
            raise SchemaError(f"{where} cannot be enforced: {problem}")


@functools.lru_cache(256)
def _pattern_problem(pattern: str, least: int, most: int | None) -> str:
    node = {"type": "string", "pattern": pattern, "minLength": least}
    rules = JsonRules()
    try:
        start = rules.value(node if most is None else node | {"maxLength": most})
    except PatternError as error:
        return str(error)
    if can_start(rules.grammar(start)):
        return ""
    return "no text fits it, or it is too complex"
