"""Greedy replies through `Engine` on compiled sm_89 PTX, with graphs and steps queued ahead."""

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

import ptx
from ailia_kernels import ops, reference
from ailia_py import load_model
from ailia_py.chat import Prompt
from ailia_py.engine import Engine, Sampling, scheduler
from ailia_py.research.lora import attach_factors
from support.guessing import make_drafts_free, some_are_rejected, steered_replies
from support.low_rank import add_adapters, seeded_adapter
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_experts import tiny_mixture
from support.tiny_qwen35 import tiny_qwen35

pytestmark = ptx.needs_compiler
SLOW = pytest.mark.slow

TINY = {
    "gemma4": tiny_gemma4,
    "qwen35": tiny_qwen35,
    "experts": lambda: tiny_mixture(model_type="qwen3_moe"),
}


def linear_in_bfloat16(x, weight, bias=None, linear=F.linear):
    """The precision that the kernels promise for many tokens."""
    return linear(x.bfloat16().float(), weight.bfloat16().float(), bias)


@torch.no_grad()
def logprobs(model, prompts, replies):
    """A row for each token of each reply, computed without a cache."""
    rows = [
        model(torch.tensor([ids + reply.tokens[:-1]]))[0, len(ids) - 1 :]
        for ids, reply in zip(prompts, replies, strict=True)
    ]
    return torch.cat(rows).log_softmax(1)


def generate(path, prompts, count, drafting=False, ties=0, **settings):
    """Each prompt arrives while those before it decode. Checks the replies, and gives the card.

    Only `ties` tokens may differ from float32's, where bfloat16 products cannot tell the two apart.
    """
    with ptx.card(89) as card, pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "_QUEUING_DEVICES", {"cpu"})
        engine = Engine(load_model(path, "cpu"), n_ctx=256, parallel=len(prompts), **settings)
        if drafting:
            engine.load_assistant(path, n_draft=2)
        options = {"max_tokens": count, "stop_ids": (), "top_logprobs": 0}
        replies = []
        for ids in prompts:
            replies.append(engine.submit(Prompt(ids), Sampling(temperature=0), **options))
            engine.wait_for_token(replies[-1], 1)
        for reply in replies:
            assert len(list(engine.stream(reply))) == count
    assert card.graphs.replays > card.graphs.captures > 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops, "_implementation", lambda name, _: getattr(reference, name))
        model = load_model(path, "cpu", weights="float32")
        exact = logprobs(model, prompts, replies)
        patch.setattr(F, "linear", linear_in_bfloat16)
        rounded = logprobs(model, prompts, replies)
    tokens = torch.tensor([token for reply in replies for token in reply.tokens])
    found = torch.tensor([each.chosen for reply in replies for each in reply.logprobs])
    chosen = torch.arange(len(tokens)), tokens
    error, rounding = ((x - exact[chosen]).square().mean().sqrt() for x in (found, rounded[chosen]))
    print(f"log-probabilities are off by {error:.1e}; by {rounding:.1e} with bfloat16 products")
    others = tokens != exact.argmax(1)
    print(f"{len(tokens) - others.sum()} of {len(tokens)} tokens are those of float32")
    assert others.sum() <= ties
    assert ((rounded.amax(1) - rounded[chosen])[others] < rounding).all()
    assert error < 2 * rounding  # models differ tenfold in how much they amplify it
    assert len({token for reply in replies for token in reply.tokens}) > len(replies)
    print(f"{card.graphs.captures} captures, {card.graphs.replays} replays, {dict(card.launches)}")
    return card, [reply.tokens for reply in replies]


def prompts_of(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(10, 500, (n,), generator=generator).tolist() for n in lengths]


@pytest.mark.slow
def test_ptx_generates_with_a_tiny_llama():
    """A prompt of one token needs few kernels, and compiling them takes most of the time."""
    generate(tiny_llama().gguf("Q8_0"), prompts_of(1), 6)


