"""Adapters that change the embeddings or the head, against PEFT's logits and llama.cpp's."""

import copy

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import ailia_py
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import AiliaError, InvalidInputError, StateError, UnsupportedError
from support.blocks import error
from support.tiny import tiny_gemma4, tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
BOTH = ["embed_tokens", "lm_head"]
TOKENS = list(range(20, 500, 9))
WEIGHTS = "adapter_model.safetensors"
SLOW = pytest.mark.slow


def llama(tied):
    return tiny_llama(tie_word_embeddings=True) if tied else tiny_llama()


def load(tiny):
    return ailia_py.load_model(tiny.gguf(), "cpu", "float32")


@torch.no_grad()
def shake(parameters):
    for each in parameters:
        each += 0.05 * torch.randn_like(each)


@torch.no_grad()
def by_peft(tiny, folder, ids):
    return peft.PeftModel.from_pretrained(copy.deepcopy(tiny.reference), folder)(ids).logits


def saved_by_peft(tiny, folder, edited=(), embeddings="auto", **settings):
    """`edited` are the model's own matrices that were trained beside the adapter."""
    base = copy.deepcopy(tiny.reference)
    shake(each.weight for name, each in base.named_modules() if name.endswith(tuple(edited)))
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"]} | settings)
    model = peft.get_peft_model(base, config)
    shake(each for each in model.parameters() if each.requires_grad)
    model.save_pretrained(folder, save_embedding_layers=embeddings)


SETTINGS = [
    {"modules_to_save": BOTH},
    {"target_modules": BOTH, "ensure_weight_tying": True},
    {"modules_to_save": ["embed_tokens"]},
    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    {"modules_to_save": ["lm_head"], "embeddings": True, "edited": ["embed_tokens"]},
    {"target_modules": ["embed_tokens"]},
    {"target_modules": ["lm_head"], "edited": ["lm_head"]},
    {"target_modules": BOTH, "edited": BOTH},
    {"embeddings": True, "edited": BOTH},
    {"trainable_token_indices": TOKENS},
    {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [7, 3]}},
]


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=SLOW)])
@pytest.mark.parametrize(
    "settings", [*SETTINGS[:2], *(pytest.param(each, marks=SLOW) for each in SETTINGS[2:])]
)
@torch.no_grad()
def test_what_peft_saves_is_loaded_merged_saved_and_detached(settings, tied, ids, tmp_path):
    tiny, ids = llama(tied), torch.cat([ids, torch.tensor([TOKENS[:3]])], 1)
    saved_by_peft(tiny, tmp_path, **settings)
    model, theirs = load(tiny), by_peft(tiny, tmp_path, ids)
    before = model(ids)
    ailia_py.load_lora(model, tmp_path)
    assert error(model(ids), theirs) < 1e-4 < 0.05 < error(before, theirs)

    ailia_py.save_model(model, tmp_path / "merged.gguf")
    assert (
        error(ailia_py.load_model(tmp_path / "merged.gguf", "cpu", "float32")(ids), theirs) < 1e-4
    )
    ailia_py.save_lora(model, tmp_path / "again")
    assert error(by_peft(tiny, tmp_path / "again", ids), theirs) < 1e-4
    ailia_py.detach_lora(model)
    assert torch.equal(model(ids), before)


@SLOW
@torch.no_grad()
def test_gemmas_scaled_tables(ids, tmp_path):
    model = load(tiny_gemma4())
    before = model(ids)
    shake(ailia_py.attach_lora(model, ["token_embd", "per_layer_token_embd"], retrain="output"))
    ailia_py.save_lora(model, tmp_path, "model.language_model")
    ours = model(ids)
    assert error(ours, by_peft(tiny_gemma4(), tmp_path, ids)) < 1e-4 < 0.1 < error(ours, before)
    ailia_py.merge_lora(model.path, tmp_path, tmp_path / "merged.gguf")
    assert error(ailia_py.load_model(tmp_path / "merged.gguf", "cpu", "float32")(ids), ours) < 1e-4


