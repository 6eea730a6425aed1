"""Every key and tensor of a file is applied, known to be harmless, or refused by name."""

import json
import re

import numpy as np
import pytest
import torch

from ailia_loaders.gguf.file import GGUFFile
from ailia_py import load_model, load_projector
from ailia_py.cli import inspect
from ailia_py.errors import AiliaError, BrokenFileError, UnsupportedError
from ailia_py.models import read_model
from ailia_py.models.gemma4_assistant import Gemma4Assistant
from ailia_py.models.weights import Weights
from ailia_py.projectors import Projector
from support.assistant import tiny_assistant
from support.blocks import error
from support.rewrite import rewrite
from support.tiny import tiny_gemma4, tiny_idefics3, tiny_llama
from support.tiny_families import tiny_gemma2, tiny_gemma3, tiny_large_gemma4

IDS = torch.arange(5, 45)[None]


def logits(path):
    return load_model(path, "cpu", "float32")(IDS)


def prefixed(architecture, keys):
    return {f"{architecture}.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prism.hadamard.block_size", 128),
        ("llama.novel.setting", 0),
        ("llama.attention.causal", False),
        ("llama.attention.max_alibi_bias", 8.0),
        ("llama.attention.scale", 0.5),
        ("llama.attention.sliding_window_pattern", 4),
        ("llama.attention.value_length", 16),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.logit_scale", 0.125),
        ("llama.rope.freq_base_swa", 1e4),
        ("llama.rope.global.freq_base", 1e6),  # against the file's own rope.freq_base
        ("llama.rope.scaling.yarn_log_multiplier", 0.1),
    ],
)
def test_a_key_that_nothing_applies_is_refused_by_name(key, value, tmp_path):
    path = rewrite(tiny_llama().gguf("Q8_0"), tmp_path / "m.gguf", {key: value})
    with pytest.raises(UnsupportedError, match=re.escape(f"the key {key} = ")):
        load_model(path, "cpu")


@pytest.mark.parametrize(
    "name",
    [
        "blk.0.attn_q_norm.weight",
        "blk.0.attn_norm.bias",
        "blk.2.attn_norm.weight",
        "rope_factors_long.weight",
        "token_embd.scale",
        "v.post_ln.weight",
    ],
)
def test_a_tensor_that_nothing_reads_is_refused_by_name(name, tmp_path):
    path = rewrite(tiny_llama().gguf("Q8_0"), tmp_path / "m.gguf", tensors={name: np.ones(32)})
    with pytest.raises(UnsupportedError, match=re.escape(f"the tensor {name}")):
        load_model(path, "cpu")


def test_inspect_names_what_is_left_over(tmp_path, capsys):
    path = rewrite(tiny_llama().gguf("Q8_0"), tmp_path / "m.gguf", {"llama.block_count": 1})
    inspect.command(str(path), as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert not report["supported"]
    assert re.search(r"the tensor blk\.1\..* and more", report["problem"])


def test_what_converters_and_publishers_add_changes_nothing(tmp_path):
    keys = {
        "attention.causal": True,
        "attention.layer_norm_epsilon": 1e-5,
        "attention.scale": 32**-0.5,
        "expert_count": 0,
        "expert_used_count": 0,
        "pooling_type": 3,
        "rope.scaling.finetuned": True,
        "rope.scaling.original_context_length": 2048,
        "rope.scaling.type": "none",
        "tensor_data_layout": "Meta AI original pth",
        "use_parallel_residual": True,
    }
    notes = {"quantize.imatrix.file": "a.dat", "publisher.quantized_at": "noon"}
    source, tensors = tiny_llama().gguf(), {"blk.0.attn_q.input_scale": np.full(1, 0.1)}
    path = rewrite(source, tmp_path / "m.gguf", prefixed("llama", keys) | notes, tensors)
    assert torch.equal(logits(path), logits(source))


def test_gemma2_has_one_rotary(tmp_path):
    source = tiny_gemma2().gguf()
    same = rewrite(source, tmp_path / "same.gguf", {"gemma2.rope.freq_base_swa": 1e4})
    assert torch.equal(logits(same), logits(source))
    with pytest.raises(UnsupportedError, match="freq_base_swa"):
        logits(rewrite(source, tmp_path / "other.gguf", {"gemma2.rope.freq_base_swa": 5e3}))


def test_the_older_name_of_the_linear_factor(tmp_path):
    tiny = tiny_llama(rope_parameters={"rope_type": "linear", "rope_theta": 5e4, "factor": 4.0})
    keys = {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 4.0}
    path = rewrite(tiny.gguf(), tmp_path / "m.gguf", prefixed("llama", keys))
    assert error(logits(path), tiny.reference(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({"yarn_beta_fast": 8.0, "yarn_beta_slow": 2.0}, {"beta_fast": 8.0, "beta_slow": 2.0}),
        ({"beta_fast": 8.0, "extrapolation_factor": 1.0}, {"beta_fast": 8.0}),
        ({"yarn_attn_factor": 0.8782488562869419}, {"attention_factor": 1.0}),
        ({"yarn_attn_factor": 1.1386294}, {"attention_factor": 1.1386294}),
    ],
)
def test_the_settings_of_yarn(keys, settings, tmp_path):
    plain = tiny_llama()
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    config = type(plain.reference.config).from_dict(plain.reference.config.to_dict())
    config.rope_parameters |= rope | settings
    reference = type(plain.reference)(config).eval().requires_grad_(False)
    reference.load_state_dict(plain.reference.state_dict())
    keys = keys | {"type": "yarn", "factor": 4.0, "original_context_length": 1024}
    path = rewrite(plain.gguf(), tmp_path / "m.gguf", prefixed("llama.rope.scaling", keys))
    assert error(logits(path), reference(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.layer_norm_rms_epsilon", 3e4),
        ("rope.freq_base", 0.0),
        ("rope.scaling.attn_factor", 3e38),
        ("rope.scaling.factor", 1e-44),
        ("rope.scaling.yarn_attn_factor", 1.5),
        ("rope.scaling.yarn_beta_fast", 0.0),
        ("rope.scaling.yarn_ext_factor", 0.5),
    ],
)
def test_values_that_we_cannot_apply(key, value, tmp_path):
    keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, key: value}
    with pytest.raises(AiliaError, match=key):
        logits(rewrite(tiny_llama().gguf("Q8_0"), tmp_path / "m.gguf", prefixed("llama", keys)))


