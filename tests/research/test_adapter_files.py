"""PEFT and llama.cpp read our adapters, and we read theirs."""

import copy
import json

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from gguf import GGMLQuantizationType

import ailia_py
from ailia_loaders.convert import TensorSource, write_gguf
from ailia_py.errors import AiliaError, InvalidInputError, StateError, UnsupportedError
from ailia_py.models.adapted import RetrainedEmbedding
from ailia_py.research import lora_layers
from ailia_py.research.adapters import write_lora
from support.blocks import error
from support.low_rank import seeded_adapter
from support.rewrite import rewrite
from support.tiny import tiny_gemma4, tiny_idefics3, tiny_llama
from support.tiny_families import tiny_decoder, tiny_gemma3, tiny_lfm2

FAMILIES = {
    "llama": (tiny_llama, "model"),
    "idefics3": (tiny_idefics3, "model.text_model"),
    "gemma4": (tiny_gemma4, "model.language_model"),
    "gemma3": (lambda: tiny_gemma3(vision=False), "model"),
    "qwen2": (lambda: tiny_decoder(model_type="qwen2"), "model"),
    "lfm2": (tiny_lfm2, "model"),
    "phi3": (lambda: tiny_decoder(model_type="phi3"), "model"),
}
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def load(tiny):
    return ailia_py.load_model(tiny.gguf(), "cpu", "float32")


def trained_by_peft(tiny, folder, changed="layers", **settings):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(tiny.reference), config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "lora_B" in name and changed in name:
            parameter.normal_(0, 0.05)
    model.save_pretrained(folder, save_embedding_layers="lm_head" in config.target_modules)
    return model.eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_reads_our_folder_and_so_do_we(family, ids, adapt, tmp_path):
    build, prefix = FAMILIES[family]
    model, again = load(build()), load(build())
    before = model(ids)
    adapt(model, "blk.0.*", rank=4, alpha=6)
    adapt(model, ["blk.1.*", "output"], rank=3, alpha=7.5)
    ours = model(ids).detach()
    ailia_py.save_lora(model, tmp_path, prefix)
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(build().reference), tmp_path)
    assert error(ours, theirs(input_ids=ids).logits) < 1e-4 < 0.1 < error(ours, before)
    ailia_py.load_lora(again, tmp_path)
    assert error(again(ids), ours) < 1e-5


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (tiny_llama, {}),
        (tiny_lfm2, {}),
        (tiny_llama, {"use_rslora": True}),
        (tiny_llama, {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 20}}),
        (tiny_llama, {"target_modules": ["k_proj", "lm_head"], "changed": ""}),
        (tiny_gemma4, {"changed": "language_model"}),  # its towers' adapters stay zero
    ],
)
def test_we_read_what_peft_saves(build, settings, ids, tmp_path):
    theirs, model = trained_by_peft(build(), tmp_path, **settings), load(build())
    before = model(ids)
    ailia_py.load_lora(model, tmp_path)
    assert error(model(ids), theirs(input_ids=ids).logits) < 1e-4 < 0.01 < error(model(ids), before)


@pytest.mark.parametrize(
    ("build", "settings", "cause"),
    [
        (tiny_llama, {"use_dora": True}, "use_dora"),
        (tiny_llama, {"modules_to_save": ["input_layernorm"]}, r"input_layernorm\.weight is not"),
        (tiny_llama, {"init_lora_weights": "olora"}, "init_lora_weights to 'olora'"),
        (tiny_idefics3, {}, "changes model.vision_model"),
    ],
)
def test_more_than_plain_lora_is_refused_by_name(build, settings, cause, tmp_path):
    trained_by_peft(build(), tmp_path, **settings)
    model = load(build())
    with pytest.raises(AiliaError, match=cause):
        ailia_py.load_lora(model, tmp_path)
    assert not lora_layers(model)


@pytest.mark.parametrize(
    ("type", "mode", "change", "tied"),
    [
        ("F32", "float32", 1e-4, False),
        ("F16", "packed", 0.01, True),
        ("Q8_0", "float32", 0.05, True),
        ("Q4_0", "packed", 0.3, False),
    ],
)
def test_a_stored_head_is_used_only_if_it_was_retrained(type, mode, change, tied, tmp_path):
    tiny = tiny_llama(tie_word_embeddings=True) if tied else tiny_llama()
    trained_by_peft(tiny, tmp_path, changed="", target_modules=["q_proj", "lm_head"])
    model = ailia_py.load_model(tiny.gguf(type), "cpu", mode)
    ailia_py.load_lora(model, tmp_path)
    assert "output" in lora_layers(model)
    ailia_py.detach_lora(model)

    tensors = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    row = tensors["base_model.model.lm_head.base_layer.weight"][7]
    row += change * row.roll(1)
    safetensors.torch.save_file(tensors, tmp_path / "retrained.safetensors")
    ailia_py.load_lora(model, tmp_path / "retrained.safetensors")
    assert "output" not in lora_layers(model)
    assert isinstance(model.token_embd, RetrainedEmbedding) == tied


