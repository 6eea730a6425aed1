import copy

import pytest
import torch

from ailia_py import Engine, Sampling, load_model, load_projector
from ailia_py.chat import Prompt, messages_from_json
from ailia_py.errors import ContextFullError, InvalidInputError
from support.blocks import error
from support.pictures import noise
from support.tiny import tiny_gemma4, tiny_llama

GREEDY = Sampling(temperature=0)


def random_ids(count, seed=0):
    return torch.randint(120, 450, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@pytest.fixture(params=[tiny_llama, tiny_gemma4])
def tiny(request):
    return request.param()


@pytest.fixture
def model(tiny):
    return load_model(tiny.gguf(), "cpu", "float32")


def submit(engine, prompt, count=10):
    prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
    return engine.submit(prompt, GREEDY, max_tokens=count, stop_ids=(), top_logprobs=0)


def reply(engine, prompt, count=10):
    generation = submit(engine, prompt, count)
    list(engine.stream(generation))
    return generation


def assert_is_transformers_reply(tiny, generation):
    """Every token is the likeliest, and as likely, in a cold pass of transformers."""
    ids = generation.prompt.ids
    logits = tiny.reference(torch.tensor([ids + generation.tokens])).logits[0, len(ids) - 1 : -1]
    best = logits.log_softmax(-1).max(-1)
    assert generation.tokens == best.indices.tolist()
    torch.testing.assert_close(
        torch.tensor([each.chosen for each in generation.logprobs]), best.values, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("chunk", [1, 7, 512])
def test_greedy_replies(tiny, model, chunk):
    generation = reply(Engine(model, chunk=chunk), random_ids(30), 20)
    assert (len(generation.tokens), generation.finish) == (20, "length")
    assert_is_transformers_reply(tiny, generation)


def test_an_early_edit_past_the_window_reuses_the_prefix(tiny, model):
    engine, ids = Engine(model), random_ids(60)
    first = reply(engine, ids)
    follow_up = reply(engine, ids + first.tokens + random_ids(5, 1))
    edited = reply(engine, ids[:13] + random_ids(20, 2))
    again = reply(engine, edited.prompt)
    assert [each.cached_tokens for each in (first, follow_up, edited, again)] == [0, 69, 13, 32]
    for generation in (follow_up, edited, again):
        assert_is_transformers_reply(tiny, generation)


def test_the_cache_grows_in_mid_reply(tiny, model):
    assert_is_transformers_reply(tiny, reply(Engine(model), random_ids(50), 40))


def test_replies_join_and_leave_a_batch(tiny, model):
    engine = Engine(model, parallel=3, chunk=16)
    system, generations, most = random_ids(12), [], 0
    for index, (length, count) in enumerate([(3, 25), (50, 6), (1, 9), (20, 4), (7, 12)]):
        generations.append(submit(engine, system + random_ids(length, index + 1), count))
        engine.step()
    while engine.running or engine.waiting:
        most = max(most, len(engine.running))
        engine.step()
    assert most == 3
    assert generations[1].cached_tokens == 12
    for generation in generations:
        assert_is_transformers_reply(tiny, generation)


def test_conversations_with_one_system_prompt_keep_their_own_slots(model):
    engine, system = Engine(model, parallel=2), random_ids(8)
    firsts = [reply(engine, system + random_ids(30, seed)) for seed in (1, 2)]
    for first in firsts:
        assert reply(engine, [*first.prompt.ids, *first.tokens, 7]).cached_tokens == 47


def test_a_full_context(model):
    engine = Engine(model, n_ctx=16)
    with pytest.raises(ContextFullError, match="16 tokens"):
        submit(engine, random_ids(16))
    generation = reply(engine, random_ids(13))
    assert (len(generation.tokens), generation.finish) == (3, "context")


def test_a_stop_token_ends_the_reply_and_is_not_delivered(model):
    engine = Engine(model)
    stop = Sampling(logit_bias={min(model.tokenizer.stop_ids): 100})
    generation = engine.submit(Prompt(random_ids(5)), stop)
    assert (list(engine.stream(generation)), generation.finish) == ([], "stop")


def test_an_interrupted_step_leaves_the_engine_usable(tiny, model):
    engine = Engine(model, chunk=8)
    reply(engine, random_ids(20))

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.blk[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        reply(engine, random_ids(20, 1))
    assert not engine.running
    assert_is_transformers_reply(tiny, reply(engine, random_ids(20)))


def test_changing_a_buffer_empties_the_cache(model):
    engine, ids = Engine(model), random_ids(20)
    reply(engine, ids)
    assert reply(engine, ids).cached_tokens == 19
    model.rotary.frequency_bits.view(torch.float32).mul_(0.5)
    assert reply(engine, ids).cached_tokens == 0


def test_a_frozen_engine_looks_for_changes_only_before_and_after(model):
    engine, prompt = Engine(model), Prompt(random_ids(9))
    reply(engine, prompt, 1)
    model.output_norm.weight.neg_()
    with engine.frozen():
        assert not reply(engine, prompt, 1).cached_tokens
        model.output_norm.weight.neg_()
        assert reply(engine, prompt, 1).cached_tokens
    assert not reply(engine, prompt, 1).cached_tokens


def test_clearing_the_cache_shows_a_changed_attribute(model):
    engine, ids = Engine(model), random_ids(20)
    before = reply(engine, ids)
    model.blk[0].attn_norm.eps = 9.0
    engine.clear_cache()
    assert before.logprobs != reply(engine, ids).logprobs == reply(Engine(model), ids).logprobs


def test_a_dropped_reply_frees_its_slot(model):
    engine = Engine(model)
    generation = engine.reply(Prompt(random_ids(5))).generation
    assert generation.finish == "cancelled"
    with pytest.raises(InvalidInputError, match="top_logprobs"):
        engine.submit(generation.prompt, top_logprobs=-1)


def test_a_model_copied_in_inference_mode_runs(tiny, model):
    with torch.inference_mode():
        assert_is_transformers_reply(tiny, reply(Engine(copy.deepcopy(model)), random_ids(20)))


def test_what_a_hook_changed_is_not_reused(tiny, model):
    engine, ids = Engine(model), random_ids(20)
    clean = reply(engine, ids)
    with model.blk[0].register_forward_hook(lambda _, __, x: -x):
        steered = reply(engine, ids)
    assert steered.cached_tokens == 0
    assert steered.logprobs != clean.logprobs
    assert_is_transformers_reply(tiny, reply(engine, ids))


@pytest.fixture
def seeing():
    tiny = tiny_gemma4()
    return load_model(tiny.gguf(), "cpu", "float32"), load_projector(
        tiny.mmproj(), "cpu", "float32", 9
    )


def asking(engine, picture, *later):
    parts = [{"type": "image", "data": picture}, {"type": "text", "text": "What is it?"}]
    return engine.prompt(messages_from_json([{"role": "user", "content": parts}, *later]))


@pytest.mark.parametrize("chunk", [4, 512])
def test_media_is_prefilled_in_any_chunks(seeing, chunk):
    model, projector = seeing
    engine = Engine(model, projector, chunk=chunk)
    prompt = asking(engine, noise(96, 96))
    generation = reply(engine, prompt, 5)
    ids = torch.tensor([prompt.ids + generation.tokens])
    logits = model(ids, embeddings=model.embed(ids, projector.encode_image(noise(96, 96))))[
        0, -6:-1
    ]
    assert (
        error([each.chosen for each in generation.logprobs], logits.log_softmax(-1).amax(-1)) < 1e-3
    )


def test_media_is_known_by_its_content(seeing, monkeypatch):
    engine, encoded = Engine(*seeing), []
    encode = type(engine.projector).encode
    monkeypatch.setattr(
        type(engine.projector), "encode", lambda *args: encoded.append(1) or encode(*args)
    )
    first = reply(engine, asking(engine, noise(96, 96)))
    later = [{"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Sure?"}]
    assert reply(engine, asking(engine, noise(96, 96), *later)).cached_tokens >= len(
        first.prompt.ids
    )
    assert len(encoded) == 1
    other = reply(engine, asking(engine, noise(96, 96).rotate(180)))
    assert (other.cached_tokens, len(encoded)) == (other.prompt.ids.index(-1), 2)


def test_a_prefix_with_media_outlasts_its_embeddings(seeing):
    engine = Engine(*seeing)
    first = reply(engine, asking(engine, noise(96, 96)), 1)
    reply(engine, asking(engine, noise(96, 96).rotate(180)), 1)
    assert reply(engine, first.prompt, 1).cached_tokens == len(first.prompt.ids) - 1


def test_media_that_cannot_fit_is_not_encoded(seeing):
    engine = Engine(*seeing, n_ctx=12)
    with pytest.raises(ContextFullError):
        submit(engine, asking(engine, noise(96, 96)))
    assert not list(engine.projector.children())


def test_a_projector_of_another_width_is_refused(seeing):
    with pytest.raises(InvalidInputError, match="256 wide"):
        Engine(load_model(tiny_llama(hidden_size=128).gguf(), "cpu"), seeing[1])
