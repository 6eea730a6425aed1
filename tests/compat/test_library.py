"""The shared library in other programs, and what `capi` adds to the contract."""

import ctypes
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ailia_py
from ailia_py.cli import execute
from ailia_py.compat import capi
from ailia_py.compat.capi import embedding
from ailia_py.compat.capi.library import build_library
from ailia_py.engine import Engine
from support.c_client import (
    FUNCTIONS,
    MEMORY_INSUFFICIENT,
    OTHER_ERROR,
    Client,
    built_library,
    load_library,
)
from support.programs import EXAMPLES, compiled, output_of, tool
from support.talker import ANSWER, talker

# Four threads with small stacks race to start Python. One handle is left open at exit.
THREADS = r"""
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include "ailia_llm.h"

static void *chat(void *path) {
    struct AILIALLM *llm;
    AILIALLMChatMessage message = {"user", "Hello"};
    unsigned int done = 0;
    char reply[256];
    int status = ailiaLLMCreate(&llm);
    if (status) {
        printf("%d %s\n", status, ailiaLLMGetErrorDetail(NULL));
        return NULL;
    }
    status = ailiaLLMOpenModelFileA(llm, path, 0) || ailiaLLMSetPrompt(llm, &message, 1);
    while (!status && !done) status = ailiaLLMGenerate(llm, &done);
    puts(status || ailiaLLMGetResponseJson(llm, reply, 256) ? ailiaLLMGetErrorDetail(llm) : reply);
    return llm;
}

int main(int argc, char **argv) {
    pthread_t threads[4];
    pthread_attr_t small;
    void *llm;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 128 << 10);
    signal(SIGINT, SIG_DFL);
    for (int i = 0; i < 4; i++) pthread_create(&threads[i], &small, chat, argv[argc - 1]);
    for (int i = 0; i < 4; i++) {
        pthread_join(threads[i], &llm);
        if (i) ailiaLLMDestroy(llm);
    }
    return signal(SIGINT, SIG_DFL) != SIG_DFL || strcmp(setlocale(LC_CTYPE, NULL), "C");
}
"""


def threads_program(folder, library=None):
    (folder / "threads.c").write_text(THREADS)
    return compiled(folder / "threads.c", folder, library)


def test_exactly_the_32_functions_are_exported():
    listing = subprocess.check_output([tool("nm"), "-D", "--defined-only", built_library()])
    names = [name for name in listing.decode().split()[2::3] if not name.startswith("Java_")]
    assert sorted(names) == sorted(FUNCTIONS) == dir(capi)


def test_a_c_program_with_several_threads_and_handles(tmp_path):
    (path := tmp_path / "モデル 1.gguf").symlink_to(talker().model)
    replies = [
        json.loads(line) for line in output_of(*threads_program(tmp_path), path).splitlines()
    ]
    assert [reply["content"][:-1] for reply in replies] == [ANSWER] * 4


def test_a_start_that_fails_is_an_error_with_its_cause(tmp_path, monkeypatch):
    connect = embedding._CONNECT.template.replace("from ailia_py", "from uninstalled")
    monkeypatch.setattr(embedding._CONNECT, "template", connect)
    tool("cc")
    library, _ = build_library(tmp_path / "lib")
    lines = output_of(*threads_program(tmp_path, library)).splitlines()
    assert len(lines) == 4
    assert all(line.startswith("-128 ") and "'uninstalled'" in line for line in lines)


