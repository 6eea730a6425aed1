"""`gemma3n` against transformers, and in the layouts of other converters."""

import copy
import json
import math
import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from ailia_kernels import ops
from ailia_loaders.convert import check_model, convert, convert_projector
from ailia_py import (
    KVCache,
    attach_lora,
    load_lora,
    load_model,
    load_projector,
    record,
    save_lora,
    save_model,
)
from ailia_py.engine import Engine, Sampling
from ailia_py.errors import BrokenFileError, UnsupportedError
from ailia_py.research.checkpointing import gradient_checkpointing
from support.blocks import error
from support.rewrite import rewrite, tensors_of
from support.tiny_gemma3n import GEMMA3N, tiny_gemma3n

IDS = torch.randint(5, 800, (2, 80), generator=torch.Generator().manual_seed(0))
IDS[:, 3] = torch.tensor([768, 799])  # past the table of per-layer inputs


def load(path=None):
    return load_model(path or tiny_gemma3n().gguf(), "cpu", "float32")


def changed(folder, tensors=None, **keys):
    metadata = {f"gemma3n.{key}": value for key, value in keys.items()}
    return rewrite(tiny_gemma3n().gguf(), folder / "changed.gguf", metadata, tensors)


@pytest.fixture(scope="module")
def expected():
    return tiny_gemma3n().reference(IDS).logits


def test_logits_match_transformers_whole_and_in_chunks(expected):
    model = load()
    assert error(model(IDS), expected) < 1e-5
    cache = KVCache(model)
    parts = [model(ids, cache.step(ids.shape[1])) for ids in IDS[:1].split([15, 1, 1, 62, 1], 1)]
    assert error(torch.cat(parts, 1), expected[:1]) < 1e-5


def test_a_batch_in_the_engine_matches_transformers():
    engine, prompts = Engine(load(), chunk=23, threads=1), [IDS[0, :70], IDS[1, :11], IDS[0, :66]]
    options = {"max_tokens": 6, "stop_ids": (), "top_logprobs": 800}
    raw = [engine.chat.raw_prompt(ids.tolist(), add_bos=False) for ids in prompts]
    replies = [engine.submit(each, Sampling(temperature=0), **options) for each in raw]
    for ids, reply in zip(prompts, replies, strict=True):
        whole = torch.tensor([[*ids.tolist(), *engine.stream(reply)]])
        theirs = tiny_gemma3n().reference(whole).logits[0, -7:-1].log_softmax(-1)
        ours = torch.tensor([[p for _, p in sorted(row.top)] for row in reply.logprobs])
        assert error(ours, theirs) < 1e-5


def test_a_packed_decode_step_is_replayed_at_later_positions(expected):
    model = load_model(tiny_gemma3n().gguf("Q8_0"), "cpu")
    cache, other, calls = KVCache(model), KVCache(model), []
    ids, step = IDS[:1, :1].clone(), cache.step(1)
    first, replay = ops.capture(lambda: calls.append(1) or model(ids, step), model.device)
    rows = [first.clone()]
    for position in range(1, 12):
        ids.copy_(IDS[0, position])
        for target, value in zip(step.places, cache.step(1).places, strict=True):
            target.copy_(value)
        rows.append(replay().clone())
    assert len(calls) == 1
    stepped = [model(ids, other.step(1)) for ids in IDS[:1, :12].split(1, 1)]
    assert torch.equal(torch.cat(rows, 1), torch.cat(stepped, 1))
    assert error(torch.cat(rows, 1), expected[:1, :12]) < 0.1


def test_the_recorder_has_every_stream_as_in_transformers():
    model, reference = load(), copy.deepcopy(tiny_gemma3n().reference)
    reference.set_attn_implementation("eager")
    theirs = reference(IDS, output_hidden_states=True, output_attentions=True)
    with record(model, attention=True) as passes:
        model(IDS)
    [(states, attentions)] = passes
    assert states[0].shape == (4, 2, 80, 128)
    assert error(torch.stack(states), torch.stack(theirs.hidden_states)) < 1e-5
    assert error(torch.stack(attentions), torch.stack(theirs.attentions)) < 1e-5


def test_gradients_match_transformers_under_padding_and_checkpointing():
    model, reference = load().requires_grad_(False), copy.deepcopy(tiny_gemma3n().reference)
    ids, mask = IDS[:, :24], torch.ones(2, 24, dtype=torch.long)
    mask[1, :9] = 0
    block, layer = model.blk[0], reference.model.layers[0]
    pairs = [
        (model.altup_proj[2].weight, reference.model.altup_projections[2].weight),
        (block.altup_router.weight, layer.altup.modality_router.weight),
        (block.altup_correct_scale, layer.altup.correct_output_scale),
        (block.ffn_gate.weight, layer.mlp.gate_proj.weight),
        (block.laurel_l.weight, layer.laurel.linear_left.weight),
        (model.blk[2].attn_k.weight, reference.model.layers[2].self_attn.k_proj.weight),
    ]
    for ours, theirs in pairs:
        ours.requires_grad_(), theirs.requires_grad_()
    with gradient_checkpointing(model):
        model(ids, attention_mask=mask)[mask > 0].square().sum().backward()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = reference(ids, attention_mask=mask, position_ids=positions).logits
    logits[mask > 0].square().sum().backward()
    for ours, theirs in pairs:
        assert error(ours.grad, theirs.grad) < 1e-4


