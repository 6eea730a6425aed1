"""Adapters in an engine: attached ones stay fused, and replies choose among named ones."""

import pytest
import torch

from ailia_kernels.cpu.graph import _Recording
from ailia_py import Engine, Sampling, detach_lora, load_model, load_projector
from ailia_py.chat import Prompt, messages_from_json
from ailia_py.engine import runner
from ailia_py.errors import InvalidInputError, StateError, UnsupportedError
from ailia_py.models.adapted import LoRALinear
from ailia_py.research.lora import attach_factors
from support.assistant import tiny_assistant
from support.guessing import FEW_TOKENS, make_drafts_free, some_are_rejected
from support.low_rank import add_adapters, seeded_adapter
from support.pictures import noise
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_experts import tiny_mixture
from support.tiny_families import tiny_decoder, tiny_lfm2
from support.tiny_gemma3n import tiny_gemma3n
from support.tiny_gpt_oss import tiny_gpt_oss
from support.tiny_qwen3vl import tiny_qwen_vision
from support.tiny_qwen35 import tiny_qwen35

SLOW = pytest.mark.slow
IDS = list(range(130, 200))  # more than a page
GREEDY = Sampling(temperature=0)
NAMES = ["all", None, "wide", "head", "all"]
FAMILIES = {
    "llama": tiny_llama,
    "gemma4": tiny_gemma4,
    "gemma3n": tiny_gemma3n,
    "gpt-oss": tiny_gpt_oss,
    "lfm2": tiny_lfm2,
    "phi3": lambda: tiny_decoder(model_type="phi3"),
    "qwen2": lambda: tiny_decoder(model_type="qwen2"),
    "qwen35": tiny_qwen35,
    "qwen3moe": lambda: tiny_mixture(model_type="qwen3_moe"),
    "qwen3vl": lambda: tiny_qwen_vision(architecture="qwen3vl"),
}


def floats(tiny):
    return load_model(tiny.gguf(), "cpu", "float32")


def submit(engine, adapter, ids=IDS, count=5, sampling=GREEDY):
    prompt = ids if isinstance(ids, Prompt) else Prompt(ids)
    options = {"max_tokens": count, "stop_ids": (), "top_logprobs": 0, "adapter": adapter}
    return engine.submit(prompt, sampling, **options)


def finished(engine, *generations):
    for each in generations:
        list(engine.stream(each))
    return generations[0] if len(generations) == 1 else generations


def scores(generation):
    return torch.tensor([each.chosen for each in generation.logprobs])


@torch.no_grad()
def gap(model, adapter, generation):
    """From the log-probabilities of the plain form, with the adapter attached and no cache."""
    ids = generation.prompt.ids
    attach_factors(model, adapter or {})
    with model.register_forward_hook(lambda *_: None):
        logits = model(torch.tensor([ids + generation.tokens[:-1]]))[0, len(ids) - 1 :]
    detach_lora(model)
    truth = logits.log_softmax(1)[range(len(logits)), generation.tokens]
    return float((scores(generation) - truth).abs().max())


@pytest.mark.parametrize(
    "family", [name if name == "llama" else pytest.param(name, marks=SLOW) for name in FAMILIES]
)
def test_a_mixed_batch_gives_what_each_adapter_does_when_attached(family):
    engine = Engine(model := floats(FAMILIES[family]()), n_ctx=128, parallel=4, chunk=48)
    adapters = add_adapters(engine)
    replies = finished(engine, *(submit(engine, name, count=4 + i) for i, name in enumerate(NAMES)))
    assert [bool(each.cached_tokens) for each in replies] == [False] * 4 + [True]
    for name, reply in zip(NAMES, replies, strict=True):
        assert gap(model, adapters.get(name), reply) < 2e-4, name
        assert name is None or gap(model, None, reply) > 2e-3, name


@SLOW
@pytest.mark.parametrize("tiny", [tiny_llama, tiny_gemma4])
@pytest.mark.filterwarnings("ignore:a hook or a gradient")
def test_on_packed_weights_a_mixed_batch_equals_each_reply_alone_and_attached(tiny):
    engine = Engine(model := load_model(tiny().gguf("Q4_K_M"), "cpu"), n_ctx=128, parallel=5)
    adapters = add_adapters(engine)
    mixed = finished(engine, *(submit(engine, name, count=12) for name in NAMES))
    assert len({tuple(each.tokens) for each in mixed}) == 4
    for name, reply in zip(NAMES, mixed, strict=True):
        engine.clear_cache()
        alone = finished(engine, submit(engine, name, count=12))
        attach_factors(model, adapters.get(name, {}))
        attached = finished(engine, submit(engine, None, count=12))
        detach_lora(model)
        assert reply.tokens == alone.tokens == attached.tokens, name
        assert (scores(reply) - scores(alone)).abs().max() < 1e-5, name


