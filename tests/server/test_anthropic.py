"""Anthropic's Messages API, with the requests that its clients send."""

import json

import pytest
import requests

from support.chat import record, user
from support.protocols import (
    IGNORED,
    MESSAGES,
    PNG,
    STOCK,
    THOUGHT,
    gemma_call,
    read_message,
)

TOOL = {"name": "stock", "description": "Counts.", "input_schema": STOCK["parameters"]}
CACHED = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}


def text(words):
    return {"type": "text", "text": words}


def assistant(content):
    return {"role": "assistant", "content": content}


def claude_code(attribution="cch=1a2b"):
    calls = [
        {"type": "tool_use", "id": x, "name": "stock", "input": {"sku": x}} for x in ("A1", "B2")
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "A1", "content": [text("Twelve."), IMAGE]},
        {"type": "tool_result", "tool_use_id": "B2", "content": "No such.", "is_error": True},
    ]
    notes = {"type": "text", "media_type": "text/plain", "data": "Buy milk."}
    return {
        "model": "claude-haiku-4-5",
        "max_tokens": 32000,
        "system": [text(f"x-anthropic-billing-header: {attribution};"), text("Be brief.") | CACHED],
        "messages": [
            user([text("A reminder."), {"type": "document", "title": "Notes", "source": notes}]),
            user("Restock."),
            assistant([{"type": "thinking", "thinking": "Plan.", "signature": "x"}, *calls]),
            user([*results, text("Go on.") | CACHED]),
            {"role": "system", "content": "Plan mode is off."},
            assistant([{"type": "redacted_thinking", "data": "x"}, text("Going.")]),
            user("And now?"),
        ],
        "tools": [
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
            TOOL | {"strict": True, "defer_loading": True} | CACHED,
        ],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "1"},
        "stream": True,
    }


def ask(site, script, **body):
    site.say(script)
    return read_message(site.post({"messages": [user("Hi")], "max_tokens": 99} | body, MESSAGES))


def test_all_that_claude_code_sends_reaches_the_model(gemma, submitted, shown):
    gemma.say(THOUGHT + "Done.")
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219"}
    response = gemma.post(claude_code(), f"{MESSAGES}?beta=true", headers=headers)
    first = read_message(response)
    assert [block["type"] for block in first["content"]] == ["thinking", "text"]
    assert response.headers[IGNORED] == "context_management, messages[5].content[0], tools[0]"
    texts = ["Be brief.", "A reminder.\nNotes\nBuy milk.\nRestock.", "A1", "B2", "Twelve."]
    texts += ["Error:\nNo such.", "Go on.", "Plan mode is off.", "Going.", "And now?", "Counts."]
    assert [each for each in texts if each not in shown()] == []
    assert len(submitted[0].prompt.media) == 1

    length = len(submitted[0].prompt.ids)
    usage = ask(gemma, "Ok", **claude_code("cch=9z8y"))["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, length - 1)
    count = gemma.post(claude_code(), f"{MESSAGES}/count_tokens?beta=true")
    assert count.json() == {"input_tokens": length}


def test_claude_code_on_a_model_that_cannot_think(llama):
    body = claude_code() | {"messages": [user("Hi")]}
    assert ask(llama, "Ok", **body)["content"] == [text("Ok")]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("script", "fields", "ending", "content"),
    [
        ("One two", {}, ("end_turn", None), "One two"),
        ("", {}, ("end_turn", None), ""),
        ("One two", {"stop_sequences": ["x", "tw"]}, ("stop_sequence", "tw"), "One "),
        ("7 two", {"max_tokens": 1}, ("max_tokens", None), "7"),
        ("One two", {"max_tokens": 0}, ("max_tokens", None), ""),
    ],
)
def test_why_a_message_ends(gemma, script, fields, ending, content, stream):
    message = ask(gemma, script, stream=stream, **fields)
    assert (message["stop_reason"], message["stop_sequence"]) == ending
    assert message["content"] == [text(content)]


def test_the_context_ends_a_message_or_refuses_it(llama):
    def count(words):
        body = {"messages": [user("7" * words)]}
        return llama.post(body, f"{MESSAGES}/count_tokens").json()["input_tokens"]

    room = 2048 - count(1)
    message = ask(llama, "a long answer " * 9, messages=[user("7" * (room - 2))])
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert count(room + 9) == 2056
    response = llama.post({"messages": [user("7" * (room + 9))], "stream": True}, MESSAGES)
    assert response.status_code == 400
    assert "prompt is too long: 2056 tokens > 2048 maximum" in response.json()["error"]["message"]


