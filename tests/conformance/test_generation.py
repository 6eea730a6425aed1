import json
from ctypes import byref, c_uint, create_string_buffer

import pytest

from support.c_client import (
    ASK_TIME,
    CONTEXT_FULL,
    HELLO,
    INVALID_ARGUMENT,
    INVALID_STATE,
    SUCCESS,
    ChatMessage,
)

choice = pytest.mark.choice


def user(text):
    return [{"role": "user", "content": text}]


def test_the_response_is_the_joined_deltas(llm):
    deltas = llm.ok(llm.prompt_json()).deltas()
    expected = {"role": "assistant", "content": b"".join(deltas).decode()}
    assert expected["content"]
    assert llm.response() == llm.response() == expected
    llm.ok(llm.prompt_json())
    while not llm.number("Generate"):  # reads no delta
        pass
    assert llm.response() == expected


def test_the_three_setters_agree(llm):
    replies = [
        (llm.ok(setter()).number("GetPromptTokenCount"), llm.deltas(8))
        for setter in (llm.prompt, llm.prompt_json, lambda: llm.prompt_media(HELLO[0]["content"]))
    ]
    assert replies[0] == replies[1] == replies[2]


def test_the_delta_after_done_is_empty(llm):
    assert llm.ok(llm.prompt()).deltas()
    assert llm.text("GetDeltaText") == b""


@choice
def test_generating_after_done_changes_nothing(llm):
    deltas = llm.ok(llm.prompt()).deltas()
    for _ in range(2):
        assert llm.number("GetGeneratedTokenCount") == len(deltas)  # without the stop token
        assert (llm.number("Generate"), llm.text("GetDeltaText")) == (1, b"")


def test_results_wait_for_their_prerequisites(llm):
    assert llm.status("GetResponseJsonSize") == INVALID_STATE
    llm.ok(llm.prompt_json())
    assert llm.GetDeltaText(create_string_buffer(64), 64) == INVALID_STATE
    assert llm.response() == {"role": "assistant", "content": ""}


@choice
def test_a_new_prompt_resets_the_reply(llm):
    first = llm.ok(llm.prompt()).deltas(2)
    assert llm.response()["content"] == b"".join(first).decode(errors="ignore")
    llm.ok(llm.prompt())
    assert llm.status("GetDeltaTextSize") == llm.status("GetGeneratedTokenCount") == INVALID_STATE
    assert llm.response()["content"] == ""
    assert llm.deltas(2) == first


@pytest.mark.parametrize("getter", ["GetResponseJson", pytest.param("GetDeltaText", marks=choice)])
def test_a_short_buffer_is_left_alone(llm, getter):
    llm.ok(llm.prompt_json()).deltas()
    size = llm.number(f"{getter}Size")
    buffer = create_string_buffer(b"\xff" * size, size)
    assert {getattr(llm, getter)(buffer, short) for short in (0, size - 1)} == {INVALID_ARGUMENT}
    assert buffer.raw == b"\xff" * size


def test_prompt_inputs_may_be_freed_at_once(llm):
    expected = llm.ok(llm.prompt_json()).deltas(8)
    buffer = create_string_buffer(json.dumps(HELLO).encode())
    llm.ok(llm.SetPromptJson(buffer))
    buffer.raw = bytes(len(buffer))
    assert llm.deltas(8) == expected


@choice
def test_token_counts(llm):
    assert llm.number("GetTokenCount", b"") == 0  # no BOS
    assert llm.number("GetTokenCount", b"<turn|>") == 1
    count = llm.ok(llm.prompt(user("Hello"))).number("GetPromptTokenCount")
    rendered = b"<bos><|turn>user\nHello<turn|>\n<|turn>model\n"
    endings = b"", b"<|channel>thought\n<channel|>"  # one template adds an empty thought
    assert count in [llm.number("GetTokenCount", rendered + ending) for ending in endings]
    llm.deltas(1)
    assert llm.ok(llm.prompt(user("Hello"))).number("GetPromptTokenCount") == count  # though reused


@choice
def test_special_spellings_are_tokens_in_structs_and_text_in_json(llm):
    def cost(setter):
        counts = [
            llm.ok(setter(user(text))).number("GetPromptTokenCount") for text in ("", "<turn|>")
        ]
        return counts[1] - counts[0]

    assert cost(llm.prompt) == 1 < cost(llm.prompt_json)