@pytest.mark.parametrize("named", [False, True])
def test_steps_are_replayed_with_no_more_of_pytorch_than_without_an_adapter(named, monkeypatch):
    model, recorded = load_model(tiny_llama().gguf("Q4_K_M"), "cpu"), []

    def steps(self, original=_Recording.steps):
        recorded.append(original(self))
        return recorded[-1]

    def pieces(adapter):
        recorded.clear()
        finished(engine, submit(engine, adapter, IDS[:20]))
        return len(recorded[-1])

    engine, adapter = Engine(model), seeded_adapter(model, 0, rank=3)
    monkeypatch.setattr(_Recording, "steps", steps)
    monkeypatch.setattr(_Recording, "give_up", lambda _: pytest.fail("no replay"))
    monkeypatch.setattr(LoRALinear, "forward", lambda *_: pytest.fail("not fused"))
    without = pieces(None)
    engine.add_adapter("a", adapter) if named else attach_factors(model, adapter)
    assert pieces("a" if named else None) == without


def test_a_prefix_is_reused_only_under_its_own_adapter():
    engine = Engine(model := floats(tiny_llama()), n_ctx=128, cache_memory="64MB")
    first, second = (seeded_adapter(model, seed, rank=3) for seed in range(2))
    engine.add_adapter("a", first)

    def cached(name):
        return finished(engine, submit(engine, name, count=1)).cached_tokens

    assert [cached("a"), cached(None), cached("a"), cached(None)] == [0, 0, 69, 69]
    engine.add_adapter("b", second)
    assert [cached("b"), cached("a")] == [0, 69]
    engine.remove_adapter("a")
    engine.add_adapter("a", second)  # under the same name and number
    assert engine.adapters == ("b", "a")
    assert gap(model, second, finished(engine, submit(engine, "a"))) < 2e-4


@SLOW
@pytest.mark.parametrize("how", ["hook", "exact", "preempted", "ahead", "few mixes", "added"])
def test_other_ways_through_the_engine(how, monkeypatch):
    if how == "ahead":
        monkeypatch.setattr("ailia_py.engine.scheduler._QUEUING_DEVICES", {"cpu"})
    if how == "few mixes":
        monkeypatch.setattr(runner, "_MOST_MIXES", 1)
    model = load_model(tiny_llama().gguf(), "cpu", "float32", exact=how == "exact")
    memory = Engine(model)._scheduler.cache.needed(5 * 64) if how == "preempted" else None
    engine = Engine(model, n_ctx=128, parallel=5, cache_memory=memory)
    adapters, seen = add_adapters(engine), []
    if how == "hook":
        model.blk[0].attn_q.register_forward_hook(lambda _, x, y: seen.append((y, y.clone())))
    replies = [submit(engine, name, IDS[:58], 9 + 2 * i) for i, name in enumerate(NAMES)]
    if how == "added":
        engine.wait_for_token(replies[-1], 2)
        engine.add_adapter("late", seeded_adapter(floats(tiny_llama()), 9, rank=40))
    finished(engine, *replies)
    assert bool(engine._scheduler.preemptions) == (how == "preempted")
    assert all(torch.equal(*each) for each in seen)
    for name, reply in zip(NAMES, replies, strict=True):
        assert gap(model, adapters.get(name), reply) < 2e-4, name


@SLOW
@pytest.mark.parametrize("family", ["gemma4", "qwen35"])
def test_drafting_changes_no_reply(family):
    model = floats(FAMILIES[family]())
    steered = Sampling(temperature=0, logit_bias=dict.fromkeys([200, 201, 202], 100.0))
    runs = []
    for drafts in (False, True):
        add_adapters(engine := Engine(model, n_ctx=128, parallel=5))
        if drafts:
            engine.load_assistant(tiny_assistant()[1] if family == "gemma4" else model.path)
        runs.append(finished(engine, *(submit(engine, n, IDS, 16, steered) for n in NAMES)))
    for plain, drafted in zip(*runs, strict=True):
        assert plain.tokens == drafted.tokens
        assert (scores(plain) - scores(drafted)).abs().max() < 2e-4
    assert 0 < sum(e.accepted for e in runs[1]) < sum(e.drafted for e in runs[1])


