"""The same model in other layouts: fused projections, and matrices with a scale."""

import pickle

import gguf
import numpy as np
import pytest
import torch

import ailia_py
from ailia_loaders.gguf.file import GGUFFile
from ailia_py import Engine, Sampling, load_model
from ailia_py.errors import BrokenFileError
from ailia_py.models.layers import PackedLinear
from support.blocks import error
from support.rewrite import fused_qkv, rewrite, tensors_of
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_families import tiny_decoder, tiny_large_gemma4

IDS = torch.arange(5, 25)[None]
Type = gguf.GGMLQuantizationType


def qwen2():
    return tiny_decoder(model_type="qwen2")


def experts():
    return tiny_large_gemma4(size="26B")


def greedy(model):
    engine = Engine(model, threads=1)
    prompt = engine.chat.raw_prompt("Hello")
    return list(engine.stream(engine.submit(prompt, Sampling(temperature=0), max_tokens=6)))


@pytest.mark.parametrize("tiny", [qwen2, tiny_llama, tiny_gemma4, experts])
def test_fused_qkv_gives_the_same_logits(tiny, tmp_path):
    source = tiny().gguf("Q8_0")
    fused = rewrite(source, tmp_path / "fused.gguf", tensors=fused_qkv(source))
    assert "blk.0.attn_q.weight" not in GGUFFile(fused).tensors
    for mode in ("float32", "packed"):
        model = load_model(fused, "cpu", mode)
        assert torch.equal(model(IDS), load_model(source, "cpu", mode)(IDS))
    assert type(model.blk[0].attn_k) is PackedLinear

    ailia_py.save_model(model, tmp_path / "saved.gguf")
    saved, original = tensors_of(tmp_path / "saved.gguf"), tensors_of(source)
    assert saved.keys() == original.keys()
    assert all(np.array_equal(saved[name][0], data) for name, (data, _) in original.items())


def test_fused_qkv_may_hold_the_dead_rows_of_sharing_layers(tmp_path):
    source = tiny_gemma4().gguf()
    tensors = fused_qkv(source)
    rows, type = tensors["blk.5.attn_qkv.weight"]
    tensors["blk.5.attn_qkv.weight"] = np.concatenate([rows, rows * np.nan]), type
    fused = rewrite(source, tmp_path / "fused.gguf", tensors=tensors)
    assert torch.equal(
        load_model(fused, "cpu", "float32")(IDS), load_model(source, "cpu", "float32")(IDS)
    )


def test_fused_qkv_that_does_not_fit(tmp_path):
    source = tiny_llama().gguf("Q8_0")
    for changes, cause in [
        ({"blk.0.attn_qkv.weight": np.ones((320, 256))}, "attn_qkv.weight has the shape"),
        ({"blk.0.attn_qkv.bias": np.ones(256)}, "attn_qkv.bias has the shape"),
        ({"blk.0.attn_k.weight": np.ones((64, 256))}, "both blk.0.attn_qkv and blk.0.attn_k"),
    ]:
        with pytest.raises(BrokenFileError, match=cause):
            load_model(rewrite(source, tmp_path / cause, tensors=fused_qkv(source) | changes))


def scaled_and_multiplied(source, folder, changes=None):
    """A file with a scale for each matrix, and an F32 one whose matrices are multiplied out."""
    stored = {name: each for name, each in (tensors_of(source) | (changes or {})).items() if each}
    rng, scales, multiplied = np.random.default_rng(0), {}, {}
    for name, (data, type) in stored.items():
        scale = name.replace(".weight", ".scale")
        if data.ndim > 1 and "token_embd" not in name and scale not in stored:
            scales[scale] = rng.uniform(0.5, 1.5, data.shape[:-2] or 1).astype(np.float32)
            factor = scales[scale].reshape(*data.shape[:-2], 1, 1)
            multiplied[name] = gguf.dequantize(data, type) * factor
    return (
        rewrite(source, folder / name, tensors=(changes or {}) | tensors)
        for name, tensors in (("scaled.gguf", scales), ("multiplied.gguf", multiplied))
    )


@pytest.mark.parametrize(
    ("tiny", "type", "fused"),
    [
        (qwen2, "Q8_0", True),
        (tiny_llama, "F16", False),
        (tiny_gemma4, "Q8_0", False),
        (experts, "F16", False),
    ],
)
def test_a_scale_multiplies_its_matrix(tiny, type, fused, tmp_path):
    source = tiny().gguf(type)
    scaled, multiplied = scaled_and_multiplied(source, tmp_path, fused and fused_qkv(source))
    truth = load_model(multiplied, "cpu", "float32")(IDS)
    unscaled = load_model(source, "cpu", "float32")(IDS)
    rounding = error(load_model(source, "cpu")(IDS), unscaled)  # packing's own cost
    assert error(unscaled, truth) > max(0.2, 4 * rounding)
    for mode, tolerance in (("float32", 1e-5), ("packed", 2 * rounding + 1e-5)):
        model = load_model(scaled, "cpu", mode)
        assert error(logits := model(IDS), truth) < tolerance
        ailia_py.save_model(model, tmp_path / f"{mode}.gguf")
        assert torch.equal(load_model(tmp_path / f"{mode}.gguf", "cpu", mode)(IDS), logits)
    model.blk[0].register_forward_hook(lambda *_: None)  # the plain form
    assert error(model(IDS), truth) < tolerance


def test_scales_hold_through_replay_editing_and_merging(tmp_path):
    scaled, multiplied = scaled_and_multiplied(tiny_llama().gguf("Q8_0"), tmp_path)
    model = load_model(scaled, "cpu")
    assert greedy(model) == greedy(load_model(multiplied, "cpu"))
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS), before := model(IDS))

    model.blk[0].ffn_up = model.blk[0].ffn_up.dequantized()
    assert error(model(IDS), before) < 0.03
    _, b = ailia_py.attach_lora(model, "blk.1.attn_v")
    b.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    ailia_py.save_model(model, tmp_path / "merged.gguf")
    adapted = model(IDS).detach()
    assert error(load_model(tmp_path / "merged.gguf", "cpu")(IDS), adapted) < 0.03
    assert error(adapted, before) > 0.1


def test_nvfp4_with_its_scale(tmp_path):
    blocks = np.random.default_rng(0).integers(0, 256, (256, 8, 36), dtype=np.uint8)
    blocks[..., :4] = blocks[..., :4] % 16 + 0x70  # block scales of 128 to 416, as real files have
    name, data, source = "blk.0.ffn_down", blocks.reshape(256, -1), tiny_llama().gguf()
    tensors = {f"{name}.weight": (data, Type.NVFP4), f"{name}.scale": np.full(1, 6e-5)}
    path = rewrite(source, tmp_path / "nvfp4.gguf", tensors=tensors)
    floats = {f"{name}.weight": gguf.dequantize(data, Type.NVFP4) * 6e-5}
    truth = load_model(rewrite(source, tmp_path / "f.gguf", tensors=floats), "cpu", "float32")(IDS)
    assert error(load_model(path, "cpu", "float32")(IDS), truth) < 1e-5
    assert error(load_model(path, "cpu")(IDS), truth) < 0.03


@pytest.mark.parametrize(
    ("scale", "cause"), [(np.ones(256), "has the shape"), ([np.inf], "is inf")]
)
def test_a_scale_is_one_finite_number(scale, cause, tmp_path):
    path = rewrite(tiny_llama().gguf("Q8_0"), tmp_path / "m", tensors={"blk.0.attn_q.scale": scale})
    with pytest.raises(BrokenFileError, match=f"attn_q.scale {cause}"):
        load_model(path, "cpu")
