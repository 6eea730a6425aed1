"""OpenAI's Responses API, with the requests that its clients send."""

import base64
import json

import openai
import pytest
import requests
from pydantic import BaseModel

from ailia_py.server import ApiError
from ailia_py.server.responses import ResponseStore
from support.chat import record, user
from support.protocols import (
    IGNORED,
    PICTURE,
    RESPONSES,
    STOCK,
    THOUGHT,
    gemma_call,
    item_text,
    named_events,
    read_response,
)
from support.recordings import encode, tone
from support.serving import wait_until

TOOL = {"type": "function", **STOCK}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits files."}
PATCH["format"] = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'}
SHOP = {"type": "namespace", "name": "mcp__shop__", "description": "The shop's.", "tools": [TOOL]}


def text(words, kind="input_text"):
    return [{"type": kind, "text": words}]


def file(data):
    data = "data:text/plain;base64," + base64.b64encode(data).decode()
    return {"type": "input_file", "filename": "notes.txt", "file_data": data}


CODEX = {
    "instructions": "You are Codex.",
    "input": [
        {"type": "message", "role": "developer", "content": text("Sandbox on.")},
        {"type": "message", "role": "user", "content": text("In /src.")},
        {"type": "message", "role": "user", "content": text("Restock.")},
        {"type": "reasoning", "summary": text("Plan.", "summary_text"), "encrypted_content": None},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        {
            "type": "function_call",
            "call_id": "a",
            "namespace": "mcp__shop__",
            "name": "stock",
            "arguments": '{"sku": "A1"}',
        },
        {"type": "custom_tool_call", "call_id": "b", "name": "apply_patch", "input": "+ line"},
        {"type": "message", "role": "assistant", "content": text("On it.", "output_text")},
        {
            "type": "function_call_output",
            "call_id": "a",
            "output": [*text("Twelve."), {"type": "input_image", "image_url": PICTURE}],
        },
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Patched."},
    ],
    "tools": [
        TOOL | {"strict": False},
        {"type": "web_search", "external_web_access": False},
        {"type": "image_generation", "output_format": "png"},
        PATCH,
        SHOP,
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "019a",
    "text": {"verbosity": "low"},
    "client_metadata": {"x-codex-installation-id": "1"},
}
SHAPES = {
    "openai": ({"input": "Hello"}, ["Hello"]),
    "openai-agents": (
        {"input": [user("Hello")], "include": [], "tools": [], "reasoning": {"effort": "none"}},
        ["Hello"],
    ),
    "pydantic-ai": ({"input": [user("Hello")], "stream": False, "max_output_tokens": 9}, ["Hello"]),
    "vercel": (
        {"input": [{"role": "system", "content": "Be brief"}, user(text("Hello"))]},
        ["Be brief", "Hello"],
    ),
    "codex, first turn": (CODEX | {"input": CODEX["input"][:3], "reasoning": None}, ["Restock."]),
    "codex": (
        CODEX,
        [
            *("You are Codex.", "Sandbox on.", "In /src.", "Restock.", "Plan.", "On it."),
            *("call:mcp__shop__stock", "A1", "+ line", "Twelve.", "Patched."),
            *("The shop's.", "*** Begin"),
        ],
    ),
    "a file": ({"input": [user([file("Café\r\nmenu".encode("utf-8-sig"))])]}, ["t\nCafé\nmenu"]),
    "later tools": (
        {"input": [user("Hi"), {"type": "additional_tools", "role": "developer", "tools": [TOOL]}]},
        ["Counts."],
    ),
}


def respond(site, script=None, **body):
    site.say(*[script] if script is not None else [])
    return read_response(site.post({"input": "Hi"} | body, RESPONSES))


def said(response):
    return [(item["type"], item_text(item)) for item in response["output"]]


@pytest.mark.parametrize("client", SHAPES)
def test_all_that_a_client_sends_reaches_the_model(gemma, shown, client):
    body, texts = SHAPES[client]
    response = respond(gemma, "Done.", model="gpt-5", **body)
    assert (response["status"], said(response)) == ("completed", [("message", "Done.")])
    assert [each for each in texts if each not in shown()] == []


def test_a_recording_is_heard(gemma, submitted):
    url = "data:audio/wav;base64," + base64.b64encode(encode(tone(16_000, 0.2), 16_000)).decode()
    respond(gemma, "Ok", input=[user([{"type": "input_audio", "audio_url": url}])])
    assert [placed.media.kind for placed in submitted[0].prompt.media] == ["audio"]


def test_what_is_skipped_is_named(llama):
    llama.say("Done.")
    response = llama.post(CODEX | {"input": CODEX["input"][:8], "truncation": "auto"}, RESPONSES)
    assert set(response.headers[IGNORED].split(", ")) == {
        *("tools[1]", "tools[2]", "tools[3].format", "input[4]", "client_metadata"),
        *("text.verbosity", "reasoning.effort", "truncation"),
    }
    assert len(read_response(response)["tools"]) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_calls_come_back_as_their_tools_were_given(gemma, stream):
    calls = gemma_call("mcp__shop__stock", sku="A1") + gemma_call("apply_patch", input='a\n"b"')
    response = respond(gemma, calls + gemma_call(sku="B"), tools=CODEX["tools"], stream=stream)
    assert [
        (x["type"], x.get("namespace"), x["name"], item_text(x)) for x in response["output"]
    ] == [
        ("function_call", "mcp__shop__", "stock", '{"sku":"A1"}'),
        ("custom_tool_call", None, "apply_patch", 'a\n"b"'),
        ("function_call", None, "stock", '{"sku":"B"}'),
    ]
    assert len({item["call_id"] for item in response["output"]}) == 3


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "flag"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "flag"}],
        },
    ],
)
def test_a_chosen_tool_is_called(gemma, choice):
    tools = [TOOL, {"type": "function", "name": "flag", "parameters": None, "strict": None}]
    response = respond(gemma, "No.", tools=tools, tool_choice=choice, parallel_tool_calls=False)
    assert [item["name"] for item in response["output"]] == ["flag"]


