"""Traces of real models, their replay, and the map of model paths."""

import json
import os
import shutil
import subprocess
import sys
from ctypes import byref, c_uint, create_string_buffer
from pathlib import Path

import pytest

from ailia_py import AiliaLLM, AiliaLLMError
from ailia_py.compat import capi
from ailia_py.compat.scripting.harness import MODEL_MAP, SCRIPT, TRACE
from ailia_py.compat.status import Status
from support import pictures
from support.c_client import ASK_TIME, HELLO, TOOLS, Client, media
from support.scripts import said, user
from support.talker import talker


@pytest.fixture
def trace(tmp_path, variables):
    """The trace in force; `replay()` makes it the script."""

    class Trace:
        path = tmp_path / "new folder" / "trace.jsonl"

        def lines(self):
            return [json.loads(line) for line in self.path.read_bytes().splitlines()]

        def replay(self):
            variables.delenv(TRACE)
            variables.setenv(SCRIPT, str(self.path))

    variables.setenv(TRACE, str(Trace.path))
    return Trace()


def seen_by_an_app(model, projector, picture):
    """All that an app can read in text, picture and tool turns, and when the context fills."""
    llm, seen = Client(capi), []

    def turn(status, most=2000):
        seen.append((status, llm.GetErrorDetail()))
        for _ in range(most):
            seen.append((status := llm.Generate(byref(done := c_uint())), llm.GetErrorDetail()))
            if status or done:
                break
            seen.append(llm.text("GetDeltaText"))
        for getter in "GetPromptTokenCount", "GetGeneratedTokenCount", "GetResponseJsonSize":
            seen.append((getattr(llm, getter)(byref(count := c_uint())), count.value))
        seen.append(llm.status("GetResponseJsonSize") or llm.text("GetResponseJson"))

    seen += [llm.open(model.with_name("absent.gguf")), llm.GetErrorDetail(), llm.open(model, 0)]
    seen += [llm.number("GetContextSize"), llm.number("GetTokenCount", "数えて".encode())]
    llm.ok(llm.open(model, 2048))
    turn(llm.prompt())
    turn(llm.prompt_media("<__media__>?", media(path=picture)))
    llm.ok(llm.open_projector(projector))
    turn(llm.prompt_media("<__media__>?", media(path=picture)))
    llm.ok(llm.tools(TOOLS)).ok(llm.SetThinking(1))
    turn(llm.prompt_json(ASK_TIME), most=2)
    turn(llm.prompt_json(ASK_TIME))
    reply = llm.response()
    result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "12:00"}
    turn(llm.prompt_json([*ASK_TIME, reply, result]))
    llm.ok(llm.tools([])).ok(llm.SetThinking(0)).ok(llm.prompt())
    llm.ok(llm.open(model, llm.number("GetPromptTokenCount") + 2))
    turn(llm.prompt())
    turn(llm.prompt(HELLO * 3))
    llm.Destroy()
    return seen


def test_a_replay_shows_an_app_all_that_the_model_did(trace, tmp_path):
    model = Path(shutil.copy(talker().model, tmp_path))
    pictures.noise(8, 8).save(picture := tmp_path / "a.png")
    recorded = seen_by_an_app(model, talker().projector, picture)
    statuses = {line.get("status") for line in trace.lines()[1:]}
    assert statuses == {"SUCCESS", "ERROR_FILE_API", "INVALID_STATE", "CONTEXT_FULL", "PARSE_ERROR"}
    prompts = [line.get("result", {}).get("prompt", "") for line in trace.lines()]
    assert any(" embeddings]" in text and "<|turn>user\n" in text for text in prompts)
    model.unlink()
    trace.replay()
    moved = picture.rename(tmp_path / "b.png")
    assert seen_by_an_app(model, "absent.gguf", moved) == recorded


def test_a_trace_holds_each_call_once_with_its_arguments(trace, script_file, tmp_path):
    script_file({"reply": "é", "split": "bytes"})
    pictures.noise(8, 4).save(picture := tmp_path / "a.png")
    llm = Client(capi)
    llm.ok(llm.open("m.gguf")).ok(llm.open_projector("p.gguf")).ok(llm.sampling(1, 0.5, 0, 7))
    llm.SetPromptJson(b"[{"), llm.SetPromptJson(None)
    llm.ok(llm.prompt_media("<__media__>What?", media(path=picture))).number("Generate")
    llm.GetDeltaText(create_string_buffer(1), 1), llm.Destroy(), llm.SetThinking(1)
    header, *lines = trace.lines()
    assert header["version"] == 1
    assert [(line["call"], line["status"]) for line in lines] == [
        *((name, "SUCCESS") for name in ("Create", "OpenModelFile", "OpenMultimodalProjectorFile")),
        ("SetSamplingParams", "SUCCESS"),
        *[("SetPromptJson", "INVALID_ARGUMENT")] * 2,
        *(("SetMultimodalPrompt", "SUCCESS"), ("Generate", "SUCCESS")),
        ("GetDeltaText", "INVALID_ARGUMENT"),
        *(("Destroy", "SUCCESS"), ("SetThinking", "INVALID_ARGUMENT")),
    ]
    assert len({line["handle"] for line in lines[:-1]}) == 1
    assert lines[3]["arguments"] == {"top_k": 1, "top_p": 0.5, "temp": 0, "seed": 7}
    assert (lines[4]["arguments"], lines[5]["detail"]) == ({"given": "[{"}, "messages_json is NULL")
    image, question = lines[6]["arguments"]["messages"][0]["content"]
    assert (image["file_path"], image["width"], question["text"]) == (str(picture), 8, "What?")
    assert lines[7]["result"] == {"done": False, "delta": {"hex": "c3"}}


