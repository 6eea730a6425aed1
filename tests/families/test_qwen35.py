"""`qwen35` against transformers, in both layouts, and its state from step to step."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from ailia_loaders.convert import check_model, convert
from ailia_loaders.gguf.file import GGUFFile
from ailia_py import KVCache, load_model
from ailia_py.errors import BrokenFileError, UnsupportedError
from ailia_py.models import read_config
from ailia_py.models.state import KeysAndValues, RecurrentState
from support.blocks import error
from support.rewrite import rewrite
from support.tiny_qwen35 import merged_layout, tiny_qwen35

IDS = torch.randint(5, 450, (2, 150), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def model():
    return load_model(tiny_qwen35().gguf(), "cpu", "float32")


@pytest.fixture(scope="module")
def expected():
    return tiny_qwen35().reference(IDS).logits


def in_chunks(model, sizes):
    cache = KVCache(model)
    return torch.cat([model(ids, cache.step(ids.shape[1])) for ids in IDS[:1].split(sizes, 1)], 1)


def test_logits_match_transformers(model, expected):
    assert error(model(IDS), expected) < 1e-4
    embeddings = model.embed(IDS).requires_grad_()  # which selects the blocks' plain form
    assert error(model(IDS, embeddings=embeddings).detach(), expected) < 1e-4


def test_steps_continue_the_state(model, expected):
    assert error(in_chunks(model, [2, 70, 1, 1, 3, 73]), expected[:1]) < 1e-4


def test_padding_is_passed_over(model):
    mask = torch.ones_like(IDS)
    mask[0, :5] = mask[1, 60:70] = mask[1, -4:] = 0
    for logits, ids, real in zip(model(IDS, attention_mask=mask), IDS, mask.bool(), strict=True):
        assert error(logits[real], model(ids[None, real])[0]) < 1e-5


@pytest.mark.parametrize(("type", "weights"), [("Q8_0", "packed"), ("F32", "bfloat16")])
def test_narrow_weights_run(type, weights, expected):
    model = load_model(tiny_qwen35().gguf(type), "cpu", weights)
    assert error(in_chunks(model, [148, 1, 1]), expected[:1]) < 0.1


def test_merged_tensors_give_the_same_logits(tmp_path):
    path = tiny_qwen35().gguf("Q8_0")
    merged = rewrite(path, tmp_path / "merged.gguf", tensors=merged_layout(path))
    assert "blk.0.ssm_beta_alpha.weight" in GGUFFile(merged).tensors
    assert torch.equal(*(load_model(each, "cpu")(IDS[:1, :20]) for each in (path, merged)))


def test_a_multimodal_checkpoint_with_an_irregular_pattern_and_no_drafting_block(tmp_path):
    kinds = ["full_attention", "linear_attention", "linear_attention", "full_attention"]
    tiny = tiny_qwen35(multimodal=True, drafting=False, layer_types=kinds, linear_conv_kernel_dim=3)
    check_model(tiny.folder)
    metadata = GGUFFile(tiny.gguf()).metadata
    assert metadata["qwen35.attention.recurrent_layers"] == [False, True, True, False]
    model = load_model(tiny.gguf(), "cpu", "float32")
    assert error(in_chunks(model, 75), tiny.reference(IDS[:1]).logits) < 1e-4


def test_the_header_says_what_each_layer_keeps(model):
    delta_net, attention = RecurrentState((3 * 320 + 6 * 32 * 32,)), KeysAndValues(2, 64)
    states = dict(enumerate([delta_net, attention] * 2))
    assert read_config(GGUFFile(model.path)).layer_states() == model.layer_states() == states


def test_the_published_pre_tokenizer_is_known(tmp_path):
    folder = shutil.copytree(tiny_qwen35().folder, tmp_path / "copy")
    published = transformers.Qwen3_5Tokenizer().backend_tokenizer
    theirs = Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs.normalizer, theirs.pre_tokenizer = published.normalizer, published.pre_tokenizer
    theirs.save(str(folder / "tokenizer.json"))
    convert(folder, output := tmp_path / "out.gguf", "F32")
    assert GGUFFile(output).metadata["tokenizer.ggml.pre"] == "qwen35"
    text = "The  capital's 12345 isn't,\n\nनमस्ते 世界!"
    assert load_model(output, "cpu").tokenizer.encode(text) == theirs.encode(text).ids


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"linear_value_head_dim": 64}, "linear_value_head_dim"),
        ({"linear_num_key_heads": 4}, "6 value heads over 4"),
    ],
)
def test_checkpoints_that_a_gguf_cannot_hold_are_refused(settings, cause, tmp_path):
    config = shutil.copytree(tiny_qwen35().folder, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(UnsupportedError, match=cause):
        convert(config.parent, tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("metadata", "tensors", "kind", "cause"),
    [
        ({"qwen35.ssm.group_count": 4}, {}, BrokenFileError, "no divisor of 6"),
        ({"qwen35.ssm.conv_kernel": 1}, {}, BrokenFileError, "conv_kernel is 1"),
        ({"qwen35.nextn_predict_layers": 5}, {}, BrokenFileError, "5, of 5 blocks"),
        ({"qwen35.ssm.inner_size": 384}, {}, UnsupportedError, "inner_size"),
        ({"qwen35.attention.indexer.top_k": 64}, {}, UnsupportedError, "indexer"),
        ({}, {"blk.0.ssm_conv1d.bias": np.ones(320)}, UnsupportedError, "ssm_conv1d.bias"),
    ],
)
def test_files_that_would_run_wrongly_are_refused(metadata, tensors, kind, cause, tmp_path):
    path = rewrite(tiny_qwen35().gguf("Q8_0"), tmp_path / "other.gguf", metadata, tensors)
    with pytest.raises(kind, match=cause):
        load_model(path, "cpu")
