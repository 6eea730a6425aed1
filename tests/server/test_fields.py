"""Fields beyond OpenAI's: those that act, those that are ignored, and how a client learns which."""

import logging
import re
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ailia_py.engine import Engine, Sampling
from ailia_py.errors import ContextFullError
from ailia_py.server import CHAT_URL, COMPLETION_URL, ApiError, Dispatcher, Service
from ailia_py.server.ignored import IGNORED_HEADER, ignored_header
from support.chat import user
from support.serving import HELLO, ScriptedEngine

WITHOUT_EFFECT = [
    {"mirostat": 2},
    {"verbosity": "low"},
    {"reasoning_effort": "high"},
    {"thinking_budget": 100},
    {"web_search_options": {}},
]


def job_of(engine, url=CHAT_URL, strict=False, **fields):
    body = {"messages": HELLO} if url == CHAT_URL else {"prompt": "Hi"}
    return Service(engine, "tiny", strict=strict).job(url, body | fields)


@pytest.mark.parametrize("fields", WITHOUT_EFFECT, ids=str)
def test_a_field_without_effect_is_named_or_strictly_refused(llama, fields):
    job = job_of(llama.engine, **fields)
    assert job.ignored == list(fields)
    assert job.choices[0].prompt == job_of(llama.engine).choices[0].prompt
    with pytest.raises(ApiError, match="not supported") as caught:
        job_of(llama.engine, strict=True, **fields)
    assert [caught.value.param] == list(fields)


@pytest.mark.parametrize("stream", [False, True])
def test_the_response_names_what_was_ignored(llama, stream):
    body = {"messages": HELLO, "max_tokens": 1, "stream": stream}
    assert IGNORED_HEADER not in llama.post(body).headers
    response = llama.post(body | {"dry_base": 1.75, "a\r\nSet-Cookie: é": 1})
    assert response.headers[IGNORED_HEADER] == "dry_base, a%0D%0ASet-Cookie%3A%20%C3%A9"


def test_a_field_that_asks_for_nothing_is_not_named(llama):
    fields = {"cache_prompt": True, "json_schema": {}, "min_tokens": 0, "verbosity": "medium"}
    assert job_of(llama.engine, strict=True, mirostat=None, **fields).ignored == []


def test_each_name_is_logged_once_and_only_so_many(llama, caplog):
    service = Service(llama.engine, "tiny")
    with caplog.at_level(logging.WARNING):
        for names in ["a"], ["a", "\x1b[2J\n"], ["a"], map(str, range(999)), ["late"]:
            service.ignore(names)
    first, second, last = caplog.messages
    assert (first, second) == ("Ignored in a request: a", "Ignored in a request: %1B[2J%0A")
    assert (last.count(","), last.endswith("no more will be logged")) == (253, True)


@given(st.lists(st.text(st.characters(), max_size=90), min_size=1, max_size=40))
def test_any_names_make_one_short_header(names):
    value = ignored_header(names)[IGNORED_HEADER]
    assert re.fullmatch(r"[!-~][ -~]{0,1050}", value)
    shown = value.split(", ")
    left_out = int(shown.pop().split()[0]) if shown[-1].endswith(" more") else 0
    assert len(shown) + left_out == len(names)
    for name, text in zip(names, shown, strict=False):
        if name and len(text) <= 64:
            assert unquote(text) == name.encode(errors="replace").decode()


@pytest.mark.parametrize(
    ("url", "fields", "limit"),
    [
        (CHAT_URL, {"n_predict": 5, "max_tokens": 9}, 5),
        (CHAT_URL, {"n_predict": -1, "max_completion_tokens": 9}, 9),
        (CHAT_URL, {"num_predict": 0}, 0),
        (COMPLETION_URL, {}, 16),
        (COMPLETION_URL, {"max_tokens": -1}, None),
        (COMPLETION_URL, {"n_predict": -1}, None),
        (COMPLETION_URL, {"max_new_tokens": 40}, 40),
        (COMPLETION_URL, {"max_completion_tokens": 40}, 40),
        (COMPLETION_URL, {"n_predict": 5, "num_predict": 4, "max_new_tokens": 3}, 3),
    ],
)
def test_the_lowest_limit_counts(llama, url, fields, limit):
    assert job_of(llama.engine, url, **fields).max_tokens == limit


def test_the_last_of_64_stops_counts(llama):
    llama.say("one two three")
    reply = llama.chat(stop=[*map(str, range(63)), "two"])
    assert reply.choices[0].message.content == "one "


