"""Thousands of calls in random order, each checked against the contract's own small state."""

import random
from collections import Counter
from ctypes import byref, c_uint, create_string_buffer
from dataclasses import dataclass

import pytest

from support import pictures
from support.c_client import (
    BROKEN,
    CONTEXT_FULL,
    ERROR_FILE_API,
    INVALID_ARGUMENT,
    INVALID_STATE,
    PARSE_ERROR,
    SUCCESS,
    TOOLS,
    Client,
    load_library,
    media,
)
from support.talker import talker

# The talker's reply has seven tokens and a digit. Only a short context cuts it off.
ANSWER_TOKENS, SHORT_ROOM = 8, 3


@dataclass
class Expected:
    n_ctx: int = 0  # no model
    projector: bool = False
    assistant: bool = False
    tools: bool = False
    thinking: bool = False
    deltas: list | None = None  # no prompt
    started: bool = False
    outdated: bool = False
    plain: bool = True  # the prompt was set with neither tools nor thinking
    done: bool = False
    too_long: bool = False  # the latest setter gave CONTEXT_FULL


class Machine:
    """Each `do_` method makes one call, and returns its status and the one expected."""

    def __init__(self, library, seed):
        self.library, self.random, self.files = library, random.Random(seed), talker()
        self.image = pictures.encode("PNG", pictures.noise(48, 48))
        self.llm, self.state = Client(library), Expected()
        self.llm.ok(self.llm.open(self.files.model)).ok(self.llm.prompt())
        self.short = self.llm.number("GetPromptTokenCount") + SHORT_ROOM
        self.do_destroy_and_create()

    def chance(self, probability):
        return self.random.random() < probability

    def do_destroy_and_create(self):
        old = self.llm
        old.Destroy()
        self.llm, self.state = Client(self.library), Expected()
        return old.status("Generate"), INVALID_ARGUMENT

    def do_setup(self):
        setter = self.random.choice(["SetBackend", "SetNumThreads", "SetQNNGraphSwitching"])
        return getattr(self.llm, setter)(0), INVALID_STATE if self.state.n_ctx else SUCCESS

    def do_open(self):
        if self.chance(0.3):
            path, status = self.random.choice([("gone", ERROR_FILE_API), (__file__, BROKEN)])
            return self.llm.open(path), status
        n_ctx = self.short if self.chance(0.25) else 1024
        self.state = Expected(n_ctx, tools=self.state.tools, thinking=self.state.thinking)
        return self.llm.open(self.files.model, n_ctx), SUCCESS

    def do_open_projector(self):
        state, good = self.state, self.chance(0.7)
        status = self.llm.open_projector(self.files.projector if good else "gone")
        state.projector |= good and bool(state.n_ctx)
        return status, INVALID_STATE if not state.n_ctx else SUCCESS if good else ERROR_FILE_API

    def do_open_assistant(self):
        state, n_draft = self.state, self.random.randrange(4)
        status = self.llm.open_assistant(self.files.assistant, n_draft)
        if not state.n_ctx or state.assistant or state.deltas is not None:
            return status, INVALID_STATE
        state.assistant = n_draft > 0
        return status, SUCCESS if n_draft else INVALID_ARGUMENT

    def do_sampling(self):
        good = self.chance(0.7)
        status = self.llm.sampling(top_p=0.9 if good else 2, seed=self.random.getrandbits(32))
        return status, SUCCESS if good else INVALID_ARGUMENT

    def do_thinking(self):
        state, enable = self.state, self.chance(0.3)
        state.outdated |= enable != state.thinking
        state.thinking = enable
        return self.llm.SetThinking(enable), SUCCESS

    def do_tools(self):
        if self.chance(0.2):
            return self.llm.SetTools(b"[3]"), INVALID_ARGUMENT
        state, some = self.state, self.chance(0.3)
        state.outdated |= some != state.tools
        state.tools = some
        return self.llm.tools(TOOLS if some else []), SUCCESS

    def do_prompt(self):
        state, llm = self.state, self.llm
        [kind] = self.random.choices(["struct", "json", "bad", "media"], [8, 10, 2, 1])
        status = {
            "struct": llm.prompt,
            "json": llm.prompt_json,
            "bad": lambda: llm.prompt_json([]),
            "media": lambda: llm.prompt_media("<__media__>", media(data=self.image)),
        }[kind]()
        state.deltas, state.started, state.outdated, state.done = None, False, False, False
        state.plain, state.too_long = not (state.tools or state.thinking), False
        if not state.n_ctx or (state.tools and kind in ("struct", "media")):
            return status, INVALID_STATE
        if kind == "bad" or (kind == "media" and not state.projector):
            return status, INVALID_ARGUMENT if kind == "bad" else INVALID_STATE
        if state.n_ctx == self.short and (kind == "media" or not state.plain):
            state.too_long = True
            return status, CONTEXT_FULL
        state.deltas = []
        return status, SUCCESS

    def do_generate(self):
        state, done = self.state, c_uint(7)
        status = self.llm.Generate(byref(done))
        state.started = state.deltas is not None
        if not state.started or (state.n_ctx == self.short and len(state.deltas) == SHORT_ROOM):
            assert done.value == 0
            return status, CONTEXT_FULL if state.started or state.too_long else INVALID_STATE
        assert done.value == (len(state.deltas) == ANSWER_TOKENS) or not state.plain
        assert done.value or not state.done
        state.done = bool(done.value)
        if state.done:
            assert self.llm.text("GetDeltaText") == b""
        else:
            state.deltas.append(self.llm.text("GetDeltaText"))
        return status, SUCCESS

    def do_response(self):
        state, status = self.state, self.llm.status("GetResponseJsonSize")
        if state.deltas is None or state.outdated:
            return status, INVALID_STATE
        pairs = (b"<|channel>", b"<channel|>"), (b"<|tool_call>", b"<tool_call|>")
        if any(state.deltas.count(a) > state.deltas.count(b) for a, b in pairs):
            return status, PARSE_ERROR
        if state.plain:
            assert self.llm.response()["content"] == b"".join(state.deltas).decode(errors="ignore")
        return status, SUCCESS

    def do_short_buffer(self):
        status = self.llm.GetDeltaText(create_string_buffer(1), 0)
        return status, INVALID_ARGUMENT if self.state.started else INVALID_STATE

    def do_count(self):
        state, count = self.state, c_uint()
        name, arguments, ready, value = self.random.choice(
            [
                ("GetContextSize", (), state.n_ctx, state.n_ctx),
                ("GetTokenCount", (b"<turn|>",), state.n_ctx, 1),
                ("GetMultimodalCapabilities", (byref(c_uint()),), state.projector, 1),
                ("GetPromptTokenCount", (), state.deltas is not None, None),
                ("GetGeneratedTokenCount", (), state.started, len(state.deltas or ())),
            ]
        )
        status = getattr(self.llm, name)(byref(count), *arguments)
        assert not ready or value in (None, count.value), name
        return status, SUCCESS if ready else INVALID_STATE


WEIGHTS = {
    "destroy_and_create": 1,
    "setup": 2,
    "open": 4,
    "open_projector": 2,
    "open_assistant": 5,
    "sampling": 3,
    "thinking": 4,
    "tools": 4,
    "prompt": 12,
    "generate": 80,
    "response": 20,
    "short_buffer": 4,
    "count": 20,
}


@pytest.mark.slow
@pytest.mark.parametrize(("library", "seed"), [("capi", 1), ("built", 2)])
def test_every_status_is_the_documented_one(library, seed):
    machine, seen = Machine(load_library(library), seed), Counter()
    names = machine.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=3000)
    for index, name in enumerate(names):
        status, expected = getattr(machine, f"do_{name}")()
        detail = machine.llm.GetErrorDetail()
        assert status == expected, (names[max(0, index - 10) : index + 1], machine.state, detail)
        assert detail or status == SUCCESS or name == "destroy_and_create"
        seen[status] += 1
    machine.llm.Destroy()
    rare = ERROR_FILE_API, BROKEN, CONTEXT_FULL, PARSE_ERROR
    assert seen.keys() == {SUCCESS, INVALID_ARGUMENT, INVALID_STATE, *rare}
    assert seen[SUCCESS] > 1000