def test_the_command_says_when_there_is_no_compiler(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert execute(["build-c-library", str(tmp_path / "lib")]) == 1
    assert "no C compiler" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_a_failed_build_keeps_the_earlier_library(tmp_path, monkeypatch, capsys):
    tool("cc")
    assert execute(["build-c-library", str(tmp_path)]) == 0
    before = {path: path.read_bytes() for path in map(Path, capsys.readouterr().out.splitlines())}
    monkeypatch.setenv("CC", "cc --no-such-option")
    assert execute(["build-c-library", str(tmp_path)]) == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


PROGRAMS = [
    "csharp/Describe.cs",
    pytest.param("cpp/describe_structs.cpp", marks=pytest.mark.slow),
    pytest.param("cpp/describe_json.cpp", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("source", PROGRAMS)
def test_the_examples(source, tmp_path):
    (image := tmp_path / '図 "1".png').symlink_to(EXAMPLES / "shapes.png")
    files = talker().model, talker().projector, image
    assert ANSWER in output_of(*compiled(EXAMPLES / source, tmp_path), *files)


def test_capi_takes_the_public_structs_and_new_argtypes(monkeypatch):
    llm = Client(capi)
    llm.ok(llm.OpenModelFileW(str(talker().model), 0)).ok(llm.SetSamplingParams(1, 0.9, 0.0, 0))
    message = ailia_py.AILIALLMChatMessage(role=b"user", content=b"Hello")
    declared = ctypes.c_void_p, ctypes.POINTER(type(message)), ctypes.c_uint
    monkeypatch.setattr(capi.ailiaLLMSetPrompt, "argtypes", declared)
    assert llm.ok(llm.SetPrompt(message, 1)).deltas(1) == [b"H"]
    with pytest.raises(ctypes.ArgumentError):
        llm.SetPromptJson("text where bytes belong")
    llm.Destroy()


def test_an_error_detail_stays_valid_through_later_failures():
    llm = Client(capi)
    detail_of = ctypes.cast(capi.ailiaLLMGetErrorDetail, ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 2))
    llm.open("missing.gguf")
    address = detail_of(llm.handle)
    for index in range(1000, 1050):
        llm.SetBackend(index)
        assert str(index).encode() in llm.GetErrorDetail()
    assert b"missing.gguf" in ctypes.string_at(address)
    llm.Destroy()


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt, OTHER_ERROR), (MemoryError, MEMORY_INSUFFICIENT)]
)
def test_no_exception_crosses_the_boundary(monkeypatch, error, status):
    def step(self):
        raise error

    llm = Client(capi)
    llm.ok(llm.open(talker().model)).ok(llm.prompt())
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", step)
        assert llm.status("Generate") == status
    assert llm.GetErrorDetail()
    assert llm.ok(llm.prompt()).deltas(1) == [b"H"]
    llm.Destroy()


def test_calls_from_many_threads_compute_on_one(monkeypatch):
    computing, step, model = set(), Engine.step, talker().model
    monkeypatch.setattr(
        Engine, "step", lambda self: computing.add(threading.get_ident()) or step(self)
    )
    together = threading.Barrier(3)

    def chat(library):
        together.wait()
        llm = Client(library)
        text = b"".join(llm.ok(llm.open(model)).ok(llm.prompt()).deltas())
        llm.Destroy()
        return text.decode()[:-1]

    holding_the_gil = ctypes.PyDLL(str(built_library()))
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(chat, [capi, load_library("built"), holding_the_gil])) == {ANSWER}
    assert len(computing) == 1


OUTLIVES_MAIN = """
import ctypes, threading
from ailia_py.compat.capi import ailiaLLMCreate

def work():
    threading.main_thread().join()
    print(ailiaLLMCreate(ctypes.byref(ctypes.c_void_p())))

threading.Thread(target=work).start()
"""


def test_a_thread_may_outlive_pythons_main_one():
    assert output_of(sys.executable, "-c", OUTLIVES_MAIN) == "0\n"


def resources():
    """Resident MiB, mapped model files and open descriptors."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    maps = Path("/proc/self/maps").read_text().count(".gguf")
    return (
        pages * os.sysconf("SC_PAGE_SIZE") / 2**20,
        maps,
        len(list(Path("/proc/self/fd").iterdir())),
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_200_rounds():
    def rounds(count):
        for index in range(count):
            llm = Client(capi)
            llm.ok(llm.open(talker().model))
            if index % 5 == 0:
                llm.ok(llm.prompt()).deltas(1)
            llm.Destroy()
        return resources()

    before, after = rounds(20), rounds(200)
    assert after[0] - before[0] < 10  # the model's weights alone are 2 MiB a round
    assert after[1] <= before[1] and after[2] <= before[2]
