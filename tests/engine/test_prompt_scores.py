"""A prompt's log-probabilities are transformers', whatever is cached, batched or preempted."""

import random

import pytest
import torch

from ailia_py import Engine, Sampling, load_model
from ailia_py.chat import Prompt
from ailia_py.engine import planner, scheduler
from ailia_py.engine.runner import Runner
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_qwen35 import tiny_qwen35

GREEDY = Sampling(temperature=0)
IDS = random.Random(0).choices(range(120, 450), k=150)
KINDS = {"attention": tiny_llama, "sliding": tiny_gemma4, "recurrent": tiny_qwen35}


@pytest.fixture(scope="module", params=KINDS)
def pair(request):
    """A model, and transformers' log-probabilities for `IDS`."""
    tiny = KINDS[request.param]()
    with torch.no_grad():
        expected = tiny.reference(torch.tensor([IDS])).logits[0].log_softmax(1)
    return load_model(tiny.gguf(), "cpu", "float32"), expected


def submit(engine, ids=IDS, count=3, **options):
    return engine.submit(Prompt(ids), GREEDY, max_tokens=count, stop_ids=(), **options)


def check(generation, expected):
    ids, scores = generation.prompt.ids, generation.prompt_logprobs
    rows = expected[: len(ids) - 1]
    chosen = rows[range(len(rows)), ids[1:]].tolist()
    assert [each.chosen for each in scores] == pytest.approx(chosen, abs=1e-3)
    assert [each.top[0][1] for each in scores] == pytest.approx(rows.amax(1).tolist(), abs=1e-3)


@pytest.mark.parametrize("queues", [set(), {"cpu"}], ids=["plain", "looking ahead"])
def test_beside_a_cached_copy_and_a_running_reply(pair, queues, monkeypatch):
    model, expected = pair
    monkeypatch.setattr(scheduler, "_QUEUING_DEVICES", queues)
    engine = Engine(model, parallel=2, chunk=160)
    plain = list(engine.stream(submit(engine, count=12)))
    running = submit(engine, count=12)
    engine.wait_for_token(running, 2)
    scored = submit(engine, top_logprobs=1, score_prompt=True)
    assert list(engine.stream(scored)) == plain[:3]
    assert list(engine.stream(running)) == plain
    check(scored, expected)


def test_preempted_half_way_and_a_few_rows_at_a_time(pair, monkeypatch):
    model, expected = pair
    wanted, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *a: wanted.append(a[1][0].wanted) or run(*a))
    monkeypatch.setattr(planner, "_SCORED_ROWS", 40)
    engine = Engine(model)
    scored = submit(engine, count=0, top_logprobs=1, score_prompt=True)
    engine.step()
    engine.clear_cache()  # set aside, and its pages lost
    engine.step()
    engine._scheduler.planner.set_aside()  # set aside, and its pages kept
    assert (list(engine.stream(scored)), scored.finish) == ([], "length")
    assert (max(wanted), sum(wanted)) == (40, len(IDS) - 1)
    check(scored, expected)


def test_with_drafts():
    model = load_model(tiny_qwen35().gguf(), "cpu", "float32")
    plain, drafting = Engine(model), Engine(model)
    drafting.load_assistant(model.path)
    a, b = (submit(each, IDS[:30], 6, score_prompt=True) for each in (plain, drafting))
    assert (list(plain.stream(a)), 0) == (list(drafting.stream(b)), not b.drafted)
    ours, theirs = ([score.chosen for score in each.prompt_logprobs] for each in (a, b))
    assert (len(ours), ours) == (29, pytest.approx(theirs, abs=1e-4))


@pytest.mark.parametrize("length", [1, 2])
def test_the_shortest_prompts(pair, length):
    engine = Engine(pair[0])
    scored = submit(engine, IDS[:length], 0, top_logprobs=1, score_prompt=True)
    assert not list(engine.stream(scored))
    check(scored, pair[1])
