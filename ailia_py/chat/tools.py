"""Tool definitions and response formats, checked when they are set rather than mid-reply."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ailia_py.chat.grammar.lark import check_grammar, json_rule
from ailia_py.chat.grammar.schema import Schema, enforceable
from ailia_py.chat.json_input import field, kind_of, load_json, plain_json
from ailia_py.errors import InvalidInputError

__all__ = ["ResponseFormat", "Tool", "parse_response_format", "parse_tools"]

MAX_TOOLS = 512
MAX_DEFINITION_LENGTH = 1 << 21  # of all tools together, or of a response format, as JSON


@dataclass(frozen=True, eq=False)
class Tool:
    """Made by `parse_tools`. Tools are equal when their definitions are."""

    name: str
    definition: dict[str, Any]  # the `function` object, as given
    enforced: Schema  # what its arguments are held to

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tool) and self.definition == other.definition

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class ResponseFormat:
    """Made by `parse_response_format`."""

    enforced: Schema


def parse_tools(tools: str | Sequence[Any] | None) -> tuple[Tool, ...]:
    """Tools from an OpenAI-style array, as JSON text or Python objects. Nothing gives none."""
    if tools is None or (isinstance(tools, str) and not tools.strip()):
        return ()
    entries = _bounded(load_json(tools, "tools") if isinstance(tools, str) else tools, "tools")
    if not isinstance(entries, list):
        raise InvalidInputError(f"tools must be an array, not {kind_of(entries)}")
    if len(entries) > MAX_TOOLS:
        raise InvalidInputError(f"tools has more than {MAX_TOOLS} entries")
    parsed: dict[str, Tool] = {}
    for index, entry in enumerate(entries):
        tool = _tool(entry, f"tools[{index}]")
        if parsed.setdefault(tool.name, tool) is not tool:
            raise InvalidInputError(f"tools[{index}].function.name {tool.name!r} is used twice")
    return tuple(parsed.values())


def parse_response_format(value: Mapping[str, Any] | None) -> ResponseFormat | None:
    """From OpenAI's `response_format` object. Plain text gives None."""
    where = "response_format"
    if value is None:
        return None
    if not isinstance(value := _bounded(value, where), dict):
        raise InvalidInputError(f"{where} must be an object, not {kind_of(value)}")
    kind = field(value, "type", str, where)
    if kind == "text":
        return None
    if kind == "json_object":
        return ResponseFormat(_enforced({"type": "object"}, False, where))
    if kind != "json_schema":
        raise InvalidInputError(f"{where}.type is {kind!r}; use text, json_object or json_schema")
    spec = field(value, "json_schema", Mapping, where)
    where += ".json_schema"
    schema = field(spec, "schema", Mapping, where, required=False) or {"type": "object"}
    strict = field(spec, "strict", bool, where, required=False)
    return ResponseFormat(_enforced(schema, bool(strict), f"{where}.schema"))


def _bounded(value: Any, where: str) -> Any:
    value = plain_json(value, where)
    if len(json.dumps(value, ensure_ascii=False)) > MAX_DEFINITION_LENGTH:
        raise InvalidInputError(f"{where} is longer than {MAX_DEFINITION_LENGTH:,} characters")
    return value


def _tool(entry: Any, where: str) -> Tool:
    if not isinstance(entry, dict):
        raise InvalidInputError(f"{where} must be an object, not {kind_of(entry)}")
    if (kind := field(entry, "type", str, where)) != "function":
        raise InvalidInputError(f"{where}.type must be 'function', not {kind!r}")
    function = field(entry, "function", Mapping, where)
    where += ".function"
    if not (name := field(function, "name", str, where)):
        raise InvalidInputError(f"{where}.name must not be empty")
    field(function, "description", str, where, required=False)
    strict = field(function, "strict", bool, where, required=False)
    schema = {"type": "object"} | (field(function, "parameters", Mapping, where, False) or {})
    if str(schema["type"]).lower() != "object":
        raise InvalidInputError(f"{where}.parameters.type must be 'object', not {schema['type']!r}")
    if not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "required"}:
        schema.setdefault("additionalProperties", False)  # no parameters means none
    definition = {key: value for key, value in function.items() if value is not None}
    return Tool(name, definition, _enforced(schema, bool(strict), f"{where}.parameters"))


def _enforced(schema: Schema, strict: bool, where: str) -> Schema:
    result = enforceable(schema, strict, where)
    if problem := check_grammar(f"start: {json_rule(result)}"):
        raise InvalidInputError(f"{where} cannot be enforced: {problem}")
    return result
