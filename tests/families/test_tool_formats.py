"""Llama 3's and Mistral's calls, and a tool round through each family's published template."""

import json
import os
import random
import re
from functools import cache
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ailia_py.chat import ChatFormat, parse_response_format
from ailia_py.errors import ReplyParseError
from support import constrained
from support.chat import (
    JSON_MARKERS,
    byte_level,
    call,
    calling,
    prompt_for,
    record,
    result,
    text_for,
    tool,
    user,
)
from support.constrained import calls_of, walk

MARKERS = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|python_tag|>")
TURNS = """{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ m.tool_call_id }}
{%- for c in m.tool_calls %}({{ c.id }} {{ c.function.name }}){% endfor %}{% endfor %}"""
TEMPLATES = {
    "llama": TURNS + """{# <|start_header_id|>ipython '"parameters": ' #}""",
    "list": TURNS + "{# [AVAILABLE_TOOLS] [TOOL_CALLS] #}",
    "args": TURNS + "{# [AVAILABLE_TOOLS] [TOOL_CALLS] [ARGS] [SYSTEM_PROMPT] [THINK] #}",
}
SCHEMAS = {
    "weather": record(["city"], city={"type": "string", "maxLength": 9}, days={"enum": [1, 12]}),
    "weather:now": record(),
}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
OSLO = {"city": "Oslo"}
ROUND = [
    {"role": "system", "content": "Be brief."},
    user("Weather?"),
    calling(call("weather", json.dumps(OSLO)), call("weather:now", id="call_1")),
    result("sunny", id="call_1"),
    result("rain"),
]


@cache
def chat_of(name):
    return ChatFormat(byte_level(MARKERS), TEMPLATES[name])


def reply_to(chat, text, tools=TOOLS, **options):
    return constrained.reply_to(chat, text, tools, **options)


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("llama", '{"name": "weather", "parameters": {"city": "Oslo"}}', 1),
        ("llama", '<|python_tag|>\n{"name":"weather","parameters":{"city":"Oslo"}}', 1),
        ("llama", '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}', 1),
        ("list", '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}}]', 1),
        (
            "list",
            '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1B2c3D4e"}, '
            '{"name": "weather:now", "arguments": {}}]',
            2,
        ),
        ("args", '[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{"city": "Oslo"}', 1),
        ("args", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]weather:now[ARGS]{}', 2),
    ],
)
def test_calls_are_allowed_and_read(name, text, count):
    reply = reply_to(chat_of(name), text)
    assert calls_of(reply) == [("weather", OSLO), ("weather:now", {})][:count]
    assert reply.text == ""


@pytest.mark.parametrize("name", TEMPLATES)
@given(arguments=st.dictionaries(st.text(max_size=4), st.text() | st.lists(st.integers())))
def test_any_arguments_come_back(name, arguments):
    # Escaped, or the test's tokenizer would read `<|eot_id|>` and `[ARGS]` as markers.
    written = re.sub(r"<|\[(?=[A-Z/])", lambda c: f"\\u{ord(c[0]):04x}", json.dumps(arguments))
    text = {
        "llama": f'{{"name": "f", "parameters": {written}}}',
        "list": f'[TOOL_CALLS][{{"name": "f", "arguments": {written}}}]',
        "args": f"[TOOL_CALLS]f[ARGS]{written}",
    }[name]
    assert calls_of(reply_to(chat_of(name), text, constrained=False)) == [("f", arguments)]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("seed", range(5))
def test_whatever_the_constraint_allows_is_a_valid_call(name, seed):
    reply = walk(chat_of(name), TOOLS, random.Random(seed), parallel_calls=name == "llama")
    [(called, arguments)] = calls_of(reply)
    jsonschema.validate(arguments, SCHEMAS[called])


@pytest.mark.parametrize(
    ("text", "tools"),
    [
        ('Write {"name": "Ada"} there.', TOOLS),
        ('{"age": 3, "child": {"name": "Ada"}}', TOOLS),
        ('{"name": "weather", "parameters": {}}', None),
    ],
)
def test_other_json_from_llama_is_content(text, tools):
    reply = reply_to(chat_of("llama"), text, tools)
    assert (reply.text, reply.tool_calls) == (text, ())


