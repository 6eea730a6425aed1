import datetime
import functools
import json
import threading
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from ailia_py import AiliaLLM, CallId, Engine, Sampling, ToolLoopError, load_model, run_tools
from ailia_py.chat import messages_from_json
from ailia_py.errors import InvalidInputError
from ailia_py.tools.functions import ToolFunction
from support.scripted import script
from support.tiny import tiny_llama


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results(history):
    return [message["content"] for message in history if message["role"] == "tool"]


@pytest.fixture(scope="module")
def engine():
    return Engine(load_model(tiny_llama().gguf(), "cpu", "float32"))


@pytest.fixture
def loop(engine, monkeypatch):
    """Runs the loop on a model that gives these replies."""

    def run(replies, functions, messages="Go.", model=engine, **options):
        script(monkeypatch, engine.model.tokenizer, *replies)
        return run_tools(model, messages, functions, **options)

    return run


@pytest.fixture
def pay():
    def pay(amount: int, call_id: CallId) -> str:
        pay.made.append((amount, call_id))
        return "paid"

    pay.made = []
    return pay


class Place(BaseModel):
    city: str


def test_the_schema_comes_from_the_signature():
    def book(
        place: "Place",
        json: Annotated[int, Field(ge=1, description="Guests")],
        id: CallId,
        secret: str,
        _kind: Literal["a", "b"] = Field("a", description="Kind"),
    ):
        """Book a room."""

    tool = ToolFunction("book", functools.partial(book, secret="ours"))
    definition = tool.definition["function"]
    assert definition["description"] == "Book a room."
    assert definition["parameters"]["required"] == ["place", "json"]
    assert definition["parameters"]["properties"] == {
        "place": {"$ref": "#/$defs/Place"},
        "json": {"type": "integer", "minimum": 1, "description": "Guests"},
        "_kind": {"type": "string", "enum": ["a", "b"], "default": "a", "description": "Kind"},
    }
    given = '{"place": {"city": "Oslo"}, "json": 2'
    expected = {"place": Place(city="Oslo"), "json": 2, "_kind": "a", "id": "7"}
    assert tool.arguments(given + "}", "7") == expected
    for hidden in ("id", "secret"):
        with pytest.raises(InvalidInputError, match=hidden):
            tool.arguments(f'{given}, "{hidden}": "theirs"}}', "7")


def test_functions_that_cannot_be_tools(engine):
    def untyped(x): ...
    def variadic(*x: int): ...
    def opaque(x: threading.Thread): ...

    for function, cause in [
        (untyped, "no type"),
        (variadic, "variadic"),
        (opaque, "Thread"),
        (lambda: 1, "no name"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            run_tools(engine, "Go.", [function])


def test_rounds_on_an_ailia_llm_with_an_abandoned_reply(loop):
    async def next_day(day: datetime.date):
        return {"day": day + datetime.timedelta(1)}

    llm = AiliaLLM()
    llm.open(tiny_llama().gguf(), weights="float32")
    question = [{"role": "user", "content": "When?"}]
    next(llm.generate(question))
    history = loop([call("next_day", day="2024-02-28"), "Soon."], [next_day], question, llm)
    assert [message["role"] for message in history] == ["user", "assistant", "tool", "assistant"]
    assert results(history) == ['{"day":"2024-02-29"}'] and history[-1]["content"] == "Soon."
    assert len(messages_from_json(history)) == 4 and len(question) == 1


def test_errors_go_back_to_the_model(loop, engine, monkeypatch, pay):
    def fail() -> None:
        raise KeyError("sku")

    monkeypatch.setattr(engine.chat, "constraint", lambda prompt: None)
    calls = [call("eval", x="1"), call("pay", amount="lots"), call("pay", amount=9), call("fail")]
    history = loop(["".join(calls), "Sorry."], [pay, fail], approve=lambda r: r.name != "pay")
    causes = "no function eval", "amount: Input should be", "not approved", "KeyError: 'sku'"
    for result, cause in zip(results(history), causes, strict=True):
        assert result.startswith("Error: ") and cause in result
    assert not pay.made


def test_an_async_refusal_is_a_refusal(loop, pay):
    async def refuse(request):
        return False

    loop([call("pay", amount=1), "No."], [pay], approve=refuse)
    assert not pay.made


def test_an_unfinished_reply_runs_no_call(loop, engine, pay):
    whole = call("pay", amount=1)
    limit = len(engine.model.tokenizer.encode(whole + whole)) - 3
    with pytest.raises(ToolLoopError) as caught:
        loop([whole + whole], [pay], max_tokens=limit)
    assert caught.value.reason == "length" and len(caught.value.history) == 1
    assert not pay.made and not engine.running


def test_ids_are_distinct_and_repeat_only_with_the_run_id(loop, pay):
    twice = [call("pay", amount=1)] * 2
    history = loop([*twice, "Done."], [pay], run_id="order 7")
    with pytest.raises(ToolLoopError) as caught:
        loop(twice[:1], [pay], run_id="order 7", max_rounds=1)
    assert caught.value.reason == "rounds"
    assert loop([twice[1], "Done."], [pay], caught.value.history, run_id="order 7") == history
    loop([twice[0], "Done."], [pay])
    ids = [id for _, id in pay.made]
    assert ids[:2] == ids[2:4] == [history[2]["tool_call_id"], history[4]["tool_call_id"]]
    assert len(set(ids)) == 3


def test_a_long_result_is_cut_and_a_full_context_keeps_the_history(loop):
    def read(n: int) -> str:
        return "\ud800" + "語" * n

    [result] = results(loop([call("read", n=999), "Ok"], [read], max_result_length=60))
    assert len(result) == 60 and "1,000 characters" in result
    with pytest.raises(ToolLoopError) as caught:
        loop([call("read", n=3000)], [read])
    assert caught.value.reason == "context" and len(results(caught.value.history)) == 1


def test_no_call_starts_after_the_time_limit(loop, pay, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 1000.0 * len(pay.made))
    with pytest.raises(ToolLoopError) as caught:
        loop([call("pay", amount=1) + call("pay", amount=2)], [pay], timeout=10)
    assert caught.value.reason == "time" and len(pay.made) == 1
    assert "did not run" in results(caught.value.history)[1]


def test_a_call_that_hangs_is_left_behind(loop):
    release = threading.Event()
    history = loop([call("hang"), "Oh."], {"hang": lambda: release.wait()}, call_timeout=0.01)
    release.set()
    assert "no result after 0.01 s" in results(history)[0]


@pytest.mark.slow
def test_smollm_looks_up_the_stock(smollm_large):
    asked = []

    def lookup_stock(sku: str) -> dict:
        """Look up how many items of a product are in stock."""
        asked.append(sku)
        return {"sku": sku, "in_stock": 12}

    engine, question = Engine(load_model(smollm_large)), "How many DEMO-1 items are in stock?"
    history = run_tools(engine, question, [lookup_stock], sampling=Sampling(temperature=0))
    assert asked == ["DEMO-1"] and "12" in history[-1]["content"]
