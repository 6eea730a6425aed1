"""Prompts, deltas, counts, sampling, the context and speculation."""

import json
from collections.abc import Callable
from ctypes import byref, c_uint, create_string_buffer
from pathlib import Path
from typing import Any

from ailia_py.testing.conformance.checks import Kind, check, holds, same
from ailia_py.testing.conformance.client import (
    ASK_TIME,
    CONTEXT_FULL,
    HELLO,
    INVALID_ARGUMENT,
    INVALID_STATE,
    SUCCESS,
    ChatMessage,
    Client,
    user,
)
from ailia_py.testing.conformance.fixtures import Model


@check(Kind.DOCUMENTED)
def a_reply_ends(llm: Client) -> None:
    llm.ok(llm.prompt(user("What is the capital of France? Answer in one word.")))
    holds(0 < len(llm.deltas(1000)) < 1000, "the reply is empty, or endless")


@check(Kind.DOCUMENTED)
def the_response_is_the_joined_deltas(llm: Client, model: Model) -> None:
    deltas = model.whole_reply(llm.ok(llm.prompt_json()))
    expected = {"role": "assistant", "content": b"".join(deltas).decode()}
    holds(expected["content"])
    same(llm.response(), llm.response(), expected)
    llm.ok(llm.prompt_json())
    while not llm.number("Generate"):  # reads no delta
        pass
    same(llm.response(), expected)


@check(Kind.DOCUMENTED)
def the_three_setters_agree(llm: Client) -> None:
    replies = [
        (llm.ok(setter()).number("GetPromptTokenCount"), llm.deltas(8))
        for setter in (llm.prompt, llm.prompt_json, lambda: llm.prompt_media(HELLO[0]["content"]))
    ]
    same(replies[0], replies[1], replies[2])


@check(Kind.DOCUMENTED)
def the_delta_after_done_is_empty(llm: Client, model: Model) -> None:
    holds(model.whole_reply(llm.ok(llm.prompt())))
    same(llm.text("GetDeltaText"), b"")


@check(Kind.CHOICE)
def generating_after_done_changes_nothing(llm: Client, model: Model) -> None:
    deltas = model.whole_reply(llm.ok(llm.prompt()))
    for _ in range(2):
        same(llm.number("GetGeneratedTokenCount"), len(deltas))  # without the stop token
        same((llm.number("Generate"), llm.text("GetDeltaText")), (1, b""))


@check(Kind.DOCUMENTED)
def results_wait_for_their_prerequisites(llm: Client) -> None:
    same(llm.status("GetResponseJsonSize"), INVALID_STATE)
    llm.ok(llm.prompt_json())
    same(llm.GetDeltaText(create_string_buffer(64), 64), INVALID_STATE)
    same(llm.response(), {"role": "assistant", "content": ""})


@check(Kind.CHOICE)
def a_new_prompt_resets_the_reply(llm: Client) -> None:
    first = llm.ok(llm.prompt()).deltas(2)
    same(llm.response()["content"], b"".join(first).decode(errors="ignore"))
    llm.ok(llm.prompt())
    same(llm.status("GetDeltaTextSize"), llm.status("GetGeneratedTokenCount"), INVALID_STATE)
    same(llm.response()["content"], "")
    same(llm.deltas(2), first)


@check(Kind.DOCUMENTED, getter=["GetResponseJson"])
@check(Kind.CHOICE, getter=["GetDeltaText"])
def a_short_buffer_is_left_alone(llm: Client, getter: str) -> None:
    llm.ok(llm.prompt_json()).deltas(2)
    size = llm.number(f"{getter}Size")
    buffer = create_string_buffer(b"\xff" * size, size)
    same({getattr(llm, getter)(buffer, short) for short in (0, size - 1)}, {INVALID_ARGUMENT})
    same(buffer.raw, b"\xff" * size)


@check(Kind.DOCUMENTED)
def prompt_inputs_may_be_freed_at_once(llm: Client) -> None:
    expected = llm.ok(llm.prompt_json()).deltas(8)
    buffer = create_string_buffer(json.dumps(HELLO).encode())
    llm.ok(llm.SetPromptJson(buffer))
    buffer.raw = bytes(len(buffer))
    same(llm.deltas(8), expected)


@check(Kind.CHOICE)
def token_counts(llm: Client, model: Model) -> None:
    same(llm.number("GetTokenCount", b""), 0)  # no BOS
    same(llm.number("GetTokenCount", model.special_token.encode()), 1)
    count = llm.ok(llm.prompt(user("Hello"))).number("GetPromptTokenCount")
    if model.is_gemma4:
        rendered = b"<bos><|turn>user\nHello<turn|>\n<|turn>model\n"
        endings = b"", b"<|channel>thought\n<channel|>"  # one template adds an empty thought
        holds(count in [llm.number("GetTokenCount", rendered + ending) for ending in endings])
    llm.deltas(1)
    same(llm.ok(llm.prompt(user("Hello"))).number("GetPromptTokenCount"), count)  # though reused


