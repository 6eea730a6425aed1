"""Harmony: channels, messages to functions, and the published templates that write them."""

import json
import os
import random
from pathlib import Path

import jsonschema
import pytest

from ailia_py.chat import ChatFormat, parse_response_format
from ailia_py.errors import ReplyParseError
from support import tiny_tokenizers
from support.chat import (
    byte_level,
    call,
    calling,
    prompt_for,
    record,
    result,
    text_for,
    tokenizer_from,
    tool,
    user,
)
from support.constrained import HARMONY_MARKERS, HARMONY_TEMPLATE, calls_of, chat_of, reply_to, walk

SCHEMAS = {
    "weather": record(city={"type": "string", "maxLength": 9}),
    "weather now": record(),
}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
OSLO = '<|message|>{"city": "Oslo"}'
CALL = f" to=functions.weather<|channel|>commentary json{OSLO}"
NOW = "<|channel|>commentary to=functions.weather now<|message|>{}"
ANSWER = parse_response_format({"type": "json_schema", "schema": SCHEMAS["weather"]})
NAMED = {"type": "function", "function": {"name": "weather now"}}


def allows(text, tools=TOOLS, thinking=True, **options):
    chat = chat_of("harmony")
    constraint = chat.constraint(prompt_for(chat, tools=tools, thinking=thinking), **options)
    for token in chat.tokenizer.encode(text):
        if (mask := constraint.allowed()) is not None and not mask[token]:
            return False
        constraint.accept(token)
    return True


def test_only_return_and_call_end_a_reply():
    tokenizer = chat_of("harmony").tokenizer
    stops = {x for x in HARMONY_MARKERS if tokenizer.token_id(x) in tokenizer.stop_ids}
    assert stops == {"<|return|>", "<|call|>"}
    phi = byte_level(("<|end|>",))
    assert phi.token_id("<|end|>") in phi.stop_ids


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_channels_are_thought_and_content(tools):
    text = f"{THOUGHT * 2}<|channel|>commentary<|message|>Well.{NEXT}{FINAL}Go to=functions.x"
    reply = reply_to(chat_of("harmony"), text, tools, thinking=True)
    assert (reply.reasoning, reply.text) == ("Hm.\n\nHm.", "Well.\n\nGo to=functions.x")


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.%s<|channel|>commentary",
        " to=functions.%s<|channel|>commentary json",
        " to=functions.%s<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.%s",
        "<|channel|>commentary to=functions.%s json",
        "<|channel|>commentary to=functions.%s <|constrain|>json",
        "<|channel|>analysis to=functions.%s<|constrain|>json",
    ],
)
@pytest.mark.parametrize("before", ["", THOUGHT])
def test_every_form_of_a_calls_header(header, before):
    text = f"{before}{header % 'weather'}{OSLO}{NEXT}{header % 'weather now'}<|message|>{{}}"
    reply = reply_to(chat_of("harmony"), text, TOOLS, thinking=True)
    assert calls_of(reply) == [("weather", {"city": "Oslo"}), ("weather now", {})]
    assert reply.text == ""


@pytest.mark.parametrize(
    ("options", "allowed", "masked"),
    [
        ({}, f"{CALL}<|call|>", " to=functions.other"),
        ({}, f"{FINAL}Hi<|return|>", " to=python"),
        ({}, THOUGHT + NOW, NOW.replace(" now", "")),
        ({"thinking": False}, FINAL, THOUGHT),
        ({"tool_choice": "none"}, THOUGHT + FINAL, THOUGHT + CALL),
        ({"tool_choice": "required"}, THOUGHT + CALL, THOUGHT + FINAL),
        ({"tool_choice": "required"}, CALL, "<|channel|>analysis<|message|>Hm.<|return|>"),
        ({"tool_choice": "required"}, CALL, "<|channel|>analysis<|message|><|end|><|return|>"),
        ({"tool_choice": NAMED}, NOW, CALL),
        ({"parallel_calls": False}, f"{CALL}<|call|>", CALL + NEXT),
        ({"response_format": ANSWER}, f"{THOUGHT}{CALL}<|call|>", f"{THOUGHT}{FINAL}Hi"),
        (
            {"response_format": ANSWER, "tools": None},
            f"{THOUGHT}<|channel|>final <|constrain|>json{OSLO}<|return|>",
            f"{THOUGHT}<|channel|>commentary",
        ),
    ],
)
def test_tool_choice_and_response_format(options, allowed, masked):
    assert allows(allowed, **options)
    assert not allows(masked, **options)


@pytest.mark.parametrize("seed", range(6))
def test_whatever_the_constraint_allows_is_a_valid_call(seed):
    reply = walk(chat_of("harmony"), TOOLS, random.Random(seed), parallel_calls=seed % 2 == 1)
    assert reply.tool_calls
    for name, arguments in calls_of(reply):
        jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("Hello there.", "Hello there."),
        ("today", "today"),
        (f"<|channel|>analysis<|message|>Hm.<|start|>assistant{FINAL}Hi<|end|>", "Hi"),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Hi", "Hi"),
        (CALL, '{"city": "Oslo"}'),
    ],
)
def test_a_reply_that_strays_loses_no_text(text, content):
    assert reply_to(chat_of("harmony"), text).text == content


