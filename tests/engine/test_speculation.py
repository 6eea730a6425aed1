import ctypes
from collections import Counter

import pytest
import torch

from ailia_kernels import SlotMapping
from ailia_py import Engine, KVCache, Sampling, load_model, load_projector
from ailia_py.chat import Prompt, messages_from_json, parse_tools
from ailia_py.engine import Sampler
from ailia_py.errors import InvalidInputError, StateError
from ailia_py.models import Step
from support.assistant import tiny_assistant
from support.blocks import error
from support.pictures import noise
from support.tiny import tiny_gemma4, tiny_llama

IDS = list(range(130, 150))
# Seeded models agree by chance alone, so both are steered to the same few tokens.
FEW_TOKENS = dict.fromkeys([200, 201, 202], 100.0)


def new_engine(n_draft=0, **options):
    tiny = tiny_gemma4()
    projector = load_projector(tiny.mmproj(), "cpu", "float32", image_tokens=4)
    engine = Engine(load_model(tiny.gguf(), "cpu", "float32"), projector, **options)
    if n_draft:
        engine.load_assistant(tiny_assistant()[1], n_draft)
    return engine


def reply(engine, prompt, sampling, count):
    generation = engine.submit(prompt, sampling, max_tokens=count)
    list(engine.stream(generation))
    return generation


def first_draft(engine, ids, newest):
    """The assistant's logits and hidden state, and the target's hidden state that it was given."""
    cache, length = KVCache(engine.model), ids.shape[1]
    engine.model(ids, step := cache.step(length, last_only=True))
    reading = Step(cache.layers, SlotMapping(*torch.tensor([[0], [length], [length]])))
    return *engine.assistant(engine.model.embed(newest), step.hidden[None], reading), step.hidden


@pytest.mark.parametrize("length", [5, 20])
def test_the_assistant_computes_what_transformers_does(length):
    engine, ids, newest = new_engine(3), torch.tensor([IDS[:length]]), torch.tensor([[77]])
    target = tiny_gemma4().reference.model.language_model
    seen = target(ids, return_shared_kv_states=True)
    shared = dict(seen.shared_kv_states)
    # Given more, transformers lets the assistant see window + 1 keys; llama.cpp, window - 1.
    shared["sliding_attention"] = tuple(part[:, :, -7:] for part in shared["sliding_attention"])
    inputs = torch.cat([target.embed_tokens(newest), seen.last_hidden_state[:, -1:]], -1)
    truth = tiny_assistant()[0](
        inputs_embeds=inputs, position_ids=torch.tensor([[length]]), shared_kv_states=shared
    )

    logits, hidden, _ = first_draft(engine, ids, newest)
    assert error(logits, truth.logits) < 1e-4
    assert error(hidden, truth.last_hidden_state) < 1e-4


@pytest.mark.parametrize("length", [5, 20])
def test_the_assistant_computes_what_llama_cpp_does(length):
    llama = pytest.importorskip("llama_cpp")
    target = llama.Llama(str(tiny_gemma4().gguf()), n_ctx=64, verbose=False)
    model = llama.llama_model_load_from_file(bytes(tiny_assistant()[1]), target.model_params)
    settings = llama.llama_context_params.from_buffer_copy(target.context_params)
    settings.ctx_type, settings.ctx_other = llama.LLAMA_CONTEXT_TYPE_MTP, target.ctx
    context = llama.llama_init_from_model(model, settings)  # this empties the target's cache
    target.eval(IDS[:length])

    ids, newest = torch.tensor([IDS[:length]]), torch.tensor([[77]])
    logits, _, hidden = first_draft(new_engine(3), ids, newest)
    batch = llama.llama_batch(n_tokens=1, token=(llama.llama_token * 1)(77))
    batch.embd = (ctypes.c_float * 256)(*hidden.flatten().tolist())
    batch.pos = (llama.llama_pos * 1)(length)
    assert llama.llama_decode(context, batch) == 0
    theirs = llama.llama_get_logits_ith(context, -1)[:768]
    llama.llama_free(context)
    llama.llama_model_free(model)
    assert error(logits.flatten(), theirs) < 5e-3  # its cache and its GELU table are float16


@pytest.mark.parametrize("n_draft", [1, 3, 2**32 - 1])
def test_greedy_replies_equal_plain_decoding(n_draft):
    sampling = Sampling(temperature=0, logit_bias=FEW_TOKENS, frequency_penalty=0.5)
    drafted = reply(new_engine(n_draft), Prompt(IDS), sampling, 40)
    assert drafted.tokens == reply(new_engine(), Prompt(IDS), sampling, 40).tokens
    assert 0 < drafted.accepted < drafted.drafted


