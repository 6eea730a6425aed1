"""`AiliaLLM`: what the Python class adds to the contract that tests/conformance covers."""

import gc
import pickle
import weakref

import pytest
import torch

import ailia_py
from ailia_py import AiliaLLM, AiliaLLMError
from support.c_client import ASK_TIME, HELLO, TOOLS
from support.talker import ANSWER, THOUGHT, talker
from support.tiny import tiny_gemma4


@pytest.fixture
def llm():
    with AiliaLLM() as llm:
        llm.open(talker().model)
        yield llm


def code_of(call, *arguments):
    with pytest.raises(AiliaLLMError) as caught:
        call(*arguments)
    return caught.value.code


def test_a_character_that_spans_tokens_arrives_whole_and_once(llm):
    deltas = list(llm.generate(HELLO))
    assert deltas[:-1] == ["H", "i", " ", "", "", "世", "!"]
    assert llm.generated_token_count() == len(deltas)
    assert llm.get_response_json() == {"role": "assistant", "content": "".join(deltas)}


def test_generators_do_nothing_until_iterated(llm):
    missing, malformed = llm.generate([{"role": "user"}]), llm.generate_json([])
    assert llm.get_error_detail() == ""
    with pytest.raises(KeyError, match="content"):
        next(missing)
    assert code_of(next, malformed) == ailia_py.AILIA_LLM_STATUS_INVALID_ARGUMENT


def test_a_full_context_is_a_silent_end(llm):
    assert not llm.context_full()
    next(llm.generate(HELLO))
    llm.open(str(talker().model), n_ctx=llm.prompt_token_count() + 2)
    assert (list(llm.generate(HELLO)), llm.context_full()) == (["H", "i"], True)
    assert (list(llm.generate_json(HELLO * 2)), llm.context_full()) == ([], True)
    assert list(llm.generate([{"role": "user", "content": "a"}]))
    assert not llm.context_full()


def test_thinking_tools_and_speculation(llm):
    llm.open_mtp_model(talker().assistant, n_draft=3)
    llm.set_thinking("yes")
    llm.set_tools(TOOLS)
    assert code_of(next, llm.generate(HELLO)) == ailia_py.AILIA_LLM_STATUS_INVALID_STATE
    assert "".join(llm.generate_json(ASK_TIME)).startswith("<|channel>thought\n?<channel|><|tool_")
    reply = llm.get_response_json()
    assert reply["reasoning_content"] == THOUGHT
    assert reply["tool_calls"][0]["function"]["name"] == "get_time"
    llm.set_tools(0)
    llm.set_thinking(None)
    assert "".join(llm.generate(HELLO)).startswith(ANSWER)


def test_errors_carry_the_detail_and_the_code(llm):
    with pytest.raises(RuntimeError) as caught:
        llm.open("missing.gguf")
    assert "missing.gguf" in llm.get_error_detail()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.code) == (f"{llm.get_error_detail()} code:-2", -2)
    assert code_of(llm.open, None) == code_of(llm.token_count, b"bytes") == -1
    assert code_of(AiliaLLM.get_qnn_model_name) == -15
    assert code_of(next, llm.generate([{"role": "tool", "content": {"count": 12}}])) == -7


def test_media_without_a_projector_is_a_plain_runtime_error(llm):
    message = {"role": "user", "content": "<__media__>", "media_data": [{"file_path": "a.png"}]}
    with pytest.raises(RuntimeError, match="projector") as caught:
        next(llm.generate([message]))
    assert type(caught.value) is RuntimeError
    assert next(llm.generate([HELLO[0] | {"media_data": []}])) == "H"


def test_counts_out_of_range_are_value_errors(llm):
    for count in -1, 2**31, 1.0, "2":
        with pytest.raises(ValueError, match="n_threads"):
            AiliaLLM().set_num_threads(count)
    for count in 0, 2**32, None:
        with pytest.raises(ValueError, match="n_draft"):
            llm.open_mtp_model(talker().assistant, count)


def test_backend_threads_and_modules():
    llm = AiliaLLM()
    cpu = AiliaLLM.get_backend_list()[0]
    assert cpu == {"backend_name": "CPU", "device_name": cpu["device_name"], "idx": 0}
    assert code_of(llm.set_backend, -1) == -1
    llm.set_backend(0)
    llm.set_num_threads(1)
    llm.open(talker().model, weights="float32")
    assert (llm.engine.threads, llm.projector, llm.assistant) == (1, None, None)
    assert type(llm.model.blk[0].attn_q) is torch.nn.Linear
    llm.open_multimodal_projector(talker().projector)
    assert llm.get_multimodal_capabilities() == {"vision": True, "audio": True}
    seen = []
    llm.model.blk[1].register_forward_hook(lambda _, __, output: seen.append(output.shape[1]))
    count = len(list(llm.generate(HELLO)))
    assert seen == [llm.prompt_token_count()] + [1] * count


def test_companions_of_another_model_are_refused():
    llm = AiliaLLM()
    llm.open(tiny_gemma4(hidden_size=128, vision=False, audio=False).gguf())
    assert code_of(llm.open_multimodal_projector, talker().projector) == -1
    assert code_of(llm.open_mtp_model, talker().assistant, 3) == -1


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_the_model_is_freed_at_once(ending):
    llm = AiliaLLM()
    llm.open(talker().model)
    list(llm.generate(HELLO))
    model = weakref.ref(llm.model)
    gc.disable()
    try:
        if ending == "close":
            llm.close()
            llm.close()
            assert code_of(llm.token_count, "a") == -1
        else:
            del llm
        assert model() is None
    finally:
        gc.enable()


def allocate_too_much():
    torch.empty(1 << 60, dtype=torch.uint8)


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("fail", "code"),
    [
        (allocate_too_much, -5),
        (lambda: bytearray(1 << 60), -5),
        (raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")), -5),
        (raising(RuntimeError("can't start new thread")), -6),
        (lambda: 1 / 0, -128),
    ],
)
def test_a_failure_within_a_step_leaves_the_object_usable(llm, fail, code):
    held = []

    def hook(*_):
        work = torch.zeros(4)
        held.append(weakref.ref(work))
        fail()

    with llm.model.blk[0].register_forward_hook(hook), pytest.raises(AiliaLLMError) as caught:
        next(llm.generate(HELLO))
    assert caught.value.code == code
    if code == -5:
        assert held[0]() is None, "the error must not keep the failed step's tensors"
    assert code_of(llm.get_response_json) == -7
    assert "".join(llm.generate(HELLO)).startswith(ANSWER)


def test_an_interrupt_passes_through(llm):
    def hook(*_):
        raise KeyboardInterrupt

    with llm.model.blk[0].register_forward_hook(hook), pytest.raises(KeyboardInterrupt):
        next(llm.generate(HELLO))
    assert "".join(llm.generate(HELLO)).startswith(ANSWER)
