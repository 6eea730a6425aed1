"""Tool calls, thoughts and the JSON history."""

import json
from collections.abc import Iterable
from ctypes import create_string_buffer
from typing import Any

from ailia_py.testing.conformance.checks import Kind, check, holds, same
from ailia_py.testing.conformance.client import (
    ASK_TIME,
    HELLO,
    INVALID_ARGUMENT,
    INVALID_STATE,
    PARSE_ERROR,
    SUCCESS,
    TOOLS,
    Client,
)
from ailia_py.testing.conformance.fixtures import Model

THINKING_TOKENS = 1500
BAD_TOOLS = {
    "cut": b"[{",
    "no array": b'{"type": "function"}',
    "no function": b'[{"type": "function"}]',
    "no type": b'[{"function": {"name": "f"}}]',
    "no name": b'[{"type": "function", "function": {"name": ""}}]',
    "twice": json.dumps(TOOLS * 2).encode(),
    "nested": b"[" * 100_000,
}


def call(
    id: str = "a",
    name: str = "get_time",
    arguments: object = '{"city": "Tokyo"}',
    type: str = "function",
) -> dict[str, Any]:
    return {"id": id, "type": type, "function": {"name": name, "arguments": arguments}}


def result(id: str = "a", content: object = "12:00", **more: str) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": id, "content": content, **more}


def calling(*calls: dict[str, Any]) -> dict[str, Any]:
    return {"role": "assistant", "content": None, "tool_calls": list(calls)}


def until_unparsable(llm: Client, model: Model, gemma4_marker: bytes, action: str) -> None:
    """Generate until the reply is inside a call or a thought."""
    for _ in range(256):
        if not (deltas := llm.deltas(1)):
            break
        status = llm.status("GetResponseJsonSize")
        if gemma4_marker in deltas if model.is_gemma4 else status != SUCCESS:
            same(status, PARSE_ERROR)
            return
    same(llm.response().keys(), {"role", "content"}, about="with no PARSE_ERROR on the way")
    model.should(False, action)


@check(Kind.DOCUMENTED, speculative=[False, True])
def a_tool_round(llm: Client, model: Model, speculative: bool) -> None:
    if speculative:
        llm.ok(llm.open_assistant(model.given("assistant")))
    raw = b"".join(model.whole_reply(llm.ok(llm.tools(TOOLS)).ok(llm.prompt_json(ASK_TIME))))
    reply = llm.response()
    model.should(len(reply.get("tool_calls", ())) == 1, "call the tool once")
    [made] = reply["tool_calls"]
    same(json.loads(made["function"]["arguments"]), {"city": "Tokyo"})
    same(made, call("call_0", arguments=made["function"]["arguments"]))
    same(reply["role"], "assistant")
    if model.is_gemma4:
        holds(b'<|tool_call>call:get_time{city:<|"|>Tokyo<|"|>}<tool_call|>' in raw, repr(raw))
        same(reply["content"], "")

    model.whole_reply(llm.ok(llm.prompt_json([*ASK_TIME, reply, result("call_0")])))
    model.should("tool_calls" not in llm.response(), "answer once it has the result")
    holds(llm.response()["content"])


@check(Kind.DOCUMENTED)
def an_unfinished_call_cannot_be_parsed(llm: Client, model: Model) -> None:
    llm.ok(llm.tools(TOOLS)).ok(llm.prompt_json(ASK_TIME))
    until_unparsable(llm, model, b"<|tool_call>", "call the tool once")
    same(llm.GetResponseJson(create_string_buffer(9999), 9999), PARSE_ERROR)
    model.whole_reply(llm)
    holds(llm.response()["tool_calls"])


@check(Kind.DOCUMENTED)
def thinking_is_kept_apart(llm: Client, model: Model) -> None:
    until_unparsable(
        llm.ok(llm.SetThinking(2)).ok(llm.prompt_json()), model, b"<|channel>", "think"
    )
    rest = b"".join(model.whole_reply(llm, THINKING_TOKENS)).decode(errors="replace")
    thought, answer = (llm.response()[key].strip() for key in ("reasoning_content", "content"))
    holds(thought and answer and rest.rstrip().endswith(answer))
    if model.is_gemma4:
        parts = rest.removeprefix("thought").split("<channel|>")
        same([thought, answer], [part.strip() for part in parts])

    history = [*HELLO, llm.response(), *HELLO]
    model.whole_reply(llm.ok(llm.SetThinking(0)).ok(llm.prompt_json(history)))
    model.should("reasoning_content" not in llm.response(), "stop thinking when told to")