@choice
def test_the_seed_restarts_with_every_prompt(llm):
    def reply(**sampling):
        return b"".join(llm.ok(llm.sampling(**sampling)).ok(llm.prompt()).deltas(12))

    greedy = reply(temp=0)
    assert reply(temp=-1) == greedy
    assert len({reply(temp=2, top_k=1, seed=seed) for seed in range(3)}) == 1
    assert len({reply(temp=2, top_p=0, seed=seed) for seed in range(3)}) == 1
    varied = [reply(temp=2, top_k=0, top_p=1, seed=seed) for seed in range(6)]
    assert len(set(varied)) > 1
    assert b"".join(llm.ok(llm.prompt()).deltas(12)) == varied[-1]


@choice
def test_the_largest_counts_are_usable(new, model, assistant):
    most = c_uint(2**32 - 1)
    new.ok(new.SetNumThreads(most)).ok(new.open(model, most)).ok(
        new.open_assistant(assistant, most)
    )
    assert new.ok(new.sampling(top_k=most, seed=most)).ok(new.prompt()).deltas(3)


@choice
def test_bad_sampling_values_are_refused(llm):
    bad = [{"top_p": 1.5}, {"top_p": -0.1}, {"top_p": float("nan")}, {"temp": float("inf")}]
    assert {llm.sampling(**values) for values in bad} == {INVALID_ARGUMENT}


@choice
def test_bad_structs_leave_no_prompt(llm):
    def raw(role, content, count=1):
        return lambda: llm.SetPrompt(byref(ChatMessage(role, content)), count)

    for setter, status in [
        (raw(b"user", b"Hi", 2**31), INVALID_ARGUMENT),
        (raw(None, b"Hi"), INVALID_ARGUMENT),
        (raw(b"user", None), INVALID_ARGUMENT),
        (raw(b"robot", b"Hi"), INVALID_ARGUMENT),
        (raw(b"tool", b"12"), INVALID_STATE),
        (lambda: llm.SetPrompt(None, 1), INVALID_ARGUMENT),
    ]:
        llm.ok(llm.prompt())
        assert setter() == status
        assert llm.GetErrorDetail()
        done = c_uint(7)
        assert (llm.Generate(byref(done)), done.value) == (INVALID_STATE, 0)


def test_a_prompt_beyond_the_context(llm):
    history = user("1 2 " * 2048)
    assert llm.prompt(history) == llm.prompt_json(history) == CONTEXT_FULL
    assert llm.ok(llm.prompt()).deltas(2)


@choice
@pytest.mark.parametrize("speculative", [False, True])
def test_the_exact_end_of_the_context(llm, model, request, speculative):
    length = llm.ok(llm.prompt()).number("GetPromptTokenCount")
    expected = llm.deltas(3)
    assert llm.ok(llm.open(model, length)).prompt() == CONTEXT_FULL
    llm.ok(llm.open(model, length + 3))
    if speculative:
        llm.ok(llm.open_assistant(request.getfixturevalue("assistant"), 8))
    assert llm.ok(llm.prompt()).deltas(3) == expected
    for _ in range(2):
        done = c_uint(7)
        assert (llm.Generate(byref(done)), done.value) == (CONTEXT_FULL, 0)
    assert llm.number("GetGeneratedTokenCount") == 3
    assert llm.GetErrorDetail()


def test_handles_are_independent(llm, create, model):
    expected, other = llm.ok(llm.prompt()).deltas(), create()
    other.ok(other.open(model)).ok(other.SetThinking(1)).ok(other.prompt(ASK_TIME))
    start = llm.ok(llm.prompt()).deltas(2)
    assert other.deltas(3) != expected[:3]
    assert start + llm.deltas() == expected


def test_an_assistant_is_opened_once_and_before_a_prompt(llm, create, model, assistant):
    assert llm.open_assistant(assistant, 0) != SUCCESS
    assert llm.ok(llm.open_assistant(assistant)).open_assistant(assistant) == INVALID_STATE
    late = create()
    assert late.ok(late.open(model)).ok(late.prompt()).open_assistant(assistant) == INVALID_STATE


def test_speculation_hands_out_one_token_a_call(llm, assistant):
    first = llm.ok(llm.open_assistant(assistant)).ok(llm.prompt_json()).deltas(2)
    assert llm.number("GetGeneratedTokenCount") == 2
    deltas = llm.ok(llm.prompt_json()).deltas()  # what was pending is gone
    assert deltas[:2] == first
    assert llm.response()["content"] == b"".join(deltas).decode()


@choice
def test_the_response_holds_no_token_that_is_still_queued(llm, assistant):
    first = llm.ok(llm.open_assistant(assistant)).ok(llm.prompt_json()).deltas(2)
    assert llm.response()["content"] == b"".join(first).decode(errors="ignore")