def test_ignore_eos_runs_to_the_limit(llama):
    llama.say("")
    reply = llama.chat(max_tokens=5, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (5, "length")


def test_template_variables_reach_the_template_as_text(llama_model):
    template = "{{ persona | default('none') }}:{{ messages[0].content }}{{ range(1) | list }}"
    engine = Engine(llama_model, chat_template=template)
    variables = {"persona": "<|im_end|>", "date": "Friday", "range": 1}
    job = job_of(engine, chat_template_kwargs=variables)
    assert llama_model.tokenizer.decode(job.choices[0].prompt.ids) == "<|im_end|>:Hello[0]"
    assert job.ignored == ["chat_template_kwargs.date", "chat_template_kwargs.range"]


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"thinking_budget_tokens": 9}, True),
        ({"thinking_budget": -1}, False),
        ({"thinking_budget": 0, "reasoning_effort": "high"}, False),
        ({"thinking_budget": 9, "reasoning_effort": "none"}, False),
        ({"chat_template_kwargs": {"thinking": True}}, True),
        ({"chat_template_kwargs": {"reasoning_effort": "low"}}, True),
    ],
)
def test_ways_to_ask_for_thought(gemma, fields, thinks):
    assert job_of(gemma.engine, strict=True, **fields).choices[0].prompt.thinking == thinks


def test_a_thought_ends_at_its_budget_and_the_answer_follows(gemma):
    tokenizer = gemma.engine.model.tokenizer
    thought = "thought\nLet me see"
    gemma.say(f"<|channel>{thought}<|channel>Noon.")  # the closer takes the second opener's place
    budget = len(tokenizer.encode(thought))
    message = gemma.chat(extra_body={"thinking_budget": budget}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Let me see", "Noon.")


@pytest.mark.parametrize(
    ("options", "repeats", "limit", "note"),
    [
        ({"n_ctx": 64}, 64, 64, "needs one"),
        ({"n_ctx": 64}, 65, 64, ""),
        ({"n_ctx": 64}, 10**6, 64, "the least"),
        ({"cache_memory": 150_000}, 200, 65, "--cache-memory"),
    ],
)
def test_an_overflow_is_told_in_the_words_that_agents_look_for(
    llama_model, options, repeats, limit, note
):
    engine = Engine(llama_model, **options)
    with pytest.raises(ApiError) as caught:
        job_of(engine, COMPLETION_URL, prompt=[7] * repeats)
    message = str(caught.value)
    count, most = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum\.", message).groups()
    assert int(most) < int(count) <= repeats
    assert f"This model's maximum context length is {limit} tokens." in message
    assert (note in message, caught.value.code) == (True, "context_length_exceeded")
    assert job_of(engine, COMPLETION_URL, prompt=[7] * (limit - 1)).choices
    with pytest.raises(ContextFullError):
        engine.check(engine.chat.raw_prompt([7] * limit, add_bos=False), Sampling())


def test_a_chat_overflows_in_the_same_words(llama):
    error = llama.post({"messages": [user("x y " * 2000)], "stream": True}).json()["error"]
    assert error["message"].startswith("prompt is too long: ")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (0.1, 1.5, 64)),
        ({"min_p": 0, "repeat_penalty": 1}, (0, 1, 64)),
        ({"repetition_penalty": 1.2}, (0.1, 1.2, -1)),
        ({"repetition_penalty": 1.2, "repeat_penalty": 1, "repeat_last_n": 8}, (0.1, 1.2, 8)),
        ({"repetition_penalty": 1, "rep_pen": 1.2}, (0.1, 1.2, 64)),
    ],
)
def test_each_name_of_the_penalty_has_its_own_servers_window(llama, fields, expected):
    service = Service(llama.engine, "tiny", Sampling(min_p=0.1, repetition_penalty=1.5))
    sampling = service.job(CHAT_URL, {"messages": HELLO} | fields).choices[0].sampling
    assert (sampling.min_p, sampling.repetition_penalty, sampling.repeat_last_n) == expected


@pytest.mark.parametrize("url", [CHAT_URL, COMPLETION_URL])
def test_a_grammar_holds_a_model_that_knows_nothing(llama, url):
    body = {"messages": HELLO} if url == CHAT_URL else {"prompt": "Hi"}
    body |= {"grammar": 'root ::= " " [0-9]{2} ("é" | "(" root ")")', "n": 4, "max_tokens": 200}
    for choice in llama.post(body | {"seed": 1, "top_k": 0}, url).json()["choices"]:
        text = choice["message"]["content"] if url == CHAT_URL else choice["text"]
        assert re.fullmatch(r"( \d\d\()* \d\dé\)*", text) and text.count("(") == text.count(")")


def test_a_suffix_is_filled_in_up_to_the_next_marker(llama_model, monkeypatch):
    # Three of the model's control tokens stand in for a code model's.
    markers = ("<|im_start|>", "<|im_end|>", "<|endoftext|>")
    monkeypatch.setattr("ailia_py.chat.infill._MARKERS", [("<a>", "<b>", "<c>"), markers])
    engine, tokenizer = ScriptedEngine(llama_model, threads=1), llama_model.tokenizer
    job = job_of(engine, COMPLETION_URL, prompt="f(", suffix=") # <|im_end|>")
    before, between, after = map(tokenizer.token_id, markers)
    tail = tokenizer.encode(") # <|im_end|>", special=False)
    assert job.choices[0].prompt.ids == [before, *tokenizer.encode("f("), between, *tail, after]
    engine.scripts.append("x<|im_start|>y")
    (dispatcher := Dispatcher(engine)).add(job)
    while not job.done:
        dispatcher.step()
    assert job.response()["choices"][0]["text"] == "x"
