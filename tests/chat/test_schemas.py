"""Schemas as people send them: sloppy, in odd places, and with limits that the model must see."""

import pytest

from ailia_py.chat import ChatFormat, parse_response_format, parse_tools
from ailia_py.errors import InvalidInputError
from support.chat import GEMMA_REVISIONS, JSON_TEMPLATE, real_gemma, record, text_for, tool
from support.constrained import CALLS, Held, chat_of

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SLOPPY = [
    {"$ref": "#/$defs/Tag", "$defs": {"Tag": STRING}},
    {"$ref": "#/$defs/Lost"},
    {"$ref": "other.json"},
    {"$ref": "#/properties/a"},
    {"type": "object", "properties": []},
    {"type": "string", "enum": []},
    {"type": "float"},
    {"type": "any"},
    {"type": "integer", "enum": ["1"]},
    {"type": "integer", "minimum": 1.2, "maximum": 1.8},
    {"anyOf": [STRING, {"type": "int"}]},
    {"allOf": [STRING, INTEGER]},
    "string",
]


@pytest.mark.parametrize("form", ["gemma", "json", "answer"])
@pytest.mark.parametrize("sloppy", SLOPPY, ids=str)
def test_a_sloppy_part_frees_that_value_alone(form, sloppy):
    schema = record(a=sloppy, b={"type": "array", "items": record(c=sloppy, d=INTEGER)})
    held = Held(form, schema)
    assert held.takes({"a": 1.5, "b": [{"c": {"k": ["x"]}, "d": 1}]})
    assert not held.takes({"a": 1.5, "b": [{"c": 1, "d": "x"}]})
    assert not held.takes({"b": []})
    with pytest.raises(InvalidInputError, match=r"properties\.a"):
        Held(form, schema, strict=True)


@pytest.mark.parametrize("form", ["gemma", "json"])
@pytest.mark.parametrize(
    "slip", [{"type": "dict"}, {"type": ["object", "null"]}, {"required": "a"}]
)
def test_a_slip_beside_sound_properties_keeps_them(form, slip):
    held = Held(form, record(a=INTEGER) | slip)
    assert held.takes({"a": 1})
    assert not held.takes({"a": "x"})


@pytest.mark.parametrize("form", ["gemma", "json"])
@pytest.mark.parametrize("schema", [{"properties": []}, {"$ref": "#/lost"}, {"anyOf": [STRING]}])
def test_sloppy_parameters_are_still_an_object(form, schema):
    held = Held(form, schema)
    assert held.takes({"k": 1})
    assert not held.takes([1])


def test_a_schema_under_another_name_is_the_parameters():
    schema = record(a=INTEGER)
    for key in ("input_schema", "inputSchema"):
        assert parse_tools([tool("f", **{key: schema})]) == parse_tools([tool("f", schema)])
    assert parse_tools([tool("f", [])]) == parse_tools([tool("f")])
    with pytest.raises(InvalidInputError, match="beside the function"):
        parse_tools([tool("f") | {"parameters": schema}])


CAT = record(whiskers={"type": "boolean"})


@pytest.mark.parametrize(
    "shape",
    [
        {"type": "json_object", "schema": CAT},
        {"type": "json_object", "json_schema": {"schema": CAT}},
        {"type": "json_schema", "name": "cat", "schema": CAT, "strict": True},
        {"type": "json_schema", "json_schema": CAT},
        {"type": "json_schema", "json_schema": {"name": "cat"}, "schema": CAT},
    ],
)
def test_a_response_schema_is_enforced_wherever_it_is(shape):
    held = Held("answer", {})
    held.options["response_format"] = wanted = parse_response_format(shape)
    assert wanted.schema == CAT
    assert held.takes({"whiskers": True})
    assert not held.takes({"name": "Tom"})


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"type": "text", "schema": CAT}, "the type is 'text'"),
        ({"type": "json_object", "properties": CAT["properties"]}, "properties would be ignored"),
        ({"type": "json_object", "value": '{"type": "object"}'}, "value would be ignored"),
        ({"type": "json_object", "schema": "{}"}, "schema must be an object"),
        ({"type": "json_schema", "json_schema": {"parameters": CAT}}, "parameters would be"),
        ({"type": "json_schema", "json_schema": {"schema": STRING}, "schema": CAT}, "differ"),
        ({"type": "json_schema", "schema": {"not": CAT}, "strict": True}, "'not'"),
        ({"type": "json_object", "schema": {"name": "cat", "schema": CAT}}, "up one level"),
        ({"type": "json_schema"}, "json_schema is missing"),
        (CAT, "type is 'object'"),
    ],
)
def test_a_response_schema_is_never_ignored(shape, cause):
    with pytest.raises(InvalidInputError, match=cause):
        parse_response_format(shape)


