"""The reply loop, as Python users see it. tests/server covers it through HTTP."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ailia_py import Engine, Sampling, generate, load_model
from ailia_py.chat import Message, Prompt, fold
from ailia_py.engine.stop_strings import StopFilter
from ailia_py.errors import ContextFullError, InvalidInputError, ReplyParseError, StateError
from support.scripted import script
from support.tiny import tiny_gemma4

HELLO = [Message("user", ("Hello",))]
THOUGHT = "<|channel>thought\nNo END here<channel|>"


@pytest.fixture(scope="module")
def model():
    return load_model(tiny_gemma4().gguf(), "cpu", "float32")


@pytest.fixture
def say(model, monkeypatch):
    return lambda *replies: script(monkeypatch, model.tokenizer, *replies)


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5)))
def test_stops_do_not_depend_on_the_pieces(pieces, stops):
    text, stop_filter, passed = "".join(pieces), StopFilter(stops), ""
    for piece in pieces:
        passed += "" if stop_filter.stopped else stop_filter.feed(piece)
    heads = (text[:end] for end in range(len(text) + 1))
    cuts = ([head.removesuffix(stop) for stop in stops if head.endswith(stop)] for head in heads)
    assert passed + stop_filter.flush() == min(next(filter(None, cuts), [text]), key=len)


def test_waiting_and_polling_give_the_same_updates(model, say):
    say(f"{THOUGHT}日本 EN END more")
    engine = Engine(model)
    prompt, options = engine.prompt(HELLO, thinking=True), {"stop": "END", "top_logprobs": 0}
    waited = list(first := engine.reply(prompt, **options))
    say(f"{THOUGHT}日本 EN END more")
    engine.clear_cache()
    second, polled = engine.reply(prompt, **options), []
    assert second.poll() == []
    while second.finish is None:
        engine.step()
        polled += second.poll()
    assert polled == waited and not engine.running

    assert (first.message.reasoning, first.message.text) == ("No END here", "日本 EN ")
    assert first.message == first.checked_message() == fold(e for u in waited for e in u.events)
    assert (first.finish, first.stop_string) == ("stop", "END")
    assert [update.finish for update in waited] == [None] * len(first.tokens) + ["stop"]
    assert [update.token for update in waited] == [*first.tokens, None]
    thought = len(model.tokenizer.encode(THOUGHT))
    assert first.usage == (len(prompt.ids), 0, len(first.tokens), thought)
    scored = [score.token for update in waited for score in update.scored]
    assert model.tokenizer.decode(scored).startswith("日本 EN ")


def test_a_reader_that_is_behind_stops_where_it_would_have(model, say):
    say("one END two")
    engine = Engine(model)
    reply = engine.reply(engine.prompt(HELLO), stop=["END"])
    list(engine.stream(reply.generation))
    assert reply.result().text == "one "
    assert model.tokenizer.decode(reply.tokens) == "one END"


def test_a_limit_releases_what_might_have_been_a_stop_string(model, say):
    say("one END")
    engine, limit = Engine(model), len(model.tokenizer.encode("one EN"))
    reply = engine.reply(engine.prompt(HELLO), stop="END", max_tokens=limit)
    assert "".join(update.text for update in reply) == "one EN"
    assert (reply.finish, reply.stop_string) == ("length", None)
    assert reply.read() == (None, (), (), "length")


def test_leaving_early_cancels_and_an_open_thought_is_no_whole_message(model, say):
    say(THOUGHT)
    engine = Engine(model)
    reply = engine.reply(engine.prompt(HELLO, thinking=True))
    for update in reply:
        if update.events:
            break
    assert not engine.running
    assert "No".startswith(reply.result().reasoning) and reply.finish == "cancelled"
    with pytest.raises(ReplyParseError, match="inside a thought"):
        reply.checked_message()


def test_the_limit_that_cut_a_reply_off_is_named(model):
    engine, endless = Engine(model, n_ctx=8), Sampling(logit_bias={130: 100})
    (whole := engine.reply(Prompt([5, 6]), endless)).result()
    with pytest.raises(ContextFullError, match="filled the context at 8 tokens"):
        whole.raise_if_context_full()
    (early := engine.reply(Prompt([5, 6]), endless)).read()
    early.generation.end("context")
    early.result()
    with pytest.raises(ContextFullError, match="filled the cache memory at 3 tokens"):
        early.raise_if_context_full()


def test_a_failed_step_is_an_error_for_every_reply_in_it(model):
    engine = Engine(model, parallel=2)
    first, second = (engine.reply(Prompt([5, token])) for token in (6, 7))
    with model.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        first.result()
    with pytest.raises(StateError, match="ZeroDivisionError"):
        second.result()


@pytest.mark.parametrize("stop", [7, b"END", ["END", None]])
def test_a_bad_stop_string_queues_nothing(model, stop):
    engine = Engine(model)
    with pytest.raises(InvalidInputError, match="stop must be a string"):
        engine.reply(Prompt([5]), stop=stop)
    assert not engine.waiting


def test_generate_takes_stop_strings(model, say):
    say("one END two")
    reply = generate(model, HELLO, stop="END", stream=True)
    assert ("".join(reply), reply.text, reply.finish) == ("one ", "one ", "stop")


def answer(model, say, text, **options):
    say(text)
    engine = Engine(model)
    reply = engine.reply(engine.prompt(HELLO, thinking=True), **options)
    streamed = fold(event for update in reply for event in update.events)
    assert (streamed.text, streamed.reasoning) == (reply.message.text, reply.message.reasoning)
    return reply


@pytest.mark.parametrize(
    ("said", "stop", "text", "matched"),
    [
        ("one<|turn>user two", ["<|turn>"], "one", "<|turn>"),
        ("one\n<|turn>user two", ["\n<|turn>user"], "one", "\n<|turn>user"),
        ("one<|turn>model<|turn>user two", ["<|turn>user"], "onemodel", "<|turn>user"),
        ("one<mask><|turn> two", ["<mask><|turn>"], "one", "<mask><|turn>"),
        ("one<|turn>", ["<|turn>user"], "one", None),
        ("one<|turn> two", ["turn", "<", "<|turn>user"], "one two", None),
        ("one EN<mask>D two", ["END"], "one ", "END"),
        (f"{THOUGHT}one", ["<channel|>"], "", "<channel|>"),
        ("one<|tool_call>call:f{}<tool_call|>", ["<|tool_call>"], "one", "<|tool_call>"),
    ],
)
def test_a_stop_string_may_spell_special_tokens(model, say, said, stop, text, matched):
    reply = answer(model, say, said, stop=stop)
    assert (reply.message.text, reply.stop_string, reply.finish) == (text, matched, "stop")
    assert not reply.message.tool_calls


def test_a_stop_token_may_follow_a_call_but_not_cut_it(model, say):
    call = '<|tool_call>call:f{a:<|"|>x<mask><|"|>}<tool_call|>'
    reply = answer(model, say, call * 2, stop=['<|"|>', "<mask>", "<tool_call|>"])
    assert [each.arguments for each in reply.checked_message().tool_calls] == ['{"a":"x"}']
    assert reply.stop_string == "<tool_call|>"


def test_special_tokens_are_text_on_request(model, say):
    said = "<|channel>thought\nSee <mask><channel|><|image> <mask> one<image|>"
    said += "<|tool_call>call:f{}<tool_call|>"
    hidden = answer(model, say, said).message
    assert (hidden.reasoning, hidden.text) == ("See", "one")
    shown = answer(model, say, said, skip_special_tokens=False).message
    assert (shown.reasoning, shown.text) == ("See <mask>", "<|image> <mask> one<image|>")
    assert [call.name for call in shown.tool_calls] == ["f"]
    cut = answer(model, say, said, skip_special_tokens=False, stop="<image|>")
    assert cut.message.text == "<|image> <mask> one"
