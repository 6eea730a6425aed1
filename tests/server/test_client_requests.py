"""The bodies that well-known clients send with their defaults. Each is answered."""

import json

import pytest

from ailia_py.server import CHAT_URL, COMPLETION_URL
from ailia_py.server.ignored import IGNORED_HEADER
from support.chat import call, calling, record, result, tool, user
from support.protocols import PICTURE
from support.serving import HELLO, events_of

SYSTEM = {"role": "system", "content": "Be brief."}
SAID = {"role": "assistant", "content": "Welcome,"}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
IMAGE = [{"type": "image_url", "image_url": {"url": PICTURE}}]
ZOD = record(
    mail={
        "type": "string",
        "format": "email",
        "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z]+\.[a-z]{2,}$",
    },
    id={
        "type": "string",
        "format": "uuid",
        "pattern": "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
    },
    host={"type": "string", "format": "ipv4", "pattern": r"^(?:\d{1,3}\.){3}\d{1,3}$"},
    day={"type": "string", "format": "date", "pattern": r"^\d{4}-\d\d-\d\d$"},
    at={"type": "string", "format": "date-time", "pattern": r"^[\d-]{10}T[\d:]{8}Z$"},
    code={"type": "string", "format": "starts_with", "pattern": "^ab.*"},
) | {"$schema": "http://json-schema.org/draft-07/schema#", "additionalProperties": False}
STRICT = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": ZOD}}
OPENAI_SAMPLING = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
FILL_IN = "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"

# What is sent, and the names that the model without thoughts reports as ignored.
BODIES = {
    "Open WebUI, advanced parameters": (
        STREAM | {"min_p": 0.05, "reasoning_effort": "high", "num_ctx": 8192, "tfs_z": 1},
        "num_ctx, tfs_z, reasoning_effort",
    ),
    "Open WebUI, a title": ({"max_tokens": 1000, "stream": False}, None),
    "Open WebUI, continuing": ({"messages": [*HELLO, SAID]}, None),
    "Open WebUI, continuing on llama.cpp": (
        {
            "messages": [*HELLO, SAID],
            "continue_final_message": True,
            "add_generation_prompt": False,
        },
        None,
    ),
    "Open WebUI, bad arguments": (
        {
            "messages": [*HELLO, calling(call(arguments='{"a": ')), result("Try again.")],
            "tools": [tool("f")],
        },
        None,
    ),
    "SillyTavern, all its fields": (
        OPENAI_SAMPLING
        | {"stop": ["\nUser:"], "logit_bias": {"9": -5}, "seed": 7, "n": 2, "stream": True}
        | {"logprobs": True, "top_logprobs": 5, "tools": [tool("f")], "tool_choice": "auto"}
        | {"response_format": STRICT},
        None,
    ),
    "SillyTavern, additional parameters": (
        {"repetition_penalty": 1.1, "dry_multiplier": 0.8, "xtc_probability": 0.5, "top_a": 0.1},
        "dry_multiplier, xtc_probability, top_a",
    ),
    "SillyTavern, a history": (
        {"messages": [SYSTEM, SYSTEM, SAID, *HELLO, SYSTEM, SAID, *HELLO, SYSTEM]},
        None,
    ),
    "SillyTavern, text": (OPENAI_SAMPLING | {"prompt": "Once", "stop": list("wxyz")}, None),
    "Continue, chat": (STREAM | {"stop": [f"<{n}>" for n in range(12)]}, None),
    "Continue, autocomplete": (
        {"prompt": FILL_IN, "stream": True, "stop": [f"<|{n}|>" for n in range(12)]},
        None,
    ),
    "Continue, llama.cpp's fields": (
        {"prompt": "Once", "n_predict": 2, "min_p": 0.05, "mirostat": 2},
        "mirostat",
    ),
    "Cline": (STREAM | {"temperature": 0, "tools": [tool("f", record())]}, None),
    "Cline, a name with o3": (
        STREAM
        | {"model": "o3", "reasoning_effort": "medium"}
        | {"messages": [SYSTEM | {"role": "developer"}, *HELLO]},
        "reasoning_effort",
    ),
    "opencode": (
        STREAM
        | {"messages": [SYSTEM, SYSTEM, *HELLO], "max_tokens": 32_000, "tools": [tool("f", ZOD)]},
        None,
    ),
    "openai-agents": ({"reasoning_effort": "none", "verbosity": "low"}, "verbosity"),
    "LM Studio's example": ({"max_tokens": -1, "temperature": 0.7, "stream": False}, None),
    "llama-server, sampling": (
        {"min_p": 0.1, "repeat_penalty": 1.1, "top_k": -1, "temperature": 2.5, "seed": -1},
        None,
    ),
    "llama-server, the rest": (
        {"chat_template_kwargs": {"enable_thinking": False}, "cache_prompt": True, "n_predict": 2}
        | {"grammar": "root ::= [a-z]+", "stop": [f"<{n}>" for n in range(17)], "id_slot": -1},
        "id_slot",
    ),
    "llama-server, a schema": ({"response_format": {"type": "json_object", "schema": ZOD}}, None),
    "zodResponseFormat": ({"response_format": STRICT}, None),
    "a user after a tool": ({"messages": [*HELLO, calling(call()), result("12"), *HELLO]}, None),
}


def answered(site, fields):
    path, rest = (COMPLETION_URL, {}) if "prompt" in fields else (CHAT_URL, {"messages": HELLO})
    site.say(*["Hi"] * fields.get("n", 1))
    response = site.post({"model": "any", "max_tokens": 3} | rest | fields, path)
    assert response.status_code == 200, response.text
    pieces = events_of(response) if fields.get("stream") else [json.loads(response.text)]
    assert any(choice["finish_reason"] for piece in pieces for choice in piece["choices"])
    return response


@pytest.mark.parametrize("client", BODIES)
def test_it_is_answered(llama, client):
    fields, ignored = BODIES[client]
    assert answered(llama, fields).headers.get(IGNORED_HEADER) == ignored


def test_open_webui_moves_a_tools_image_to_a_user_message(gemma):
    answered(gemma, {"messages": [*HELLO, calling(call()), result(""), user(IMAGE)]})
