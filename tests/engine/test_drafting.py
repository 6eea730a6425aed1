"""Guesses, from lookup, a grammar or a small model, change a reply's speed and nothing else."""

import json
import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ailia_py import Engine, KVCache, Sampling, load_model, load_projector
from ailia_py.chat import ChatFormat, Prompt, messages_from_json, parse_response_format, parse_tools
from ailia_py.cli import execute
from ailia_py.cli.options import ModelOptions
from ailia_py.engine import Sampler
from ailia_py.engine.drafting import DraftModel
from ailia_py.engine.drafting.costs import StepCosts
from ailia_py.engine.drafting.lookup import LONGEST_MATCH, Lookup
from ailia_py.engine.runner import Chunk, Runner
from ailia_py.engine.threads import using_threads
from ailia_py.errors import ContextFullError, InvalidInputError, StateError
from support.guessing import FEW_TOKENS, make_drafts_free, some_are_rejected, steered_replies
from support.pictures import noise
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_experts import tiny_mixture
from support.tiny_families import tiny_lfm2
from support.tiny_qwen35 import tiny_qwen35

REPEATING = Sampling(temperature=0, logit_bias={200: 100.0})
KEY = "what the weather is like today"
SCHEMA = {"type": "object", "properties": {KEY: {"type": "boolean"}}, "required": [KEY]}
SCHEMA |= {"additionalProperties": False}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def tiny_experts():
    return tiny_mixture(model_type="mixtral")


def tiny_delta_net():
    """As in real models, its heads have sizes that the kernels take."""
    return tiny_qwen35(linear_num_value_heads=4, head_dim=256)


def loaded(tiny):
    return load_model(tiny().gguf(), "cpu", "float32")


@pytest.fixture(scope="module")
def model():
    return loaded(tiny_llama)


@pytest.fixture
def free_drafts(monkeypatch):
    make_drafts_free(monkeypatch)


def finished(engine, prompt, sampling=REPEATING, **options):
    """The reply, and the steps that it took."""
    reply, steps = engine.submit(prompt, sampling, **options), 0
    while reply.finish is None:
        engine.step()
        steps += 1
    return reply, steps


@given(st.lists(st.lists(st.integers(-2, 2), max_size=9), max_size=9))
def test_lookup_finds_the_longest_match(pieces):
    lookup, tokens = Lookup(), []
    for piece in pieces:
        lookup.extend(piece)
        tokens += [max(token, -1) for token in piece]
        lengths = [
            length
            for stop in range(len(tokens))
            for length in range(1, min(stop, LONGEST_MATCH) + 1)
            if tokens[stop - length : stop] == tokens[-length:]
        ]
        stop, length, _ = lookup.match
        assert length == max(lengths, default=0)
        if length:
            assert tokens[stop - length : stop] == tokens[-length:]
        assert lookup.guess == (tokens[stop] if length and tokens[stop] >= 0 else None)


def test_lookup_goes_on_copying_after_an_edit():
    lookup = Lookup()
    lookup.extend([*range(1, 12), *range(20, 30), 7, 40])  # the later 7 leads elsewhere
    lookup.extend([1, 2, 3, 4, 5, 99, 7])
    assert lookup.guess == 8 and lookup.match.strength > lookup.match.length


