"""How jobs share the engine's slots. No HTTP, so each step can be counted."""

import pytest

from ailia_py.engine import Engine
from ailia_py.server import CHAT_URL, COMPLETION_URL, Dispatcher, Service
from support.serving import HELLO

FOUR_TOKENS = {"max_tokens": 4, "logit_bias": {"100": 100}}
MANY_CHOICES = CHAT_URL, {"messages": HELLO, "n": 128}
MANY_PROMPTS = COMPLETION_URL, {"prompt": [[5, 10 + index] for index in range(128)]}


def add(dispatcher, url, body):
    dispatcher.add(job := Service(dispatcher.engine, "tiny").job(url, FOUR_TOKENS | body))
    return job


def run(dispatcher, steps):
    for _ in range(steps):
        dispatcher.step()


@pytest.mark.parametrize("parallel", [1, 4])
@pytest.mark.parametrize("large", [MANY_CHOICES, MANY_PROMPTS], ids=["n", "prompts"])
def test_one_token_does_not_wait_for_128_choices(llama_model, parallel, large):
    dispatcher = Dispatcher(Engine(llama_model, parallel=parallel))
    many = add(dispatcher, *large)
    run(dispatcher, 3)
    assert len(many.running) == parallel
    one = add(dispatcher, CHAT_URL, {"messages": HELLO, "max_tokens": 1})
    run(dispatcher, 8)
    assert one.done and one.response()["usage"]["completion_tokens"] == 1
    assert many.running and not many.done


def test_large_jobs_share_the_slots_evenly_and_both_finish(llama_model):
    dispatcher = Dispatcher(Engine(llama_model, parallel=4))
    body = {"prompt": [[5, 10 + index] for index in range(12)]}
    first = add(dispatcher, COMPLETION_URL, body)
    run(dispatcher, 1)
    second = add(dispatcher, COMPLETION_URL, body)
    run(dispatcher, 5)
    assert len(first.running) == len(second.running) == 2
    while dispatcher.jobs:
        dispatcher.step()
    assert first.response()["choices"] == second.response()["choices"]
    assert first.usage()["completion_tokens"] == 48


def test_a_failed_step_spares_a_job_that_the_engine_kept_waiting(llama_model):
    engine = Engine(llama_model)
    engine.parallel = 2  # it is given two replies and runs one, as when its cache is full
    dispatcher = Dispatcher(engine)
    running, waiting = (add(dispatcher, CHAT_URL, {"messages": HELLO}) for _ in range(2))
    with llama_model.register_forward_hook(lambda *_: 1 / 0):
        dispatcher.step()
    run(dispatcher, 4)
    assert running.error.status == 500
    assert waiting.done and waiting.response()["usage"]["completion_tokens"] == 4
