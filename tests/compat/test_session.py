"""The session under both front ends: its threads, and what it needs from a model."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import byref, c_uint

import pytest

from ailia_py import AiliaLLM, AiliaLLMError
from support import pictures
from support.c_client import (
    CONTEXT_FULL,
    HELLO,
    INVALID_ARGUMENT,
    INVALID_STATE,
    SUCCESS,
    Client,
    load_library,
)
from support.talker import ANSWER, talker
from support.threads import together


@pytest.fixture
def llm():
    with AiliaLLM() as llm:
        llm.open(talker().model)
        yield llm


def test_a_replaced_reply_raises_and_spares_the_new_one(llm):
    old, new = llm.generate(HELLO), llm.generate(HELLO)
    assert next(old) == next(new) == "H"
    with pytest.raises(AiliaLLMError, match="another prompt has replaced") as caught:
        next(old)
    assert caught.value.code == INVALID_STATE
    assert "".join(new)[:-1] == ANSWER[1:]


def test_generate_repeats_a_full_context_until_the_next_setter_or_open():
    llm = Client(load_library("capi"))
    long, done = [{"role": "user", "content": "1 2 " * 64}], c_uint(7)
    for clear in lambda: llm.prompt_json([]), lambda: llm.open(talker().model, 64):
        assert llm.ok(llm.open(talker().model, 64)).prompt(long) == CONTEXT_FULL
        for _ in range(2):
            assert (llm.Generate(byref(done)), done.value) == (CONTEXT_FULL, 0)
            assert b"a context of 64" in llm.GetErrorDetail()
        clear()
        assert llm.status("Generate") == INVALID_STATE
    llm.Destroy()


def test_no_structs_clear_the_prompt():
    llm = Client(load_library("capi"))
    assert llm.prompt([]) == INVALID_STATE
    llm.ok(llm.open(talker().model)).ok(llm.prompt()).ok(llm.prompt([]))
    assert llm.status("GetPromptTokenCount") == INVALID_STATE
    assert llm.status("Generate") == INVALID_ARGUMENT
    assert llm.ok(llm.prompt()).deltas()
    llm.Destroy()


def test_two_threads_on_one_object_get_their_own_text_or_the_state_error(llm):
    def answer(seed):
        try:
            return "".join(llm.generate(HELLO, temp=1, dist=seed))
        except AiliaLLMError as error:
            return error.code

    alone = [answer(seed) for seed in (0, 1)]
    assert alone[0] != alone[1]
    outcomes = together(2, lambda seed: {answer(seed) for _ in range(20)})
    assert all(seen <= {own, INVALID_STATE} for seen, own in zip(outcomes, alone, strict=True))
    assert set(alone) & set.union(*outcomes), "nothing replaces the last reply"


@pytest.mark.parametrize("library", ["capi", "built"])
def test_two_threads_on_one_c_handle_and_a_destroy_among_them(library):
    llm = Client(load_library(library))
    llm.ok(llm.open(talker().model))

    def work(number):
        statuses = set()
        for round in range(10):
            statuses.add(llm.prompt() if round % 3 else llm.prompt_json([]))
            for _ in range(4):
                statuses |= {llm.Generate(byref(c_uint())), llm.status("GetResponseJsonSize")}
                llm.GetErrorDetail().decode()
        if number:
            llm.Destroy()
        return statuses

    assert set.union(*together(2, work)) == {SUCCESS, INVALID_STATE, INVALID_ARGUMENT}


def test_a_call_waits_for_the_one_in_progress(llm):
    with ThreadPoolExecutor(1) as pool:
        calls = []

        def during_a_step(*_):
            calls.append(pool.submit(llm.generated_token_count))
            assert not wait(calls, 0.05).done

        llm.model.register_forward_hook(during_a_step)
        assert next(llm.generate(HELLO)) == "H"
    assert [call.result() for call in calls] == [1]


WITHOUT_A_MODEL = """
import ctypes, sys
from ailia_py import AiliaLLM, capi
from ailia_py.chat import Message
from ailia_py.compat.session import Session

handle = ctypes.c_void_p()
assert capi.ailiaLLMCreate(ctypes.byref(handle)) == 0
assert capi.ailiaLLMSetSamplingParams(handle, 1, 0.5, 0, 0) == 0
assert capi.ailiaLLMSetPromptJson(handle, b"[]") == -7
capi.ailiaLLMDestroy(handle)
with AiliaLLM() as llm:
    llm.set_tools([{"type": "function", "function": {"name": "f"}}])

class Echo:
    def start(self, messages, tools, thinking, sampling):
        self.text = messages[-1].text
        self.words = iter(self.text.encode().split())
        return self
    def next_token(self):
        return next(self.words, None)
    def message(self):
        return Message("assistant", (self.text,))

session = Session(lambda settings: Echo())
session.open_model("absent.gguf", 0)
parts = [{"type": "text", "text": "a b"}, {"type": "image", "file_path": sys.argv[1]}]
session.set_prompt_json([{"role": "user", "content": parts}])
while not session.generate():
    print(session.delta().decode())
print(session.response()["content"], "torch" in sys.modules)
"""


def test_a_session_needs_pytorch_only_for_a_model(tmp_path):
    pictures.noise(8, 8).save(tmp_path / "a.png")
    command = [sys.executable, "-c", WITHOUT_A_MODEL, tmp_path / "a.png"]
    assert subprocess.check_output(command, text=True) == "a\nb\na b False\n"