def test_a_call_that_is_cut_off_still_has_an_object(gemma):
    message = ask(gemma, gemma_call(sku="long " * 20), tools=[TOOL], max_tokens=30)
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {})


@pytest.mark.parametrize(
    ("choice", "script", "calls"),
    [
        ({"type": "auto"}, gemma_call("now") * 2, 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, gemma_call("now") * 2, 1),
        ({"type": "any", "disable_parallel_tool_use": True}, "No.", 1),
        ({"type": "tool", "name": "now", "disable_parallel_tool_use": True}, "No.", 1),
        ({"type": "none"}, "No.", 0),
    ],
)
def test_tool_choice(gemma, choice, script, calls):
    tools = [{"name": "now", "input_schema": {"type": "object"}}]
    message = ask(gemma, script, tools=tools, tool_choice=choice, stream=True)
    assert len({block["id"] for block in message["content"] if "id" in block}) == calls
    assert message["stop_reason"] == ("tool_use" if calls else "end_turn")


def test_thinking_is_asked_for_and_bounded(gemma, submitted):
    script = "<|channel>thought\n" + "hm " * 40 + "<channel|>Four."
    message = ask(gemma, script, thinking={"type": "enabled", "budget_tokens": 12}, stream=True)
    assert message["content"][0]["signature"]
    assert 0 < message["usage"]["output_tokens_details"]["thinking_tokens"] <= 14
    ask(gemma, "Four.", thinking={"type": "disabled"})
    assert [generation.prompt.thinking for generation in submitted] == [True, False]


def test_a_last_assistant_message_is_continued(gemma, shown):
    message = ask(gemma, " blue.", messages=[user("Hi"), assistant("The sky is")])
    assert shown().endswith("The sky is")
    assert message["content"] == [text(" blue.")]


def test_a_thread_is_never_continued_without_its_history(gemma):
    first = ask(gemma, "Ok", thread={"type": "create"})
    thread = {"type": "continue", "previous_message_id": first["id"]}
    response = gemma.post({"messages": [user("And?")], "thread": thread}, MESSAGES)
    assert response.status_code == 404
    assert response.json()["error"]["details"] == {"error_code": "thread_not_found"}


def test_a_format_is_enforced(gemma):
    answer = {"type": "json_schema", "schema": record(sure={"type": "boolean"})}
    for fields in ({"output_config": {"format": answer}}, {"output_format": answer}):
        assert json.loads(ask(gemma, "No.", **fields)["content"][0]["text"]).keys() == {"sure"}


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"messages": []}, "messages: "),
        ({"messages": [user([{"type": "video"}])]}, "messages[0].content[0].type is 'video'"),
        (
            {"messages": [user([{"type": "image", "source": {"type": "url", "url": "a.png"}}])]},
            "messages[0].content[0].source.url must be",
        ),
        (
            {"system": "Look.", "messages": [user([IMAGE | {"source": {"data": "%"}}])]},
            "messages[0].content[0].source.data is not Base64",
        ),
        ({"system": [IMAGE]}, "system[0].text is missing"),
        ({"stop_sequences": [1]}, "stop_sequences[0]: "),
        (
            {"tools": [TOOL | {"input_schema": {"type": "array"}}]},
            "tools[0].input_schema.type must",
        ),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "x"}}, "tool_choice"),
    ],
)
def test_a_refusal_is_anthropics_and_names_the_clients_own_field(gemma, body, start):
    response = gemma.post({"messages": [user("Hi")], "stream": True} | body, MESSAGES)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert response.json()["error"]["message"].startswith(start)


def test_other_routes_answer_in_anthropics_shapes(gemma):
    error = gemma.post({}, f"{MESSAGES}/batches").json()
    assert (error["type"], error["error"]["type"]) == ("error", "not_found_error")
    page = requests.get(
        f"{gemma.url}/v1/models", headers={"anthropic-version": "2023-06-01"}
    ).json()
    assert (page["has_more"], page["data"][0]["display_name"]) == (False, "tiny")
