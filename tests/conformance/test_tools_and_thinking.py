import ctypes
import json

import pytest

from support.c_client import (
    ASK_TIME,
    HELLO,
    INVALID_ARGUMENT,
    INVALID_STATE,
    PARSE_ERROR,
    SUCCESS,
    TOOLS,
)

choice = pytest.mark.choice


def call(id="a", name="get_time", arguments='{"city": "Tokyo"}', type="function"):
    return {"id": id, "type": type, "function": {"name": name, "arguments": arguments}}


def result(id="a", content="12:00", **more):
    return {"role": "tool", "tool_call_id": id, "content": content, **more}


def calling(*calls):
    return {"role": "assistant", "content": None, "tool_calls": list(calls)}


def until(llm, marker):
    while marker not in (deltas := llm.deltas(1)):
        assert deltas, f"the reply has no {marker}"


@pytest.mark.parametrize("speculative", [False, True])
def test_a_tool_round(llm, request, speculative):
    if speculative:
        llm.ok(llm.open_assistant(request.getfixturevalue("assistant")))
    raw = b"".join(llm.ok(llm.tools(TOOLS)).ok(llm.prompt_json(ASK_TIME)).deltas())
    assert b'<|tool_call>call:get_time{city:<|"|>Tokyo<|"|>}<tool_call|>' in raw
    reply = llm.response()
    [made] = reply["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == {"city": "Tokyo"}
    assert made == call("call_0", arguments=made["function"]["arguments"])
    assert (reply["role"], reply["content"]) == ("assistant", "")

    llm.ok(llm.prompt_json([*ASK_TIME, reply, result("call_0")])).deltas()
    assert llm.response()["content"]
    assert "tool_calls" not in llm.response()


def test_an_unfinished_call_cannot_be_parsed(llm):
    until(llm.ok(llm.tools(TOOLS)).ok(llm.prompt_json(ASK_TIME)), b"<|tool_call>")
    assert llm.status("GetResponseJsonSize") == PARSE_ERROR
    assert llm.GetResponseJson(ctypes.create_string_buffer(999), 999) == PARSE_ERROR
    llm.deltas()
    assert llm.response()["tool_calls"]


def test_thinking_is_kept_apart(llm):
    until(llm.ok(llm.SetThinking(2)).ok(llm.prompt_json()), b"<|channel>")
    assert llm.status("GetResponseJsonSize") == PARSE_ERROR
    thought, answer = b"".join(llm.deltas()).decode().split("<channel|>")
    reply = llm.response()
    assert reply["reasoning_content"].strip() == thought.removeprefix("thought").strip() != ""
    assert reply["content"].strip() == answer.strip() != ""

    llm.ok(llm.SetThinking(0)).ok(llm.prompt_json([*HELLO, reply, *HELLO])).deltas()
    assert "reasoning_content" not in llm.response()


@pytest.mark.parametrize("nothing", [None, b"", b"[]"])
def test_tools_allow_only_json_prompts_until_cleared(llm, nothing):
    plain = llm.ok(llm.prompt_json()).number("GetPromptTokenCount")
    llm.ok(llm.tools(TOOLS))
    assert llm.prompt() == llm.prompt_media("Hi") == INVALID_STATE
    assert llm.ok(llm.prompt_json()).number("GetPromptTokenCount") > plain
    assert llm.ok(llm.SetTools(nothing)).ok(llm.prompt()).number("GetPromptTokenCount") == plain


def test_a_change_of_tools_or_thinking_invalidates_the_response(llm):
    changes = [(llm.tools, TOOLS), (llm.SetTools, None), (llm.SetThinking, 1), (llm.SetThinking, 0)]
    for setter, value in changes:
        assert llm.ok(llm.prompt_json()).status("GetResponseJsonSize") == SUCCESS
        assert llm.ok(setter(value)).status("GetResponseJsonSize") == INVALID_STATE


@choice
def test_the_same_or_refused_options_keep_the_response(llm):
    llm.ok(llm.tools(TOOLS)).ok(llm.SetThinking(1)).ok(llm.prompt_json(ASK_TIME)).deltas()
    reply = llm.response()
    assert reply.keys() == {"role", "content", "reasoning_content", "tool_calls"}
    llm.ok(llm.SetTools(json.dumps(TOOLS, indent=2).encode())).ok(llm.SetThinking(5))
    assert llm.SetTools(b"{") == INVALID_ARGUMENT
    assert llm.response() == reply


@pytest.mark.parametrize(
    "tools",
    [
        b"[{",
        b'{"type": "function"}',
        b'[{"type": "function"}]',
        pytest.param(b'[{"function": {"name": "f"}}]', marks=choice),
        pytest.param(b'[{"type": "function", "function": {"name": ""}}]', marks=choice),
        pytest.param(json.dumps(TOOLS * 2).encode(), marks=choice, id="twice"),
        pytest.param(b"[" * 100_000, marks=choice, id="nested"),
    ],
)
def test_bad_tools(llm, tools):
    assert llm.SetTools(tools) == INVALID_ARGUMENT
    assert llm.prompt() == SUCCESS


def test_histories_that_are_accepted_without_tools(llm):
    both = calling(call("a"), call("b"))
    histories = [
        [{"role": "system", "content": None}, {"role": "user", "content": None}],
        [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        [*HELLO, {"role": "assistant", "content": "<|tool_call>call:cut{"}, *HELLO],
        [*ASK_TIME, both, result("b"), result("a", name="get_time")],
        [*ASK_TIME, both, result("a"), result("b"), calling(call("a")), result("a")],
    ]
    assert [llm.prompt_json(history) for history in histories] == [SUCCESS] * len(histories)


@choice
def test_unanswered_calls_and_unknown_keys_are_accepted(llm):
    assert llm.prompt_json([*ASK_TIME, calling(call()), HELLO[0] | {"mood": 3}]) == SUCCESS


@choice
@pytest.mark.parametrize("spelling", ["<turn|>", '<|"|>'])
def test_a_tool_result_stays_text(llm, spelling):
    def count(text):
        history = [*ASK_TIME, calling(call()), result(content=text)]
        return llm.ok(llm.prompt_json(history)).number("GetPromptTokenCount")

    assert count(f"1{spelling}1") > count("11") + 1


def refused(llm, texts):
    for text in texts:
        raw = text if isinstance(text, bytes) else json.dumps(text).encode()
        assert llm.SetPromptJson(raw) == INVALID_ARGUMENT, raw[:200]
        assert llm.GetErrorDetail()
    assert llm.prompt_json() == SUCCESS


def test_malformed_histories(llm):
    refused(llm, [b"", b"[{", HELLO[0], [], ["Hi"], [{"role": "user", "content": 3}]])


def test_malformed_calls(llm):
    calls = [[call(type="tool")], [call(id="")], [call(name="")], [call(), call()]]
    calls += [[call(arguments=each)] for each in ({"city": "Tokyo"}, '{"city": "To', "[]", "")]
    refused(llm, [[*ASK_TIME, calling(*each)] for each in calls])


def test_malformed_results(llm):
    results = [[result(content={})], [result(content=None)], [result("b")], [result()] * 2]
    results += [[{"role": "tool", "content": "1"}], [result(name="other")], [*HELLO, result()]]
    refused(llm, [[*ASK_TIME, calling(call()), *each] for each in results])


@choice
def test_malformed_roles_and_parts(llm):
    parts = [{"type": "video"}, {"type": "image"}, {"type": "image", "file_path": "a", "data": ""}]
    refused(
        llm,
        [
            [{"role": "robot", "content": "Hi"}],
            [{"role": "system", "content": [{"type": "text", "text": "Hi"}]}, *HELLO],
            *([{"role": "user", "content": [part]}] for part in parts),
            b"[" * 100_000,
            b'[{"role": "user", "content": "Hi", "more": %s}]' % (b"[" * 65 + b"]" * 65),
        ],
    )
