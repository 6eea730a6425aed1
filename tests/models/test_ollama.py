"""Gemma 3 and Gemma 4 under the keys and tensor names that Ollama's converter writes."""

import pickle

import numpy as np
import pytest
import torch

from ailia_loaders.gguf.file import GGUFFile
from ailia_py import load_model, load_projector, save_model
from ailia_py.errors import BrokenFileError, UnsupportedError
from support.blocks import error
from support.rewrite import rewrite, tensors_of
from support.tiny import tiny_gemma4
from support.tiny_families import tiny_gemma3, tiny_large_gemma4

IDS = torch.arange(5, 45)[None]
OLLAMAS_NAMES = {
    "gemma3": {
        "v.patch_embd": "v.patch_embedding",
        "v.position_embd": "v.position_embedding",
        "v.post_ln": "v.post_layernorm",
        ".ln1": ".layer_norm1",
        ".ln2": ".layer_norm2",
        ".attn_out": ".attn_output",
        ".ffn_up": ".mlp.fc1",
        ".ffn_down": ".mlp.fc2",
        "mm.": "mm.mm_",
    },
    "gemma4": {
        "a.pre_encode.out": "mm.a.fc",
        "a.input_projection": "a.pre_encode.out",
        ".ln2": ".layer_pre_norm",
        ".attn_pre_norm": ".ln1",
        ".attn_post_norm": ".ln2",
        ".attn_k_rel": ".linear_pos",
    },
}
TOWER_KEYS = ("block_count", "embedding_length", "feed_forward_length", "attention.head_count")
NO_SCALING = {"gemma3.rope.scaling.type": None, "gemma3.rope.scaling.factor": None}


def logits(path):
    return load_model(path, "cpu", "float32")(IDS)


def with_towers(tiny, architecture, path, metadata, tensors=None):
    clip, towers = GGUFFile(tiny.mmproj()).metadata, {}
    for name, tensor in tensors_of(tiny.mmproj()).items():
        if architecture == "gemma3" or name.startswith("a."):
            for theirs, ollamas in OLLAMAS_NAMES[architecture].items():
                name = name.replace(theirs, ollamas)
        towers[name] = tensor
    wanted = [f"{tower}.{key}" for tower in ("vision", "audio") for key in TOWER_KEYS]
    keys = {f"{architecture}.{k}": clip.get(f"clip.{k}") for k in [*wanted, "vision.patch_size"]}
    keys[f"{architecture}.vision.num_channels"] = 3
    return rewrite(tiny.gguf(), path, keys | metadata, towers | (tensors or {}))


@pytest.mark.parametrize(
    "keys",
    [
        {"rope.freq_base": None},
        {"attention.layer_norm_rms_epsilon": None},
        {"rope.freq_base": None, "rope.global.freq_base": 1e6}
        | {"rope.freq_base_swa": None, "rope.local.freq_base": 5e3},
        {"rope.freq_base": None, "context_length": 131_072}
        | {"rope.scaling.type": None, "rope.scaling.factor": None},
    ],
)
def test_gemma3_keys_that_are_missing_or_renamed(keys, tmp_path):
    source, metadata = tiny_gemma3().gguf(), {f"gemma3.{k}": value for k, value in keys.items()}
    assert torch.equal(logits(rewrite(source, tmp_path / "m.gguf", metadata)), logits(source))


def test_the_cap_that_ollamas_1b_states_is_not_applied(tmp_path):
    source, cap = tiny_gemma3().gguf(), {"gemma3.final_logit_softcapping": 30.0}
    keys = {"gemma3.rope.freq_base": None, "gemma3.rope.global.freq_base": 1e6}
    assert torch.equal(logits(rewrite(source, tmp_path / "a", cap | keys)), logits(source))
    capped = 30 * torch.tanh(logits(source) / 30)
    assert error(logits(rewrite(source, tmp_path / "b", cap)), capped) < 1e-6


