from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ailia_py.engine import Sampler, Sampling
from ailia_py.engine.sampling import largest
from ailia_py.errors import BrokenFileError, InvalidInputError

seeds = st.integers(0, 2**31)


def random_logits(size, seed):
    return 3 * torch.randn(size, generator=torch.Generator().manual_seed(seed))


def dense(distribution, size):
    return torch.zeros(size).index_add(0, distribution.ids, distribution.probabilities)


@given(size=st.sampled_from([5, 1000, 64 * 300]), count=st.integers(1, 70), seed=seeds)
def test_largest_is_topk(size, count, seed):
    logits = random_logits(size, seed)
    logits[:30] += 8  # several winners on one shelf
    values, ids = largest(logits, count)
    assert torch.equal(values, logits.topk(min(count, size)).values)
    assert torch.equal(logits[ids], values)


@given(
    top_k=st.sampled_from([0, 1, 40, 10**6]),
    top_p=st.sampled_from([0.0, 0.5, 0.9, 0.99, 1.0]),
    temperature=st.sampled_from([0.4, 1.0, 2.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
    seed=seeds,
)
def test_the_distribution_is_that_of_transformers(top_k, top_p, temperature, min_p, seed):
    logits = random_logits(64 * 200, seed)
    scores = logits[None]
    for warper in (
        TopKLogitsWarper(top_k or len(logits)),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
        TemperatureLogitsWarper(temperature),
    ):
        scores = warper(None, scores)
    ours = Sampler(Sampling(top_k, top_p, temperature, min_p=min_p)).distribution(logits)
    # A token at the very edge of top_p may fall either way.
    assert (dense(ours, len(logits)) - scores[0].softmax(0)).abs().sum() < 2e-3


@given(
    penalty=st.sampled_from([0.5, 1.0, 1.3]),
    window=st.sampled_from([-1, 0, 1, 6]),
    frequency=st.sampled_from([0, 0.4]),
    prompt=st.lists(st.integers(-2, 39), max_size=30),
    generated=st.lists(st.integers(0, 39), max_size=30),
    seed=seeds,
)
def test_the_repetition_penalty_is_that_of_transformers(
    penalty, window, frequency, prompt, generated, seed
):
    logits, bias = random_logits(40, seed), {3: 5.0, 4: -5.0}
    sampler = Sampler(Sampling(0, 1, 1, 0, 0, frequency, bias, 0, penalty, window))
    sampler.accept_prompt(prompt)
    for token in generated:
        sampler.accept(token)
    text = [token for token in prompt + generated if token >= 0]
    seen = torch.tensor([text if window < 0 else text[::-1][:window]], dtype=torch.long)
    scores = logits.index_add(0, torch.tensor(list(bias)), torch.tensor(list(bias.values())))
    scores = RepetitionPenaltyLogitsProcessor(penalty)(seen, scores[None])[0]
    scores -= frequency * torch.tensor(generated, dtype=torch.long).bincount(minlength=40)
    torch.testing.assert_close(dense(sampler.distribution(logits), 40), scores.softmax(0))


def assert_follows(tokens, probabilities):
    counts = Counter(tokens)
    observed = torch.tensor([counts[token] for token in range(len(probabilities))])
    expected = probabilities * len(tokens)
    assert (observed[expected == 0] == 0).all()
    assert ((observed - expected) ** 2 / expected)[expected > 0].sum() < 20.5  # p = 0.001 at 5


def test_draws_follow_the_distribution_and_the_mask():
    logits, allowed = torch.tensor([1.0, 0, 9, 2, -1, 0.5]), torch.arange(6) != 2
    sampler = Sampler(Sampling(0, 1, 1))
    tokens = [sampler(logits, allowed) for _ in range(3000)]
    assert_follows(tokens, logits.masked_fill(~allowed, -torch.inf).softmax(0))


def test_verified_drafts_follow_the_target():
    sampler = Sampler(Sampling(4, 1, 1))
    target = sampler.distribution(torch.tensor([1.0, 0, 1.5, 2, -1, -2]))
    draft = sampler.distribution(torch.tensor([2.0, -3, 0, 1, 1, -2]))
    tokens = [sampler.verify(target, draft, sampler.draw(draft)) for _ in range(3000)]
    assert_follows(tokens, dense(target, 6))


def test_the_seed_decides():
    def draws(seed):
        sampler = Sampler(Sampling(seed=seed))
        return [sampler(torch.zeros(30)) for _ in range(20)]

    assert draws(1) == draws(1) != draws(2)
    assert draws(None) != draws(None)


def test_biases_and_penalties():
    logits = torch.tensor([3.0, 2.0, 0.0])
    assert Sampler(Sampling(temperature=0, logit_bias={2: 3.5}))(logits) == 2
    sampler, tokens = (
        Sampler(Sampling(temperature=0, presence_penalty=0.3, frequency_penalty=0.4)),
        [],
    )
    for _ in range(3):
        tokens.append(sampler(logits))
        sampler.accept(tokens[-1])
    assert tokens == [0, 0, 1]
    assert logits.tolist() == [3, 2, 0]


@pytest.mark.parametrize("temperature", [0, 1e-45, 1])
def test_logits_that_are_not_numbers_are_reported(temperature):
    sampler = Sampler(Sampling(temperature=temperature))
    assert sampler(torch.tensor([0.0, 50.0])) == 1
    with pytest.raises(BrokenFileError, match="not numbers"):
        sampler(torch.full((100,), torch.nan))


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": -1},
        {"top_p": 1.5},
        {"top_p": float("nan")},
        {"temperature": float("inf")},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"repeat_last_n": -2},
        {"repeat_last_n": 1.5},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InvalidInputError):
        Sampling(**settings)