@pytest.mark.parametrize(("summary", "key"), [(None, "content"), ("auto", "summary")])
def test_thoughts_are_where_the_client_looks(gemma, summary, key):
    reasoning = {"effort": "low", "summary": summary}
    response = respond(gemma, THOUGHT + "Four.", reasoning=reasoning, stream=True)
    assert said(response) == [("reasoning", "Let me see."), ("message", "Four.")]
    assert response["output"][0][key]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] > 0


def test_the_sdk_parses_a_streamed_structured_answer(gemma):
    class Verdict(BaseModel):
        sure: bool

    gemma.say('Well: {"sure": true}')
    with gemma.client.responses.stream(model="", input="Hi", text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


@pytest.mark.parametrize("stream", [False, True])
def test_a_limit_leaves_the_response_and_its_call_incomplete(gemma, stream):
    script = "Hm." + gemma_call(sku="long " * 20)
    response = respond(gemma, script, tools=[TOOL], max_output_tokens=30, stream=stream)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]
    assert said(respond(gemma, "", stream=stream)) == [("message", "")]


def test_logprobs_are_chats(gemma):
    gemma.say("é 日本")
    expected = gemma.chat([user("Hi")], logprobs=True, top_logprobs=2).choices[0].logprobs.content
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "stream": True}
    scores = respond(gemma, "é 日本", **fields)["output"][0]["content"][0]["logprobs"]
    assert [(x["bytes"], len(x["top_logprobs"])) for x in scores] == [
        (x.bytes, 2) for x in expected
    ]
    assert [x["logprob"] for x in scores] == pytest.approx([x.logprob for x in expected], abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_three_ways_to_continue_give_one_prompt(gemma, submitted, stream):
    fields = {"tools": [TOOL], "reasoning": {"effort": "low"}, "stream": stream}
    script = THOUGHT + "Looking." + gemma_call(sku="A1")
    first = respond(gemma, script, instructions="Not inherited.", **fields)
    output = first["output"]
    result = {"type": "function_call_output", "call_id": output[2]["call_id"], "output": "12"}
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    respond(gemma, "Ok", input=[user("Hi"), *output, result], **fields)
    respond(gemma, "Ok", input=[user("Hi"), *references, result], **fields)
    last = respond(gemma, "Ok", input=[result], previous_response_id=first["id"], **fields)
    assert len({tuple(generation.prompt.ids) for generation in submitted[1:]}) == 1

    assert gemma.client.responses.retrieve(first["id"]).to_dict() == first
    gemma.client.responses.delete(first["id"])
    with pytest.raises(openai.NotFoundError):
        gemma.client.responses.retrieve(first["id"])
    count = gemma.client.responses.input_tokens.count
    later = {"previous_response_id": last["id"], "input": "More"}
    usage = respond(gemma, "Ok", **later)["usage"]
    assert count(**later).input_tokens == usage["input_tokens"] > 40


def test_store_false_keeps_nothing(gemma):
    response = respond(gemma, "Ok", store=False)
    assert requests.get(f"{gemma.url}{RESPONSES}/{response['id']}").status_code == 404


def test_an_item_that_was_cut_off_by_its_client_can_be_referred_to(gemma, shown):
    bias = {gemma.engine.model.tokenizer.encode("a")[-1]: 100}
    create = gemma.client.responses.create
    with create(model="", input="Hi", stream=True, extra_body={"logit_bias": bias}) as stream:
        item = next(event.item for event in stream if event.type == "response.output_item.added")
    wait_until(lambda: not gemma.engine.running)
    respond(gemma, "Ok", input=[user("Hi"), {"id": item.id}, user("Stop")])
    assert "model\na" in shown()


def test_the_store_forgets_the_least_recently_used():
    def add(store, name, *items):
        store.add({"id": name, "output": [{"id": f"msg_{name}"}]}, [json.dumps(x) for x in items])

    def kept(store):
        return [name for name in "abcde" if name in store._entries]

    store = ResponseStore(max_responses=3, max_bytes=25_000)
    picture = {"image_url": "p" * 10_000}
    for name in "abc":
        add(store, name, picture)
    assert kept(store) == ["a", "b", "c"]  # the picture counts once
    assert store.item("msg_a", "input[0].id") == {"id": "msg_a"}
    add(store, "d", {"image_url": "q" * 10_000})
    assert kept(store) == ["a", "c", "d"]
    assert store.conversation("a") == [picture, {"id": "msg_a"}]
    add(store, "e", {"image_url": "r" * 10_000})
    assert kept(store) == ["a", "e"]
    with pytest.raises(ApiError, match="not found"):
        store.item("msg_d", "input[0].id")
    add(store, "b", {"image_url": "s" * 30_000})  # too large to keep
    assert kept(store) == ["a", "e"]
    for name in "ae":
        store.delete(name)
    assert (store.size, store._items, store._uses, store._owners) == (0, {}, {}, {})


def test_an_overflow_is_told_as_each_client_expects(llama):
    body = {"input": "x y " * 2000}
    error = llama.post(body, RESPONSES).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    failed = named_events(llama.post(body | {"stream": True}, RESPONSES))[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        error["code"],
    )
    with pytest.raises(openai.APIError, match="prompt is too long"):
        list(llama.client.responses.create(model="", stream=True, **body))
    assert llama.post(body, f"{RESPONSES}/input_tokens").json()["input_tokens"] > 2048


def showing(**part):
    return {
        "instructions": "Look.",
        "input": [user([*text("This"), {"type": "input_image", **part}])],
    }


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": None}, "input", "missing"),
        ({"input": text("Hi")}, "input[0].type", "belongs in a message"),
        ({"input": [{"role": "robot", "content": ""}]}, "input[0].role", "'user'"),
        ({"input": [{"role": "user", "text": "Hi"}]}, "input[0].content", "missing"),
        ({"input": [user([file(b"%PDF-1.7")])]}, "input[0].content[0].file_data", "PDF"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id", "store to false"),
        (showing(image_url="/etc/picture.png"), "input[0].content[1].image_url", "reads no file"),
        (showing(file_id="file-1"), "input[0].content[1]", "nothing is fetched"),
        (showing(image_url=PICTURE[:2000]), "input[0]", "decode"),
        (showing(type="input_audio", audio_url="?"), "input[0].content[1].audio_url", "Base64"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0].type", "OpenAI"),
        ({"input": [user("Hi"), {"type": "compaction_trigger"}]}, "input[1].type", "summary"),
        ({"input": [user("Hi"), {"type": "configuration_update"}]}, "input[1].type", "itself"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "not found"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"n": 2}, "n", "not supported"),
        ({"max_output_tokens": -5}, "max_output_tokens", "greater"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "'low'"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format.type", "json_object"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type", "only functions"),
        (
            {
                "tools": [
                    {"type": "mcp"},
                    TOOL | {"parameters": record(a={"not": {}}), "strict": True},
                ]
            },
            "tools[1].parameters.properties.a",
            "not",
        ),
    ],
)
def test_a_refusal_names_the_clients_own_field(gemma, body, param, words):
    response = gemma.post({"input": "Hi", "stream": True} | body, RESPONSES)
    error = response.json()["error"]
    assert (response.status_code // 100, error["param"]) == (4, param)
    assert error["message"].startswith(param)
    assert words in error["message"]
