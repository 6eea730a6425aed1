"""The XML calls of Qwen 3.5 and Qwen3-Coder, in which only a schema gives a value its type."""

import json
import os
import random
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.tokenizer import Tokenizer
from ailia_py.chat import CallArguments, ChatFormat
from ailia_py.errors import ReplyParseError
from support.chat import call, calling, prompt_for, record, result, text_for, tool, user
from support.constrained import CALLS, Held, calls_of, chat_of, reply_to, walk, written

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
NULLABLE = {"type": ["string", "null"]}
TOOLS = [tool("f", record([], a=STRING)), tool("f>g", record(**{"x>y": INTEGER}))]


def element(text, key="a"):
    return f"<parameter={key}>\n{text}\n</parameter>\n"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "12", "12"),
        (STRING, "007", "007"),
        (STRING, "true", "true"),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, '"quoted" \\n', '"quoted" \\n'),
        (STRING, "\n  indented\n\n", "\n  indented\n\n"),
        (STRING, "<parameter>x</parameter>\n</function>", "<parameter>x</parameter>\n</function>"),
        (STRING, "", ""),
        (INTEGER, "12", 12),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        (NULLABLE, "None", None),
        (NULLABLE, "null", None),
        (NULLABLE, "nullify", "nullify"),
        (NULLABLE, "12", "12"),
        (NULLABLE | {"minLength": 6}, "null", None),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"enum": ["12a", 12]}, "12", 12),
        ({"anyOf": [STRING, INTEGER | {"minimum": 0}]}, "3", 3),
        ({"anyOf": [STRING, INTEGER | {"minimum": 0}]}, "-3", "-3"),
        ({"anyOf": [STRING | {"minLength": 3}, INTEGER | {"minimum": 0}]}, "12", 12),
        ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, '["x"]', ["x"]),
        ({"anyOf": [STRING, {"type": "array", "items": STRING}]}, "[1]", "[1]"),
        ({}, '{\n  "k": [1.5]\n}', {"k": [1.5]}),
        ({}, "[draft] title", "[draft] title"),
        ({}, "NaN", "NaN"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, text, value):
    held = Held("xml", record(a=schema) | {"$defs": {"code": STRING}})
    assert json.dumps(json.loads(held.read(element(text)))) == json.dumps({"a": value})


def test_an_empty_value_may_lack_its_line():
    short = "<parameter=a>\n</parameter>\n"
    assert Held("xml", record(a=STRING)).read(short) == '{"a":""}'
    assert Held("xml", record(a=STRING | {"minLength": 1})).read(short) is None


def test_a_later_argument_can_decide_a_type():
    ways = [record(a=STRING, by={"const": "name"}), record(a=INTEGER, by={"const": "id"})]
    held = Held("xml", {"anyOf": ways})
    assert held.read(element(12) + element("name", "by")) == '{"a":"12","by":"name"}'
    assert held.read(element(12) + element("id", "by")) == '{"a":12,"by":"id"}'


@given(st.lists(st.sampled_from(["\n", "<", "</parameter", ">", "é", '"', "\\", " "])).map("".join))
def test_any_text_without_a_closing_line_comes_back(text):
    if "\n</parameter>" not in "\n" + text:
        reply = reply_to(chat_of("xml"), CALLS["xml"] % element(text), TOOLS)
        assert calls_of(reply) == [("f", {"a": text})]


@pytest.mark.parametrize("schema", [STRING, NULLABLE])
def test_a_string_is_streamed(schema):
    chat = chat_of("xml")
    parser = chat.parser(prompt_for(chat, tools=[tool("f", record(a=schema))]))
    tokens = chat.tokenizer.encode("<tool_call>\n<function=f>\n<parameter=a>\nA long text\n</para")
    events = [event for token in tokens for event in parser.feed(token)]
    assert "".join(x.text for x in events if isinstance(x, CallArguments)) == '{"a":"A long text'
    with pytest.raises(ReplyParseError, match="inside a tool call"):
        parser.reply()


@pytest.mark.parametrize("closer", ["\n</think>\n\n", "\n\n"])
def test_calls_follow_a_thought_that_the_prompt_opened(closer):
    second = f"<tool_call>\n<function=f>g>\n{element(3, 'x>y')}</function>\n</tool_call>"
    text = f"Look it up.{closer}{CALLS['xml'] % ''}\n{second}"
    reply = reply_to(chat_of("xml"), text, TOOLS, thinking=True, tool_choice="required")
    assert (reply.reasoning, reply.text) == ("Look it up.", "")
    assert calls_of(reply) == [("f", {}), ("f>g", {"x>y": 3})]


@pytest.mark.parametrize("seed", range(6))
def test_whatever_the_constraint_allows_is_a_valid_call(seed):
    short = STRING | {"maxLength": 4}
    schema = record(a=short, b={"anyOf": [short, {"enum": [1, None, [True]]}]}, c={"type": "null"})
    reply = walk(chat_of("xml"), [tool("f", schema)], random.Random(seed))
    [(_, arguments)] = calls_of(reply)
    jsonschema.validate(arguments, schema)


def test_an_effort_is_given_in_the_templates_own_words():
    plain = chat_of("xml")
    template = "{{ reasoning_effort | default('usual') }}" + plain.template
    for extra, shown in (("", "usual"), ("{# xhigh #}", "xhigh")):
        chat = ChatFormat(plain.tokenizer, template + extra)
        assert text_for(chat, thinking=True, reasoning_effort="high").startswith(shown)


@pytest.fixture(scope="module")
def published():
    if "LLAMA_CPP_MODELS" not in os.environ:
        pytest.skip("LLAMA_CPP_MODELS does not name the models/ folder of llama.cpp's source")
    folder = Path(os.environ["LLAMA_CPP_MODELS"])
    tokenizer = Tokenizer(GGUFFile(folder / "ggml-vocab-qwen35.gguf").metadata)
    return lambda name: ChatFormat(
        tokenizer, (folder / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    )


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-4B",
        "Qwen3-Coder",
        "LFM3",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "StepFun3.5-Flash",
    ],
)
def test_a_published_templates_own_call_is_allowed_and_read_back(published, name):
    arguments = {"zip": "01234", "code": "if a:\n  b\n", "n": 2.5, "on": True, "no": None}
    arguments |= {"list": [{"é": False}]}
    kinds = ["string", "string", "number", "boolean", ["string", "null"], "array"]
    tools = [tool("f", record(**{x: {"type": y} for x, y in zip(arguments, kinds, strict=True)}))]
    chat = published(name)
    assert chat.format.name == "tool_call XML"
    history = [user("Go."), calling(call("f", json.dumps(arguments))), result("Done.")]
    text = text_for(chat, history, tools)
    own = text[text.rindex("<tool_call>") : text.rindex("</tool_call>")] + "</tool_call>"
    assert calls_of(reply_to(chat, own, tools)) == [("f", arguments)]


def test_qwen35_thinks_only_when_asked(published):
    chat = published("Qwen3.5-4B")
    assert text_for(chat, thinking=False).endswith("<think>\n\n</think>\n\n")
    text = "Hm.\n</think>\n\nChecking.\n\n" + CALLS["xml"] % written({"a": "1"}, "xml")
    reply = reply_to(chat, text, TOOLS, thinking=True)
    assert (reply.reasoning, reply.text.strip()) == ("Hm.", "Checking.")
    assert calls_of(reply) == [("f", {"a": "1"})]
