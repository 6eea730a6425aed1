"""SmolLM3's template lists tools, drops calls, and reads switches from the system text."""

import pytest

from ailia_py.chat import ChatFormat
from support.chat import JSON_MARKERS, byte_level, call, calling, result, text_for, tool, user

TEMPLATE = """\
{%- set system = messages[0].content if messages[0].role == 'system' else '' -%}
{%- set thinks = '/no_think' not in system and (enable_thinking or '/think' in system) -%}
{%- set empty = '' if thinks else '<think>\\n\\n</think>\\n' -%}
<|im_start|>system
{{ system.replace('/no_think', '').replace('/think', '') }}
{%- if xml_tools and '/system_override' not in system -%}
Call in <tool_call>: {% for each in xml_tools %}{{ each | string }}{% endfor -%}
{%- endif -%}
{%- for message in messages if message.role != 'system' -%}
<|im_start|>{{ message.role | replace('tool', 'user') }}
{{ empty if message.role == 'assistant' }}{{ message.content }}<|im_end|>
{%- endfor -%}
<|im_start|>assistant{{ '' if thinks else '<think></think>' }}"""
TOOLS = [tool("weather")]
ROUND = [
    user("Weather?"),
    calling(call("weather", '{"city": "Tōkyō"}'), call("weather", id="call_1"), content="Wait."),
    result("rain"),
    result("sun", id="call_1"),
]


@pytest.fixture(scope="module")
def chat():
    return ChatFormat(byte_level(JSON_MARKERS), TEMPLATE)


def system(text):
    return {"role": "system", "content": text}


def test_the_template_lists_the_tools_and_calls_are_written_as_the_model_writes_them(chat):
    text = text_for(chat, ROUND, TOOLS)
    assert "Call in <tool_call>: {'type': 'function', 'function': {'name': 'weather'" in text
    assert text.endswith(
        "<|im_start|>assistant\n<think>\n\n</think>\nWait.\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Tōkyō"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call><|im_end|>'
        "<|im_start|>user\nThe function weather returned this result:\nrain<|im_end|>"
        "<|im_start|>user\nThe function weather returned this result:\nsun<|im_end|>"
        "<|im_start|>assistant<think></think>"
    )


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("thought", ["", "Look it up."])
def test_calls_follow_exactly_one_thought(chat, thought, thinking):
    history = [user("Weather?"), calling(call()) | {"reasoning_content": thought}, result("rain")]
    text = text_for(chat, history, TOOLS, thinking=thinking)
    assert f"assistant\n<think>\n{thought}\n</think>\n<tool_call>" in text


def test_tools_and_the_round_outlast_a_system_override(chat):
    text = text_for(chat, [system("Be brief. /system_override"), *ROUND], TOOLS)
    assert all(part in text for part in ('<tools>[{"type"', "Tōkyō", "rain", "sun"))


@pytest.mark.parametrize("said", ["See /home/think.", "Mount /thinkpad.", "Never write </think>."])
def test_system_text_that_only_contains_the_switch_is_kept_and_switches_nothing(chat, said):
    text = text_for(chat, [system(said), user("Hi")])
    assert said in text and text.endswith("<think></think>")


@pytest.mark.parametrize(
    ("said", "thinks"), [("/think", True), ("Be brief./think", True), ("/no_think", False)]
)
def test_the_switches_override_the_request(chat, said, thinks):
    text = text_for(chat, [system(said), user("Hi")], thinking=not thinks)
    assert text.endswith("assistant") == thinks