def test_json_object_is_an_object_whatever_its_schema():
    held, shape = Held("answer", {}), {"type": "json_object", "schema": {"age": "integer"}}
    held.options["response_format"] = parse_response_format(shape)
    assert held.takes({"age": 3})
    assert not held.takes(3)


# Each limit is a number from 7001 up, so that it can be looked for in any syntax.
LIMITED = record(
    baud=INTEGER | {"enum": [7001, 7002], "description": "Line speed."},
    level={"type": "number", "minimum": 7003, "exclusiveMaximum": 7004},
    step={"anyOf": [INTEGER | {"multipleOf": 7005}, {"type": "null"}]},
    code=STRING | {"pattern": "^7006", "maxLength": 7007},
    day=STRING | {"format": "date-time"},
    rows={"type": "array", "maxItems": 7008, "items": record(n={"const": 7009})},
    grid={"type": "array", "items": {"type": "array", "items": INTEGER | {"maximum": 7010}}},
    pair={"type": "array", "prefixItems": [{"const": 7011}], "items": False},
    table={"type": "object", "additionalProperties": INTEGER | {"maximum": 7012}},
    either={"anyOf": [STRING | {"maxLength": 7013}, record(n={"const": 7014})]},
    mixed={"type": ["string", "integer"], "enum": ["7015", 7016]},
    both={"allOf": [record(n=INTEGER | {"minimum": 7017}), record(n={"maximum": 7018})]},
    twice={"$ref": "#/$defs/small", "maximum": 7020},
    deep={"$ref": "#/$defs/d0"},
) | {
    "additionalProperties": INTEGER | {"minimum": 7021},
    "$defs": {f"d{i}": record(next={"$ref": f"#/$defs/d{i + 1}"}) for i in range(15)}
    | {"d15": {"const": 7022}, "small": INTEGER | {"maximum": 7019}},
}
LIMITS = [*map(str, range(7001, 7023)), "date-time"]
PICKY_TEMPLATE = JSON_TEMPLATE.replace("tool | tojson", "tool.function.description")


def unseen(chat):
    text = text_for(chat, tools=[tool("f", LIMITED, strict=True)])
    return [limit for limit in LIMITS if limit not in text]


@pytest.mark.parametrize("form", [form for form in CALLS if form != "answer"])
def test_every_limit_is_shown(form):
    assert unseen(chat_of(form)) == []


@pytest.mark.parametrize("revision", GEMMA_REVISIONS)
def test_every_limit_is_shown_by_gemmas_own_templates(shared, revision):
    assert unseen(real_gemma(shared, revision)) == []


def test_gemma_is_told_a_hidden_limit_in_the_description():
    text = text_for(chat_of("gemma"), tools=[tool("f", LIMITED)])
    assert "Line speed. (enum: [7001,7002])" in text


def test_a_template_that_prints_no_schema_gets_it_in_the_description():
    assert unseen(ChatFormat(chat_of("json").tokenizer, PICKY_TEMPLATE)) == []
    assert text_for(chat_of("json"), tools=[tool("f", LIMITED)]).count("7001") == 1
