"""Bad input gets OpenAI's error object, which names the field, and never a 5xx."""

import base64
import json
from pathlib import Path

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ailia_py.engine import Engine
from ailia_py.server import CHAT_URL, COMPLETION_URL, MAX_BODY_BYTES, Service, api_error
from ailia_py.server.web import exchange
from support.chat import call, calling, record, result, tool, user
from support.protocols import JSON, places_in
from support.serving import HELLO, serving

SHAPES = Path(__file__).parents[2] / "examples" / "shapes.png"
PICTURE = "data:image/png;base64," + base64.b64encode(SHAPES.read_bytes()).decode()


def showing(url, count=1):
    return {"messages": [user([{"type": "image_url", "image_url": {"url": url}}] * count)]}


def nested(depth):
    return record(inner=nested(depth - 1)) if depth else {}


def error_of(response, status=400):
    assert response.status_code == status
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


URL = "messages[0].content[0].image_url.url"
REFUSED = [
    ({"messages": None}, "messages", "missing"),
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": ["Hi"]}, "messages[0]", "an object"),
    ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role", "'tool'"),
    ({"messages": [{"role": "user", "text": "Hi"}]}, "messages[0]", "content is missing"),
    ({"temperature": 1e308, "n": 1.5}, "n", "integer"),
    ({"messages": [user([{"type": "file"}])]}, "messages[0].content[0].type", "'text'"),
    ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text", "missing"),
    ({"messages": [calling(call(name=""))]}, "messages[0].tool_calls[0].function.name", "empty"),
    ({"continue_final_message": True}, "messages[0]", "cannot be continued"),
    (showing(PICTURE), "messages[0]", "projector"),
    (showing(PICTURE, 65), "messages", "more than 64"),
    (showing(str(SHAPES)), URL, "reads no file"),
    (showing(SHAPES.as_uri()), URL, "reads no file"),
    (showing("data:image/png;base64,%%%"), URL, "not Base64"),
    (showing("data:image/png;base64,AAAA"), "messages[0].content[0]", "cannot decode"),
    ({"temperature": -1}, "temperature", "greater than or equal to 0"),
    ({"temperature": "0"}, "temperature", "number"),
    ({"max_tokens": 0}, "max_tokens", "greater than or equal to 1"),
    ({"n": 129}, "n", "128"),
    ({"stop": ["x" * 257]}, "stop[0]", "256"),
    ({"logit_bias": {"512": 1}}, "logit_bias", "vocabulary"),
    ({"logit_bias": {"cat": 1}}, "logit_bias.cat", "pattern"),
    ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    ({"thinking_token_budget": -2}, "thinking_token_budget", "greater than or equal to 0"),
    ({"stop": ["x"] * 65}, "stop", "64"),
    ({"tool_choice": "required"}, "tool_choice", "no tools"),
    ({"tools": [tool("f")] * 2}, "tools[1].function.name", "twice"),
    ({"tools": [tool(f"f{i}") for i in range(513)]}, "tools", "512"),
    ({"tools": [tool("f", nested(40))]}, None, "deeper than 64"),
    ({"tools": [tool("f", {"not": {}}, strict=True)]}, "tools[0].function.parameters", "not"),
    ({"response_format": {"type": "yaml"}}, "response_format.type", "json_object"),
    ({"modalities": ["audio"]}, "modalities[0]", "'text'"),
    ({"functions": [{"name": "f"}]}, "functions", "not supported"),
    ({"guided_choice": ["a"]}, "guided_choice", "use grammar"),
    ({"audio": {"voice": "alloy"}}, "audio", "not supported"),
    ({"max_tokens": -2}, "max_tokens", "greater than or equal to 1"),
    ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs.tools", "cannot be set"),
    (
        {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_effort": "none"},
        "reasoning_effort",
        "the opposite",
    ),
    ({"messages": [user("What is it?") | {"images": [PICTURE]}]}, "messages[0].images", "parts"),
    ({"messages": [user({"count": 12})]}, "messages[0].content", "a string or an array"),
    (
        {
            "messages": [*HELLO, {"role": "assistant", "content": "```json", "prefix": True}],
            "response_format": {"type": "json_object"},
        },
        "messages",
        "does not fit",
    ),
    (
        {
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto", "tools": [tool("f")]},
            }
        },
        "tool_choice.allowed_tools.tools[0]",
        "names no function",
    ),
    ({"prompt": [1, "a"]}, "prompt", "token ids"),
    ({"prompt": [512]}, "prompt", "vocabulary"),
    ({"prompt": []}, "prompt", "empty"),
    ({"prompt": ["a"] * 65, "n": 2}, "prompt", "128"),
    ({"prompt": "a", "suffix": "b"}, "suffix", "fill-in-the-middle"),
    ({"prompt": "a", "best_of": 2}, "best_of", "not supported"),
    ({"prompt": "a", "echo": True, "logprobs": 0, "suffix": "b"}, "suffix", "no suffix"),
    ({"prompt": "a", "grammar": "root ::= word"}, "grammar", "no rule has this name"),
    ({"grammar": 'root ::= "a"', "tools": [tool("f")]}, "grammar", "no tool"),
    ({"grammar": 'root ::= "a"', "response_format": {"type": "json_object"}}, "grammar", "either"),
    ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty", "differ"),
]


