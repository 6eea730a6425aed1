"""Text, sampling and usage, as OpenAI's own package reads them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from openai.types import Completion

from ailia_py.chat import messages_from_json
from ailia_py.engine import Engine, Sampling
from ailia_py.engine.runner import Runner
from ailia_py.server import COMPLETION_URL
from support.chat import user
from support.serving import events_of
from support.tiny import tiny_llama

# The package calls its own client for /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def text_of(completion):
    return completion.choices[0].message.content


def test_models_say_what_they_support(llama, gemma):
    [card] = llama.client.models.list().data
    assert (card.id, card.context_length) == ("tiny", 2048)
    assert card.capabilities == {"tools": True, "vision": False, "audio": False, "thinking": False}
    assert all(gemma.client.models.retrieve("owner/any").capabilities.values())


def test_greedy_answers_in_a_batch_equal_single_ones(llama, llama_model):
    histories = [[user(f"Question {i} " + "and more " * (i * i))] for i in range(10)]
    alone = Engine(llama_model, threads=1)

    def from_library(history):
        alone.clear_cache()
        prompt = alone.prompt(messages_from_json(history))
        parser = alone.chat.parser(prompt)
        for token in alone.stream(alone.submit(prompt, Sampling(temperature=0), max_tokens=24)):
            parser.feed(token)
        return parser.partial_reply().text

    expected = [from_library(history) for history in histories]
    with ThreadPoolExecutor(10) as pool:
        together = pool.map(lambda h: llama.chat(h, temperature=0, max_tokens=24), histories)
    assert list(map(text_of, together)) == expected
    assert len(set(expected)) > 1


def test_a_whole_reply_is_its_stream_joined(llama):
    fields = {"n": 3, "seed": 5, "temperature": 1.5, "max_tokens": 20}
    whole = llama.chat(**fields, logprobs=True)
    *chunks, last = llama.chat(
        **fields, logprobs=True, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [part.finish_reason for part in own if part.finish_reason] == [choice.finish_reason]
        tokens = [entry.token for part in own if part.logprobs for entry in part.logprobs.content]
        assert tokens == [entry.token for entry in choice.logprobs.content]
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_only_a_seed_repeats_an_answer(llama):
    def answer(**fields):
        return text_of(llama.chat(temperature=2, max_tokens=12, **fields))

    assert answer(seed=-2) == answer(seed=-2) != answer(seed=1)
    assert len({answer() for _ in range(3)}) > 1


@pytest.mark.parametrize(
    "limits", [{"max_tokens": 3}, {"max_completion_tokens": 3, "max_tokens": 9}]
)
def test_token_limits(llama, limits):
    llama.say("a long answer " * 9)
    reply = llama.chat(**limits)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 3)


def test_the_context_ends_a_reply(llama):
    llama.say("a long answer " * 9)
    reply = llama.client.completions.create(model="", prompt=[7] * 2045, max_tokens=50)
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 2048)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("EN D", "日本 EN "), (["zzz", "本 E"], "日"), ("done!", "日本 EN EN D done"), ("日", "")],
)
def test_stop_strings_span_tokens(llama, stop, expected):
    llama.say(*["日本 EN EN D done"] * 2)
    [choice] = llama.chat(stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    chunks = llama.chat(stop=stop, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_logprobs_are_those_of_transformers(llama, llama_model):
    ids, tokenizer = [5, 80, 91, 300], llama_model.tokenizer
    llama.say("abc def")
    [choice] = llama.client.completions.create(model="", prompt=ids, logprobs=2).choices
    said = tokenizer.encode("abc def")
    logits = tiny_llama().reference(torch.tensor([ids + said])).logits[0, len(ids) - 1 : -1]
    expected, scores = logits.log_softmax(-1), choice.logprobs
    assert scores.token_logprobs == pytest.approx(expected[range(len(said)), said], abs=1e-4)
    best = [max(top.values()) for top in scores.top_logprobs]
    assert best == pytest.approx(expected.amax(-1), abs=1e-4)
    assert [
        choice.text[at:][: len(t)] for at, t in zip(scores.text_offset, scores.tokens, strict=True)
    ] == scores.tokens


def test_logprobs_spell_the_content_and_not_the_thought(gemma):
    gemma.say("<|channel>thought\nHm<channel|>é 日本 STOP")
    [choice] = gemma.chat(logprobs=True, top_logprobs=3, stop="STOP").choices
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode() == choice.message.content == "é 日本 "
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}


def test_bias_and_penalties(llama, llama_model):
    [a], [b] = map(llama_model.tokenizer.encode, "ab")
    fields = {"temperature": 0, "max_tokens": 16}
    assert text_of(llama.chat(logit_bias={a: 100}, **fields)) == "a" * 16
    even = text_of(llama.chat(logit_bias={a: 100, b: 85}, frequency_penalty=2, **fields))
    assert set(even) == {"a", "b"}
    fields["max_tokens"] = 60
    assert text_of(llama.chat(presence_penalty=-2, **fields)) != text_of(llama.chat(**fields))


def test_the_next_turn_finds_its_prefix(llama):
    history = [user("A first question that no other test asks")]
    llama.say("An answer")
    first = llama.chat(history)
    history += [first.choices[0].message.model_dump(), user("More")]
    second = llama.chat(history, max_tokens=1)
    assert first.usage.prompt_tokens_details.cached_tokens < 8
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens


def test_choices_share_one_prefill(llama, monkeypatch):
    rows, run = [], Runner.run

    def counting(self, chunks, *arguments):
        rows.extend(len(chunk.ids) for chunk in chunks)
        return run(self, chunks, *arguments)

    monkeypatch.setattr(Runner, "run", counting)
    usage = llama.chat([user("Unseen words " * 20)], n=6, max_tokens=2).usage
    assert usage.prompt_tokens / 2 < sum(rows) < usage.prompt_tokens + 20


def test_thinking(gemma):
    gemma.say(*["<|channel>thought\nLet me see.<channel|>Four."] * 3)
    reply = gemma.chat(reasoning_effort="high", stop="see")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see.", "Four.")
    assert (
        0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
    )
    deltas = [chunk.choices[0].delta for chunk in gemma.chat(reasoning_effort="low", stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Let me see."
    assert gemma.chat(reasoning_effort="none").usage.prompt_tokens != reply.usage.prompt_tokens


def test_messages_as_clients_write_them(llama):
    def parts(text):
        return [{"type": "text", "text": word} for word in text.split()]

    def answer(*messages):
        reply = llama.chat(list(messages), temperature=0, max_tokens=8, store=False, user="u")
        return text_of(reply), reply.usage.prompt_tokens

    said = [("system", "Be\nbrief"), ("user", "Ann: Hi"), ("assistant", "No."), ("assistant", "")]
    assert answer(*({"role": role, "content": text} for role, text in said)) == answer(
        {"role": "developer", "content": parts("Be brief")},
        {"role": "user", "name": "Ann", "content": parts("Hi")},
        {"role": "assistant", "refusal": "No.", "content": None, "annotations": []},
        {"role": "assistant", "content": None, "tool_calls": None, "function_call": None},
    )


def test_text_completions(llama):
    llama.say(*[" one\n two"] * 5)
    fields = {"model": "", "prompt": ["A", "B"], "n": 2, "echo": True, "stop": "two"}
    reply = llama.client.completions.create(**fields)
    assert [choice.text for choice in reply.choices] == ["A one\n "] * 2 + ["B one\n "] * 2
    assert reply.usage.prompt_tokens == 2
    chunks = events_of(llama.post({"prompt": "A", "stream": True}, COMPLETION_URL))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " one\n two"
    assert Completion.model_validate(chunks[-1]).choices[0].finish_reason == "stop"
    echoed = llama.client.completions.create(model="", prompt="A", echo=True, max_tokens=0)
    assert (echoed.choices[0].text, echoed.choices[0].finish_reason) == ("A", "length")
