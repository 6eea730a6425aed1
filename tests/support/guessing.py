"""Seeded models repeat themselves only by chance, so tests steer them, and verify every guess."""

from ailia_py import Sampling
from ailia_py.chat import Prompt
from ailia_py.engine.drafting import costs

FEW_TOKENS = dict.fromkeys([200, 201, 202], 100.0)
KINDS = [
    {"temperature": 0, "frequency_penalty": 0.3},
    {"temperature": 1},
    {"temperature": 2, "top_k": 0, "top_p": 1, "repetition_penalty": 1.01},
]


def make_drafts_free(monkeypatch):
    monkeypatch.setattr(costs.StepCosts, "time", lambda *_: 1)
    monkeypatch.setattr(costs.StepCosts, "draft_time", lambda *_: 0)
    monkeypatch.setattr(costs, "_GPU_WAIT", 0)


def steered_replies(engine, lengths, count=16):
    """A finished reply to a prompt of each length, each sampled in another way."""
    replies = [
        engine.submit(
            Prompt([200 + (index + i * i) % 5 for i in range(length)]),
            Sampling(seed=index, logit_bias=FEW_TOKENS, **KINDS[index % len(KINDS)]),
            max_tokens=count,
            top_logprobs=1 if index == 0 else None,
        )
        for index, length in enumerate(lengths)
    ]
    while engine.running or engine.waiting:
        engine.step()
    return replies


def some_are_rejected(replies):
    return 0 < sum(each.accepted for each in replies) < sum(each.drafted for each in replies)