def test_a_trainers_notes_in_the_config_change_nothing(tmp_path):
    trained_by_peft(tiny_llama(), tmp_path, changed="", target_modules=["q_proj"])
    config = tmp_path / "adapter_config.json"
    notes = {"model_type": "llama", "unsloth_load_in_4bit": True, "use_novel_variant": False}
    config.write_text(json.dumps(json.loads(config.read_text()) | notes))
    assert ailia_py.load_lora(load(tiny_llama()), tmp_path)


def test_a_gguf_adapter_of_fused_qkv_and_one_with_an_unknown_key(tmp_path):
    metadata = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    metadata |= {"adapter.lora.task_name": "any", "llama.attention.head_count": 8}
    a, b = torch.randn(2, 256), torch.randn(256 + 2 * 64, 2)
    tensors = {
        f"blk.0.attn_qkv.weight.lora_{k}": TensorSource.of(v)
        for k, v in zip("ab", (a, b), strict=True)
    }
    path = tmp_path / "a.gguf"
    write_gguf(path, metadata, tensors, dict.fromkeys(tensors, GGMLQuantizationType.F32))
    model, x = load(tiny_llama()), torch.randn(256)
    with pytest.raises(UnsupportedError, match=r"adapter\.lora\.magnitudes"):
        ailia_py.load_lora(
            model, rewrite(path, tmp_path / "b.gguf", {"adapter.lora.magnitudes": True})
        )

    def qkv():
        return torch.cat([model.blk[0].get_submodule(f"attn_{role}")(x) for role in "qkv"])

    before = qkv()
    ailia_py.load_lora(model, path)
    assert error(qkv(), before + b @ a @ x) < 1e-5


def test_llama_cpp_applies_our_gguf_adapter(tiny, exact, ids, adapt, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    before, path = exact(ids), tmp_path / "adapter.gguf"
    adapt(exact, "blk.0.*", rank=4, alpha=6)
    adapt(exact, "blk.1.*", rank=3, alpha=7.5)
    ailia_py.save_lora(exact, path)
    theirs = llama_cpp.Llama(
        str(tiny.gguf()),
        lora_path=str(path),
        logits_all=True,
        n_threads=1,
        n_threads_batch=1,
        verbose=False,
    )
    theirs.eval(ids[0].tolist())
    ours = exact(ids).detach()
    assert (
        error(ours[0], np.array(theirs.scores[: ids.shape[1]])) < 0.01 < 0.1 < error(ours, before)
    )


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        ("事実 1.GGUF", "事実 1.GGUF"),
        ("事実 1", "事実 1/adapter_model.safetensors"),
        ("a/b", "a/b/adapter_config.json"),
    ],
)
def test_a_round_trip_keeps_the_model_and_its_scale(exact, ids, adapt, tmp_path, saved, named):
    adapt(exact, alpha=4)
    exact.blk[0].attn_q.scale.fill_(0)
    ailia_py.save_lora(exact, tmp_path / saved)
    for layer in lora_layers(exact).values():
        layer.scale.mul_(-2)
    truth = exact(ids).detach()
    ailia_py.detach_lora(exact)
    with torch.inference_mode():
        parameters = ailia_py.load_lora(exact, tmp_path / named, scale=-2, trainable=True)
    logits = exact(ids)
    assert error(logits.detach(), truth) < 1e-5
    logits.sum().backward()
    assert parameters[-1].grad.any()


