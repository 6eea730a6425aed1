"""`lfm2` against transformers, and its convolution's state from step to step."""

import json
import shutil

import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, pre_tokenizers

from ailia_kernels import SlotMapping, ops
from ailia_loaders.convert import convert
from ailia_loaders.gguf.file import GGUFFile
from ailia_py import KVCache, load_model
from ailia_py.engine.cache.recurrent import UNREAD_ROW, ZERO_ROW
from ailia_py.errors import BrokenFileError, InvalidInputError, UnsupportedError
from ailia_py.models import Step, read_config
from ailia_py.models.state import KeysAndValues, RecurrentRows, RecurrentState
from support.blocks import error
from support.rewrite import rewrite
from support.tiny_families import tiny_lfm2

IDS = torch.randint(5, 450, (3, 20), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=[{}, {"conv_L_cache": 5}], ids=["3 taps", "5 taps"])
def pair(request):
    """Our model, and transformers' logits of IDS."""
    tiny = tiny_lfm2(**request.param)
    return load_model(tiny.gguf(), "cpu", "float32"), tiny.reference(IDS).logits


@pytest.fixture
def model():
    return load_model(tiny_lfm2().gguf(), "cpu", "float32")


def joined(steps):
    """One step for several sequences."""

    def columns(parts):
        return map(torch.cat, zip(*parts, strict=True))

    rows = RecurrentRows(steps[0].recurrent.states, *columns(s.recurrent[1:] for s in steps))
    return Step(steps[-1].cache, SlotMapping(*columns(s.places for s in steps)), recurrent=rows)


def test_logits_match_transformers(pair):
    model, expected = pair
    assert error(model(IDS), expected) < 1e-5
    embeddings = model.embed(IDS).requires_grad_()  # which selects the blocks' plain form
    assert error(model(IDS, embeddings=embeddings).detach(), expected) < 1e-5


def test_padding_matches_transformers_and_is_passed_over(model):
    mask = torch.ones_like(IDS)
    mask[0, :5] = mask[1, -4:] = mask[2, 7:9] = 0
    logits, real = model(IDS, attention_mask=mask), mask.bool()
    theirs = tiny_lfm2().reference(IDS[:2], attention_mask=mask[:2]).logits
    assert error(logits[:2][real[:2]], theirs[real[:2]]) < 1e-5
    assert error(logits[2, real[2]], model(IDS[2:, real[2]])[0]) < 1e-5


@pytest.mark.parametrize("sizes", [1, 2, [7, 1, 9, 3]])
def test_chunks_continue_the_state(pair, sizes):
    model, expected = pair
    cache = KVCache(model)
    parts = [model(ids, cache.step(ids.shape[1])) for ids in IDS[:1].split(sizes, 1)]
    assert error(torch.cat(parts, 1), expected[:1]) < 1e-5


def test_sequences_in_one_step_keep_apart(pair):
    model, expected = pair
    cache = KVCache(model, slots=3)
    for counts in [(5, 1, 2), (1, 1, 1), (2, 6, 1), (1, 0, 4)]:
        spans = [(i, slice(n, n + counts[i])) for i, n in enumerate(cache.lengths) if counts[i]]
        step = joined([cache.step(counts[slot], slot) for slot, _ in spans])
        ids, truth = (torch.cat([x[span] for span in spans])[None] for x in (IDS, expected))
        for _ in range(2):  # a step leaves what it read as it was
            assert error(model(ids, step), truth) < 1e-5


def test_padding_tokens_touch_no_sequence(model):
    block, x = model.blk[0], torch.randn(1, 8, 256, generator=torch.Generator().manual_seed(0))
    step, zeros = KVCache(model).step(5), torch.zeros(3, dtype=torch.long)
    expected = block(x[:, :5], model.new_context(x, None, step), None)
    states = step.recurrent.states[0]
    kept = states[[ZERO_ROW, int(step.recurrent.after[-1])]]
    rows = RecurrentRows(step.recurrent.states, zeros + ZERO_ROW, zeros + UNREAD_ROW)
    padded = joined([step, Step(step.cache, SlotMapping(zeros - 1, zeros, zeros), recurrent=rows)])
    assert error(block(x, model.new_context(x, None, padded), None)[:, :5], expected) < 1e-5
    assert error(states[[ZERO_ROW, int(step.recurrent.after[-1])]], kept) < 1e-5


