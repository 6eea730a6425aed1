"""How jobs share the engine's slots. No HTTP, so each step can be counted."""

import pytest

from ailia_py import load_model, load_projector
from ailia_py.engine import Engine
from ailia_py.server import CHAT_URL, COMPLETION_URL, Dispatcher, Service
from support.protocols import PICTURE
from support.serving import HELLO
from support.tiny import tiny_gemma4

FOUR_TOKENS = {"max_tokens": 4, "logit_bias": {"100": 100}}
MANY_CHOICES = CHAT_URL, {"messages": HELLO, "n": 128}
MANY_PROMPTS = COMPLETION_URL, {"prompt": [[5, 10 + index] for index in range(128)]}
IMAGE = {"type": "image_url", "image_url": {"url": PICTURE}}
LOOK = {"messages": [{"role": "user", "content": [IMAGE]}], "temperature": 0, "logit_bias": {}}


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


@pytest.fixture
def seeing():
    """A dispatcher, and a list of calls to make, one before each block of its vision encoder."""
    tiny, calls = tiny_gemma4(), []
    projector = load_projector(tiny.mmproj(), "cpu", "float32", image_tokens=16)
    for block in projector.vision.blk:
        block.register_forward_pre_hook(lambda *_: calls.pop(0)() if calls else None)
    model = load_model(tiny.gguf(), "cpu", "float32")
    return Dispatcher(Engine(model, projector, parallel=3)), calls


def test_replies_go_on_and_start_while_an_image_is_encoded(seeing):
    dispatcher, calls = seeing
    alone = add(dispatcher, CHAT_URL, LOOK)
    run(dispatcher, 4)
    old, later, seen = add(dispatcher, CHAT_URL, {"messages": HELLO, "max_tokens": 9}), [], []
    dispatcher.step()

    def arrive():
        later.extend(add(dispatcher, CHAT_URL, b) for b in (LOOK, *[{"messages": HELLO}] * 2))

    calls += arrive, lambda: seen.extend(job.usage()["completion_tokens"] for job in (old, *later))
    looking = add(dispatcher, CHAT_URL, LOOK)
    dispatcher.step()
    assert seen == [3, 0, 1, 0]  # the second image waits, and the last slot is kept for the first
    assert len(looking.running) == 1 and len(dispatcher.engine.running) == 3
    while dispatcher.jobs:
        dispatcher.step()
    assert looking.response()["choices"] == alone.response()["choices"]
    assert all(job.response()["usage"]["completion_tokens"] == 4 for job in later)


def test_a_failure_while_an_image_is_encoded_stays_with_its_own_job(seeing):
    dispatcher, calls = seeing
    text = add(dispatcher, CHAT_URL, {"messages": HELLO, "max_tokens": 9})
    dispatcher.step()
    calls.append(lambda: 1 / 0)
    broken = add(dispatcher, CHAT_URL, LOOK)
    dispatcher.step()
    assert broken.error.status == 500 and not text.done

    hook = dispatcher.engine.model.register_forward_hook(lambda *_: 1 / 0)
    calls.append(hook.remove)
    looking = add(dispatcher, CHAT_URL, LOOK)
    run(dispatcher, 4)
    assert text.error.status == 500 and looking.response()["usage"]["completion_tokens"] == 4