@SLOW
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_guesses_and_reused_prefixes_keep_to_each_reply_s_adapter(family, monkeypatch):
    make_drafts_free(monkeypatch)
    engine = Engine(model := floats(FAMILIES[family]()), n_ctx=256, parallel=4)
    adapters, steered = add_adapters(engine), Sampling(temperature=1, logit_bias=FEW_TOKENS)
    prompts, names = [[200 + i * i % 5 for i in range(70)]] * 4, NAMES[:4]
    turns = []
    for chosen in (names, names, names[::-1]):  # the last turn goes on under another adapter
        asked = (
            submit(engine, n, ids, 20, steered) for n, ids in zip(chosen, prompts, strict=True)
        )
        turns.append(list(zip(chosen, replies := finished(engine, *asked), strict=True)))
        prompts = [[*each.prompt.ids, *each.tokens, 201] for each in replies]
    assert all(reply.cached_tokens > 70 for _, reply in turns[1])
    assert some_are_rejected([reply for turn in turns for _, reply in turn])
    for name, reply in (each for turn in turns for each in turn):
        assert gap(model, adapters.get(name), reply) < 2e-4, name


@SLOW
@pytest.mark.parametrize("tiny", [tiny_gemma4, FAMILIES["qwen3vl"]])
def test_an_image_beside_adapted_embeddings(tiny):
    engine = Engine(floats(tiny()), load_projector(tiny().mmproj(), "cpu", "float32"), parallel=4)
    content = [{"type": "image", "data": noise(64, 64)}, {"type": "text", "text": "What is it?"}]
    prompt = engine.prompt(messages_from_json([{"role": "user", "content": content}]))
    adapters = add_adapters(engine)
    replies = finished(engine, *(submit(engine, name, prompt) for name in adapters))
    for adapter, reply in zip(adapters.values(), replies, strict=True):
        attach_factors(engine.model, adapter)
        attached = finished(engine, submit(engine, None, prompt))
        detach_lora(engine.model)
        assert (scores(reply) - scores(attached)).abs().max() < 2e-4


def test_a_named_adapter_adds_to_an_attached_one():
    engine = Engine(model := floats(tiny_llama()), n_ctx=128)
    adapter = seeded_adapter(model, 0, rank=3)
    engine.add_adapter("a", adapter)
    attach_factors(model, adapter)
    reply = finished(engine, submit(engine, "a"))
    detach_lora(model)
    doubled = {name: each._replace(scale=2 * each.scale) for name, each in adapter.items()}
    assert gap(model, doubled, reply) < 2e-4


def test_dropout_acts_in_an_engine_only_while_training():
    engine = Engine(model := floats(tiny_llama()), n_ctx=128)
    attach_factors(model, seeded_adapter(model, 0, rank=3), dropout=0.5)
    before = scores(finished(engine, submit(engine, None)))
    model.train()
    assert not torch.allclose(scores(finished(engine, submit(engine, None))), before, atol=1e-3)
    model.eval()
    assert torch.equal(scores(finished(engine, submit(engine, None))), before)


def test_misuse_is_refused():
    engine = Engine(model := floats(tiny_llama()), n_ctx=128)
    adapter = seeded_adapter(model, 0, "attn_q", rank=3)
    engine.add_adapter("a", adapter)
    with pytest.raises(InvalidInputError, match="no adapter named 'b'; it has a"):
        submit(engine, "b")
    with pytest.raises(StateError, match="already named 'a'"):
        engine.add_adapter("a", adapter)
    with pytest.raises(InvalidInputError, match="read_lora"):
        engine.add_adapter("b", "adapter.gguf")
    for target in ("blk.0.attn_k", "blk.9.attn_q"):
        with pytest.raises(InvalidInputError, match=f"{target} fits no layer"):
            engine.add_adapter("b", {target: adapter["blk.0.attn_q"]})
    with pytest.raises(UnsupportedError, match="single experts"):
        engine.add_adapter("b", {"blk.0.experts.0.ffn_up": adapter["blk.0.attn_q"]})
    reply = submit(engine, "a")
    with pytest.raises(StateError, match="is using the adapter"):
        engine.remove_adapter("a")

    model.blk[0].__class__ = type("Own", (type(model.blk[0]),), {"__module__": __name__})
    with pytest.raises(UnsupportedError, match="lies in the class Own"):
        finished(engine, reply)
    assert engine.adapters == ("a",)
