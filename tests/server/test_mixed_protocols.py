"""Requests that were ported from one API to another by halves. None loses input unnoticed."""

import pytest

from support.chat import call, user
from support.protocols import IGNORED, MESSAGES, PNG, RESPONSES, STOCK
from support.serving import HELLO

HISTORY = {RESPONSES: "input", MESSAGES: "messages"}


def post(site, path, history=HELLO, **fields):
    return site.post({HISTORY[path]: history, "max_tokens": 1} | fields, path)


@pytest.mark.parametrize("path", HISTORY)
@pytest.mark.parametrize(
    ("role", "key", "value"), [("user", "images", [PNG]), ("assistant", "tool_calls", [call()])]
)
def test_input_beside_a_messages_content_is_refused(gemma, path, role, key, value):
    response = post(gemma, path, [*HELLO, {"role": role, "content": "Here.", key: value}, *HELLO])
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(f"{HISTORY[path]}[1].{key} is not read")


@pytest.mark.parametrize("path", HISTORY)
def test_a_chat_messages_other_keys_are_named(gemma, path):
    response = post(gemma, path, [user("Hi") | {"name": "Ann", "images": [], "id": "a"}])
    assert response.headers[IGNORED] == f"{HISTORY[path]}[0].name"


@pytest.mark.parametrize("path", HISTORY)
@pytest.mark.parametrize("key", ["parameters", "input_schema", "inputSchema"])
def test_a_tool_keeps_its_schema_under_any_apis_key(gemma, submitted, path, key):
    tool = {"type": "function", "name": "stock", key: STOCK["parameters"]}
    assert post(gemma, path, tools=[tool]).status_code == 200
    [offered] = submitted[-1].prompt.tools
    assert offered.definition["parameters"] == STOCK["parameters"]


@pytest.mark.parametrize("path", HISTORY)
def test_a_chats_tool_is_not_taken_for_a_hosted_one(gemma, path):
    response = post(gemma, path, tools=[{"type": "function", "function": STOCK}])
    assert response.json()["error"]["message"] == "tools[0].name is missing"


@pytest.mark.parametrize(("key", "value"), [("messages", HELLO), ("system", "Be brief.")])
def test_responses_points_to_its_own_field(gemma, key, value):
    response = post(gemma, RESPONSES, **{key: value})
    assert response.json()["error"]["message"] == f"{key} is not supported; use input"


@pytest.mark.parametrize("gap", ["\n", "\r\n", "\n\n"])
def test_a_system_prompt_that_is_joined_to_the_billing_line_stays(gemma, submitted, gap):
    for system in "Be brief.", f"x-anthropic-billing-header: cch=1;{gap}Be brief.":
        post(gemma, MESSAGES, system=system)
    assert submitted[1].prompt.ids == submitted[0].prompt.ids


def test_tokenize_names_the_options_that_a_chat_has_no_use_for(gemma):
    response = gemma.post({"messages": HELLO, "add_special": False}, "/tokenize")
    assert response.headers[IGNORED] == "add_special"
