"""Qwen 3.5 in the engine: edits, drafts and batches give a cold run's logits."""

import random

import pytest
import torch

from ailia_kernels import ops
from ailia_py import Engine, Sampling, load_model
from ailia_py.chat import Prompt, messages_from_json
from ailia_py.cli.options import ModelOptions
from ailia_py.engine.cache import PagedCache
from ailia_py.errors import InvalidInputError, UnsupportedError
from support.blocks import error
from support.rewrite import rewrite, tensors_of
from support.stepping import watch_drafts
from support.tiny import tiny_llama
from support.tiny_qwen35 import tiny_qwen35
from support.tiny_tokenizers import CORPUS

# Seeded models agree by chance alone, so the model and its drafts are steered to a few tokens.
STEERED = Sampling(temperature=0, logit_bias=dict.fromkeys([200, 201], 100.0))
IDS = random.Random(0).choices(range(5, 450), k=140)


@pytest.fixture(scope="module")
def model():
    return load_model(tiny_qwen35().gguf(), "cpu", "float32")


def new_engine(model, n_draft=0, **options):
    engine = Engine(model, **options)
    if n_draft:
        engine.load_assistant(model.path, n_draft)
    return engine


def submit(engine, ids, count=12):
    return engine.submit(Prompt(list(ids)), STEERED, max_tokens=count, stop_ids=(), top_logprobs=5)


def finished(engine, generation):
    list(engine.stream(generation))
    return generation


def assert_is_cold(generation):
    """Against one pass of transformers over the whole text."""
    ids = generation.prompt.ids
    cold = tiny_qwen35().reference(torch.tensor([ids + generation.tokens])).logits
    for row, found in zip(cold[0, len(ids) - 1 : -1], generation.logprobs, strict=True):
        tokens, values = zip(*found.top, strict=True)
        expected = row.log_softmax(0)[list(tokens)]
        torch.testing.assert_close(torch.tensor(values), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("n_draft", [0, 3])
def test_edited_histories_in_a_batch_are_cold(model, n_draft):
    engine = new_engine(model, n_draft, parallel=3, chunk=48)
    first = finished(engine, submit(engine, IDS[:100]))
    edits = [first.sequence + IDS[:3], IDS[:70] + IDS[:9], IDS[:70] + IDS[9:11], IDS[5:60]]
    replies = [finished(engine, each) for each in [submit(engine, ids) for ids in edits]]
    assert [each.cached_tokens for each in replies] == [111, 0, 70, 0]
    for generation in [first, *replies]:
        assert_is_cold(generation)
    if n_draft:
        assert 0 < sum(each.accepted for each in replies) < sum(each.drafted for each in replies)


@pytest.mark.parametrize("thinking", [True, False])
def test_a_next_turn_that_drops_the_thought_reuses_the_prompt(model, thinking):
    engine, history = new_engine(model), [{"role": "user", "content": CORPUS[:200]}]
    previous = []
    for _ in range(3):
        ids = engine.prompt(messages_from_json(history), thinking=thinking).ids
        generation = finished(engine, submit(engine, ids, 3))
        assert ids[: len(previous)] != previous or not previous
        assert generation.cached_tokens >= 0.9 * len(previous)
        assert_is_cold(generation)
        previous = ids
        history += [
            {"role": "assistant", "content": "<think>\nHello.\n</think>\n\nIt is raining."},
            {"role": "user", "content": "What is the weather like today?"},
        ]


def test_drafts_are_those_of_the_block_over_the_whole_text(model, monkeypatch):
    """Its cache has been through chunks, a reused prefix and rejected drafts."""
    tiny, engine, seen = tiny_qwen35(), new_engine(model, 2, chunk=48), []
    finished(engine, submit(engine, IDS[:70]))

    watch_drafts(monkeypatch, seen, "sequence")
    generation = finished(engine, submit(engine, IDS[:75]))
    assert generation.cached_tokens == 69 and 0 < generation.accepted < generation.drafted
    for sequence, tokens, rows in seen:
        hidden = tiny.reference.model(torch.tensor([sequence[:-1]])).last_hidden_state
        hidden = torch.nn.functional.pad(hidden, (0, 0, 1, 0))
        for token, row in zip(tokens, rows, strict=True):
            last = tiny.drafting(
                tiny.reference.model.embed_tokens(torch.tensor([sequence])), hidden
            )
            assert error(row, tiny.reference.lm_head(last[0, -1])) < 1e-4
            sequence, hidden = [*sequence, token], torch.cat([hidden, last[:, -1:]], 1)


def test_decoding_drafting_and_verifying_are_replayed(monkeypatch):
    def capture(function, *others, original=ops.capture):
        result, replay = original(function, *others)
        replayed.append(replay is not function)
        return result, replay

    replayed, engine = [], new_engine(load_model(tiny_qwen35().gguf("Q8_0"), "cpu"), 1)
    monkeypatch.setattr(ops, "capture", capture)
    finished(engine, submit(engine, IDS[:20]))
    assert len(replayed) >= 3 and all(replayed)


def test_drafts_are_fewer_where_their_states_would_fill_the_cache(model):
    engine = new_engine(model, 10**6, cache_memory=4 * PagedCache(model).needed(64))
    generation = finished(engine, submit(engine, IDS[:20], 30))
    assert generation.finish == "length" and generation.drafted
    assert_is_cold(generation)


def test_a_file_with_the_drafting_block_alone_drafts_alike(model, tmp_path):
    trunk = [name for name in tensors_of(model.path) if not name.startswith("blk.4.")]
    alone = rewrite(model.path, tmp_path / "mtp.gguf", tensors=dict.fromkeys(trunk))
    engine, whole = new_engine(model), new_engine(model, 3)
    engine.load_assistant(alone)
    assert len({finished(each, submit(each, IDS[:20])).accepted for each in (engine, whole)}) == 1


def test_the_models_own_source_names_its_drafting_block(tmp_path):
    (tmp_path / "model.gguf").write_bytes(tiny_qwen35().gguf("Q8_0").read_bytes())
    assert ModelOptions(str(tmp_path), mtp=str(tmp_path), device="cpu").engine().assistant


def test_other_files_are_no_assistants(model, tmp_path):
    def changed(**changes):
        return rewrite(model.path, tmp_path / "other.gguf", **changes)

    with pytest.raises(InvalidInputError, match="is 'llama', not qwen35"):
        Engine(model).load_assistant(tiny_llama().gguf())
    with pytest.raises(InvalidInputError, match="no drafting block"):
        Engine(model).load_assistant(changed(tensors={"blk.4.nextn.eh_proj.weight": None}))
    with pytest.raises(InvalidInputError, match="not 256 wide"):
        Engine(model).load_assistant(changed(metadata={"qwen35.embedding_length": 512}))
    with pytest.raises(UnsupportedError, match=r"nextn\.gate"):
        Engine(model).load_assistant(changed(tensors={"blk.4.nextn.gate.weight": [1.0]}))
