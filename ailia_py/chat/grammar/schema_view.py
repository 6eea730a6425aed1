"""A tool's schema as templates are shown it."""

import json
from collections.abc import Collection
from typing import Any

from ailia_py.chat.grammar.schema_keywords import BY_TYPE, Schema, resolve, types_of
from ailia_py.errors import InvalidInputError

__all__ = ["described", "inline_references", "single_typed"]

MAX_REPEATS = 2  # times that a recursive definition appears within itself
MAX_INLINED = 200  # references inlined in one schema
MAX_INLINED_DEPTH = 12
_ONE = ("items", "additionalProperties", "not")
_MANY = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_LIMITS = {"enum", "const", "additionalItems", "$ref", *_DEFINITIONS, *_MANY}.union(
    *BY_TYPE.values()
)


def inline_references(root: Schema) -> Schema:
    """The schema with each `$ref` replaced by its target.

    A recursive definition ends in its type alone. Past the bounds, references and `$defs` stay.
    """
    left, kept = MAX_INLINED, False

    def inline(node: Any, path: tuple[str, ...], depth: int) -> Any:
        nonlocal left, kept
        if not isinstance(node, dict):
            return node
        node = {key: value for key, value in node.items() if key not in _DEFINITIONS}
        if isinstance(reference := node.pop("$ref", None), str):
            try:
                target = resolve(root, reference, "")
            except InvalidInputError:  # under a keyword that is not enforced
                target = None
            target = target if isinstance(target, dict) else {}
            left -= 1
            if path.count(reference) >= MAX_REPEATS:
                target = {"type": target.get("type", "object")}
            elif left < 0 or depth > MAX_INLINED_DEPTH or len(path) > 2 * MAX_INLINED_DEPTH:
                kept = True
                return node | {"$ref": reference} | {x: target[x] for x in target.keys() & {"type"}}
            return inline(_combined(target, node), (*path, reference), depth)
        for key, value in node.items():
            if key in ("properties", "patternProperties") and isinstance(value, dict):
                node[key] = {name: inline(x, path, depth + 1) for name, x in value.items()}
            elif key in _MANY and isinstance(value, list):
                node[key] = [inline(x, path, depth + 1) for x in value]
            elif key in _ONE:
                node[key] = inline(value, path, depth + 1)
        return node

    result = inline(root, (), 0)
    return result | {key: root[key] for key in _DEFINITIONS if kept and key in root}


def described(node: Schema, printed: Collection[str]) -> Schema:
    """A copy of the node whose description also states its limits, but for the `printed` ones."""
    hidden = [
        f"{key}: {json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"
        for key, value in node.items()
        if key in _LIMITS
        and (value is not None and value not in ([], {}))
        and (key not in printed or (key == "items" and not isinstance(value, dict)))
        and not (key == "additionalProperties" and isinstance(value, bool))
    ]
    if not hidden:
        return dict(node)
    return node | {"description": f"{node.get('description') or ''} ({', '.join(hidden)})".lstrip()}


def single_typed(schema: Any) -> Schema:
    """An inlined schema with one `type` name on every node, and `nullable` in place of null.

    Gemma 4's templates know no more than that. Other unions are spelled out in the description.
    """
    node = _flattened(schema)
    branches = [
        single_typed(x) for x in _listed(node.pop("anyOf", None) or node.pop("oneOf", None))
    ]
    if "const" in node:
        node["enum"] = [node.pop("const")]
    given = node.get("type")
    names = [str(name).lower() for name in ([given] if isinstance(given, str) else _listed(given))]
    names = names or [branch["type"] for branch in branches] or _guessed_types(node)

    others = [branch for branch in branches if branch["type"] != "null"]
    if len(others) == 1:
        own, said = node.get("description"), others[0].get("description")
        node = _combined(others[0], node)
        if own and said and own != said:  # the branch's may spell out a union
            node["description"] = f"{own} {said}"
    elif others and all("enum" in branch for branch in others):
        node["enum"] = [value for branch in others for value in branch["enum"]]
    elif any(branch.keys() - {"type", "title"} for branch in others):
        choices = json.dumps(others, ensure_ascii=False, separators=(",", ":"))
        node["description"] = f"{node.get('description') or ''} One of: {choices}".lstrip()
    node["type"] = " or ".join(dict.fromkeys(name for name in names if name != "null")) or "null"
    if "null" in names and node["type"] != "null":
        node["nullable"] = True
        if isinstance(node.get("enum"), list):
            node["enum"] = [value for value in node["enum"] if value is not None]

    # Without `properties`, the templates would list an object's other keywords as its properties.
    if node["type"] == "object" or "properties" in node:
        listed = node["properties"] if isinstance(node.get("properties"), dict) else {}
        node["properties"] = {name: single_typed(x) for name, x in listed.items() if x is not False}
    if isinstance(node.get("items"), dict) and node["items"]:
        node["items"] = single_typed(node["items"])
    if not isinstance(node.get("required", []), list):
        del node["required"]
    return node


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _flattened(schema: Any) -> Schema:
    node = dict(schema) if isinstance(schema, dict) else {}
    for part in _listed(node.pop("allOf", None)):
        node = _combined(_flattened(part), node)
    return node


def _combined(base: Schema, node: Schema) -> Schema:
    """Both at once. Where they give one limit twice, the base's goes under `allOf`."""
    both = base | node
    for key in [key for key in base if key in node and key in _LIMITS]:
        a, b = base[key], node[key]
        if a == b:
            continue
        if key == "properties" and isinstance(a, dict) and isinstance(b, dict):
            both[key] = a | b | {name: {"allOf": [a[name], b[name]]} for name in a if name in b}
        elif key == "required":
            both[key] = _listed(a) + [name for name in _listed(b) if name not in _listed(a)]
        else:
            both["allOf"] = [*_listed(both.get("allOf")), {key: a}]
    return both


def _guessed_types(node: Schema) -> list[str]:
    if values := _listed(node.get("enum")):
        return [min(types_of(value)) for value in values]
    return ["object" if "properties" in node else "array" if "items" in node else "any"]