@pytest.mark.parametrize(("fields", "param", "words"), REFUSED, ids=[row[2] for row in REFUSED])
def test_a_refusal_names_its_field(llama, fields, param, words):
    path, rest = (COMPLETION_URL, {}) if "prompt" in fields else (CHAT_URL, {"messages": HELLO})
    error = error_of(llama.post(rest | fields | {"stream": True}, path))
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert words in error["message"]


def test_no_url_is_fetched(llama):
    assert "fetches no URL" in error_of(llama.post(showing(f"{llama.url}/health")))["message"]


@pytest.mark.parametrize("repeats", [2000, 2_000_000])
def test_a_prompt_beyond_the_context(llama, repeats):
    error = error_of(llama.post({"messages": [user("x y " * repeats)]}))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff{}", b"[" * 99_999, b'{"n": NaN}'], ids=len
)
def test_a_body_that_is_no_request(llama, body):
    assert "the body" in error_of(llama.post(body))["message"]


def test_nulls_whole_floats_and_a_byte_order_mark_are_taken(llama):
    body = {"messages": [user(None)], "max_tokens": 1.0}
    body |= dict.fromkeys(["n", "tools", "audio", "min_p"])
    assert llama.post(json.dumps(body).encode("utf-8-sig")).status_code == 200


def test_the_body_limit(llama, monkeypatch):
    error_of(llama.post(b" " * (MAX_BODY_BYTES + 1)), 413)
    monkeypatch.setattr(exchange, "MAX_BODY_BYTES", 100)
    error_of(llama.post(iter([b" " * 60] * 2)), 413)  # chunked, so with no length to go by


def test_unknown_routes(llama):
    assert "/v1/videos" in error_of(llama.post({}, "/v1/videos"), 404)["message"]
    error_of(requests.get(llama.url + CHAT_URL), 405)


def test_the_api_key(llama_model):
    with serving(Engine(llama_model, threads=1), api_key="key") as site:
        for header in [None, "Bearer ke", "Bearer keyé", "Basic key"]:
            headers = {"Authorization": header}
            assert error_of(site.post({}, headers=headers), 401)["code"] == "invalid_api_key"
        statuses = {"/metrics": 401, "/v1/models": 401, "/health": 200, "/docs": 200}
        assert {path: requests.get(site.url + path).status_code for path in statuses} == statuses
        assert site.chat(max_tokens=1).usage.completion_tokens == 1


@settings(max_examples=400)
@given(data=st.data())
def test_no_value_anywhere_is_the_servers_fault(gemma, data):
    picture = {"type": "image_url", "image_url": {"url": PICTURE, "detail": "auto"}}
    schema = {"name": "a", "strict": True, "schema": record(a={"enum": ["x"]})}
    body = {
        "messages": [user([picture]), calling(call()), result("12", name="f")],
        "tools": [tool("f", record(a={"type": "array", "items": {"type": "string"}}))],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": schema},
        "logit_bias": {"5": 1},
        "stop": ["a"],
        "seed": 1,
    }

    owner, key = data.draw(st.sampled_from(list(places_in(body))))
    owner[key] = data.draw(JSON)
    try:
        Service(gemma.engine, "tiny").job(CHAT_URL, body)
    except Exception as error:
        assert api_error(error).status == 400


@pytest.mark.slow
@pytest.mark.parametrize("path", [CHAT_URL, COMPLETION_URL])
def test_schemathesis_finds_no_server_error(llama_model, path):
    with serving(Engine(llama_model, n_ctx=64, parallel=8, threads=1)) as site:
        operation = schemathesis.openapi.from_url(f"{site.url}/openapi.json")[path]["POST"]
        modes = [operation.as_strategy(mode) for mode in schemathesis.GenerationMode]

        @settings(max_examples=300, phases=[Phase.generate], suppress_health_check=HealthCheck)
        @given(st.one_of(modes))
        def check(case):
            assert case.call(timeout=600).status_code < 500

        check()
        assert site.metric("ailia_requests_total", status="200") > 0
        assert site.metric("ailia_requests_total", status="500") == 0
