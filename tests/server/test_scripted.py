"""`serve --script`: each protocol, through its real request reader and writer."""

import io
import json
import re
import subprocess
import threading
import wave

import openai
import psutil
import pytest
import requests

from ailia_py import AiliaLLM
from ailia_py.cli import execute
from ailia_py.compat.scripting.harness import Harness, using
from ailia_py.compat.scripting.trace import TraceFile
from ailia_py.server.scripted import ScriptedService
from ailia_py.server.web import Server, listen
from support.c_client import ASK_TIME, TOOLS
from support.serving import HELLO, Site, program, wait_until
from support.talker import talker

CALL = {"thought": "Ask.", "tool_calls": [{"name": "get_time", "arguments": {"city": "東京"}}]}
ANSWER = {"when": {"role": "tool", "contains": "12:00"}, "reply": "正午です", "split": "bytes"}
FUNCTION = TOOLS[0]["function"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    (path := tmp_path_factory.mktemp("script") / "replies.jsonl").touch()
    with listen("127.0.0.1", 0) as listener:
        server = Server(ScriptedService(path, "scripted"), listener)
        (thread := threading.Thread(target=server.run, daemon=True)).start()
        site = Site(server.url)
        site.path = path
        site.say = lambda *lines: path.write_text("\n".join(map(json.dumps, lines)))
        yield site
        server.stop()
        thread.join()


def test_a_tool_round_in_chat(site):
    site.say(CALL, ANSWER)
    choice = site.chat(tools=TOOLS).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Ask.")
    assert json.loads(call.function.arguments) == {"city": "東京"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "12:00"}
    chunks = site.chat([*HELLO, choice.message, result], tools=TOOLS, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "正午です"


def test_a_tool_round_in_responses(site):
    site.say(CALL, ANSWER)
    options = {"model": "any", "tools": [{"type": "function", **FUNCTION}]}
    first = site.client.responses.create(input="Time?", **options)
    assert [item.type for item in first.output] == ["reasoning", "function_call"]
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "12:00"}
    last = site.client.responses.create(input=[result], previous_response_id=first.id, **options)
    assert last.output_text == "正午です"


def test_a_tool_round_in_messages(site):
    site.say(CALL, ANSWER)
    tools = [{"name": "get_time", "input_schema": FUNCTION["parameters"]}]
    body = {"model": "any", "max_tokens": 99, "tools": tools, "messages": HELLO}
    assert site.post(body, "/v1/messages/count_tokens").json()["input_tokens"] > 9  # takes no line
    blocks = site.post(body, "/v1/messages").json()["content"]
    assert blocks[-1]["input"] == {"city": "東京"}
    result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": "12:00"}
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    last = site.post(body | {"messages": HELLO + turns}, "/v1/messages").json()
    assert (last["content"][0]["text"], last["stop_reason"]) == ("正午です", "end_turn")


@pytest.mark.parametrize("text", ['{"city": ', '{"a": 1,}', "{'a': '東'}", " oops", "[1]", ""])
def test_malformed_arguments_reach_openais_clients_as_written(site, text):
    calls = [*CALL["tool_calls"], {"name": "get_time", "arguments": text}]
    site.say({"tool_calls": calls, "times": 4}, ANSWER)
    written = ['{"city":"東京"}', text]
    choice = site.chat(tools=TOOLS).choices[0]
    assert [call.function.arguments for call in choice.message.tool_calls] == written
    assert choice.finish_reason == "tool_calls"
    deltas = (chunk.choices[0].delta for chunk in site.chat(tools=TOOLS, stream=True))
    parts = (call for delta in deltas for call in delta.tool_calls or () if call.index == 1)
    assert "".join(call.function.arguments for call in parts) == text
    output = site.client.responses.create(model="any", input="Time?").output
    assert [item.arguments for item in output] == written
    message = site.post({"model": "any", "max_tokens": 99, "messages": HELLO}, "/v1/messages")
    assert [block["input"] for block in message.json()["content"]] == [{"city": "東京"}, {}]
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[1].id, "content": "12:00"}
    last = site.chat([*HELLO, choice.message, result], tools=TOOLS)
    assert last.choices[0].message.content == "正午です"


def test_completions_and_transcripts(site):
    site.say({"when": {"media": "audio"}, "reply": "Heard."}, {"when": "upon", "reply": " a time"})
    completion = site.post({"prompt": "Once upon"}, "/v1/completions").json()
    assert completion["choices"][0]["text"] == " a time"
    with wave.open(file := io.BytesIO(), "wb") as recording:
        recording.setparams((1, 2, 16_000, 0, "NONE", ""))
        recording.writeframes(bytes(3200))
    heard = site.client.audio.transcriptions.create(model="any", file=("a.wav", file.getvalue()))
    assert heard.text == "Heard."


