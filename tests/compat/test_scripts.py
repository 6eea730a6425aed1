"""Scripted replies, as an app meets them through the C functions and the Python class."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import time
from ctypes import byref, c_char_p, c_uint, c_void_p

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ailia_py import AiliaLLM, AiliaLLMError
from ailia_py.compat import capi
from ailia_py.compat.scripting.calls import CALLS
from ailia_py.compat.scripting.harness import SCRIPT
from ailia_py.compat.scripting.script import Script
from ailia_py.compat.status import Status
from ailia_py.errors import ScriptError
from support import pictures
from support.c_client import ASK_TIME, HELLO, TOOLS, Client, built_library, media
from support.scripts import said, user
from support.talker import talker
from support.threads import together

TOKYO = {"name": "get_time", "arguments": {"city": "Tokyo"}}


@pytest.fixture
def scripted(script_file):
    """Puts the lines in force, and returns a handle with an absent file open."""
    clients = []

    def open_handle(*lines, n_ctx=0):
        script_file(*lines)
        clients.append(llm := Client(capi))
        return llm.ok(llm.open("/absent/gemma.gguf", n_ctx))

    yield open_handle
    for llm in clients:
        llm.Destroy()


def text(llm, question="Hi"):
    return b"".join(llm.ok(llm.prompt(user(question))).deltas()).decode()


def test_replies_come_in_order_and_then_the_script_says_that_it_has_none(scripted, caplog):
    llm = scripted({"reply": "Hello there."}, {"reply": ""})
    assert llm.ok(llm.prompt()).deltas() == [b"Hello", b" there", b"."]
    assert (llm.text("GetDeltaText"), llm.number("GetGeneratedTokenCount")) == (b"", 3)
    assert llm.response() == {"role": "assistant", "content": "Hello there."}
    assert text(llm) == ""
    assert llm.prompt(user("And now?")) == Status.OTHER_ERROR
    for message in llm.GetErrorDetail().decode(), caplog.text:
        assert "user message 'And now?'. Its replies are used up" in message


def test_the_real_checks_come_first_and_use_no_line(scripted, tmp_path):
    llm = scripted({"reply": "Kept"})
    pictures.noise(64, 64).save(picture := tmp_path / "a.png")
    (cut := tmp_path / "cut.png").write_bytes(picture.read_bytes()[:200])
    assert llm.status("Generate") == llm.SetBackend(0) == Status.INVALID_STATE
    assert llm.SetPromptJson(b"[{") == llm.SetTools(b"[1]") == Status.INVALID_ARGUMENT
    orphan = {"role": "tool", "tool_call_id": "x", "content": "1"}
    assert llm.prompt_json([*HELLO, orphan]) == Status.INVALID_ARGUMENT
    assert llm.prompt_media("<__media__>", media(path=picture)) == Status.INVALID_STATE
    llm.ok(llm.open_projector("absent.gguf"))
    for path in tmp_path / "absent.png", cut:
        assert llm.prompt_media("<__media__>", media(path=path)) == Status.ERROR_FILE_API
    assert llm.prompt_media("<__media__>", media(data=b"no picture")) == Status.ERROR_BUFFER_API
    assert llm.ok(llm.tools(TOOLS)).prompt() == Status.INVALID_STATE
    llm.ok(llm.tools([])).ok(llm.prompt_media("<__media__>", media(path=picture)))
    assert llm.number("GetPromptTokenCount") > 256
    assert b"".join(llm.deltas()) == b"Kept"


def test_a_real_model_never_answers_in_a_scripts_place(script_file, variables):
    variables.delenv(SCRIPT)
    with AiliaLLM() as real:
        real.open(talker().model)
        variables.setenv(SCRIPT, str(script_file({"reply": "Scripted"})))
        AiliaLLM().close()  # which reads the variable
        with pytest.raises(AiliaLLMError, match=r"real model before .*my script\.jsonl"):
            list(real.generate(HELLO))
        variables.delenv(SCRIPT)
        assert next(real.generate(HELLO))


def test_a_thought_and_a_tool_round(scripted):
    llm = scripted({"thought": "Ask.", "tool_calls": [TOKYO]}, {"reply": "Noon."})
    llm.ok(llm.tools(TOOLS)).ok(llm.SetThinking(1)).ok(llm.prompt_json(ASK_TIME))
    first = llm.deltas(2)
    assert llm.status("GetResponseJsonSize") == Status.PARSE_ERROR
    assert b"".join(first + llm.deltas()) == (
        b"<|channel>thought\nAsk.<channel|>"
        b'<|tool_call>call:get_time{city:<|"|>Tokyo<|"|>}<tool_call|>'
    )
    reply = llm.response()
    (call,) = reply["tool_calls"]
    assert (reply["reasoning_content"], call["function"]["name"]) == ("Ask.", "get_time")
    result = {"role": "tool", "tool_call_id": call["id"], "content": "12:00"}
    assert llm.ok(llm.prompt_json([*ASK_TIME, reply, result])).deltas() == [b"Noon", b"."]


def test_unknown_and_malformed_calls(scripted):
    broken = {"name": "get_time", "arguments": '{"city": '}
    llm = scripted({"tool_calls": [{"name": "launch"}]}, {"tool_calls": [broken]})
    llm.ok(llm.tools(TOOLS)).ok(llm.prompt_json()).deltas()
    assert llm.response()["tool_calls"][0]["function"] == {"name": "launch", "arguments": "{}"}
    llm.ok(llm.prompt_json()).deltas()
    assert llm.status("GetResponseJsonSize") == Status.PARSE_ERROR


TEXTS = st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=8) | st.sampled_from(
    ["<|tool_call>", '<|"|>', "<channel|>", "<turn|>", '"}', "\\"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)


@given(TEXTS, st.dictionaries(TEXTS, VALUES, max_size=3), st.sampled_from(["words", "bytes"]))
def test_any_text_and_arguments_reach_the_app_as_written(scripted, reply, arguments, split):
    call = {"name": "f", "arguments": arguments}
    llm = scripted({"reply": reply, "split": split}, {"tool_calls": [call], "split": split})
    assert text(llm) == llm.response()["content"] == reply
    text(llm)
    assert json.loads(llm.response()["tool_calls"][0]["function"]["arguments"]) == arguments


def test_deltas_can_split_a_character(scripted):
    llm = scripted(
        {"reply": "東", "split": "bytes"}, {"deltas": ["a", {"hex": "e6"}, {"hex": "9db1"}]}
    )
    assert llm.ok(llm.prompt()).deltas() == [b"\xe6", b"\x9d", b"\xb1"]
    assert llm.ok(llm.prompt()).deltas() == [b"a", b"\xe6", b"\x9d\xb1"]
    assert llm.response()["content"] == "a東"


@pytest.mark.parametrize(
    ("met", "unmet"),
    [
        ("weather", "Weather"),
        ({"matches": "^The .*\\?$"}, {"matches": "^weather"}),
        ({"role": "user"}, {"role": "tool"}),
        ({"media": "image"}, {"media": "audio"}),
        ({"system": "brief"}, {"system": "weather"}),
        ({"history": "brief"}, {"history": "long"}),
        ({"tool": "get_time"}, {"tool": "get"}),
        ({"thinking": False}, {"thinking": True}),
        ({"model": "gem*.gguf"}, {"model": "other/gemma.gguf"}),
        ({"role": "user", "contains": "The"}, {"role": "user", "contains": "brief"}),
    ],
)
def test_conditions(scripted, tmp_path, met, unmet):
    llm = scripted({"when": unmet, "reply": "No"}, {"when": met, "reply": "Yes"})
    pictures.noise(8, 8).save(path := tmp_path / "a.png")
    parts = [{"type": "text", "text": "The weather?"}, {"type": "image", "file_path": str(path)}]
    history = [{"role": "system", "content": "Be brief."}, *user(parts)]
    llm.ok(llm.open_projector("p.gguf")).ok(llm.tools(TOOLS))
    assert llm.ok(llm.prompt_json(history)).deltas() == [b"Yes"]
    assert llm.prompt_json(history) == Status.OTHER_ERROR
    assert b"line 1) wants " in llm.GetErrorDetail()


def test_times_and_threads_share_one_script(scripted):
    scripted({"reply": "a", "times": 5}, {"reply": "b", "times": "always"})

    def ask(_):
        with AiliaLLM() as llm:
            llm.open("m.gguf")
            return "".join(said(llm) for _ in range(4))

    assert sorted("".join(together(3, ask))) == list("a" * 5 + "b" * 7)


def test_delays(scripted, monkeypatch):
    monkeypatch.setattr(time, "sleep", (slept := []).append)
    llm = scripted(
        {"on": "OpenModelFile", "delay": 9}, {"reply": "a b", "delay": 2, "token_delay": 1}
    )
    assert (text(llm), slept) == ("a b", [9, 3, 1, 1])


def test_an_endless_reply_fills_the_context(scripted):
    llm = scripted({"reply": " on", "endless": True}, {"reply": "Unused"}, n_ctx=40)
    room = 40 - llm.ok(llm.prompt(user("Go"))).number("GetPromptTokenCount")
    assert llm.deltas(room) == [b" on"] * room
    assert llm.status("Generate") == llm.status("Generate") == Status.CONTEXT_FULL
    assert llm.response()["content"] == " on" * room
    assert llm.prompt(user("word " * 40)) == llm.status("Generate") == Status.CONTEXT_FULL
    assert text(llm) == "Unused"


@pytest.mark.parametrize("status", list(Status)[1:])
def test_every_status_at_the_setter_and_in_mid_reply(scripted, status):
    llm = scripted(
        {"status": status.name, "detail": "so"}, {"reply": "Half", "status": int(status)}
    )
    assert (llm.prompt(), llm.GetErrorDetail()) == (status, b"so")
    after = status if status == Status.CONTEXT_FULL else Status.INVALID_STATE
    assert llm.status("Generate") == after
    assert llm.ok(llm.prompt()).deltas(1) == [b"Half"]
    assert (llm.status("Generate"), llm.status("Generate")) == (status, after)


def whole_app():
    """Makes each of `CALLS` in a valid order, and yields its name with a way to make it."""
    name, number, handle = byref(c_char_p()), byref(c_uint()), c_void_p()
    yield "GetBackendCount", lambda: capi.ailiaLLMGetBackendCount(number)
    yield "GetBackendName", lambda: capi.ailiaLLMGetBackendName(name, 0)
    yield "GetBackendDeviceName", lambda: capi.ailiaLLMGetBackendDeviceName(name, 0)
    yield "GetQNNModelName", lambda: capi.ailiaLLMGetQNNModelName(name)
    yield "Create", lambda: capi.ailiaLLMCreate(byref(handle))
    capi.ailiaLLMDestroy(handle)
    llm = Client(capi)
    yield "SetBackend", lambda: llm.SetBackend(0)
    yield "SetNumThreads", lambda: llm.SetNumThreads(0)
    yield "SetQNNGraphSwitching", lambda: llm.SetQNNGraphSwitching(1)
    yield "OpenModelFile", lambda: llm.OpenModelFileW("m.qnn", 0)
    yield "OpenMtpModelFile", lambda: llm.open_assistant("a.gguf")
    yield "OpenMultimodalProjectorFile", lambda: llm.open_projector("p.gguf")
    yield "GetMultimodalCapabilities", lambda: llm.GetMultimodalCapabilities(number, number)
    yield "GetContextSize", lambda: llm.status("GetContextSize")
    yield "SetSamplingParams", llm.sampling
    yield "SetThinking", lambda: llm.SetThinking(0)
    yield "SetTools", lambda: llm.SetTools(None)
    yield "SetPrompt", llm.prompt
    yield "SetMultimodalPrompt", lambda: llm.prompt_media("Hi")
    yield "SetPromptJson", llm.prompt_json
    yield "Generate", lambda: llm.prompt() or llm.status("Generate")
    yield "GetDeltaText", lambda: llm.status("GetDeltaTextSize")
    yield "GetResponseJson", lambda: llm.status("GetResponseJsonSize")
    yield "GetTokenCount", lambda: llm.status("GetTokenCount", b"a")
    yield "GetPromptTokenCount", lambda: llm.status("GetPromptTokenCount")
    yield "GetGeneratedTokenCount", lambda: llm.status("GetGeneratedTokenCount")
    llm.Destroy()


def test_each_named_call_fails_once(script_file):
    failures = [{"on": name, "status": "THREAD_ERROR"} for name in CALLS]
    script_file({"qnn_model": "sm8650"}, *failures, {"reply": "Hi", "times": "always"})
    statuses = {name: (call(), call()) for name, call in whole_app()}
    assert statuses == dict.fromkeys(CALLS, (Status.THREAD_ERROR, 0))


def test_a_failure_waits_for_the_replies_above_it_and_for_its_path(scripted):
    llm = scripted(
        {"on": "ailiaLLMOpenModelFileA", "path": "big/*.gguf", "status": "BROKEN", "times": 2},
        {"reply": "One two three"},
        {"on": "Generate", "after": 1, "status": "AILIA_LLM_STATUS_CONTEXT_FULL"},
        {"reply": "Four five"},
    )
    assert [llm.open("C:\\big\\m.gguf") for _ in range(3)] == [Status.BROKEN, Status.BROKEN, 0]
    assert text(llm) == "One two three"
    assert llm.ok(llm.prompt()).deltas(1) == [b"Four"]
    assert llm.status("Generate") == llm.status("Generate") == Status.CONTEXT_FULL


def test_settings(scripted, tmp_path):
    backends = ["CPU", {"name": "Vulkan", "device": "Adreno"}]
    c = scripted({"backends": backends, "vision": False, "context_size": 99}, n_ctx=4096)
    assert c.number("GetContextSize") == 99
    with AiliaLLM() as llm:
        assert llm.get_backend_list()[1] == {
            "backend_name": "Vulkan",
            "device_name": "Adreno",
            "idx": 1,
        }
        llm.set_backend(1)
        with pytest.raises(AiliaLLMError, match="no backend 2"):
            llm.set_backend(2)
        with pytest.raises(AiliaLLMError, match="no QNN"):
            llm.open("m.qnn")
        llm.open("m.gguf")
        llm.open_multimodal_projector("p.gguf")
        assert llm.get_multimodal_capabilities() == {"vision": False, "audio": True}
    pictures.noise(8, 8).save(path := tmp_path / "a.png")
    c.ok(c.open_projector("p.gguf"))
    assert c.prompt_media("<__media__>", media(path=path)) == Status.INVALID_STATE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_as_editors_save_it(scripted, script_file, encoding):
    source = '\r\n# greetings\r\n{"reply": "やあ"}  \r\n\r\n{\r\n  "reply": "Bye"\r\n}'
    script_file().write_bytes(source.encode(encoding))
    llm = Client(capi)
    assert (text(llm.ok(llm.open("m.gguf"))), text(llm)) == ("やあ", "Bye")
    llm.Destroy()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"replay": "Hi"}', "did you mean 'reply'"),
        ("{'reply': 'Hi'}", "this is not JSON"),
        ('"Hi"', "expected an object"),
        ("{}", "needs a reply"),
        ('{"reply": 1}', "reply must be a string"),
        ('{"reply": "\\ud83d"}', "lone surrogate"),
        ('{"reply": "a", "reply": "b"}', "given twice"),
        ('{"reply": "a", "delay": -1}', "delay must be from 0"),
        ('{"reply": "a", "times": 0}', "times must be 1 or more"),
        ('{"reply": "a", "vision": false}', "a line of their own"),
        ('{"reply": "a", "when": {"matches": "("}}', "not a regular expression"),
        ('{"reply": "", "endless": true}', "some text to repeat"),
        ('{"status": "CONTEXTFULL"}', "did you mean 'CONTEXT_FULL'"),
        ('{"on": "Destroy", "status": -1}', "not a call that can fail"),
        ('{"call": "Create", "status": "BROKEN"}', "write 'on'"),
        ('{"version": 2}', "reads version 1"),
        ("[" * 100_000, "recursion"),
    ],
    ids=lambda text: text[:30],
)
def test_a_faulty_line_fails_create_with_its_place(script_file, caplog, line, cause):
    script_file().write_text('{"reply": "Fine"}\n\n' + line)
    with pytest.raises(AiliaLLMError, match=f"line 3: .*{cause}") as caught:
        AiliaLLM()
    assert caught.value.message in caplog.text


def test_a_c_program_can_ask_why_create_failed(script_file):
    script_file({"repl": "Hi"})
    handle = c_void_p()
    assert capi.ailiaLLMCreate(byref(handle)) == Status.OTHER_ERROR
    assert b"line 1: 'repl' is not a key" in capi.ailiaLLMGetErrorDetail(handle)
    script_file({"reply": "Hi"})
    assert capi.ailiaLLMCreate(byref(handle)) == Status.SUCCESS
    capi.ailiaLLMDestroy(handle)
    assert b"the handle is NULL" in capi.ailiaLLMGetErrorDetail(None)


KEYS = "reply thought tool_calls deltas split endless when status times on path backends call run"


@given(st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=3))
def test_any_line_is_taken_or_refused_with_its_place(line):
    try:
        Script("s").add(("here", line))
    except ScriptError as error:
        assert str(error).startswith("here: ")


def test_a_c_hosts_setenv_is_seen_and_so_is_a_saved_script(scripted, tmp_path):
    assert [text(scripted({"reply": word})) for word in "aab"] == list("aab")
    (other := tmp_path / "other.jsonl").write_text('{"reply": "c"}')
    ctypes.CDLL(None).setenv(b"AILIA_PY_SCRIPT", os.fsencode(other), 1)
    assert text(scripted()) == "c"


C_PROGRAM = r"""
#include <stdio.h>
#include "ailia_llm.h"