def test_the_repetition_penalty_gives_the_reply_of_transformers_with_and_without_drafts():
    sampling = Sampling(temperature=0, repetition_penalty=5.0, repeat_last_n=-1)
    ids = IDS + reply(new_engine(), Prompt(IDS), Sampling(temperature=0), 6).tokens
    options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None}
    plain, truth = (
        tiny_gemma4().reference.generate(torch.tensor([ids]), repetition_penalty=each, **options)
        for each in (1.0, 5.0)
    )
    assert plain.tolist() != truth.tolist()
    for n_draft in (0, 3):
        assert reply(new_engine(n_draft), Prompt(ids), sampling, 12).sequence == truth[0].tolist()


def test_with_media_tools_and_a_reused_prefix():
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools = parse_tools([{"type": "function", "function": {"name": "light", "parameters": schema}}])
    messages = messages_from_json(
        [{"role": "user", "content": [{"type": "image", "data": noise(96, 96)}]}]
    )
    replies = []
    for engine in (new_engine(3), new_engine()):
        prompt = engine.prompt(messages, tools)
        calling = Sampling(
            temperature=0, logit_bias={engine.model.tokenizer.token_id("<|tool_call>"): 100}
        )
        replies += [reply(engine, prompt, calling, 30).tokens for _ in range(2)]
    assert replies[0] == replies[1] == replies[2]
    assert engine.model.tokenizer.decode(replies[0]).startswith("<|tool_call>call:light{on:")


def test_drafts_shorten_at_the_end_of_the_context():
    generation = reply(new_engine(8, n_ctx=26), Prompt(IDS), Sampling(logit_bias=FEW_TOKENS), None)
    assert (len(generation.tokens), generation.finish) == (6, "context")


@pytest.mark.slow
def test_sampled_replies_follow_the_targets_distribution():
    """The second token is the first that is drafted."""
    engine, runs = new_engine(1), 500
    settings = {"top_k": 3, "top_p": 1, "temperature": 4, "logit_bias": FEW_TOKENS}
    replies = [
        reply(engine, Prompt(IDS), Sampling(seed=seed, **settings), 3) for seed in range(runs)
    ]
    assert 0.2 * runs < sum(each.accepted for each in replies) < 0.9 * runs

    def chances(ids):
        logits = tiny_gemma4().reference(torch.tensor([ids])).logits[0, -1]
        distribution = Sampler(Sampling(**settings)).distribution(logits)
        return zip(distribution.ids.tolist(), distribution.probabilities.tolist(), strict=True)

    counts = Counter(tuple(each.tokens[:2]) for each in replies)
    expected = {(a, b): runs * p * q for a, p in chances(IDS) for b, q in chances([*IDS, a])}
    assert counts.keys() <= expected.keys()
    assert sum((counts[pair] - n) ** 2 / n for pair, n in expected.items()) < 26.1  # p = 0.001 at 8


def test_an_assistant_that_does_not_fit_is_refused():
    engine, path = new_engine(), tiny_assistant()[1]
    with pytest.raises(InvalidInputError, match="not gemma4-assistant"):
        engine.load_assistant(tiny_llama().gguf())
    llama = Engine(load_model(tiny_llama().gguf(), "cpu"))
    with pytest.raises(InvalidInputError, match="assists another model"):
        llama.load_assistant(path)
    with pytest.raises(InvalidInputError, match="cannot draft for a llama model"):
        llama.load_assistant(llama.model.path)
    engine.load_assistant(path)
    with pytest.raises(StateError, match="already open"):
        engine.load_assistant(path)


def test_preemption_does_not_change_a_seeded_reply():
    def submit(engine, seed):
        prompt = Prompt(list(range(130 + seed, 185 + seed)))
        sampling = Sampling(temperature=5, seed=seed, logit_bias=FEW_TOKENS)
        return engine.submit(prompt, sampling, max_tokens=25, stop_ids=())

    roomy = new_engine(3)
    tight = new_engine(3, parallel=2, cache_memory=4 * roomy.cache_used)  # page zero and three more
    together = [submit(tight, seed) for seed in (1, 2)]
    for seed, generation in enumerate(together, 1):
        assert list(tight.stream(generation)) == list(roomy.stream(submit(roomy, seed)))
    assert tight._scheduler.preemptions and together[1].accepted