@pytest.mark.parametrize("choice", ["auto", "none"])
@pytest.mark.parametrize("answer", ['{"age": "9"}', '{"names": "Ada"}', '{"name" : "Ada"}'])
def test_llama_can_give_a_formatted_answer_beside_tools(choice, answer):
    schema = record(**{key: {"type": "string"} for key in json.loads(answer)})
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    options = {"response_format": parse_response_format(wanted), "tool_choice": choice}
    assert reply_to(chat_of("llama"), answer, **options).text == answer
    if choice == "auto":
        reply = reply_to(chat_of("llama"), '{"name": "weather:now", "parameters": {}}', **options)
        assert calls_of(reply) == [("weather:now", {})]


def test_mistral_thinks_before_it_calls():
    text = "[THINK]Look it up.[/THINK]Checking.[TOOL_CALLS]weather:now[ARGS]{}"
    reply = reply_to(chat_of("args"), text, thinking=True)
    assert (reply.reasoning, reply.text) == ("Look it up.", "Checking.")
    assert calls_of(reply) == [("weather:now", {})]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("llama", '{"name": "weather", "parameters": {"city"', "stops inside a tool call"),
        ("list", '[TOOL_CALLS][{"arguments": {}}]', "no name"),
        ("args", "[TOOL_CALLS]weather[ARGS]7 ", "not an object"),
    ],
)
def test_a_broken_call_names_its_fault(name, text, cause):
    with pytest.raises(ReplyParseError, match=cause):
        reply_to(chat_of(name), text, constrained=False)


def test_llama_gets_one_call_a_turn():
    assert text_for(chat_of("llama"), ROUND, TOOLS).endswith(
        "<assistant>(call_0 weather)<tool>raincall_0"
        "<assistant>(call_1 weather:now)<tool>sunnycall_1"
    )


def test_mistral_gets_ids_of_its_own_form_and_keeps_the_system_text():
    assert text_for(chat_of("list"), ROUND, TOOLS) == (
        "<user>Be brief.\n\nWeather?<assistant>(c00000000 weather)(c00000001 weather:now)"
        "<tool>rainc00000000<tool>sunnyc00000001"
    )


def published(name):
    if "LLAMA_CPP_MODELS" not in os.environ:
        pytest.skip("LLAMA_CPP_MODELS does not name the models/ folder of llama.cpp's source")
    path = Path(os.environ["LLAMA_CPP_MODELS"]) / "templates" / f"{name}.jinja"
    return ChatFormat(byte_level(MARKERS + JSON_MARKERS), path.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("template", "format"),
    [
        ("meta-llama-Llama-3.1-8B-Instruct", "Llama 3 JSON"),
        ("meta-llama-Llama-3.2-3B-Instruct", "Llama 3 JSON"),
        ("meta-llama-Llama-3.3-70B-Instruct", "Llama 3 JSON"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "Mistral JSON list"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "Mistral [ARGS]"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "Mistral [ARGS]"),
        ("unsloth-mistral-Devstral-Small-2507", "Mistral [ARGS]"),
        ("Qwen-Qwen2.5-7B-Instruct", "tool_call JSON"),
        ("Qwen-Qwen3-0.6B", "tool_call JSON"),
        ("Qwen-QwQ-32B", "tool_call JSON"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "system prompt"),
        ("google-gemma-2-2b-it", "system prompt"),
        ("microsoft-Phi-3.5-mini-instruct", "system prompt"),
    ],
)
def test_published_templates_show_a_round_and_their_own_call_is_read_back(template, format):
    chat = published(template)
    assert chat.format.name == format
    text = text_for(chat, ROUND, TOOLS)
    assert all(part in text for part in ("Be brief.", "maxLength", "Oslo", "sunny", "rain"))

    history = [user("Weather?"), calling(call("weather", json.dumps(OSLO))), result("rain")]
    text = text_for(chat, history, TOOLS)
    written = text[text.rindex(chat.format.call[0], 0, text.index("Oslo")) :]
    end = written.index(
        chat.format.call[1] or ("<|eot_id|>" if "Llama" in format else "<|im_end|>")
    )
    reply = reply_to(chat, written[:end] + chat.format.call[1])
    assert calls_of(reply) == [("weather", OSLO)]


@pytest.mark.parametrize(
    "template", ["Qwen-Qwen3-0.6B", "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"]
)
def test_thinking_is_switched(template):
    chat = published(template)
    assert text_for(chat, thinking=False).rstrip().endswith("</think>")
    opener = "" if prompt_for(chat, thinking=True).in_thought else "<think>\n"
    reply = reply_to(chat, f"{opener}Hm.\n</think>\n\nHello.", None, thinking=True)
    assert (reply.reasoning, reply.text) == ("Hm.", "Hello.")