@pytest.mark.parametrize(
    ("tiny", "drafts_with_model"),
    [
        (tiny_lfm2, True),
        slow(tiny_llama, False),
        slow(tiny_llama, True),
        slow(tiny_lfm2, False),
        slow(tiny_gemma4, True),
        slow(tiny_qwen35, True),
        slow(tiny_experts, False),
    ],
)
def test_a_batch_with_drafts_and_preemption_gives_each_seed_its_own_reply(
    free_drafts, monkeypatch, tiny, drafts_with_model
):
    """Also, each guess of the small model is the one that it makes without a cache."""

    def guess(self, asks, *others, original=DraftModel.guess):
        answers = original(self, asks, *others)
        for (reply, guesses, _), answer in zip(asks, answers, strict=True):
            if answer and len(checked) < 16:
                logits = model(torch.tensor([reply.generation.sequence + guesses]))[0, -1]
                chances = reply.generation.sampler.adjusted(logits).softmax(0)
                assert answer == (chances.argmax(), pytest.approx(chances.max().item(), abs=1e-3))
                checked.append(len(guesses))
        return answers

    monkeypatch.setattr(DraftModel, "guess", guess)
    model, checked, lengths = loaded(tiny), [], (63, 63, 5)
    plain = Engine(model, lookup=False)
    pages = Engine(model, parallel=2)._scheduler.cache.needed(3 * 64)
    engine = Engine(model, parallel=2, cache_memory=pages * (1 + drafts_with_model))
    if drafts_with_model:
        engine.load_draft_model(model.path)
    replies = steered_replies(engine, lengths, 12)
    for ours, truth in zip(replies, steered_replies(plain, lengths, 12), strict=True):
        assert (ours.tokens, ours.finish, truth.drafted) == (truth.tokens, "length", 0)
        scores = ([each.chosen for each in reply.logprobs] for reply in (ours, truth))
        assert next(scores) == pytest.approx(next(scores), abs=1e-4)
    assert some_are_rejected(replies) and any(checked) == drafts_with_model
    assert engine._scheduler.preemptions or tiny in (tiny_gemma4, tiny_qwen35)


@pytest.mark.slow
@pytest.mark.parametrize("drafts_with_model", [False, True])
def test_sampled_replies_follow_the_distribution_of_transformers(
    model, free_drafts, drafts_with_model
):
    """The second and third tokens are the ones that can be drafted."""
    ids, runs = [200, 201, 201, 200, 200, 201], 600
    engine = Engine(model, lookup=not drafts_with_model)
    if drafts_with_model:
        engine.load_draft_model(tiny_llama(seed=1).gguf())
    settings = {"top_k": 2, "top_p": 1, "temperature": 4, "logit_bias": {200: 100, 201: 100}}
    replies = [
        finished(engine, Prompt(ids), Sampling(seed=seed, **settings), max_tokens=4)[0]
        for seed in range(runs)
    ]
    assert some_are_rejected(replies) and sum(each.drafted for each in replies) > runs

    expected = {(): runs}
    for _ in range(3):
        starts, expected = expected, {}
        for start, count in starts.items():
            logits = tiny_llama().reference(torch.tensor([[*ids, *start]])).logits[0, -1]
            tokens, chances = Sampler(Sampling(**settings)).distribution(logits)
            for token, chance in zip(tokens.tolist(), chances.tolist(), strict=True):
                expected[*start, token] = count * chance
    counts = Counter(tuple(each.tokens[:3]) for each in replies)
    statistic = sum((counts[tokens] - n) ** 2 / n for tokens, n in expected.items())
    print(f"chi-squared is {statistic:.1f}")
    assert counts.keys() <= expected.keys() and statistic < 24.3  # p = 0.001 at 7


@pytest.mark.parametrize(
    ("tiny", "kind"),
    [
        (tiny_llama, "Q8_0"),
        slow(tiny_llama, "F16"),
        slow(tiny_gemma4, "Q4_K_M"),
        slow(tiny_lfm2, "Q8_0"),
        slow(tiny_delta_net, "Q8_0"),
        slow(tiny_experts, "Q8_0"),
    ],
)
@torch.no_grad()
def test_verifying_gives_the_logits_of_decoding_to_the_bit(tiny, kind):
    """On three threads, so that attention over two key heads is split."""
    model, ids = load_model(tiny().gguf(kind), "cpu"), random.Random(0).choices(range(400), k=36)

    def logits(*sizes):
        runner, rows, start = Runner(model, KVCache(model, 64)), [], 20
        runner.run([Chunk(0, ids[:start], 0)], may_replay=False)
        for size in sizes:
            rows += runner.run([Chunk(0, ids[start : start + size], size)], may_replay=False)[0]
            start += size
        return torch.stack(rows)

    with using_threads(3):
        sizes = StepCosts(model, queues=False, recurrent=False).sizes(1)
        decoded = logits(*[1] * max(sizes))
        for size in sizes:
            assert torch.equal(logits(size), decoded[:size])