def test_the_state_after_any_token_can_be_kept(model):
    cache, other = KVCache(model, slots=2), KVCache(model)
    step, spare = cache.step(9), cache.step(1, slot=1).recurrent.after
    step.recurrent.after[3] = spare
    model(IDS[:1, :9], step)
    model(IDS[:1, :4], short := other.step(4))
    for layer, states in step.recurrent.states.items():
        assert (
            error(states[spare], short.recurrent.states[layer][short.recurrent.after[-1:]]) < 1e-5
        )


@pytest.mark.parametrize("slots", [1, 3])
def test_a_decode_step_is_replayed(slots):
    model = load_model(tiny_lfm2().gguf("Q8_0"), "cpu")
    cache, calls = KVCache(model, slots=slots), []
    ids, step = IDS[:slots, :1].T.clone(), joined([cache.step(1, i) for i in range(slots)])
    first, replay = ops.capture(lambda: calls.append(1) or model(ids, step), model.device)
    rows = [first.clone()]
    for position in range(1, 6):
        new = joined([cache.step(1, i) for i in range(slots)])
        ids.copy_(IDS[:slots, position])
        fixed, values = ((*each.places, *each.recurrent[1:]) for each in (step, new))
        for target, value in zip(fixed, values, strict=True):
            target.copy_(value)
        rows.append(replay().clone())
    assert len(calls) == 1
    expected = tiny_lfm2().reference(IDS[:slots, :6]).logits
    assert error(torch.cat(rows).transpose(0, 1), expected) < 0.1


@pytest.mark.parametrize(("type", "weights"), [("Q8_0", "packed"), ("F32", "bfloat16")])
def test_narrow_weights_run(type, weights):
    path = tiny_lfm2().gguf(type)
    assert GGUFFile(path).tensors["blk.0.shortconv.conv.weight"].type.name == "F32"
    model = load_model(path, "cpu", weights)
    cache, expected = KVCache(model), tiny_lfm2().reference(IDS[:1]).logits
    parts = [model(ids, cache.step(ids.shape[1])) for ids in IDS[:1].split([18, 1, 1], 1)]
    assert error(torch.cat(parts, 1), expected) < 0.1
    assert error(model(IDS[:1]), expected) < 0.1


def test_the_header_says_what_each_layer_keeps(model):
    conv, attention = RecurrentState((2, 256)), KeysAndValues(2, 32)
    expected = dict(enumerate([conv, conv, attention, conv, attention]))
    assert read_config(GGUFFile(model.path)).layer_states() == model.layer_states() == expected


def test_a_step_without_recurrent_rows_is_refused(model):
    step = KVCache(model).step(20)
    with pytest.raises(InvalidInputError, match="needs `recurrent`"):
        model(IDS[:1], Step(step.cache, step.places))


def test_transformers_reads_the_converted_file():
    path = tiny_lfm2().gguf()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name)
    assert error(theirs(IDS).logits.detach(), tiny_lfm2().reference(IDS).logits) < 1e-5


def test_the_published_pre_tokenizer_has_its_own_name(tmp_path):
    folder = shutil.copytree(tiny_lfm2().folder, tmp_path / "copy")
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    theirs = Tokenizer.from_file(str(folder / "tokenizer.json"))
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    theirs.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    theirs.save(str(folder / "tokenizer.json"))
    convert(folder, output := tmp_path / "out.gguf", "F32")
    assert GGUFFile(output).metadata["tokenizer.ggml.pre"] == "lfm2"
    text = "The  capital's 12345 isn't,\n\n世界!"
    assert load_model(output, "cpu").tokenizer.encode(text) == theirs.encode(text).ids


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"conv_bias": True}, "conv_bias"), ({"layer_types": ["sliding_attention"] * 5}, "sliding")],
)
def test_checkpoints_that_a_gguf_cannot_hold_are_refused(settings, cause, tmp_path):
    config = shutil.copytree(tiny_lfm2().folder, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(UnsupportedError, match=cause):
        convert(config.parent, tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("metadata", "kind", "cause"),
    [
        ({"lfm2.shortconv.l_cache": 1}, BrokenFileError, "l_cache is 1"),
        ({"lfm2.shortconv.l_cache": 4}, BrokenFileError, "conv.weight has the shape"),
        ({"lfm2.attention.causal": False}, UnsupportedError, "embeddings"),
    ],
)
def test_files_that_would_run_wrongly_are_refused(metadata, kind, cause, tmp_path):
    with pytest.raises(kind, match=cause):
        load_model(rewrite(tiny_lfm2().gguf(), tmp_path / "other.gguf", metadata), "cpu")
