"""What holds for chat, Responses and Messages alike."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from ailia_py.engine import Engine, Generation
from ailia_py.server import CHAT_URL, Service, api_error
from ailia_py.server.responses import ResponseStore
from ailia_py.server.routes import post_routes
from ailia_py.server.web import exchange
from support.chat import record, user
from support.protocols import (
    JSON,
    MESSAGES,
    PICTURE,
    PNG,
    RESPONSES,
    STOCK,
    THOUGHT,
    gemma_call,
    item_text,
    named_events,
    places_in,
    read_chat,
    read_message,
    read_response,
)
from support.serving import HELLO, serving

SCHEMA = record(sure={"type": "boolean"})
SAMPLING = {"temperature": 1.5, "top_p": 0.95, "seed": 7}
CALL = {"name": "stock", "arguments": '{"sku": "A1"}'}
IMAGE = {"type": "base64", "media_type": "image/png", "data": PNG}

# One conversation, as each protocol writes it.
BODIES = {
    CHAT_URL: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            user(
                [
                    {"type": "image_url", "image_url": {"url": PICTURE}},
                    {"type": "text", "text": "?"},
                ]
            ),
            {
                "role": "assistant",
                "reasoning_content": "Plan.",
                "content": "Looking.",
                "tool_calls": [{"id": "a", "type": "function", "function": CALL}],
            },
            {"role": "tool", "tool_call_id": "a", "content": "12"},
        ],
        "tools": [{"type": "function", "function": STOCK}],
        "reasoning_effort": "medium",
        "max_tokens": 99,
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            user(
                [{"type": "input_image", "image_url": PICTURE}, {"type": "input_text", "text": "?"}]
            ),
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Plan."}]},
            {"role": "assistant", "content": "Looking."},
            {"type": "function_call", "call_id": "a", **CALL},
            {"type": "function_call_output", "call_id": "a", "output": "12"},
        ],
        "tools": [{"type": "function", **STOCK, "strict": False}],
        "reasoning": {"effort": "medium"},
        "max_output_tokens": 99,
    },
    MESSAGES: {
        "system": "Be brief.",
        "messages": [
            user([{"type": "image", "source": IMAGE}, {"type": "text", "text": "?"}]),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Plan.", "signature": ""},
                    {"type": "text", "text": "Looking."},
                    {"type": "tool_use", "id": "a", "name": "stock", "input": {"sku": "A1"}},
                ],
            },
            user([{"type": "tool_result", "tool_use_id": "a", "content": "12"}]),
        ],
        "tools": [{"name": "stock", "description": "Counts.", "input_schema": STOCK["parameters"]}],
        "thinking": {"type": "adaptive"},
        "max_tokens": 99,
    },
}
FORMATS = {
    CHAT_URL: {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    RESPONSES: {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
}
SHORT = {CHAT_URL: {"messages": HELLO}, RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": HELLO}}


def said(path, response):
    """The thoughts, the text and the arguments of a reply, whole or streamed."""
    if path == RESPONSES:
        found = [(item["type"], item_text(item)) for item in read_response(response)["output"]]
        kinds = ("reasoning", "message", "function_call")
    elif path == MESSAGES:
        found = [
            (x["type"], x.get(x["type"]) or json.dumps(x["input"], separators=(",", ":")))
            for x in read_message(response)["content"]
        ]
        kinds = ("thinking", "text", "tool_use")
    else:
        whole = response.headers["content-type"] == "application/json"
        deltas = [x["choices"][0]["message" if whole else "delta"] for x in read_chat(response)]
        found = [pair for delta in deltas for pair in delta.items()]
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        found += [("call", call["function"]["arguments"]) for call in calls]
        kinds = ("reasoning_content", "content", "call")
    return tuple("".join(text for name, text in found if name == kind) for kind in kinds)


@pytest.mark.parametrize(
    "case",
    ["sampled", *(pytest.param(x, marks=pytest.mark.slow) for x in ("scripted", "structured"))],
)
def test_one_conversation_gives_the_same_tokens_in_each_protocol(gemma, submitted, case):
    replies = set()
    for path, body in BODIES.items():
        for stream in (False, True):
            fields = SAMPLING | {"stream": stream}
            if case == "sampled":
                fields["max_output_tokens" if path == RESPONSES else "max_tokens"] = 8
            elif case == "scripted":
                gemma.say(THOUGHT + "é 日" + gemma_call(sku="B"))
            else:
                gemma.say(THOUGHT + '{"sure": true}')
                fields |= FORMATS[path] | {"tools": []}
            replies.add(said(path, gemma.post(body | fields, path)))
    assert len({(tuple(each.prompt.ids), tuple(each.tokens)) for each in submitted}) == 1
    [reply] = replies
    assert reply == ("Let me see.", "é 日", '{"sku":"B"}') if case == "scripted" else any(reply)


@pytest.fixture
def impatient(llama, monkeypatch):
    """Its engine stands still, as in a long prefill, and it keeps connections alive every 10 ms."""
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(exchange, "STATUS_SECONDS", 0.01)
    llama.say("Done.")
    llama.engine.moving.clear()
    yield llama
    llama.engine.moving.set()


def after_keep_alives(site, path, stream):
    """The response, once six pieces of it have come from an engine that stood still."""
    response, pieces = site.post(SHORT[path] | {"stream": stream}, path, stream=True), []
    for piece in response.iter_content(None):
        pieces.append(piece)
        if len(pieces) == 6:
            site.engine.moving.set()
    response._content = b"".join(pieces)
    return response


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", SHORT)
def test_a_long_prefill_is_not_silent(impatient, path, stream):
    assert said(path, after_keep_alives(impatient, path, stream)) == ("", "Done.", "")


def test_tokens_that_give_no_event_do_not_stop_the_keep_alives(gemma, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.001)
    gemma.say(gemma_call("patch", input="a long text " * 3))
    body = {"input": "Hi", "tools": [{"type": "custom", "name": "patch"}], "stream": True}
    kinds = [event["type"] for event in named_events(gemma.post(body, RESPONSES))]
    assert "response.in_progress" in kinds[kinds.index("response.output_item.added") :]


@pytest.mark.parametrize("path", SHORT)
def test_a_failure_after_the_status_is_no_success(impatient, monkeypatch, path):
    monkeypatch.setattr(Generation, "_commit", lambda *_: 1 / 0)
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        after_keep_alives(impatient, path, stream=False)
    impatient.engine.moving.clear()
    last = json.loads(after_keep_alives(impatient, path, stream=True).text.split("data: ")[-1])
    assert "ZeroDivisionError" in last.get("response", last)["error"]["message"]
    assert last.get("type") == {RESPONSES: "response.failed", MESSAGES: "error"}.get(path)


def test_every_spelling_of_a_path_serves(llama):
    for path, body in SHORT.items():
        bare = path.removeprefix("/v1")
        for spelling in (bare, f"{bare}/", f"{path}/", f"/v1{path}", f"/v1/{bare}"):
            response = llama.post(body | {"max_tokens": 1}, spelling, allow_redirects=False)
            assert response.status_code == 200, spelling
    for spelling in ("/models", "/v1/models/", "/models/owner/name/", "/v1/health", "/metrics/"):
        assert requests.get(llama.url + spelling, allow_redirects=False).status_code == 200
    assert llama.post({}, "/messages/").json()["type"] == "error"
    assert llama.post({}, "/v1x/messages").status_code == 404


def test_the_key_comes_in_either_header(llama_model):
    with serving(Engine(llama_model, threads=1), api_key="key") as site:

        def post(headers):
            return site.post({"messages": HELLO}, "/messages/count_tokens", headers=headers)

        assert post({"x-api-key": "key"}).ok
        assert post({"x-api-key": "other", "Authorization": "Bearer key"}).ok
        assert post({"x-api-key": "key", "Authorization": "Bearer other"}).ok
        for headers in ({}, {"x-api-key": "ke"}, {"x-api-key": "keyé"}):
            refusal = post(headers)
            assert (refusal.status_code, refusal.json()["type"]) == (401, "error")
            assert refusal.json()["error"]["type"] == "authentication_error"
        assert requests.get(f"{site.url}/responses/resp_1/").status_code == 401


def test_clients_at_once_each_continue_their_own_response(llama):
    def converse(number):
        create = llama.client.responses.create
        first = create(model="", input="7" * number, max_output_tokens=1)
        later = create(model="", input="", previous_response_id=first.id, max_output_tokens=1)
        return later.usage.input_tokens - first.usage.input_tokens

    llama.say(*["7"] * 12)
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(converse, range(1, 7)))) == 1


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@given(data=st.data())
def test_no_value_anywhere_is_the_servers_fault(gemma, path, data):
    body = copy.deepcopy(BODIES[path] | FORMATS[path])
    body["tool_choice"] = {"type": "function" if path == RESPONSES else "tool", "name": "stock"}
    owner, key = data.draw(st.sampled_from(list(places_in(body))))
    owner[key] = data.draw(JSON)
    try:
        post_routes(Service(gemma.engine, "tiny"), ResponseStore())[path].prepare(body)
    except Exception as error:
        assert api_error(error).status in (400, 404)