@SLOW
@pytest.mark.parametrize(
    ("family", "lengths", "ties", "kernel"),
    [
        ("gemma4", (70, 19, 3), 1, "prefill"),
        ("qwen35", (70, 19, 3), 0, "delta"),
        ("experts", (70, 3), 0, "expert"),
    ],
)
def test_ptx_generates_for_several_prompts_at_once(family, lengths, ties, kernel):
    card, _ = generate(TINY[family]().gguf("Q4_K_M"), prompts_of(*lengths), 8, ties=ties)
    assert any(kernel in name for name in card.launches)


@SLOW
def test_ptx_verifies_guesses(monkeypatch):
    make_drafts_free(monkeypatch)
    path, replies = tiny_llama().gguf("Q8_0"), []
    with ptx.card(89) as card:
        monkeypatch.setattr(scheduler, "_QUEUING_DEVICES", {"cpu"})
        for lookup, draft in ((False, None), (True, None), (False, path)):
            engine = Engine(load_model(path, "cpu"), n_ctx=64, chunk=4, lookup=lookup)
            if draft:
                engine.load_draft_model(draft)
            replies += steered_replies(engine, [4], 12)
    plain, *others = replies
    assert some_are_rejected(others) and card.graphs.replays > card.graphs.captures
    for reply in others:
        assert reply.tokens == plain.tokens and reply.drafted
        error = max(
            abs(a.chosen - b.chosen) for a, b in zip(reply.logprobs, plain.logprobs, strict=True)
        )
        print(f"with drafts, log-probabilities move by up to {error:.1e}")
        assert error < 1e-3


@SLOW
def test_ptx_settles_the_tie_of_gemma4_with_exact_products():
    """The prompt that has it, in chunks too short for bfloat16."""
    generate(tiny_gemma4().gguf("Q4_K_M"), prompts_of(70, 19)[1:], 8, chunk=4)


@SLOW
def test_ptx_generates_with_drafts():
    generate(tiny_qwen35().gguf("Q4_K_M"), prompts_of(19), 8, drafting=True)


@SLOW
def test_ptx_replays_a_batch_of_different_adapters_over_an_attached_one():
    """In steps of four tokens at most, whose products are exact."""
    path, names, prompts = tiny_llama().gguf("Q8_0"), ["all", None, "wide", "head"], prompts_of(1)

    def replies(model, warm_up=False):
        add_adapters(engine := Engine(model, n_ctx=64, parallel=4, chunk=1))
        attach_factors(model, seeded_adapter(model, 7, "attn_[qv]", rank=3))
        model.requires_grad_(False)
        if warm_up:
            engine.warm_up()
            captures = card.graphs.captures
            list(engine.stream(engine.submit(Prompt(*prompts), max_tokens=3, adapter="all")))
            assert card.graphs.captures == captures > 0
        options = {"max_tokens": 7, "stop_ids": (), "top_logprobs": 0}
        greedy = Prompt(*prompts), Sampling(temperature=0)
        found = [engine.submit(*greedy, adapter=name, **options) for name in names]
        tokens = [list(engine.stream(each)) for each in found]
        return tokens, [each.chosen for reply in found for each in reply.logprobs]

    with ptx.card(89) as card, pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "_QUEUING_DEVICES", {"cpu"})
        tokens, scores = replies(load_model(path, "cpu"), warm_up=True)
    assert card.graphs.replays > 7 and card.launches["lora_expand_kernel"]
    true_tokens, true_scores = replies(load_model(path, "cpu", "float32"))
    assert tokens == true_tokens and len(set(map(tuple, tokens))) == 4
    assert scores == pytest.approx(true_scores, abs=1e-2)  # the cache is in float16


@SLOW
def test_ptx_generates_with_smollm(smollm):
    tokenizer = load_model(smollm, "cpu").tokenizer
    texts = "Rome is the capital of Italy. The capital of France is", "One, two, three,"
    _, (capital, numbers) = generate(smollm, [tokenizer.encode(text) for text in texts], 8)
    assert tokenizer.decode(capital).startswith(" Paris")
    assert tokenizer.decode(numbers).startswith(" four, five")