def test_copying_takes_few_steps_unless_a_hook_or_the_flag_forbids(model):
    def steps():
        reply, count = finished(engine, Prompt([200] * 20), max_tokens=12)
        assert reply.tokens == [200] * 12
        return count

    engine = Engine(model)
    assert steps() < 6
    with model.output_norm.register_forward_hook(lambda *_: None):
        assert steps() == 12
    engine.lookup = False
    assert steps() == 12


def test_bfloat16_on_the_cpu_takes_no_guesses():
    engine = Engine(load_model(tiny_llama().gguf(), "cpu", "bfloat16"))
    assert finished(engine, Prompt([200] * 20), max_tokens=4)[1] == 4
    with pytest.raises(InvalidInputError, match="packed or float32"):
        engine.load_draft_model(engine.model.path)


def test_a_reply_that_does_not_copy_stops_drafting(model):
    """Each of its tokens is in the prompt, but followed by another."""
    ids, wanted = [], list(range(200, 240))
    for start in range(len(wanted)):
        ids += [*wanted[max(0, start - 6) : start + 1], 300 + start, 150]

    class Dictated:
        def allowed(self):
            return torch.arange(512) == wanted[0]

        def accept(self, token):
            del wanted[0]

    engine = Engine(model)
    reply = engine.submit(Prompt(ids), max_tokens=40, constraint=Dictated())
    engine.wait_for_token(reply, 24)
    early = reply.drafted
    assert len(list(engine.stream(reply))) == 40 and reply.drafted == early > 0


def test_drafts_stop_at_a_stop_string_and_at_the_end_of_the_context(model):
    engine, prompt = Engine(model, n_ctx=30), Prompt([200] * 20, raw=True)
    reply = engine.reply(prompt, REPEATING, stop=model.tokenizer.decode([200] * 3), top_logprobs=0)
    assert reply.result().text == "" and (reply.finish, reply.tokens) == ("stop", [200] * 3)
    assert reply.usage.completion_tokens == 3 < len(reply.generation.tokens)
    whole, _ = finished(engine, prompt)
    assert (len(whole.tokens), whole.finish) == (10, "context") and whole.accepted


def test_a_recurrent_model_keeps_its_slots_and_its_memory():
    model = loaded(tiny_lfm2)
    engines = [Engine(model, parallel=4, lookup=lookup) for lookup in (True, False)]
    drafted, _ = (finished(each, Prompt([200] * 20), max_tokens=5)[0] for each in engines)
    assert drafted.accepted and len({each.cache_used for each in engines}) == 1


def json_answer(chat, prompt):
    described = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    return chat.constraint(prompt, response_format=parse_response_format(described))


def test_the_forced_text_is_spelled_as_the_tokenizer_would(model):
    tokenizer = model.tokenizer
    constraint = json_answer(ChatFormat(tokenizer), Prompt([200]))
    for token in tokenizer.encode('{"'):
        constraint.accept(token)
    before = constraint.allowed()
    assert constraint.preview().forced() == tokenizer.encode(f'{KEY}":')
    assert torch.equal(constraint.allowed(), before)


def test_forced_tokens_take_one_step_and_are_still_the_models_choice(model):
    """A seeded model picks any spelling. Biases stand for a trained one's liking for the usual."""
    usual = dict.fromkeys(model.tokenizer.encode(f'{KEY}":'), 0.0)
    usual = {token: 20.0 * len(model.tokenizer.token_bytes(token)) for token in usual}
    replies = {}
    for lookup in (False, True):
        engine = Engine(model, lookup=lookup)
        for bias in (usual, {}):
            constraint = json_answer(engine.chat, prompt := Prompt([200]))
            options = {"constraint": constraint, "max_tokens": 40 if bias else 12}
            replies[lookup, bool(bias)] = finished(
                engine, prompt, Sampling(logit_bias=bias), **options
            )
    for biased in (False, True):
        assert replies[True, biased][0].tokens == replies[False, biased][0].tokens
    reply, steps = replies[True, True]
    assert json.loads(model.tokenizer.decode(reply.tokens)).keys() == {KEY}
    assert steps <= replies[False, True][1] - 7 and replies[True, False][0].drafted