def test_an_adapter_on_every_layer_gives_the_logits_of_peft_and_can_be_merged(expected, tmp_path):
    config = peft.LoraConfig(
        r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        theirs = peft.get_peft_model(copy.deepcopy(tiny_gemma3n().reference), config).eval()
    theirs.requires_grad_(False).save_pretrained(tmp_path)
    adapted, model = theirs(input_ids=IDS).logits, load()
    load_lora(model, tmp_path)
    assert error(model(IDS).detach(), adapted) < 1e-4 < 0.01 < error(adapted, expected)
    save_model(model, tmp_path / "merged.gguf")
    assert error(load(tmp_path / "merged.gguf")(IDS), adapted) < 1e-4


def test_default_adapters_train_on_packed_weights_and_fit_a_gguf(tmp_path):
    model = load_model(tiny_gemma3n().gguf("Q8_0"), "cpu")
    factors = attach_lora(model)
    model(IDS[:1, :12]).square().mean().backward()
    assert all(b.grad.isfinite().all() for b in factors[1::2])
    assert model.blk[0].laurel_r.lora_b.grad.any()
    save_lora(model, tmp_path / "adapter.gguf")
    attach_lora(model, "altup_router", rank=2)
    with pytest.raises(UnsupportedError, match="altup_router"):
        save_lora(model, tmp_path / "adapter.gguf")


def test_a_multimodal_checkpoint_gives_the_same_model_and_no_projector(tmp_path):
    folder = shutil.copytree(tiny_gemma3n().folder, tmp_path / "whole")
    text = copy.deepcopy(GEMMA3N)
    transformers.Gemma3nConfig(text_config=text).save_pretrained(folder)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights = {k.replace("model.", "model.language_model.", 1): v for k, v in weights.items()}
    weights["model.embed_vision.embedding.weight"] = torch.ones(128, 32)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    check_model(folder)
    convert(folder, tmp_path / "out.gguf", "F32")
    assert torch.equal(load(tmp_path / "out.gguf")(IDS), load()(IDS))
    with pytest.raises(UnsupportedError, match="projector of architecture 'gemma3n'"):
        convert_projector(folder, tmp_path / "mmproj.gguf")


@pytest.mark.parametrize(("tower", "type"), [("vision", "gemma3nv"), ("audio", "gemma3na")])
def test_a_projector_is_refused_by_name(tower, type, tmp_path):
    keys = {f"clip.has_{tower}_encoder": True, f"clip.{tower}.projector_type": type}
    path = rewrite(
        tiny_gemma3n().gguf(), tmp_path / "mm.gguf", keys | {"general.architecture": "clip"}
    )
    with pytest.raises(UnsupportedError, match=type):
        load_projector(path, "cpu")


def test_the_file_has_what_llama_cpp_demands():
    tensors = tensors_of(tiny_gemma3n().gguf("Q8_0"))
    assert len(tensors["per_layer_token_embd.weight"][0]) == 800
    assert {f"blk.5.attn_{name}.weight" for name in ("k", "k_norm", "v")} < tensors.keys()
    names = "altup_proj", "blk.0.laurel_l", "blk.0.altup_router", "blk.0.altup_predict_coef"
    assert [tensors[f"{name}.weight"][1].name for name in names] == ["BF16"] * 3 + ["F32"]


FIRST_PUBLISHED = {
    "attention.shared_kv_layers": 2.0,
    "final_logit_softcapping": None,
    "rope.freq_base_swa": None,
    "rope.dimension_count": None,
}
OLLAMA = FIRST_PUBLISHED | {
    "altup.correct_scale": True,
    "altup.lr_multiplier": 1.0,
    "attention.key_length": None,
    "attention.value_length": None,
    "attention.shared_kv_layers": 2,
    "head_dim": 64,
    "rope.freq_base_local": 1e4,
}


@pytest.mark.parametrize("keys", [FIRST_PUBLISHED, OLLAMA])
def test_the_layouts_of_other_converters_give_the_same_logits(keys, expected, tmp_path):
    name = "per_layer_token_embd.weight"
    short = {name: tensors_of(tiny_gemma3n().gguf())[name][0][:768]}
    assert error(load(changed(tmp_path, short, **keys))(IDS), expected) < 1e-5


@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [
        ("activation_sparsity_scale", [1.6] * 5, BrokenFileError),
        ("activation_sparsity_scale", [math.nan] * 6, BrokenFileError),
        ("attention.shared_kv_layers", 1.5, BrokenFileError),
        ("attention.shared_kv_layers", 5, BrokenFileError),
        ("altup.active_idx", 1, UnsupportedError),
        ("altup.correct_scale", False, UnsupportedError),
    ],
)
def test_a_key_that_we_cannot_compute_with_is_named(key, value, kind, tmp_path):
    with pytest.raises(kind, match=key):
        load(changed(tmp_path, **{key: value}))


def test_a_stack_of_projections_must_suit_the_streams(tmp_path):
    with pytest.raises(BrokenFileError, match="altup_proj"):
        load(changed(tmp_path, {"altup_proj.weight": np.ones((2, 192, 128))}))


@pytest.mark.parametrize(
    ("setting", "value", "kind"),
    [
        ("altup_active_idx", 1, UnsupportedError),
        ("altup_correct_scale", False, UnsupportedError),
        ("vocab_size_per_layer_input", 900, UnsupportedError),
        ("activation_sparsity_pattern", [1.0] * 6, BrokenFileError),
    ],
)
def test_checkpoints_that_a_gguf_cannot_hold_are_refused(setting, value, kind, tmp_path):
    config = shutil.copytree(tiny_gemma3n().folder, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {setting: value}))
    with pytest.raises(kind, match=setting):
        check_model(config.parent)
