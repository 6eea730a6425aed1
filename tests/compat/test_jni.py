"""The JNI entry points, called by programs/Probe.java under the JVM's own checks."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ailia_py.compat.capi import library
from ailia_py.compat.capi.jni import JNI_PREFIX
from support.c_client import built_library
from support.programs import EXAMPLES, java, tool

TEXT = "日本語 𠮷 😀👨\u200d👩\u200d👧 é"
SCRIPT = [
    {"backends": ["CPU", {"name": "Vulkan", "device": TEXT}], "qnn_model": "sm1", "audio": False},
    {"when": "struct", "reply": TEXT, "split": "bytes"},
    {"when": "json", "reply": TEXT, "split": "bytes"},
    {"when": "fail", "status": "BROKEN", "detail": TEXT},
    {"when": {"media": "image"}, "reply": "seen"},
    {"when": "turn 2000", "reply": "read"},
]


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    """What the program printed, by name, and the calls that reached the library."""
    folder, command = tmp_path_factory.mktemp("jni"), java()
    (folder / "script").write_text("\n".join(map(json.dumps, SCRIPT)))
    shutil.copy(EXAMPLES / "shapes.png", folder / "図😀.png")
    options = ["-Xcheck:jni", f"-Djava.library.path={built_library().parent}"]
    command = [*command, *options, "Probe", EXAMPLES / "shapes.png"]
    variables = {"AILIA_PY_SCRIPT": "script", "AILIA_PY_TRACE": "trace"}
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True)
    output = result.stdout.decode()
    assert (result.returncode, result.stderr) == (0, b"") and "warning" not in output.lower()
    calls = [json.loads(line) for line in (folder / "trace").read_text("utf-8").splitlines()[1:]]
    return dict(line.split(": ", 1) for line in output.splitlines()), calls


def arguments(calls, name):
    return [call.get("arguments", {}) for call in calls if call["call"] == name]


def test_exactly_the_29_that_java_declares_are_exported_and_probed():
    tool("javac")
    listing = subprocess.check_output([tool("nm"), "-D", built_library()], text=True)
    source = (EXAMPLES / "java/axip/ailia_llm/AiliaLLM.java").read_text("utf-8")
    declared = re.findall(r"native \w+ (\w+)", source)
    assert len(declared) == 29
    assert sorted(re.findall(rf"{JNI_PREFIX}(\w+)", listing)) == sorted(declared)
    program = (Path(__file__).with_name("programs") / "Probe.java").read_text("utf-8")
    assert [name for name in declared if f"{name}(" not in program] == []


def test_without_a_jdk_the_library_still_builds(tmp_path, monkeypatch):
    tool("cc")
    monkeypatch.setattr(library, "jni_include", lambda: None)
    content = library.build_library(tmp_path)[0].read_bytes()
    assert b"ailiaLLMGenerate" in content and JNI_PREFIX.encode() not in content


def test_japanese_and_emoji_reach_the_library(probe):
    _, calls = probe
    assert arguments(calls, "OpenModelFile")[0]["path"] == f"{TEXT}.gguf"
    assert arguments(calls, "SetPrompt")[0]["messages"][0]["content"] == f"struct {TEXT}"
    assert arguments(calls, "GetTokenCount") == [{"text": TEXT}]
    [asked] = [each for each in arguments(calls, "SetPromptJson") if "messages" in each]
    assert asked["messages"][0]["content"] == f"json {TEXT}"
    assert asked["tools"][0]["function"]["description"] == TEXT


def test_japanese_and_emoji_reach_java(probe):
    shown, _ = probe
    assert shown["backends"] == f"[0, 0, 0, 0, [2], [Vulkan], [{TEXT}], [sm1]]"
    assert shown["struct"] == f"[0, {TEXT}]"
    assert shown["json"] == f"[0, 0, {TEXT}, 0]"
    assert shown["response"] == f'[0, {{"role": "assistant", "content": "{TEXT}"}}, 0]'
    assert shown["failure"] == f"[-4, {TEXT}]"


def test_numbers_cross_both_ways(probe):
    shown, calls = probe
    assert (shown["options"], shown["open"]) == ("[0, 0, 0, 0, 0]", "[0, 0, 0]")
    assert (shown["capabilities"], shown["context"]) == ("[0, [1], [0]]", "[0, [100000]]")
    assert shown["counts"] == "[0, 0, true, true]"
    assert list(arguments(calls, "SetSamplingParams")[0].values()) == [7, 0.5, 0.25, 2**32 - 2]


def test_media_and_a_long_history(probe):
    shown, calls = probe
    assert (shown["media"], shown["long"]) == ("[0, seen]", "[0, read]")
    parts = arguments(calls, "SetMultimodalPrompt")[0]["messages"][1]["content"][:4]
    assert len({part["digest"] for part in parts[:3]}) == 1
    assert (parts[3]["width"], parts[3]["height"]) == (4, 2)


def test_bad_arguments_give_a_status_and_no_exception(probe):
    shown, _ = probe
    assert shown["short"] == "[-1, -1, [7]]"
    assert shown["misuse"] == str([-1] * 12)
    assert shown["destroyed"] == "[-1, false]"
