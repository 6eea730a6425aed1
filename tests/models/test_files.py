"""Files as publishers really make them, and damaged ones."""

import gguf
import numpy as np
import pytest
import torch

from ailia_py import Engine, Sampling, load_model
from ailia_py.errors import BrokenFileError, InvalidInputError, UnsupportedError
from ailia_py.models.weights import is_readable
from support.blocks import error
from support.rewrite import rewrite
from support.tiny import tiny_gemma4, tiny_llama

IDS = torch.arange(5, 25)[None]
QUANTIZED = [t for t, (size, _) in gguf.GGML_QUANT_SIZES.items() if size > 1 and is_readable(t)]


def random_blocks(type, rows, columns):
    """Random bytes, less the blocks whose scales happen to be huge or not numbers."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[type]
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (4000, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, type)).max(1)
    tame = blocks[np.argsort(np.abs(np.log(np.nan_to_num(peaks, nan=1e30) + 1e-30) + 2))[:20]]
    return rng.choice(tame, rows * columns // size).reshape(rows, -1)


@pytest.mark.slow
@pytest.mark.parametrize("type", QUANTIZED, ids=lambda type: type.name)
def test_every_type_that_gguf_can_dequantize_runs(type, tmp_path):
    shapes = {"token_embd.weight": (512, 256), "blk.0.ffn_down.weight": (256, 512)}
    blocks = {name: random_blocks(type, *shape) for name, shape in shapes.items()}
    stored = {name: (data, type) for name, data in blocks.items()}
    expanded = {name: gguf.dequantize(data, type) for name, data in blocks.items()}
    path = rewrite(tiny_llama().gguf(), tmp_path / "stored.gguf", tensors=stored)
    floats = rewrite(tiny_llama().gguf(), tmp_path / "floats.gguf", tensors=expanded)
    truth = load_model(floats, "cpu", "float32")(IDS)
    assert error(load_model(path, "cpu", "float32")(IDS), truth) < 1e-5
    assert error(load_model(path, "cpu")(IDS), truth) < 0.03


def test_a_mapped_table_of_a_rare_type_decodes(tmp_path):
    type, name = gguf.GGMLQuantizationType.TQ2_0, "per_layer_token_embd.weight"
    blocks = random_blocks(type, 768, 6 * 256)
    replies = []
    for index, table in enumerate([(blocks, type), gguf.dequantize(blocks, type)]):
        path = rewrite(tiny_gemma4().gguf(), tmp_path / f"{index}.gguf", tensors={name: table})
        engine = Engine(load_model(path, "cpu"))
        reply = engine.submit(engine.chat.raw_prompt("Hi"), Sampling(temperature=3), max_tokens=8)
        replies.append(list(engine.stream(reply)))
    assert replies[0] == replies[1]


def test_float32_matrices_are_narrowed_only_without_loss(tmp_path):
    exact = torch.randn(256, 256).bfloat16().float()
    inexact = exact.clone()
    inexact[-1, -1] = 1 + 2**-20
    tensors = {"blk.0.attn_q.weight": exact.numpy(), "blk.1.attn_q.weight": inexact.numpy()}
    model = load_model(rewrite(tiny_llama().gguf(), tmp_path / "f32.gguf", tensors=tensors), "cpu")
    first, second = (block.attn_q.weight for block in model.blk)
    assert first.dtype == torch.bfloat16
    assert torch.equal(first.float(), exact)
    assert torch.equal(second, inexact)


def test_dead_tensors_change_nothing(tmp_path):
    dead = {}
    for layer, size in ((4, 64), (5, 128)):
        dead[f"blk.{layer}.attn_k_norm.weight"] = np.full(size, np.nan)
        for name in ("attn_k", "attn_v"):
            dead[f"blk.{layer}.{name}.weight"] = np.full((2 * size, 256), np.nan)
    clean = tiny_gemma4().gguf()
    padded = rewrite(clean, tmp_path / "モデル 1.gguf", tensors=dead)
    assert torch.equal(load_model(padded, "cpu")(IDS), load_model(clean, "cpu")(IDS))


@pytest.mark.parametrize(
    ("metadata", "tensors", "kind", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, UnsupportedError, "'mamba'.*gemma4.*llama"),
        ({"gemma4.block_count": 2**31 - 1}, {}, BrokenFileError, "block_count"),
        ({"gemma4.block_count": None}, {}, BrokenFileError, "block_count"),
        ({"gemma4.embedding_length": "wide"}, {}, BrokenFileError, "embedding_length"),
        ({"gemma4.embedding_length": 512}, {}, BrokenFileError, "token_embd.weight has the shape"),
        ({"gemma4.attention.head_count_kv": 0}, {}, BrokenFileError, "head_count_kv"),
        ({"gemma4.attention.head_count_kv": 3}, {}, BrokenFileError, "head_count_kv"),
        ({"gemma4.attention.shared_kv_layers": 99}, {}, BrokenFileError, "shared_kv_layers"),
        ({"gemma4.feed_forward_length": [256, 256]}, {}, BrokenFileError, "list of 2"),
        ({"gemma4.rope.dimension_count": 999}, {}, BrokenFileError, "dimension_count"),
        ({}, {"blk.1.attn_v.weight": None}, BrokenFileError, "lacks the tensor blk.1.attn_v"),
        ({}, {"blk.2.ffn_norm.weight": np.ones(3)}, BrokenFileError, "blk.2.ffn_norm"),
        ({}, {"token_embd.weight": np.ones((700, 256))}, BrokenFileError, "768 tokens"),
    ],
)
def test_a_damaged_model_names_the_cause(tmp_path, metadata, tensors, kind, cause):
    path = rewrite(tiny_gemma4().gguf("Q8_0"), tmp_path / "damaged.gguf", metadata, tensors)
    with pytest.raises(kind, match=cause):
        load_model(path, "cpu")


def test_a_projector_is_not_a_model():
    with pytest.raises(BrokenFileError, match="is a projector"):
        load_model(tiny_gemma4().mmproj())


def test_wrong_arguments_are_named():
    with pytest.raises(InvalidInputError, match="packed, float32, bfloat16"):
        load_model(tiny_llama().gguf(), weights="int8")
    with pytest.raises(InvalidInputError, match="unknown device 'gpu'"):
        load_model(tiny_llama().gguf(), device="gpu")
    with pytest.raises(InvalidInputError, match=r"\[batch, tokens\]"):
        load_model(tiny_llama().gguf())(IDS[0])