def test_only_ollamas_large_gemma3_is_scaled_without_a_key(tmp_path):
    source = tiny_gemma3().gguf()
    unscaled = logits(rewrite(source, tmp_path / "a", {"gemma3.rope.scaling.factor": 1.0}))
    assert error(unscaled, logits(source)) > 0.01
    for keys in ({"gemma3.context_length": 131_072}, {"gemma3.rope.freq_base": None}):
        assert torch.equal(logits(rewrite(source, tmp_path / "b", NO_SCALING | keys)), unscaled)


def test_a_marker_after_the_last_row_is_dropped(tmp_path):
    source = tiny_gemma3().gguf()
    stored = GGUFFile(source).metadata

    def listing(text, type):
        added = {"tokens": text, "token_type": type, "scores": 0.0}
        keys = {f"tokenizer.ggml.{key}": value for key, value in added.items()}
        return rewrite(source, tmp_path / str(type), {k: [*stored[k], v] for k, v in keys.items()})

    model = load_model(listing("<extra_soft_token>", 4), "cpu", "float32")
    assert torch.equal(model(IDS), logits(source))
    assert max(model.tokenizer.encode("<extra_soft_token>")) < len(model.tokenizer) == 800
    with pytest.raises(BrokenFileError, match="801 tokens, but embeddings for 800"):
        load_model(listing("word", 1))


def test_gemma3_is_its_own_projector(tmp_path):
    tiny, keys = tiny_gemma3(), {"gemma3.vision.image_size": 128, "gemma3.mm.tokens_per_image": 16}
    blob = with_towers(tiny, "gemma3", tmp_path / "blob", keys)
    assert torch.equal(logits(blob), logits(tiny.gguf()))
    halves = {"clip.vision.image_mean": [0.5] * 3, "clip.vision.image_std": [0.5] * 3}
    ordinary = load_projector(rewrite(tiny.mmproj(), tmp_path / "p", halves), "cpu")
    projector = pickle.loads(pickle.dumps(load_projector(blob, "cpu")))
    pixels = torch.rand(3, 128, 128, generator=torch.Generator().manual_seed(0))
    assert torch.equal(projector.vision(pixels), ordinary.vision(pixels))

    with pytest.raises(BrokenFileError, match="tokens_per_image is 15"):
        load_projector(rewrite(blob, tmp_path / "odd", {"gemma3.mm.tokens_per_image": 15}))
    with pytest.raises(UnsupportedError, match=r"v\.head\.probe"):
        load_projector(rewrite(blob, tmp_path / "more", tensors={"v.head.probe": np.ones(4)}))


def test_gemma4_is_its_own_projector(tmp_path):
    tiny = tiny_gemma4()
    keys = {"gemma4.audio.conv_kernel_size": 5, "gemma4.vision.projector.scale_factor": 3}
    keys |= dict.fromkeys(["gemma4.rope.freq_base", "gemma4.attention.layer_norm_rms_epsilon"])
    blob = with_towers(tiny, "gemma4", tmp_path / "blob", keys, {"v.clamp_data": np.zeros(60)})
    assert torch.equal(logits(blob), logits(tiny.gguf()))
    projector, ordinary = load_projector(blob, "cpu"), load_projector(tiny.mmproj(), "cpu")
    noise = torch.Generator().manual_seed(0)
    pixels, sound = torch.rand(3, 48, 96, generator=noise), torch.randn(2000, generator=noise)
    assert torch.equal(projector.vision(pixels), ordinary.vision(pixels))
    assert torch.equal(projector.audio(sound), ordinary.audio(sound))


def test_the_experts_scale_under_its_other_name(tmp_path):
    source, tensors = tiny_large_gemma4(size="26B").gguf(), {}
    for name, tensor in tensors_of(source).items():
        if name.endswith("down_exps.scale"):
            tensors[name] = None
            tensors[name.replace("down_exps.scale", "gate_inp.per_expert_scale")] = tensor
    model = load_model(rewrite(source, tmp_path / "blob", tensors=tensors), "cpu", "float32")
    assert torch.equal(model(IDS), logits(source))
    model.blk[0].expert_scales.mul_(2)
    save_model(model, tmp_path / "saved")
    assert torch.equal(logits(tmp_path / "saved"), model(IDS))
