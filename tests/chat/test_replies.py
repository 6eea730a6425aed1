import contextlib
import itertools
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ailia_py.chat import CallArguments, CallStart, Content, fold, messages_from_json
from ailia_py.errors import ReplyParseError
from support.chat import Q, prompt_for, tiny_chat, tool

TOOLS = [tool("f"), tool("a{b")]


def parse(name, output, tools=TOOLS, **changes):
    """The parser and its events, once it has read `output`: text, or a list of pieces or ids."""
    chat = tiny_chat(name)
    parser = chat.parser(replace(prompt_for(chat, tools=tools), **changes))
    events = []
    for piece in [output] if isinstance(output, str) else output:
        for token in chat.tokenizer.encode(piece) if isinstance(piece, str) else [piece]:
            events += parser.feed(token)
    return parser, events + parser.finish()


def gemma_call(body):
    return f"<|tool_call>call:{body.replace('Q', Q)}<tool_call|>"


@pytest.mark.parametrize(
    ("body", "name", "arguments"),
    [
        ("edit{edits:[{old:QaQ,new:QbQ}]}", "edit", {"edits": [{"old": "a", "new": "b"}]}),
        ("run{code:Qif(x){Q}", "run", {"code": "if(x){"}),
        ('run{code:Q"\\n\n<tool_call|>Q}', "run", {"code": '"\\n\n<tool_call|>'}),
        ("now{}", "now", {}),
        ('f{refs:["a"]}', "f", {"refs": ["a"]}),
        ("f{refs:['a']}", "f", {"refs": ["a"]}),
        ('f{"mode": "fast", QkQ : 1}', "f", {"mode": "fast", "k": 1}),
        ("f{id:Q007Q,n:7,x:null,y:-1.5e3}", "f", {"id": "007", "n": 7, "x": None, "y": -1500}),
        ("drive:list-files{first name:true}", "drive:list-files", {"first name": True}),
        ("a{b{x:NaN}", "a{b", {"x": "NaN"}),
    ],
)
def test_gemma_calls(body, name, arguments):
    parser, events = parse("gemma", gemma_call(body))
    (made,) = parser.reply().tool_calls
    assert (made.name, json.loads(made.arguments)) == (name, arguments)
    assert events[0] == CallStart(0, name)
    assert "".join(event.text for event in events[1:]) == made.arguments


ONE = '{"name": "f", "arguments": {"a": "</tool_call>"}}'
TWO = '{"name": "g"}'
OUTPUTS = [
    (
        "gemma",
        "<|channel>thought\nHm.\n<channel|>Ok."
        + gemma_call("f{a:Q</tool_call>Q}")
        + gemma_call("g{}"),
    ),
    *(
        (
            name,
            f"<think>\nHm.\n</think>\n\nOk.<tool_call>\n{ONE}\n</tool_call>\n<tool_call>{TWO}</tool_call>",
        )
        for name in ("json", "json-text")
    ),
    ("json-text", f"<think>Hm.</think>Ok.<tool_call>[{ONE}, {TWO}]</tool_call>"),
]


@pytest.mark.parametrize(("name", "output"), OUTPUTS)
def test_a_thought_text_and_two_calls(name, output):
    functions = [
        {"name": "f", "arguments": '{"a":"</tool_call>"}'},
        {"name": "g", "arguments": "{}"},
    ]
    assert parse(name, output)[0].reply().to_json() == {
        "role": "assistant",
        "content": "Ok.",
        "reasoning_content": "Hm.",
        "tool_calls": [
            {"id": f"call_{i}", "type": "function", "function": function}
            for i, function in enumerate(functions)
        ],
    }


def test_arguments_stream_before_the_call_ends():
    parser, events = parse("gemma", f"<|tool_call>call:f{{city:{Q}Os")
    assert all(isinstance(event, CallArguments) for event in events[1:])
    assert parser.partial_reply().tool_calls[0].arguments == '{"city":"Os'