def test_limits_stops_choices_and_usage_apply_to_a_script(site):
    endless = {"reply": " on", "endless": True, "times": 2}
    counted = {"when": {"model": "gpt-*"}, "reply": "One. Two.", "prompt_tokens": 21}
    site.say({"context_size": 30}, counted, endless, {"reply": "A"}, {"reply": "B"})
    choice = site.chat(max_tokens=2, logprobs=True).choices[0]
    assert (choice.message.content, choice.finish_reason) == (" on on", "length")
    assert [entry.logprob for entry in choice.logprobs.content] == [0, 0]
    assert site.chat().usage.total_tokens == 30
    assert [choice.message.content for choice in site.chat(n=2).choices] == ["A", "B"]
    assert "prompt is too long" in site.post({"messages": HELLO * 9}).text
    reply = site.post({"model": "gpt-5", "messages": HELLO, "stop": "."}).json()
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]) == (
        "One",
        21,
    )


@pytest.mark.parametrize(
    ("status", "http", "code"),
    [(429, 429, None), ("CONTEXT_FULL", 400, "context_length_exceeded"), ("BROKEN", 500, None)],
)
def test_a_failure_is_the_status_even_of_a_stream(site, status, http, code):
    site.say({"status": status, "detail": "so", "times": 2})
    with pytest.raises(openai.APIStatusError) as caught:
        site.chat(stream=True)
    assert (caught.value.status_code, caught.value.code) == (http, code)
    response = site.post({"model": "any", "max_tokens": 9, "messages": HELLO}, "/v1/messages")
    assert (response.status_code, response.json()["error"]["message"]) == (http, "so")


def test_a_failure_in_mid_stream_and_a_delay_that_holds_up_no_other(site):
    slow, failing = {"reply": "Late", "delay": 3600}, {"reply": "Half", "status": 503}
    site.say(slow, failing | {"token_delay": 0.1, "detail": "gone"})
    with site.chat(stream=True) as waiting:
        next(waiting)
        with pytest.raises(openai.APIError, match="gone"):
            list(site.chat(stream=True))
        assert site.metric("ailia_slots_busy") == 1
    wait_until(lambda: site.metric("ailia_slots_busy") == 0)


def test_a_stream_delivers_all_that_came_before_its_failure(site):
    site.say({"reply": "One two three", "status": 503, "detail": "gone"})
    texts = []
    with pytest.raises(openai.APIError, match="gone") as caught:
        texts.extend(chunk.choices[0].delta.content for chunk in site.chat(stream=True))
    assert (texts, caught.value.type) == (["", "One", " two", " three"], "server_error")


@pytest.mark.parametrize(("status", "kind"), [(503, "api_error"), (529, "overloaded_error")])
def test_the_servers_own_failure_does_not_blame_the_request(site, status, kind):
    site.say({"status": status})
    response = site.post({"model": "any", "max_tokens": 9, "messages": HELLO}, "/v1/messages")
    assert (response.status_code, response.json()["error"]["type"]) == (status, kind)


def test_a_prompt_without_a_line_and_a_faulty_script_say_so(site):
    for line, cause in ({"when": "Bye", "reply": "x"}, "wants contains"), ({"repl": 1}, "'reply'"):
        site.say(line)
        with pytest.raises(openai.BadRequestError, match=f"line 1.*{cause}"):
            site.chat()


def test_an_apps_trace_answers_http_clients(site):
    site.path.unlink()
    with using(Harness(listener=TraceFile(site.path).write)), AiliaLLM() as llm:
        llm.open(talker().model)
        llm.set_tools(TOOLS)
        list(llm.generate_json(ASK_TIME, temp=0))
        reply = llm.get_response_json()
        result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "12:00"}
        list(llm.generate_json([*ASK_TIME, reply, result], temp=0))
        answer = llm.get_response_json()
    message = site.chat(ASK_TIME, tools=TOOLS).choices[0].message
    assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Tokyo"}
    result["tool_call_id"] = message.tool_calls[0].id
    message = site.chat([*ASK_TIME, message, result], tools=TOOLS).choices[0].message
    assert (message.content or "") == answer["content"]
    assert len(message.tool_calls or ()) == len(answer.get("tool_calls", ()))


def test_the_command_needs_neither_a_model_nor_pytorch(tmp_path, capsys):
    assert execute(["serve"]) == 2 and "--script" in capsys.readouterr().err
    (path := tmp_path / "demo.jsonl").write_text('{"reply": "Hi"}')
    with program("serve", "--script", path, "--port", 0, stderr=subprocess.PIPE) as process:
        url = re.search(r"Serving demo at (\S+/v1)", process.stderr.readline())[1]
        reply = requests.post(f"{url}/chat/completions", json={"messages": HELLO}).json()
        assert reply["choices"][0]["message"]["content"] == "Hi"
        if hasattr(process := psutil.Process(process.pid), "memory_maps"):
            assert not any("libtorch" in each.path for each in process.memory_maps())
