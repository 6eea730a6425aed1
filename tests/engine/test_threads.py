"""Threads take turns, and each gets the reply that it gets alone."""

import threading

import pytest

from ailia_py import Engine, Sampling, generate, load_model
from ailia_py.chat import Prompt
from ailia_py.engine.locks import FairLock
from support.threads import PATIENCE, together
from support.tiny import tiny_gemma4

GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def model():
    return load_model(tiny_gemma4().gguf(), "cpu", "float32")


def ids_of(number):
    return [120, 121, 122, *range(130 + number, 140 + 4 * number)]


@pytest.mark.parametrize("parallel", [1, 5])
def test_eight_threads_on_one_engine(model, parallel):
    def answer(engine, number):
        prompt, sampling = Prompt(ids_of(number)), Sampling(temperature=number % 2, seed=number)
        if number == 7:
            engine.clear_cache()
        if number < 4:
            return list(engine.stream(engine.submit(prompt, sampling, max_tokens=8)))
        updates = engine.reply(prompt, sampling, max_tokens=8)
        return [update.token for update in updates if update.finish is None]

    unshared = Engine(model)
    alone = [answer(unshared, number) for number in range(8)]
    assert len(set(map(tuple, alone))) == 8
    engine = Engine(model, parallel=parallel, chunk=16)
    assert together(8, lambda number: answer(engine, number)) == alone
    assert not engine.running and not engine.waiting


def test_generate_from_several_threads_computes_one_step_at_a_time():
    model = load_model(tiny_gemma4().gguf("Q4_K_M"), "cpu")

    def answer(number):
        return generate(model, ids_of(number), max_tokens=6).ids

    assert together(4, answer) == [answer(number) for number in range(4)]
    events = []
    model.register_forward_pre_hook(lambda *_: events.append("in"))
    model.register_forward_hook(lambda *_: events.append("out"))
    together(4, answer)
    assert events and events == ["in", "out"] * (len(events) // 2)


def test_a_short_reply_passes_a_long_one_that_another_thread_then_cancels(model):
    engine = Engine(model, parallel=2)
    long = engine.reply(Prompt(ids_of(0)), Sampling(logit_bias={130: 100}))
    long.read()

    def work(number):
        if number == 0:
            return long.result()
        engine.reply(Prompt(ids_of(1)), GREEDY, max_tokens=2).result()
        return long.cancel()

    together(2, work)
    assert long.finish == "cancelled"


def test_the_lock_goes_to_the_thread_that_waits():
    lock, order = FairLock(), []

    def wait():
        with lock:
            order.append("waiter")

    waiter = threading.Thread(target=wait, daemon=True)
    with lock:
        waiter.start()
        while not lock._next_in_line.locked():
            waiter.join(0.001)
            assert waiter.is_alive()
        with lock:  # its holder does not queue
            order.append("nested")
    with lock:
        order.append("again")
    waiter.join(PATIENCE)
    assert order == ["nested", "waiter", "again"]