@pytest.mark.parametrize("tiny", [tiny_gemma3, tiny_gemma4])
def test_an_absurd_decoder_value_is_named_or_computes(tiny):
    path = tiny().gguf()
    metadata = GGUFFile(path).metadata
    architecture = metadata["general.architecture"]
    for key in [key for key in metadata if key.startswith(f"{architecture}.")]:
        for value in (2**31 - 1, 3e38, [[1]]):
            file = GGUFFile(path)
            file.metadata[key] = value
            try:
                model = read_model(file, "cpu", "float32")
            except (BrokenFileError, UnsupportedError) as problem:
                assert re.search(
                    rf"{architecture}\.[a-z]|has the shape|rotary|experts", str(problem)
                )
            else:
                assert model(IDS[:, :3]).isfinite().all(), (key, value)


def test_an_assistant_is_held_to_the_same_rule(tmp_path):
    target, source = load_model(tiny_gemma4().gguf("Q8_0"), "cpu"), tiny_assistant()[1]
    for metadata, tensors, cause in [
        ({"gemma4-assistant.attention.scale": 0.25}, {}, "attention.scale"),
        ({}, {"nextn.enorm.weight": np.ones(64)}, "nextn.enorm.weight"),
    ]:
        with pytest.raises(UnsupportedError, match=cause):
            Gemma4Assistant(GGUFFile(rewrite(source, tmp_path / cause, metadata, tensors)), target)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"clip.use_silu": True}, {}, "clip.use_silu"),
        ({"clip.vision.image_mean": [0.5] * 3}, {}, "image_mean"),
        ({"clip.vision.feature_layer": [1]}, {}, "feature_layer"),
        ({"clip.audio.block_count": 1}, {}, "the tensor a.blk.1."),
        ({}, {"v.blk.0.out_scale.weight": np.ones(1)}, "v.blk.0.out_scale.weight"),
    ],
)
def test_a_projector_is_held_to_the_same_rule(metadata, tensors, cause, tmp_path):
    path = rewrite(tiny_gemma4().mmproj(), tmp_path / "p.gguf", metadata, tensors)
    with pytest.raises(UnsupportedError, match=cause):
        load_projector(path, "cpu")


def test_the_flags_of_the_first_gemma3_projectors(tmp_path):
    flags = {"clip.has_text_encoder": False, "clip.has_llava_projector": False}
    assert load_projector(rewrite(tiny_gemma3().mmproj(), tmp_path / "p.gguf", flags)).has_vision


@pytest.mark.parametrize(
    "tiny", [tiny_gemma4, tiny_gemma3, tiny_idefics3, lambda: tiny_large_gemma4(size="12B")]
)
def test_an_absurd_projector_size_is_named_or_has_no_effect(tiny):
    path = tiny().mmproj()
    sizes = {k for k, v in GGUFFile(path).metadata.items() if type(v) is int and "clip." in k}
    accepted = set()
    for key in sorted(sizes | {"clip.vision.projector.scale_factor"}):
        for value in (2**31 - 1, 2**30, 2**64 - 1):
            file = GGUFFile(path)
            file.metadata[key] = value
            try:
                Projector(Weights(file, "packed", torch.device("cpu")))
                accepted.add(key.rpartition(".")[2])
            except BrokenFileError as problem:
                assert re.search("must be|has the shape|lacks|not divide|differ", str(problem))
    assert not accepted & {"patch_size", "scale_factor", "projection_dim"}


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"clip.vision.patch_size": 2147483647}, {}, "clip.vision.patch_size must be at most"),
        ({"clip.vision.projector.scale_factor": 100}, {}, "scale_factor must be at most 8"),
        ({}, {"v.blk.0.attn_q.input_min": np.full(1, np.nan)}, "bounds of v.blk.0.attn_q"),
    ],
)
def test_absurd_projector_values(metadata, tensors, cause, tmp_path):
    path = rewrite(tiny_gemma4().mmproj(), tmp_path / "p.gguf", metadata, tensors)
    with pytest.raises(BrokenFileError, match=cause):
        load_projector(path, "cpu").load_towers()