def test_arguments_may_precede_the_name():
    parser, _ = parse("json", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>')
    assert parser.reply().tool_calls[0].arguments == '{"a":1}'


@pytest.mark.parametrize(
    ("output", "reasoning", "content", "calls"),
    [
        ("<channel|>Hi", "", "Hi", 0),
        ("<|channel>thought\n<channel|>Hi", "", "Hi", 0),
        ("<|channel>though so<channel|>", "though so", "", 0),
        ("<|channel>thought\na<channel|><|channel>thought\nb<channel|>c", "a\nb", "c", 0),
        ("<|channel>thought\na" + gemma_call("f{}"), "a", "", 1),
        (["<|tool", "_call>"], "", "<|tool_call>", 0),
    ],
)
def test_gemma_thoughts(output, reasoning, content, calls):
    reply = parse("gemma", output)[0].reply()
    assert (reply.reasoning, reply.text, len(reply.tool_calls)) == (reasoning, content, calls)


@pytest.mark.parametrize(("name", "closer"), [("gemma", "<channel|>"), ("json-text", "</think>")])
def test_a_prompt_can_end_inside_a_thought(name, closer):
    empty = parse(name, "", in_thought=True)[0].reply()
    assert empty.to_json() == {"role": "assistant", "content": ""}
    reply = parse(name, f"thought\nHm{closer}Yes", in_thought=True)[0].reply()
    assert (reply.reasoning, reply.text) == ("thought\nHm", "Yes")


@pytest.mark.parametrize(
    ("name", "output", "cause"),
    [
        ("gemma", "<|channel>thought\nHm", "inside a thought"),
        ("gemma", "<|tool_call>call:f{}", "inside a tool call"),
        ("gemma", gemma_call("f{a:}"), "expected a value"),
        ("gemma", gemma_call("f"), "after its name"),
        ("gemma", gemma_call("f{a:" + "[" * 2000), "deeper than 64"),
        ("json", "<tool_call>{}</tool_call>", "no name"),
        ("system", '<tool_call>{"name": "f", "arguments": 1}', "not an object"),
        ("system", '<tool_call>{"name": "\\udc00"}', "surrogate"),
    ],
)
def test_unfinished_or_unreadable(name, output, cause):
    with pytest.raises(ReplyParseError, match=cause):
        parse(name, output)[0].reply()


@pytest.mark.parametrize("name", ["json", "json-text", "system"])
def test_without_tools_a_call_is_content(name):
    output = f"Write <think> or <tool_call>{ONE}</tool_call> <tool"
    assert parse(name, output, tools=None)[0].reply().text == output


def test_a_completion_is_all_content():
    output = " <|channel>a<channel|>" + gemma_call("f{}")
    assert parse("gemma", output, raw=True)[0].reply().text == output


def test_a_character_split_over_tokens_arrives_whole():
    assert len(tiny_chat("gemma").tokenizer.encode("😀")) == 4
    assert parse("gemma", "😀")[1] == [Content("😀")]


TEXT = st.text(max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


def in_gemma_syntax(value):
    if isinstance(value, str):
        return Q + value + Q
    if isinstance(value, list):
        return f"[{','.join(map(in_gemma_syntax, value))}]"
    if isinstance(value, dict):
        keys = {key: key if key.isalnum() else Q + key + Q for key in value}
        return "{" + ",".join(f"{keys[k]}:{in_gemma_syntax(v)}" for k, v in value.items()) + "}"
    return json.dumps(value)


@given(st.dictionaries(TEXT, VALUES, max_size=3), st.booleans(), st.sampled_from([None, 1]))
def test_any_arguments_come_back(arguments, ascii, indent):
    arguments = json.loads(json.dumps(arguments).replace("\\u2581", "_"))  # Gemma reads ▁ as space
    text = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=ascii, indent=indent)
    for name, output in [
        ("gemma", f"<|tool_call>call:f{in_gemma_syntax(arguments)}<tool_call|>"),
        ("system", f"<tool_call>{text}</tool_call>"),
    ]:
        assert json.loads(parse(name, output)[0].reply().tool_calls[0].arguments) == arguments


@given(st.lists(st.integers(0, len(OUTPUTS[2][1]))))
def test_the_split_into_tokens_changes_nothing(cuts):
    name, output = OUTPUTS[2]
    edges = [0, *sorted(cuts), None]
    parser, events = parse(name, [output[a:b] for a, b in itertools.pairwise(edges)])
    assert fold(events) == parser.reply() == parse(name, output)[0].reply()


@given(st.text(st.sampled_from("<>/ \nthink_cal世")))
def test_text_with_no_marker_is_kept_exactly(text):
    text = text.replace("<think>", "")
    assert parse("json-text", text)[0].reply().text == text


PIECES = [
    *"{}[]:, \n\"'x1\\",
    "call:f",
    "<tool",
    "世",
    Q,
    "<|tool_call>",
    "<tool_call|>",
    "<think>",
]
PIECES += ["</think>", "<|channel>", "<channel|>", "thought\n", "<tool_call>", "</tool_call>", ONE]


@pytest.mark.parametrize("name", ["gemma", "json", "json-text"])
@given(st.lists(st.sampled_from(PIECES), max_size=25))
def test_asking_disturbs_nothing_and_a_reply_fits_a_history(name, pieces):
    chat = tiny_chat(name)
    asked = chat.parser(prompt_for(chat, tools=TOOLS))
    for token in chat.tokenizer.encode("".join(pieces)):
        asked.feed(token)
        with contextlib.suppress(ReplyParseError):
            reply = asked.reply().to_json()
            assert messages_from_json([reply])[0].to_json() == reply
    assert asked.partial_reply() == fold(parse(name, "".join(pieces))[1])