@check(Kind.CHOICE)
def special_spellings_are_tokens_in_structs_and_text_in_json(llm: Client, model: Model) -> None:
    def cost(setter: Callable[[Any], int]) -> int:
        one, two = (user(model.special_token * times) for times in (1, 2))
        first = llm.ok(setter(one)).number("GetPromptTokenCount")
        return llm.ok(setter(two)).number("GetPromptTokenCount") - first

    same(cost(llm.prompt), 1)
    holds(cost(llm.prompt_json) > 1)


@check(Kind.CHOICE)
def the_seed_restarts_with_every_prompt(llm: Client) -> None:
    def reply(**sampling: Any) -> bytes:
        return b"".join(llm.ok(llm.sampling(**sampling)).ok(llm.prompt()).deltas(12))

    greedy = reply(temp=0)
    same(reply(temp=-1), greedy)
    same(len({reply(temp=2, top_k=1, seed=seed) for seed in range(3)}), 1)
    same(len({reply(temp=2, top_p=0, seed=seed) for seed in range(3)}), 1)
    varied = [reply(temp=2, top_k=0, top_p=1, seed=seed) for seed in range(6)]
    holds(len(set(varied)) > 1)
    same(b"".join(llm.ok(llm.prompt()).deltas(12)), varied[-1])


@check(Kind.CHOICE)
def the_largest_counts_are_usable(new: Client, model: Model) -> None:
    most = c_uint(2**32 - 1)
    new.ok(new.SetNumThreads(most)).ok(new.open(model.path, most))
    if model.assistant:
        new.ok(new.open_assistant(model.assistant, most))
    holds(new.ok(new.sampling(top_k=most, seed=most)).ok(new.prompt()).deltas(3))


@check(Kind.CHOICE)
def bad_sampling_values_are_refused(llm: Client) -> None:
    bad: list[dict[str, Any]] = [
        {"top_p": 1.5},
        {"top_p": -0.1},
        {"top_p": float("nan")},
        {"temp": float("inf")},
    ]
    same({llm.sampling(**values) for values in bad}, {INVALID_ARGUMENT})


@check(Kind.CHOICE)
def bad_structs_leave_no_prompt(llm: Client) -> None:
    def raw(role: bytes | None, content: bytes | None, count: int = 1) -> Callable[[], int]:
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
        same(setter(), status)
        holds(llm.GetErrorDetail())
        done = c_uint(7)
        same((llm.Generate(byref(done)), done.value), (INVALID_STATE, 0))


@check(Kind.DOCUMENTED)
def a_prompt_beyond_the_context(llm: Client) -> None:
    history = user("1 2 " * 2048)
    same(llm.prompt(history), llm.prompt_json(history), CONTEXT_FULL)
    holds(llm.ok(llm.prompt()).deltas(2))


@check(Kind.CHOICE, speculative=[False, True])
def the_exact_end_of_the_context(llm: Client, model: Model, speculative: bool) -> None:
    length = llm.ok(llm.prompt()).number("GetPromptTokenCount")
    expected = llm.deltas(3)
    same(llm.ok(llm.open(model.path, length)).prompt(), CONTEXT_FULL)
    llm.ok(llm.open(model.path, length + 3))
    if speculative:
        llm.ok(llm.open_assistant(model.given("assistant"), 8))
    same(llm.ok(llm.prompt()).deltas(3), expected)
    for _ in range(2):
        done = c_uint(7)
        same((llm.Generate(byref(done)), done.value), (CONTEXT_FULL, 0))
    same(llm.number("GetGeneratedTokenCount"), 3)
    holds(llm.GetErrorDetail())


@check(Kind.DOCUMENTED)
def handles_are_independent(llm: Client, create: Callable[[], Client], model: Model) -> None:
    expected, other = llm.ok(llm.prompt()).deltas(32), create()
    other.ok(other.open(model.path)).ok(other.SetThinking(1)).ok(other.prompt(ASK_TIME))
    start = llm.ok(llm.prompt()).deltas(2)
    between = other.deltas(3)
    same(start + llm.deltas(30), expected)
    model.should(between != expected[:3], "begin its replies to two questions differently")


@check(Kind.DOCUMENTED)
def an_assistant_is_opened_once_and_before_a_prompt(
    llm: Client, create: Callable[[], Client], model: Model, assistant: Path
) -> None:
    holds(llm.open_assistant(assistant, 0) != SUCCESS)
    same(llm.ok(llm.open_assistant(assistant)).open_assistant(assistant), INVALID_STATE)
    late = create()
    same(late.ok(late.open(model.path)).ok(late.prompt()).open_assistant(assistant), INVALID_STATE)


@check(Kind.DOCUMENTED)
def speculation_hands_out_one_token_a_call(llm: Client, model: Model, assistant: Path) -> None:
    first = llm.ok(llm.open_assistant(assistant)).ok(llm.prompt_json()).deltas(2)
    same(llm.number("GetGeneratedTokenCount"), 2)
    deltas = model.whole_reply(llm.ok(llm.prompt_json()))  # what was pending is gone
    same(deltas[:2], first)
    same(llm.response()["content"], b"".join(deltas).decode())


@check(Kind.CHOICE)
def the_response_holds_no_token_that_is_still_queued(llm: Client, assistant: Path) -> None:
    first = llm.ok(llm.open_assistant(assistant)).ok(llm.prompt_json()).deltas(2)
    same(llm.response()["content"], b"".join(first).decode(errors="ignore"))
