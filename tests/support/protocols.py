"""Readers of each protocol's responses, which check each event and its order."""

import base64
import importlib.util
import json
from functools import cache
from pathlib import Path
from typing import get_args

from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from ailia_py.server import CHAT_URL
from support.chat import Q, record

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
IGNORED = "X-Ailia-Ignored-Fields"

PNG = base64.b64encode((Path(__file__).parents[2] / "examples/shapes.png").read_bytes()).decode()
PICTURE = f"data:image/png;base64,{PNG}"
STOCK = {"name": "stock", "description": "Counts.", "parameters": record(sku={"type": "string"})}
THOUGHT = "<|channel>thought\nLet me see.<channel|>"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


def places_in(value):
    """Each container within the JSON `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def gemma_call(name="stock", **arguments):
    listed = ",".join(f"{key}:{Q}{value}{Q}" for key, value in arguments.items())
    return f"<|tool_call>call:{name}{{{listed}}}<tool_call|>"


@cache
def _classes(union):
    members = get_args(get_args(union)[0])
    return {get_args(each.model_fields["type"].annotation)[0]: each for each in members}


def named_events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def read_chat(response):
    """The completion, or its chunks, in a list."""
    assert response.status_code == 200, response.text
    if response.headers["content-type"] == "application/json":
        ChatCompletion.model_validate(response.json())
        return [response.json()]
    *frames, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(frame.removeprefix("data: ")) for frame in frames]
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk)
    return chunks


def read_response(response):
    """The response object. Of a stream, the deltas must add up to each item in it."""
    assert response.status_code == 200, response.text
    if response.headers["content-type"] == "application/json":
        Response.model_validate(response.json())
        return response.json()
    events = named_events(response)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    output, item, text = [], None, ""
    for event in events:
        _classes(ResponseStreamEvent)[event["type"]].model_validate(event)
        if event["type"] == "response.output_item.added":
            assert item is None
            item, text = event["item"], ""
            assert not any(map(item.get, ["content", "summary", "arguments", "input"]))
        if "output_index" in event:
            assert event["output_index"] == len(output)
            assert (event.get("item_id") or event["item"]["id"]) == item["id"]
            text += event.get("delta", "")
            assert {event.get(key, text) for key in ("text", "arguments", "input")} == {text}
        if event["type"] == "response.output_item.done":
            assert item_text(event["item"]) == text
            output, item = [*output, event["item"]], None
    final = events[-1]["response"]
    assert (events[-1]["type"], final["output"]) == (f"response.{final['status']}", output)
    return final


def item_text(item):
    parts = item.get("content") or item.get("summary")
    return parts[0]["text"] if parts else item.get("arguments", item.get("input"))


def read_message(response):
    """Anthropic's message, folded if it is a stream. Its SDK checks the types, if installed."""
    assert response.status_code == 200, response.text
    types = importlib.util.find_spec("anthropic") and importlib.import_module("anthropic.types")
    if response.headers["content-type"] == "application/json":
        if types:
            types.Message.model_validate(response.json())
        return response.json()
    events = [event for event in named_events(response) if event["type"] != "ping"]
    for event in events if types else ():
        _classes(types.RawMessageStreamEvent)[event["type"]].model_validate(event)
    first, *middle, ending, last = events
    kinds = [event["type"] for event in (first, ending, last)]
    assert kinds == ["message_start", "message_delta", "message_stop"]
    message, block = first["message"], None
    for event in middle:
        assert event["index"] == len(message["content"])
        assert (block is None) == (event["type"] == "content_block_start")
        if event["type"] == "content_block_start":
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            [key] = event["delta"].keys() - {"type"}
            block[key] = block.get(key, "") + event["delta"][key]
        else:
            if block["type"] == "tool_use":
                assert block["input"] == {}
                block["input"] = json.loads(block.pop("partial_json"))
            message["content"].append(block)
            block = None
    assert block is None
    return message | ending["delta"] | {"usage": message["usage"] | ending["usage"]}


READERS = {CHAT_URL: read_chat, RESPONSES: read_response, MESSAGES: read_message}