@pytest.mark.parametrize(
    ("text", "cause"),
    [("<|channel|>final Hi", "header"), (CALL[:-3], "tool call"), (CALL[:-16] + "1 ", "object")],
)
def test_a_broken_reply_names_its_fault(text, cause):
    with pytest.raises(ReplyParseError, match=cause):
        reply_to(chat_of("harmony"), text, TOOLS, constrained=False)


def test_the_space_that_sentencepiece_puts_behind_a_marker_is_no_content():
    trained = tiny_tokenizers.gemma4_tokenizer()
    trained.add_special_tokens(list(HARMONY_MARKERS))
    chat = ChatFormat(tokenizer_from(trained, "llama", "<bos>", "<eos>"), HARMONY_TEMPLATE)
    text = f"<|channel|>commentary<|message|> Wait.{NEXT} to=functions.weather"
    reply = reply_to(chat, f"{text}<|channel|>commentary <|constrain|> json{OSLO}", TOOLS)
    assert (reply.text, calls_of(reply)) == (" Wait.", [("weather", {"city": "Oslo"})])


def test_a_continued_answer_has_no_header():
    chat = chat_of("harmony")
    history = [user("Hi"), {"role": "assistant", "content": '{"city":'}]
    prompt = prompt_for(chat, history, continue_final_message=True, response_format=ANSWER)
    mask = chat.constraint(prompt, response_format=ANSWER).allowed()
    assert mask[chat.tokenizer.token_id('"')]
    assert not mask[chat.tokenizer.token_id("<|channel|>")]
    assert chat.parser(prompt).feed(chat.tokenizer.token_id("t"))[0].text == "t"


ROUND = [
    user("Weather?<|end|>"),
    calling(call("weather", '{"city": "Oslo"}'), call("weather now", id="b"), content="Wait.")
    | {"reasoning_content": "Hm."},
    result("rain"),
    result("sun", id="b"),
]


def test_a_history_keeps_its_words_its_thought_and_every_call():
    chat = chat_of("harmony")
    assert text_for(chat, ROUND, TOOLS, thinking=True).endswith(
        f"Weather?<|end|>{NEXT}{THOUGHT}<|channel|>commentary<|message|>Wait.{NEXT}"
        f" to=functions.weather{OSLO}<|call|><|start|>tool<|message|>rain{NEXT}"
        f" to=functions.weather now<|message|>{{}}<|call|><|start|>tool<|message|>sun{NEXT}"
    )
    ends = prompt_for(chat, ROUND[:1], thinking=True).ids.count(chat.format.marker_ids["<|end|>"])
    assert ends == 1
    assert text_for(chat, thinking=False).endswith(f"<|channel|>analysis<|message|>{NEXT}")


@pytest.mark.parametrize(("asked", "shown"), [(None, "usual"), ("low", "low"), ("max", "high")])
def test_the_template_is_told_the_effort(asked, shown):
    template = "{{ reasoning_effort | default('usual') }}" + HARMONY_TEMPLATE
    chat = ChatFormat(byte_level(HARMONY_MARKERS), template)
    assert text_for(chat, thinking=True, reasoning_effort=asked).startswith(shown)


@pytest.fixture(params=["openai-gpt-oss-120b", "llm-jp-llm-jp-4.1-8b-thinking"])
def published(request):
    if "LLAMA_CPP_MODELS" not in os.environ:
        pytest.skip("LLAMA_CPP_MODELS does not name the models/ folder of llama.cpp's source")
    path = Path(os.environ["LLAMA_CPP_MODELS"]) / "templates" / f"{request.param}.jinja"
    return ChatFormat(byte_level(HARMONY_MARKERS), path.read_text(encoding="utf-8"))


def test_a_published_template_shows_a_round_and_its_own_call_is_read_back(published):
    text = text_for(published, ROUND, TOOLS)
    assert all(x in text for x in ("commentary<|message|>Wait.", "maxLength", "rain", "sun"))
    own = text[text.index(" to=functions.weather<") : text.index("<|call|>")]
    assert calls_of(reply_to(published, own, TOOLS))[0] == ("weather", {"city": "Oslo"})


def test_a_published_template_shows_what_typescript_cannot_say(published):
    schema = record(
        [],
        unit={"anyOf": [{"enum": ["c", "f"]}, {"type": "null"}], "default": None},
        speed={"enum": [7001, 7002], "default": 7001},
        id={"type": ["string", "integer"]},
        tags={"type": "array", "items": {"type": "string"}},
        at={"$ref": "#/$defs/at"},
    ) | {"$defs": {"at": record(x={"type": "number", "maximum": 7003, "description": "East"})}}
    text = text_for(published, tools=[tool("f", schema)])
    shown = ['unit?: "c" | "f"', "May be null", "7002", "string | integer", "7003", "East"]
    assert [part for part in shown if part not in text] == []
    assert json.dumps(schema) not in text
    assert "\ntags?: string[],\n" in text