def ask(*questions):
    with AiliaLLM() as llm:
        llm.open("m.gguf")
        return [said(llm, question) for question in questions]


def test_a_replay_goes_by_the_prompt_and_names_what_changed(trace, script_file):
    script_file({"reply": "1"}, {"reply": "2"}, {"reply": "3"})
    ask("a", "b", "a")
    trace.replay()
    assert ask("b", "a") == ["2", "1"]
    with pytest.raises(AiliaLLMError, match=r"has 'a' at messages\[0\].content, .* has 'c'"):
        ask("c")
    trace.path.write_bytes(trace.path.read_bytes() + b'{"match": "order"}')
    assert ask("x", "y", "z") == ["1", "2", "3"]


def test_recording_again_keeps_the_file_and_replaces_its_replies(trace, script_file):
    script_file({"reply": "old"}, {"reply": "kept"})
    ask("a", "b")
    before = trace.path.read_bytes()
    script_file({"reply": "new"})
    ask("a")
    assert trace.path.read_bytes().startswith(before)
    trace.replay()
    assert ask("a", "b") == ["new", "kept"]


def test_a_replay_does_not_invent_the_rest_of_a_reply(trace, script_file):
    script_file({"reply": "One two"})
    with AiliaLLM() as llm:
        llm.open("m.gguf")
        next(llm.generate(user("a")))
    trace.replay()
    with pytest.raises(AiliaLLMError, match="stopped reading this reply after 1 tokens"):
        ask("a")


def test_a_trace_that_is_removed_begins_again(trace):
    AiliaLLM().close()
    shutil.rmtree(trace.path.parent)
    AiliaLLM().close()
    assert [line.get("call", "header") for line in trace.lines()] == ["header", "Create", "Destroy"]


def test_a_trace_is_written_over_nothing(trace, script_file, variables, tmp_path):
    script = script_file({"reply": "Mine"})
    (notes := tmp_path / "notes.txt").write_text("Mine")
    for path, cause in (
        (notes, "does not begin as"),
        (script, "same file"),
        (tmp_path, "cannot write"),
    ):
        variables.setenv(TRACE, str(path))
        with pytest.raises(AiliaLLMError, match=cause):
            AiliaLLM()
    assert (notes.read_text(), script.read_text()) == ("Mine", '{"reply": "Mine"}\n')


def test_the_map_opens_small_models_for_an_apps_paths(trace, variables, tmp_path):
    shutil.copy(talker().model, tmp_path / "small model.gguf")
    sources = {"mmproj*": str(talker().projector), "*-mtp.gguf": None, "gone.gguf": "absent.gguf"}
    sources["models/*.gguf"] = "small model.gguf"
    (path := tmp_path / "map.json").write_text(json.dumps(sources, indent=2), "utf-8-sig")
    variables.setenv(MODEL_MAP, str(path))
    llm = Client(capi)
    assert llm.open("other/gemma.gguf") == llm.open("gone.gguf") == Status.ERROR_FILE_API
    assert b"maps gone.gguf to absent.gguf" in llm.GetErrorDetail()
    llm.ok(llm.open("C:\\app\\models\\gemma.gguf")).ok(llm.open_assistant("/models/gemma-mtp.gguf"))
    llm.ok(llm.open_projector("/sdcard/models/mmproj-F16.gguf"))
    assert llm.ok(llm.prompt()).deltas(1) == [b"H"]
    assert trace.lines()[4]["result"]["mapped_to"] == str(tmp_path / "small model.gguf")
    variables.setenv(MODEL_MAP, json.dumps({"*": str(talker().model)}))
    llm.ok(llm.open("any.qnn")).Destroy()
    variables.setenv(MODEL_MAP, "small.gguf")
    with pytest.raises(AiliaLLMError, match="is a map, such as"):
        AiliaLLM()


APP = """
import json, sys
from ailia_py.compat import capi
from support.c_client import Client
llm = Client(capi)
schema = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
tool = {"name": "lookup_stock", "description": "How many items are in stock.", "parameters": schema}
llm.ok(llm.open(sys.argv[1])).ok(llm.sampling(temp=0))
llm.ok(llm.tools([{"type": "function", "function": tool}]))
history = [{"role": "user", "content": "How many DEMO-1 items are in stock?"}]
for _ in range(2):
    print(llm.ok(llm.prompt_json(history)).deltas(), llm.text("GetResponseJson"))
    print(llm.number("GetPromptTokenCount"), llm.number("GetGeneratedTokenCount"))
    history.append(reply := llm.response())
    for call in reply.get("tool_calls", ()):
        history.append({"role": "tool", "tool_call_id": call["id"], "content": "12"})
print("torch" in sys.modules, file=sys.stderr)
"""


@pytest.mark.slow
def test_a_tool_round_of_smollm2_replays_byte_for_byte_without_the_model(smollm_large, tmp_path):
    def run(variable):
        env = os.environ | {variable: str(tmp_path / "round.jsonl")}
        command, tests = [sys.executable, "-c", APP, model], Path(__file__).parents[1]
        return subprocess.run(command, env=env, cwd=tests, capture_output=True, check=True)

    (model := tmp_path / "model.gguf").symlink_to(smollm_large)
    recorded = run(TRACE)
    model.unlink()
    replayed = run(SCRIPT)
    assert b'"name": "lookup_stock"' in recorded.stdout and b"12" in recorded.stdout
    assert (replayed.stdout, replayed.stderr) == (recorded.stdout, b"False\n")