@pytest.mark.parametrize("name", ["adapter.gguf", "folder"])
@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (tiny_gemma4, "its architecture is 'llama'|its blk.0.attn_k is 256 -> 64, .* 256 -> 128"),
        (lambda: tiny_llama(num_hidden_layers=1), r"changes (blk|model\.layers)\.1\..* lacks"),
    ],
)
def test_an_adapter_for_another_model(name, other, cause, adapt, tmp_path):
    source, model = load(tiny_llama()), load(other())
    adapt(source, "attn_*")
    ailia_py.save_lora(source, tmp_path / name)
    with pytest.raises(InvalidInputError, match=f"for another model: .*({cause})"):
        ailia_py.load_lora(model, tmp_path / name)
    assert not lora_layers(model)


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type to 'IA3'"),
        ({"use_novel_variant": True}, {}, "use_novel_variant to True"),
        ({}, {f"{Q}.base_layer.weight": torch.ones(256, 256)}, "differs from blk.0.attn_q"),
        ({}, {f"{Q}.base_layer.weight": torch.ones(300, 256)}, "fits no linear layer"),
        ({"bias": "all"}, {}, "bias to 'all'"),
        ({"lora_alpha": "much"}, {}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern"),
        ({}, {f"{Q}.lora_B.weight": None}, r"lacks the tensor .*lora_B"),
        ({}, {f"{Q}.lora_B.weight": torch.ones(256, 3)}, "do not multiply"),
        ({}, {f"{Q}.lora_B.weight": torch.full((256, 2), torch.nan)}, "NaN"),
        ({}, {f"{Q}.lora_A.weight": None, f"{Q}.lora_B.weight": None}, "adapts no layer"),
    ],
)
def test_a_damaged_folder(config, tensors, cause, tmp_path):
    whole = {f"{Q}.lora_A.weight": torch.ones(2, 256), f"{Q}.lora_B.weight": torch.ones(256, 2)}
    kept = {name: each for name, each in (whole | tensors).items() if each is not None}
    safetensors.torch.save_file(kept, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config), "utf-8-sig")
    with pytest.raises(AiliaError, match=cause):
        ailia_py.load_lora(load(tiny_llama()), tmp_path)


def test_files_that_are_no_adapter(adapt, tmp_path):
    model = load(tiny_llama())
    adapt(model)
    ailia_py.save_lora(model, tmp_path / "cut")
    weights = tmp_path / "cut/adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    for path, cause in [
        (model.path, "a model, not an adapter"),
        (tmp_path / "missing.gguf", "No such file"),
        (tmp_path, "adapter_config.json: No such file"),
        (weights.parent, "cut off"),
    ]:
        with pytest.raises(AiliaError, match=cause):
            ailia_py.load_lora(model, path)


def test_a_16_bit_gguf_adapter_without_alpha_is_unscaled(tmp_path):
    metadata = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    factors = {"a": torch.ones(2, 256), "b": torch.ones(64, 2)}
    tensors = {f"blk.0.attn_v.weight.lora_{k}": TensorSource.of(v) for k, v in factors.items()}
    types = dict.fromkeys(tensors, GGMLQuantizationType.F16)
    write_gguf(tmp_path / "a.gguf", metadata, tensors, types)
    model, x = load(tiny_llama()), torch.ones(256)
    before = model.blk[0].attn_v(x)
    ailia_py.load_lora(model, tmp_path / "a.gguf")
    assert torch.allclose(model.blk[0].attn_v(x), before + 512)


def test_saving_refuses_what_it_cannot_write_and_leaves_nothing(adapt, tmp_path):
    model = load(tiny_gemma4())
    with pytest.raises(StateError, match="no adapter"):
        ailia_py.save_lora(model, tmp_path / "a.gguf")
    adapt(model, "attn_q")
    with pytest.raises(InvalidInputError, match="one of the input files"):
        ailia_py.save_lora(model, model.path)
    with pytest.raises(AiliaError, match="cannot write an adapter"):
        ailia_py.save_lora(model, model.path / "inside")
    adapt(model, "output")  # tied, so llama.cpp has no tensor of this name
    with pytest.raises(UnsupportedError, match="this model's output"):
        ailia_py.save_lora(model, tmp_path / "a.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_transformers_view_takes_an_adapter_and_peft_s_must_be_merged_to_be_saved(tmp_path):
    plain, under = (ailia_py.load_model(tiny_llama().gguf(), "cpu", "float32") for _ in range(2))
    view, ids = ailia_py.to_transformers(under)[0], torch.arange(130, 140)[None]
    write_lora(plain, seeded_adapter(plain, 0, rank=3), path := tmp_path / "a.gguf")
    before = view(ids).logits
    for each in (plain, view):
        ailia_py.load_lora(each, path)
    assert not torch.allclose(plain(ids), before, atol=1e-2)
    torch.testing.assert_close(view(ids).logits, plain(ids), atol=1e-4, rtol=0)
    ailia_py.detach_lora(view)
    peft.get_peft_model(view, peft.LoraConfig(target_modules=["attn_q"]))
    with pytest.raises(StateError, match="merge_and_unload"):
        ailia_py.save_model(under, tmp_path / "merged.gguf")
