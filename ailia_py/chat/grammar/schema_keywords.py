"""JSON Schema's keywords: what they may hold, what they apply to, and how schemas relate."""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from ailia_py.errors import InvalidInputError

__all__ = [
    "BY_TYPE",
    "FORMATS",
    "UNENFORCED",
    "Schema",
    "SchemaError",
    "constraints",
    "disjoint",
    "ends",
    "resolve",
    "types_of",
]

Schema = dict[str, Any]


class SchemaError(InvalidInputError):
    """One part of a schema is malformed, or no value fits it."""


_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
BY_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "boolean": (),
    "null": (),
}
UNENFORCED = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
)

_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUP = _HEX + "{1,4}"
_CLOCK = r"T(?=\d)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    # ISO 8601's. RFC 3339 skips no unit, which would turn PT1H30S into PT1H30M.
    "duration": rf"P(\d+W|(?=.)(\d+Y)?(\d+M)?(\d+D)?({_CLOCK})?)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]
    ),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})+",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and value >= 0 and value == int(value)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


_SHAPES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "type": ("a name or an array of names", lambda x: isinstance(x, str) or _is_names(x)),
    "required": ("an array of names", _is_names),
    "properties": ("an object", _is(dict)),
    "prefixItems": ("an array", _is(list)),
    "const": ("a value", lambda x: True),
    **dict.fromkeys(("items", "additionalProperties"), ("a schema", _is(dict, bool))),
    **dict.fromkeys(("$ref", "pattern", "format"), ("a string", _is(str))),
    **dict.fromkeys(_BOUNDS, ("a number", _is(int, float))),
    "multipleOf": ("a number above 0", lambda x: type(x) in (int, float) and x > 0),
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength"), ("a count", _is_count)),
    **dict.fromkeys(
        ("enum", "allOf", "anyOf", "oneOf"),
        ("an array that is not empty", lambda x: isinstance(x, list) and bool(x)),
    ),
}


def constraints(schema: Any, where: str, lenient: bool = False) -> Schema:
    """The keywords that restrict a value, checked, and with older drafts' spellings updated.

    With `lenient`, an object with sound `properties` loses a malformed keyword, and keeps those.
    """
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise SchemaError(f"{where} must be a schema object, not {schema!r:.40}")
    node = {key: value for key, value in schema.items() if value is not None or key == "const"}
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for key, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(key), bool) and node.pop(key) and bound in node:
            node[key] = node.pop(bound)
    if isinstance(node.get("required"), bool):  # draft 3 marks the property itself
        del node["required"]
    for key in ("uniqueItems", "minProperties"):
        if not node.get(key):
            node.pop(key, None)
    if node.get("propertyNames") == {"type": "string"}:  # zod says so of every record
        del node["propertyNames"]
    lenient = lenient and isinstance(node.get("properties"), dict)
    for key, (shape, fits) in _SHAPES.items():
        if key in node and not fits(node[key]):
            if not lenient:
                raise SchemaError(f"{where}.{key} must be {shape}, not {node[key]!r:.40}")
            del node[key]
    if "type" in node:
        names = [node["type"]] if isinstance(node["type"], str) else node["type"]
        node["type"] = [name.lower() for name in names]
        if not names or not set(node["type"]) <= BY_TYPE.keys():
            if not lenient:
                raise SchemaError(f"{where}.type is {schema['type']!r}; use {', '.join(BY_TYPE)}")
            del node["type"]
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if node.get("nullable") is True:
        for key, null in (("type", "null"), ("enum", None)):
            if key in node:
                node[key] = [*node[key], null]
    return {key: value for key, value in node.items() if key in _SHAPES or key in UNENFORCED}


def types_of(value: Any) -> set[str]:
    """The schema types that a JSON value has."""
    if type(value) in (int, float):
        return {"number", "integer"} if value == int(value) else {"number"}
    names = {dict: "object", list: "array", str: "string", bool: "boolean"}
    return {names.get(type(value), "null")}


def resolve(root: Schema, reference: str, where: str) -> Any:
    if reference != "#" and not reference.startswith("#/"):
        raise SchemaError(f"{where}.$ref {reference!r} must start with '#/'; none is fetched")
    node: Any = root
    for step in reference.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(step) if isinstance(node, list) else step]
        except (LookupError, TypeError, ValueError):
            raise SchemaError(f"{where}.$ref {reference!r} points to nothing") from None
    return node


def ends(node: Schema, finished: set[str]) -> bool:
    """Whether a reduced node has a finite value, given the definitions known to have one."""
    if "$ref" in node:
        return node["$ref"].rpartition("/")[2] in finished
    if "anyOf" in node:
        return any(ends(branch, finished) for branch in node["anyOf"])
    needed = [node["properties"][name] for name in node.get("required", ())]
    if node.get("type") == "array":
        needed = [*node["prefixItems"], node["items"]][: node.get("minItems", 0)]
    return all(ends(child, finished) for child in needed)


def disjoint(a: Schema, b: Schema) -> bool:
    """Whether no value fits both: they differ in type, in enum, or in a required tag."""

    def kinds(node: Schema) -> set[str]:
        listed = set().union(*map(types_of, node["enum"])) if "enum" in node else BY_TYPE
        return {"number" if name == "integer" else name for name in node.get("type", listed)}

    def apart(x: Schema, y: Schema) -> bool:
        if "enum" not in x or "enum" not in y:
            return False
        return set(map(json.dumps, x["enum"])).isdisjoint(map(json.dumps, y["enum"]))

    def tag(node: Schema, name: str) -> Schema:
        return constraints(node.get("properties", {}).get(name) or True, name)

    tags = {*a.get("required", ())} & {*b.get("required", ())}
    return (
        kinds(a).isdisjoint(kinds(b))
        or apart(a, b)
        or any(apart(tag(a, name), tag(b, name)) for name in tags)
    )
