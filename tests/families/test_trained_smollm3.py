"""SmolLM3-3B at Q4_K_M thinks and calls tools. `SMOLLM3_GGUF` spares the download of 6 GB."""

import json
import os
import runpy
from pathlib import Path

import pytest

from ailia_loaders.errors import FileAccessError
from ailia_loaders.hub.sources import resolve_model
from ailia_py import AiliaLLM, load_model, run_tools
from ailia_py.engine import Engine, Sampling
from support.chat import result, user
from support.serving import serving

pytestmark = pytest.mark.slow

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "openai_tool_loop.py"))
STOCK = "How many DEMO-1 items are in stock?"
SUM = "What is 17 + 25?"


@pytest.fixture(scope="module")
def path():
    try:
        return resolve_model(os.environ.get("SMOLLM3_GGUF", "HuggingFaceTB/SmolLM3-3B"))
    except FileAccessError as error:
        pytest.skip(f"SmolLM3-3B cannot be had: {error}")


@pytest.fixture(scope="module")
def engine(path):
    return Engine(load_model(path), n_ctx=2048)


@pytest.fixture(scope="module")
def llm(path):
    model = AiliaLLM()
    model.open(path, n_ctx=2048)
    return model


def reply_of(llm, history):
    for _ in llm.generate_json(history, temp=0):
        pass
    return llm.get_response_json()


@pytest.mark.parametrize("thinking", [False, True])
def test_ailia_llm_completes_the_stock_round(llm, thinking):
    llm.set_thinking(thinking)
    llm.set_tools(EXAMPLE["TOOLS"])
    asking = reply_of(llm, [user(STOCK)])
    [call] = asking["tool_calls"]
    assert call["function"]["name"] == "lookup_stock"
    assert json.loads(call["function"]["arguments"]) == {"sku": "DEMO-1"}
    answer = reply_of(llm, [user(STOCK), asking, result("12", call["id"])])
    assert "12" in answer["content"] and "tool_calls" not in answer
    assert all(bool(reply.get("reasoning_content")) == thinking for reply in (asking, answer))


def test_ailia_llm_calls_no_tool_when_greeted(llm):
    llm.set_thinking(False)
    llm.set_tools(EXAMPLE["TOOLS"])
    assert "tool_calls" not in reply_of(llm, [user("Hello!")])


@pytest.mark.parametrize("thinking", [False, True])
def test_ailia_llm_thinks_only_when_asked(llm, thinking):
    llm.set_tools(None)
    llm.set_thinking(thinking)
    reply = reply_of(llm, [user(SUM)])
    assert bool(reply.get("reasoning_content")) == thinking
    assert "42" in reply["content"] and "think>" not in json.dumps(reply)


def test_the_server_completes_the_stock_round(engine):
    with serving(engine) as site:
        for stream in (False, True):
            _, asking, _, answer = EXAMPLE["converse"](site.client, STOCK, stream)
            assert json.loads(asking["tool_calls"][0]["function"]["arguments"]) == {"sku": "DEMO-1"}
            assert "12" in answer["content"]


def test_the_tool_loop_tells_two_results_apart(engine):
    def lookup_stock(sku: str) -> int:
        """Look up how many items of a product are in stock."""
        return {"DEMO-1": 12, "DEMO-2": 47}[sku]

    question = "How many DEMO-1 and DEMO-2 items are in stock?"
    history = run_tools(engine, question, [lookup_stock], sampling=Sampling(temperature=0))
    assert [turn["content"] for turn in history if turn["role"] == "tool"] == ["12", "47"]
    assert history[-1]["content"].index("12") < history[-1]["content"].index("47")


def test_the_server_thinks_only_when_asked(engine):
    with serving(engine) as site:
        plain, thoughtful = (
            site.chat([user(SUM)], temperature=0, max_tokens=40, **fields).choices[0].message
            for fields in ({}, {"reasoning_effort": "high"})
        )
    assert "42" in plain.content and not getattr(plain, "reasoning_content", None)
    assert thoughtful.reasoning_content and "think>" not in thoughtful.reasoning_content
