"""Tool definitions and response formats, checked when they are set rather than mid-reply."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ailia_py.chat.grammar.gbnf import gbnf_rules
from ailia_py.chat.grammar.lark import accepts, can_start, check_grammar
from ailia_py.chat.grammar.rules import JsonRules
from ailia_py.chat.grammar.schema import Schema, enforceable
from ailia_py.chat.grammar.schema_keywords import BY_TYPE
from ailia_py.chat.json_input import checked_text, field, kind_of, load_json, plain_json
from ailia_py.errors import InvalidInputError

__all__ = ["ResponseFormat", "Tool", "parse_grammar", "parse_response_format", "parse_tools"]

MAX_TOOLS = 512
MAX_DEFINITION_LENGTH = 1 << 21  # of all tools together, or of a response format, as JSON
MAX_OBJECTS = 40_000  # in that JSON; llguidance would take many seconds to refuse more properties
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's word
_SCHEMA_SIGNS = {"type", "properties", "items", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}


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
    """Made by `parse_response_format` or `parse_grammar`."""

    enforced: Schema
    schema: Schema | None = None  # as given; None where any object will do
    ordered: bool = False  # required keys keep the schema's order, as OpenAI promises with `strict`
    rules: str = ""  # in place of a schema: Lark, of which the rule `answer` is the whole text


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
    if kind not in ("text", "json_object", "json_schema"):
        raise InvalidInputError(f"{where}.type is {kind!r}; use text, json_object or json_schema")
    wrapper = field(value, "json_schema", Mapping, where, required=False) or {}
    inner = f"{where}.json_schema"
    found = {f"{where}.schema": field(value, "schema", Mapping, where, required=False)}
    _refuse_other_schemas(value, where, "schema", "json_schema")
    if "schema" not in wrapper and wrapper.keys() & _SCHEMA_SIGNS:
        found[inner] = wrapper
    else:
        found[f"{inner}.schema"] = field(wrapper, "schema", Mapping, inner, required=False)
        _refuse_other_schemas(wrapper, inner, "schema")
    given = [(place, schema) for place, schema in found.items() if schema]
    if kind == "text":
        if given:
            raise InvalidInputError(f"{given[0][0]} is given, but the type is 'text'")
        return None
    if not given:
        if kind == "json_schema" and "schema" not in value:
            field(value, "json_schema", Mapping, where)
        return ResponseFormat(_enforced({"type": "object"}, False, where))
    place, schema = given[0]
    if schema != given[-1][1]:
        raise InvalidInputError(f"{place} and {given[-1][0]} differ; give one schema")
    if "schema" in schema and not schema.keys() & _SCHEMA_SIGNS:
        raise InvalidInputError(f"{place}.schema would be ignored; move it up one level")
    strict = any(field(x, "strict", bool, y, False) for x, y in ((value, where), (wrapper, inner)))
    enforced = _enforced(schema, strict, place)
    if not enforced and kind == "json_object":
        enforced = _enforced({"type": "object"}, False, where)
    return ResponseFormat(enforced, schema, ordered=strict)


def parse_grammar(source: str) -> ResponseFormat:
    """From a grammar in llama.cpp's GBNF. The model is held to it, but not shown it."""
    rules = gbnf_rules(checked_text(source, "grammar"), "answer")
    if problem := check_grammar(grammar := f"start: answer\n{rules}"):
        raise InvalidInputError(f"grammar cannot be enforced: {problem}")
    if not (can_start(grammar) or accepts(grammar, "")):
        raise InvalidInputError("grammar matches no text, or is too large to start")
    return ResponseFormat({}, rules=rules)


def _refuse_other_schemas(owner: Mapping[str, Any], where: str, *known: str) -> None:
    for key, value in owner.items():
        is_json = isinstance(value, str) and value.lstrip().startswith("{")
        if (
            key not in (*known, "description")
            and value
            and (is_json or isinstance(value, dict | list))
        ):
            raise InvalidInputError(f"{where}.{key} would be ignored; a schema goes in 'schema'")


def _count_objects(value: Any) -> int:
    if isinstance(value, dict):
        return 1 + sum(map(_count_objects, value.values()))
    return sum(map(_count_objects, value)) if isinstance(value, list) else 0


def _bounded(value: Any, where: str) -> Any:
    value = plain_json(value, where)
    if len(json.dumps(value, ensure_ascii=False)) > MAX_DEFINITION_LENGTH:
        raise InvalidInputError(f"{where} is longer than {MAX_DEFINITION_LENGTH:,} characters")
    if _count_objects(value) > MAX_OBJECTS:
        raise InvalidInputError(f"{where} holds more than {MAX_OBJECTS:,} JSON objects")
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
    definition = {key: value for key, value in function.items() if value is not None}
    if misplaced := [key for key in SCHEMA_KEYS if entry.get(key) and not function.get(key)]:
        raise InvalidInputError(f"{where}.{misplaced[0]} is given beside the function, not in it")
    if not strict and definition.get("parameters") == []:  # PHP's empty object
        del definition["parameters"]
    if key := next((key for key in SCHEMA_KEYS if key in definition), None):
        field(definition, key, Mapping, where)
        definition["parameters"] = definition.pop(key) if key != "parameters" else definition[key]
    schema = dict(definition.get("parameters", {}))
    declared = schema.get("type") or "object"
    names = {str(x).lower() for x in (declared if isinstance(declared, list) else [declared])}
    if "object" not in names and (strict or names & BY_TYPE.keys()):
        raise InvalidInputError(f"{where}.parameters.type must be 'object', not {declared!r}")
    schema |= {"type": "object", "nullable": False}
    if not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "required"}:
        schema.setdefault("additionalProperties", False)  # no parameters means none
    return Tool(name, definition, _enforced(schema, bool(strict), f"{where}.parameters"))


def _enforced(schema: Schema, strict: bool, where: str) -> Schema:
    result = enforceable(schema, strict, where)
    rules = JsonRules()
    if problem := check_grammar(rules.grammar(rules.value(result))):
        raise InvalidInputError(f"{where} cannot be enforced: {problem}")
    return result
