"""Steps are padded to a few captured shapes. That logic needs no GPU, so here the CPU does it."""

import random

import pytest
import torch

pytest.importorskip("triton")

from ailia_kernels import ops, reference
from ailia_kernels.cuda import graph
from ailia_py import Engine, Sampling, load_model
from ailia_py.chat import Prompt
from ailia_py.engine import Sampler, scheduler
from ailia_py.engine.runner import Runner
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_families import tiny_lfm2


@pytest.fixture
def captures(monkeypatch):
    """Pads as CUDA does, with the reference for kernels. Lists the steps that were captured."""
    captured = []

    def capture(function, beside):
        captured.append(function)
        return function(), function

    own = {"captured_shape": graph.captured_shape, "capture": capture}
    monkeypatch.setattr(
        ops, "_implementation", lambda name, _: own.get(name) or getattr(reference, name)
    )
    monkeypatch.setattr(scheduler, "_QUEUING_DEVICES", {"cpu"})
    return captured


def serve(engine, requests, longest):
    """Requests of random lengths, arriving at random."""
    chance, replies = random.Random(0), []
    while len(replies) < requests or engine.running or engine.waiting:
        while len(replies) < requests and chance.random() < 0.6:
            ids = [chance.randrange(120, 450) for _ in range(chance.randint(1, longest))]
            limits = {"max_tokens": chance.randint(1, 8), "stop_ids": ()}
            replies.append(engine.submit(Prompt(ids), Sampling(temperature=0), **limits))
        engine.step()
    return replies


@pytest.mark.parametrize("tiny", [tiny_llama, tiny_gemma4, tiny_lfm2])
@torch.no_grad()
def test_cuda_padding_changes_no_reply(tiny, captures):
    model = load_model(tiny().gguf(), "cpu", "float32")
    for reply in serve(Engine(model, parallel=5, chunk=24), requests=8, longest=40):
        logits = model(torch.tensor([reply.sequence]))[0, len(reply.prompt.ids) - 1 : -1]
        assert reply.tokens == logits.argmax(-1).tolist()
    assert captures


def test_cuda_steps_of_a_random_load_are_replays_after_the_warm_up(captures, monkeypatch):
    forwards, replays = [], []

    def forward(runner, table, wanted=None):
        forwards.append(1)
        return torch.zeros(table.shape[1] if wanted is None else len(wanted), 512), None

    monkeypatch.setattr(Runner, "_forward", forward)
    monkeypatch.setattr(
        Runner, "replay", lambda *a, replay=Runner.replay: replays.append(1) or replay(*a)
    )
    engine = Engine(load_model(tiny_llama().gguf(), "cpu"), parallel=32)
    engine.warm_up()
    warm = len(captures)
    serve(engine, requests=200, longest=900)
    assert len(replays) == len(forwards) > 400
    assert len(captures) - warm <= 0.01 * (len(replays) - warm)


def test_cuda_sampling_together_draws_what_each_would_alone():
    settings = [
        Sampling(seed=1, temperature=2, min_p=0.4, repetition_penalty=2, repeat_last_n=5),
        Sampling(temperature=0),
        Sampling(top_k=0, top_p=1, temperature=2, seed=2),
        Sampling(top_k=100, temperature=2, seed=3, logit_bias={7: 3.0}),
        Sampling(top_k=5, temperature=3, seed=4, frequency_penalty=1),
    ]
    together, alone = ([Sampler(each) for each in settings] for _ in range(2))
    masks = [None, torch.arange(300) % 2 == 0, None, None, torch.arange(300) > 290]
    for logits in torch.randn(20, 5, 300, generator=torch.Generator().manual_seed(0)):
        tokens = Sampler.pick_together(together, logits, masks).tolist()
        assert tokens == [each(*row) for each, *row in zip(alone, logits, masks, strict=True)]
        for sampler, token in zip(together + alone, tokens * 2, strict=True):
            sampler.accept(token)
