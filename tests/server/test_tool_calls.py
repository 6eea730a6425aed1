"""Tools, response formats and media, as OpenAI's own package uses them."""

import base64
import io
import json
import runpy
from pathlib import Path
from typing import Literal

import numpy as np
import openai
import pytest
import soundfile
from PIL import Image
from pydantic import BaseModel

from support.chat import Q, record, tool, user
from support.serving import HELLO

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "openai_tool_loop.py"))
TOOLS = [*EXAMPLE["TOOLS"], tool("now"), tool("flag", record(on={"type": "boolean"}), strict=True)]


def gemma_call(sku="DEMO-1"):
    return f"<|tool_call>call:lookup_stock{{sku:{Q}{sku}{Q}}}<tool_call|>"


CALLS = {
    "gemma": gemma_call(),
    "llama": '<tool_call>[{"name": "lookup_stock", "arguments": {"sku": "DEMO-1"}}]</tool_call>',
}


class Verdict(BaseModel):
    mood: Literal["good", "bad"]
    sure: bool


@pytest.fixture(params=["gemma", "llama"])
def site(request):
    site = request.getfixturevalue(request.param)
    site.call = CALLS[request.param]
    site.say()
    return site


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_loop(site, stream):
    site.say(site.call, site.call, "There are 12.")
    _, first, result, second, _, answer = EXAMPLE["converse"](site.client, "How many?", stream)
    assert json.loads(result["content"]) == {"sku": "DEMO-1", "in_stock": 12}
    assert first["tool_calls"][0]["id"] != second["tool_calls"][0]["id"]
    assert answer == {"role": "assistant", "content": "There are 12."}


def test_calls_stream_as_fragments(gemma):
    script = "Looking." + gemma_call("a long product name") + "<|tool_call>call:now{}<tool_call|>"
    gemma.say(script, script)
    chunks = [chunk.choices[0] for chunk in gemma.chat(tools=TOOLS, n=2, stream=True, stop="name")]
    streams = {}
    for choice in chunks:
        for part in choice.delta.tool_calls or ():
            streams.setdefault((choice.index, part.index), []).append(part)
    assert sorted(streams) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert len({parts[0].id for parts in streams.values()}) == 4
    for (_, index), (first, *rest) in streams.items():
        assert (first.type, first.function.name) == ("function", ["lookup_stock", "now"][index])
        assert not any(part.id or part.function.name for part in rest)
        arguments = "".join(part.function.arguments for part in [first, *rest])
        assert arguments == ['{"sku":"a long product name"}', "{}"][index]
    assert len(streams[0, 0]) > 4
    assert [choice.finish_reason for choice in chunks if choice.finish_reason] == ["tool_calls"] * 2


def test_required_and_named_calls_are_enforced(site):
    site.say("Hi there", "Hi there")
    for tools, choice in [
        (TOOLS[2:], "required"),
        (TOOLS, {"type": "function", "function": {"name": "flag"}}),
    ]:
        reply = site.chat(tools=tools, tool_choice=choice, parallel_tool_calls=False, seed=1)
        assert reply.choices[0].finish_reason == "tool_calls"
        [call] = reply.choices[0].message.tool_calls
        assert call.function.name == "flag"
        assert json.loads(call.function.arguments) in ({"on": True}, {"on": False})


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_no_call_comes_unless_it_may(site, fields):
    site.say(site.call)
    assert site.chat(**fields, max_tokens=80).choices[0].message.tool_calls is None


def test_parallel_calls_can_be_turned_off(gemma):
    gemma.say(*[gemma_call("a") + gemma_call("b")] * 2)
    replies = [gemma.chat(tools=TOOLS, parallel_tool_calls=flag) for flag in (True, False)]
    assert [len(reply.choices[0].message.tool_calls) for reply in replies] == [2, 1]
    assert replies[0].choices[0].message.content is None


def test_a_call_that_is_cut_off_ends_with_length(gemma):
    gemma.say(gemma_call("a long product name " * 9))
    [choice] = gemma.chat(tools=TOOLS, max_tokens=40).choices
    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].function.arguments.startswith('{"sku":"a long')


def test_the_parse_and_stream_helpers(site):
    completions = site.client.chat.completions
    request = {"model": "any", "messages": HELLO, "seed": 1, "max_tokens": 300}
    parsed = completions.parse(**request, response_format=Verdict).choices[0].message.parsed
    with completions.stream(**request, response_format=Verdict) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed, Verdict)

    tools = [openai.pydantic_function_tool(Verdict)]
    rules = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with completions.stream(**request, **rules) as stream:
        [done] = [event for event in stream if event.type.endswith("arguments.done")]
        message = stream.get_final_completion().choices[0].message
    assert isinstance(done.parsed_arguments, Verdict)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
    site.say("Done.")
    reply = site.chat([*HELLO, message.model_dump(), result], tools=tools)
    assert reply.choices[0].message.content == "Done."


def test_json_object(site):
    site.say("Sure! Here it is.")
    reply = site.chat(response_format={"type": "json_object"}, max_tokens=30, seed=1)
    assert reply.choices[0].message.content.lstrip().startswith("{")


def picture(colour, size=(96, 64)):
    file = io.BytesIO()
    Image.effect_mandelbrot(size, (-2, -1, 1, 1), colour).save(file, "PNG")
    return file.getvalue()


def image_part(encoded, **more):
    url = "data:image/jpeg;base64," + encoded.decode()
    return {"type": "image_url", "image_url": {"url": url, **more}}


def first_logprob(site, *parts):
    site.say("x")
    reply = site.chat([user([*parts, {"type": "text", "text": "What?"}])], logprobs=True)
    return pytest.approx(reply.choices[0].logprobs.content[0].logprob, abs=1e-4)


def test_images_reach_the_model_however_they_are_encoded(gemma):
    data = picture(50)
    expected = first_logprob(gemma, image_part(base64.b64encode(data))).expected
    for encoded in base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"="):
        assert first_logprob(gemma, image_part(encoded)) == expected
    assert first_logprob(gemma, image_part(base64.b64encode(picture(5)))) != expected


def test_low_detail_shrinks_an_image(gemma):
    large, small = picture(50, (1024, 600)), io.BytesIO()
    image = Image.open(io.BytesIO(large)).convert("RGB")
    image.thumbnail((512, 512))
    image.save(small, "PNG")
    low = first_logprob(gemma, image_part(base64.b64encode(large), detail="low"))
    assert first_logprob(gemma, image_part(base64.b64encode(small.getvalue()))) == low.expected


def test_an_mp3_labelled_wav_and_an_image_together_with_tools(gemma):
    file = io.BytesIO()
    soundfile.write(file, np.sin(np.arange(16_000) / 9) / 2, 16_000, format="MP3")
    audio = {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}
    parts = [
        {"type": "input_audio", "input_audio": audio},
        image_part(base64.b64encode(picture(9))),
    ]
    gemma.say(gemma_call(), gemma_call())
    both, one = (gemma.chat([user(content)], tools=TOOLS) for content in (parts, parts[1:]))
    assert both.choices[0].finish_reason == "tool_calls"
    assert both.usage.prompt_tokens - one.usage.prompt_tokens >= 25  # a second of sound


@pytest.mark.parametrize("stream", [False, True])
def test_an_image_that_breaks_while_decoding_is_a_400(gemma, stream):
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].*cannot decode"):
        gemma.chat([user([image_part(base64.b64encode(picture(50)[:200]))])], stream=stream)