@check(Kind.DOCUMENTED, nothing=[None, b"", b"[]"])
def tools_allow_only_json_prompts_until_cleared(llm: Client, nothing: bytes | None) -> None:
    plain = llm.ok(llm.prompt_json()).number("GetPromptTokenCount")
    llm.ok(llm.tools(TOOLS))
    same(llm.prompt(), llm.prompt_media("Hi"), INVALID_STATE)
    holds(llm.ok(llm.prompt_json()).number("GetPromptTokenCount") > plain)
    same(llm.ok(llm.SetTools(nothing)).ok(llm.prompt()).number("GetPromptTokenCount"), plain)


@check(Kind.DOCUMENTED)
def a_change_of_tools_or_thinking_invalidates_the_response(llm: Client) -> None:
    changes: list[tuple[Any, Any]] = [
        (llm.tools, TOOLS),
        (llm.SetTools, None),
        (llm.SetThinking, 1),
        (llm.SetThinking, 0),
    ]
    for setter, value in changes:
        same(llm.ok(llm.prompt_json()).status("GetResponseJsonSize"), SUCCESS)
        same(llm.ok(setter(value)).status("GetResponseJsonSize"), INVALID_STATE)


@check(Kind.CHOICE)
def the_same_or_refused_options_keep_the_response(llm: Client, model: Model) -> None:
    llm.ok(llm.tools(TOOLS)).ok(llm.SetThinking(1)).ok(llm.prompt_json(ASK_TIME))
    model.whole_reply(llm, THINKING_TOKENS)
    reply = llm.response()
    if model.is_gemma4:
        same(reply.keys(), {"role", "content", "reasoning_content", "tool_calls"})
    llm.ok(llm.SetTools(json.dumps(TOOLS, indent=2).encode())).ok(llm.SetThinking(5))
    same(llm.SetTools(b"{"), INVALID_ARGUMENT)
    same(llm.response(), reply)


@check(Kind.DOCUMENTED, fault=list(BAD_TOOLS)[:3])
@check(Kind.CHOICE, fault=list(BAD_TOOLS)[3:])
def bad_tools(llm: Client, fault: str) -> None:
    same(llm.SetTools(BAD_TOOLS[fault]), INVALID_ARGUMENT)
    same(llm.prompt(), SUCCESS)


@check(Kind.DOCUMENTED)
def histories_that_are_accepted_without_tools(llm: Client) -> None:
    both = calling(call("a"), call("b"))
    histories = [
        [{"role": "system", "content": None}, {"role": "user", "content": None}],
        [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        [*HELLO, {"role": "assistant", "content": "<|tool_call>call:cut{"}, *HELLO],
        [*ASK_TIME, both, result("b"), result("a", name="get_time")],
        [*ASK_TIME, both, result("a"), result("b"), calling(call("a")), result("a")],
    ]
    same([llm.prompt_json(history) for history in histories], [SUCCESS] * len(histories))


@check(Kind.CHOICE)
def unanswered_calls_and_unknown_keys_are_accepted(llm: Client) -> None:
    same(llm.prompt_json([*ASK_TIME, calling(call()), HELLO[0] | {"mood": 3}]), SUCCESS)


@check(Kind.CHOICE, token=["special", "quote"])
def a_tool_result_stays_text(llm: Client, model: Model, token: str) -> None:
    spelling = model.special_token if token == "special" else '<|"|>'

    def count(text: str) -> int:
        history = [*ASK_TIME, calling(call()), result(content=text)]
        return llm.ok(llm.prompt_json(history)).number("GetPromptTokenCount")

    holds(count(f"1{spelling}1") > count("11") + 1)


def refused(llm: Client, texts: Iterable[object]) -> None:
    for text in texts:
        raw = text if isinstance(text, bytes) else json.dumps(text).encode()
        same(llm.SetPromptJson(raw), INVALID_ARGUMENT, about=raw[:200])
        holds(llm.GetErrorDetail())
    same(llm.prompt_json(), SUCCESS)


@check(Kind.DOCUMENTED)
def malformed_histories(llm: Client) -> None:
    refused(llm, [b"", b"[{", HELLO[0], [], ["Hi"], [{"role": "user", "content": 3}]])


@check(Kind.DOCUMENTED)
def malformed_calls(llm: Client) -> None:
    calls = [[call(type="tool")], [call(id="")], [call(name="")], [call(), call()]]
    calls += [[call(arguments=each)] for each in ({"city": "Tokyo"}, '{"city": "To', "[]", "")]
    refused(llm, [[*ASK_TIME, calling(*each)] for each in calls])


@check(Kind.DOCUMENTED)
def malformed_results(llm: Client) -> None:
    results = [[result(content={})], [result(content=None)], [result("b")], [result()] * 2]
    results += [[{"role": "tool", "content": "1"}], [result(name="other")], [*HELLO, result()]]
    refused(llm, [[*ASK_TIME, calling(call()), *each] for each in results])


@check(Kind.CHOICE)
def malformed_roles_and_parts(llm: Client) -> None:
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