int main(void) {
    struct AILIALLM *llm;
    AILIALLMChatMessage message = {"user", "Hello"};
    unsigned int done = 0, backends;
    char delta[64];
    if (ailiaLLMGetBackendCount(&backends) || ailiaLLMCreate(&llm) || ailiaLLMSetBackend(llm, 0))
        return 1;
    if (ailiaLLMOpenModelFileA(llm, "absent.gguf", 0) || ailiaLLMSetPrompt(llm, &message, 1))
        return 2;
    while (!done) {
        if (ailiaLLMGenerate(llm, &done) || ailiaLLMGetDeltaText(llm, delta, sizeof delta))
            return 3;
        fputs(delta, stdout);
    }
    ailiaLLMDestroy(llm);
    fflush(stdout);
    FILE *maps = fopen("/proc/self/maps", "r"), *status = fopen("/proc/self/status", "r");
    for (int c; (c = fgetc(maps)) != EOF || (c = fgetc(status)) != EOF;) fputc(c, stderr);
    return 0;
}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_c_program_stays_small_and_never_loads_pytorch(script_file, tmp_path):
    library, program = built_library(), tmp_path / "app"
    (source := tmp_path / "app.c").write_text(C_PROGRAM)
    flags = [f"-I{library.parent}", library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run([shutil.which("cc"), source, *flags, "-o", program], check=True)
    script_file({"reply": "こんにちは 🌸"})
    ran = subprocess.run([program], capture_output=True, text=True, check=True)
    assert ran.stdout == "こんにちは 🌸"
    assert "libpython" in ran.stderr
    assert "libtorch" not in ran.stderr and "numpy" not in ran.stderr
    assert int(ran.stderr.partition("VmHWM:")[2].split()[0]) * 1024 < 80e6