@SLOW
@pytest.mark.parametrize(
    ("weights", "settings"),
    [
        ("packed", {"retrain": ["token_embd", "output"]}),
        ("packed", {"targets": ["token_embd", "output"]}),
        ("bfloat16", {"retrain": ["token_embd", "output"]}),
    ],
)
def test_they_train_on_quantized_weights(weights, settings, ids, tmp_path):
    model = ailia_py.load_model(llama(tied=True).gguf("Q4_K_M"), "cpu", weights)
    parameters = ailia_py.attach_lora(model, **{"targets": "blk.0.attn_v"} | settings)
    assert {*parameters} == {each for each in model.parameters() if each.requires_grad}
    optimizer = torch.optim.AdamW(parameters, 3e-2)
    for _ in range(12):
        optimizer.zero_grad()
        F.cross_entropy(model(ids)[0, :-1], ids[0, 1:]).backward()
        optimizer.step()
    assert all(each.grad.any() for each in parameters)
    assert ailia_py.generate(model, ids[:, :2], max_tokens=12).ids == ids[0, 2:].tolist()
    ailia_py.save_model(model, tmp_path / "merged.gguf")
    stays_tied = "output.weight" not in GGUFFile(tmp_path / "merged.gguf").tensors
    assert stays_tied == ("retrain" in settings)


@torch.no_grad()
def test_a_gguf_adapter_of_the_embeddings(ids, tmp_path):
    model, path = load(tiny_llama()), tmp_path / "adapter.gguf"
    before = model(ids)
    shake(ailia_py.attach_lora(model, ["token_embd", "output"], rank=3, alpha=5))
    ours = model(ids)
    ailia_py.save_lora(model, path)
    assert GGUFFile(path).tensors["token_embd.weight.lora_a"].shape == (model.config.vocabulary, 3)
    ailia_py.load_lora(again := load(tiny_llama()), path)
    assert error(again(ids), ours) < 1e-5 < 0.1 < error(before, ours)

    llama_cpp = pytest.importorskip("llama_cpp")
    settings = {"logits_all": True, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    theirs = llama_cpp.Llama(str(model.path), lora_path=str(path), **settings)
    theirs.eval(ids[0].tolist())
    assert error(ours[0], np.array(theirs.scores[: ids.shape[1]])) < 0.01


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"retrain": "output"}, "cannot hold the retrained output"),
        ({"targets": "token_embd"}, "token_embd, which is tied"),
    ],
)
def test_what_llama_cpp_cannot_apply_is_refused_by_name(settings, cause, tmp_path):
    ailia_py.attach_lora(model := load(llama(tied=True)), **settings)
    with pytest.raises(UnsupportedError, match=cause):
        ailia_py.save_lora(model, tmp_path / "adapter.gguf")
    assert not list(tmp_path.iterdir())


def test_bad_choices_attach_nothing():
    model = load(tiny_llama())
    with pytest.raises(InvalidInputError, match="not 'attn_q'"):
        ailia_py.attach_lora(model, retrain="attn_q")
    with pytest.raises(InvalidInputError, match="choose one"):
        ailia_py.attach_lora(model, "output", retrain="output")
    ailia_py.attach_lora(model, "*")  # which leaves the embedding alone
    assert type(model.token_embd) is torch.nn.Embedding
    with pytest.raises(StateError, match="output already has an adapter"):
        ailia_py.attach_lora(model, "token_embd", retrain="output")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda head: torch.cat([head, head[:2]]), "cannot change the vocabulary"),
        (lambda head: head[:, :8].contiguous(), "fits no linear layer"),
        (lambda head: head / 0, "NaN or infinity"),
    ],
)
def test_a_head_that_does_not_fit(damage, cause, tmp_path):
    ailia_py.attach_lora(model := load(tiny_llama()), "attn_q", retrain="output")
    ailia_py.save_lora(model, tmp_path)
    tensors, key = (
        safetensors.torch.load_file(tmp_path / WEIGHTS),
        "base_model.model.lm_head.weight",
    )
    safetensors.torch.save_file(tensors | {key: damage(tensors[key])}, tmp_path / "b.safetensors")
    with pytest.raises(AiliaError, match=cause):
        ailia_py.load_lora(load(tiny_llama()), tmp_path / "b.safetensors")
