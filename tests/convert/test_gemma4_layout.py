"""E2B's real configuration gives the keys, names, shapes and types of the published files."""

import json

import gguf
import pytest
import torch
import transformers

from ailia_loaders.convert import (
    FILE_TYPES,
    TensorSource,
    choose_types,
    convert,
    gemma4,
    gemma4_projector,
)
from ailia_loaders.convert.checkpoint import Checkpoint
from ailia_loaders.gguf.file import GGUFFile
from support.tiny import tiny_gemma4


class WeightlessCheckpoint(Checkpoint):
    @property
    def _locations(self):
        return dict.fromkeys(["model.language_model.embed_tokens.weight", *range(100)])

    def _tensor(self, name, shape):
        return TensorSource(shape or (1,), list)


@pytest.fixture
def layout(shared):
    return json.loads((shared / "gemma4" / "e2b-layout.json").read_text())


@pytest.fixture
def e2b(layout, copy_of):
    return WeightlessCheckpoint(copy_of(tiny_gemma4(), **layout["hf_config"]))


def published(base, variant):
    """{name: (shape in PyTorch's order, type)}"""
    return {
        name: (tuple(tensor["shape"][::-1]), variant["type_overrides"].get(name, tensor["type"]))
        for name, tensor in base["tensors"].items()
        if name not in variant["removed"]
    }


def with_types(shapes, type):
    types = choose_types(shapes, FILE_TYPES[type])
    return {name: (shape, types[name].name) for name, shape in shapes.items()}


def test_text_model(layout, e2b):
    metadata, tensors = gemma4.describe(e2b)
    expected = published(layout["text"], layout["text_variants"]["google_qat_Q4_0"])
    expected["per_layer_model_proj.weight"] = ((8960, 1536), "BF16")  # Google's came from F16
    assert with_types({name: tensor.shape for name, tensor in tensors.items()}, "Q4_0") == expected

    keys = layout["text"]["metadata"] | {"tokenizer.ggml.eos_token_id": 1}
    keys = {key: value for key, value in keys.items() if key.startswith(("gemma4", "tokenizer"))}
    assert {key: metadata[key] for key in keys} == keys
    (divisors,) = tensors["rope_freqs.weight"].pieces()
    assert torch.equal(divisors, torch.tensor([1.0] * 64 + [1e30] * 192))


@pytest.mark.parametrize(
    ("variant", "type"), [("stock_Q4_K_M", "Q4_K_M"), ("ggml_org_Q8_0", "Q8_0")]
)
def test_type_mix(layout, variant, type):
    expected = published(layout["text"], layout["text_variants"][variant])
    assert with_types({name: shape for name, (shape, _) in expected.items()}, type) == expected


def test_projector(layout, e2b):
    metadata, tensors = gemma4_projector.describe(e2b)
    expected = published(layout["mmproj"], layout["mmproj_variants"]["Q8_0"])
    assert with_types({name: tensor.shape for name, tensor in tensors.items()}, "Q8_0") == expected

    # Older published files carry a wrong audio epsilon.
    keys = layout["mmproj"]["metadata"] | {"clip.audio.attention.layer_norm_epsilon": 1e-6}
    keys = {key: value for key, value in keys.items() if key.startswith("clip")}
    assert {key: metadata[key] for key in keys} == keys


def test_reshaped_projector_tensors_compute_what_the_originals_do():
    tiny = tiny_gemma4()
    file, towers = GGUFFile(tiny.mmproj()), tiny.reference.model

    def stored(name):
        return file.tensors[name].data.view(torch.float32).view(file.tensors[name].shape)

    patch = torch.rand(3, 16, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        torch.conv2d(patch, stored("v.patch_embd.weight")).flatten(),
        towers.vision_tower.patch_embedder.input_proj(patch.permute(1, 2, 0).flatten()),
    )
    attention = towers.audio_tower.layers[1].self_attn
    torch.testing.assert_close(
        stored("a.blk.1.per_dim_scale.weight"), attention.per_dim_scale.exp().log1p()
    )
    assert stored("a.blk.1.attn_k.output_min").tolist() == [attention.k_proj.output_min.item()]


def test_larger_models_have_one_tower_and_standardize_it():
    file = GGUFFile(tiny_gemma4(audio=False, vision={"standardize": True}).mmproj())
    assert {"v.std_bias", "v.std_scale"} <= file.tensors.keys()
    assert not [
        name for name in [*file.tensors, *file.metadata] if name.startswith(("a.", "clip.a"))
    ]


def test_the_12b_has_its_own_model_type(copy_of, tmp_path):
    text = transformers.Gemma4UnifiedTextConfig(
        vocab_size=768,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        head_dim=32,
        global_head_dim=64,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
    )
    folder = copy_of(tiny_gemma4())
    model = transformers.AutoModelForCausalLM.from_config(text)
    model.generation_config.suppress_tokens = [765, 766]
    model.save_pretrained(folder)
    convert(folder, tmp_path / "out.gguf", "Q8_0")

    file = GGUFFile(tmp_path / "out.gguf")
    assert file.metadata["gemma4.attention.head_count_kv"] == [4, 1]
    assert file.metadata["gemma4.embedding_length_per_layer_input"] == 0
    assert file.metadata["tokenizer.ggml.suppress_tokens"] == [765, 766]
    assert file.tensors["blk.0.attn_v.weight"].type == gguf.GGMLQuantizationType.Q8_0
    assert "blk.1.attn_v.weight" not in file.tensors