@pytest.mark.slow
def test_with_an_image_and_a_tool_call(free_drafts):
    tiny = tiny_gemma4()
    model, projector = loaded(tiny_gemma4), load_projector(tiny.mmproj(), "cpu", "float32", 4)
    tools = parse_tools([{"type": "function", "function": {"name": "light", "parameters": SCHEMA}}])
    messages = messages_from_json(
        [{"role": "user", "content": [{"type": "image", "data": noise(96, 96)}]}]
    )
    calling = Sampling(logit_bias={model.tokenizer.token_id("<|tool_call>"): 100})
    engines = [Engine(model, projector, lookup=lookup) for lookup in (False, True, False)]
    engines[2].load_draft_model(model.path)
    plain, *others = (
        finished(each, each.prompt(messages, tools), calling, max_tokens=30)[0] for each in engines
    )
    assert all(each.tokens == plain.tokens and each.accepted for each in others)


def test_a_draft_model_shares_the_budget_and_reuses_prefixes(model, free_drafts, monkeypatch):
    def run(runner, chunks, *others, original=Runner.run):
        read.extend(len(chunk.ids) for chunk in chunks if runner.model is engine.draft_model)
        return original(runner, chunks, *others)

    monkeypatch.setattr(Runner, "run", run)
    engine, read = Engine(model, chunk=32, cache_memory="2MB", lookup=False), []
    engine.load_draft_model(model.path)
    prompt, sampling = Prompt(list(range(130, 200))), Sampling(temperature=0, logit_bias=FEW_TOKENS)
    first, _ = finished(engine, prompt, sampling, max_tokens=8)
    assert first.accepted == first.drafted > 0 and read[:2] == [32, 32]
    assert engine.cache_memory == 10**6
    read.clear()
    assert finished(engine, prompt, sampling, max_tokens=5)[0].accepted == 3 == sum(read)


def test_the_first_prompt_is_held_to_the_models_part_of_the_budget(model):
    engine = Engine(model, cache_memory="300KB")
    alone = engine.longest_prompt
    engine.load_draft_model(model.path)
    assert engine.cache_memory == 150_000 and 0 < engine.longest_prompt < alone
    with pytest.raises(ContextFullError, match="the draft model has another 150,000"):
        engine.submit(Prompt([200] * alone))
    assert finished(engine, Prompt([200] * engine.longest_prompt), max_tokens=1)[0].tokens


def test_a_draft_model_with_another_vocabulary_is_refused(model):
    engine = Engine(model)
    with pytest.raises(InvalidInputError, match=r"vocabularies differ: its token \d+ is '"):
        engine.load_draft_model(tiny_gemma4().gguf())
    with pytest.raises(InvalidInputError, match="at least 1"):
        engine.load_draft_model(model.path, 0)
    engine.load_draft_model(model.path)
    with pytest.raises(StateError, match="draft model is already open"):
        engine.load_assistant(model.path)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(512, 544), (544, 512)])
def test_one_vocabulary_may_have_more_padding(free_drafts, sizes):
    target, draft = (tiny_llama(vocab_size=size).gguf() for size in sizes)
    engine = Engine(load_model(target, "cpu", "float32"), lookup=False)
    sampling = Sampling(temperature=9, logit_bias={sizes[0] - 1: 100.0, **FEW_TOKENS})
    plain, _ = finished(engine, Prompt([200]), sampling, max_tokens=30)
    engine.load_draft_model(draft)
    reply, _ = finished(engine, Prompt([200]), sampling, max_tokens=30)
    assert reply.tokens == plain.tokens and sizes[0] - 1 in reply.tokens and reply.accepted


def test_the_flags(model, capsys):
    path = str(model.path)
    engine = ModelOptions(path, device="cpu", weights="float32", draft=path, lookup=False).engine()
    assert engine.draft_model.path == model.path and not engine.lookup
    assert execute(["run", "-m", path, "--no-lookup", "-md", path, "--mtp", path, "Hi"])
    assert "give one of them" in capsys.readouterr().err
