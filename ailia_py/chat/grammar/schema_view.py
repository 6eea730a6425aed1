"""A tool's schema as templates are shown it."""

import json
from typing import Any

from ailia_py.chat.grammar.schema_keywords import Schema, resolve, types_of
from ailia_py.errors import InvalidInputError

__all__ = ["inline_references", "single_typed"]

MAX_REPEATS = 2  # times that a recursive definition appears within itself
MAX_INLINED = 200  # references inlined in one schema
MAX_INLINED_DEPTH = 12
_ONE = ("items", "additionalProperties", "not")
_MANY = ("items", "prefixItems", "anyOf", "oneOf", "allOf")


def inline_references(root: Schema) -> Schema:
    """The schema without `$ref` and `$defs`. Past the bounds, only a definition's type is kept."""
    left = MAX_INLINED

    def inline(node: Any, path: tuple[str, ...], depth: int) -> Any:
        nonlocal left
        if not isinstance(node, dict):
            return node
        node = {key: value for key, value in node.items() if key not in ("$defs", "definitions")}
        if isinstance(reference := node.pop("$ref", None), str):
            try:
                target = resolve(root, reference, "")
            except InvalidInputError:  # under a keyword that is not enforced
                target = None
            target = target if isinstance(target, dict) else {}
            left -= 1
            if left < 0 or path.count(reference) >= MAX_REPEATS or depth > MAX_INLINED_DEPTH:
                target = {"type": target.get("type", "object")}
            return inline(target | node, (*path, reference), depth)
        for key, value in node.items():
            if key in ("properties", "patternProperties") and isinstance(value, dict):
                node[key] = {name: inline(x, path, depth + 1) for name, x in value.items()}
            elif key in _MANY and isinstance(value, list):
                node[key] = [inline(x, path, depth + 1) for x in value]
            elif key in _ONE:
                node[key] = inline(value, path, depth + 1)
        return node

    return inline(root, (), 0)


def single_typed(schema: Any) -> Schema:
    """An inlined schema with one `type` name on every node, and `nullable` in place of null.

    Gemma 4's templates know no more than that. Other unions are spelled out in the description.
    """
    node = dict(schema) if isinstance(schema, dict) else {}
    for part in _listed(node.pop("allOf", None)):
        node = _combined(single_typed(part), node)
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
        node = _combined(others[0], node)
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


def _combined(base: Schema, node: Schema) -> Schema:
    both = base | node
    if isinstance(base.get("properties"), dict) and isinstance(node.get("properties"), dict):
        both["properties"] = base["properties"] | node["properties"]
    if required := _listed(base.get("required")) + _listed(node.get("required")):
        both["required"] = required
    if "type" in node and base["type"] == "any":
        both["type"] = node["type"]
    return both


def _guessed_types(node: Schema) -> list[str]:
    if values := _listed(node.get("enum")):
        return [min(types_of(value)) for value in values]
    return ["object" if "properties" in node else "array" if "items" in node else "any"]
