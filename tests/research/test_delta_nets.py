"""`qwen35` is opened up like any other model."""

import copy

import peft
import pytest
import torch

import ailia_py
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.research import adapter_gguf
from support.blocks import error
from support.rewrite import rewrite
from support.tiny_qwen35 import merged_layout, tiny_qwen35


def load(path=None):
    return ailia_py.load_model(path or tiny_qwen35().gguf(), "cpu", "float32")


def test_hooks_fire_on_every_module_and_see_what_transformers_computes(ids):
    model, seen = load(), set()
    called = {each for each in model.modules() if each is not model.blk}
    for module in called:
        module.register_forward_hook(lambda module, *_: seen.add(module))
    with ailia_py.record(model, attention=True) as passes:
        model(ids, ailia_py.KVCache(model).step(14))
    truth = tiny_qwen35().reference(ids, output_hidden_states=True, output_attentions=True)
    [(states, attentions)] = passes
    pairs = [*zip(states[:-1], truth.hidden_states[:-1], strict=True)]
    pairs += zip(attentions, truth.attentions, strict=True)
    assert seen == called and max(error(*pair) for pair in pairs) < 1e-4


def test_gradients_are_those_of_transformers():
    ids = torch.randint(20, 500, (1, 70), generator=torch.Generator().manual_seed(1))
    model, reference = load(), copy.deepcopy(tiny_qwen35().reference)
    block, layer = model.blk[0], reference.model.layers[0]
    ours = [x.requires_grad_() for x in (block.attn_norm.weight, block.ssm_dt.bias)]
    theirs = [x.requires_grad_() for x in (layer.input_layernorm.weight, layer.linear_attn.dt_bias)]
    with ailia_py.gradient_checkpointing(model):
        model(ids).square().mean().backward()
    reference(ids).logits.square().mean().backward()
    assert error(ours[0].grad, theirs[0].grad) < 1e-4
    assert error(ours[1].grad, theirs[1].grad[[0, 3, 1, 4, 2, 5]]) < 1e-4


def test_gradients_pass_through_a_step_on_the_cache(ids):
    model = load(tiny_qwen35(drafting=False, layer_types=["linear_attention"] * 4).gguf())
    x = model.embed(ids).requires_grad_()
    whole, stepped = (
        torch.autograd.grad(model(ids, step, embeddings=x).square().mean(), x)[0]
        for step in (None, ailia_py.KVCache(model).step(14))
    )
    assert error(stepped, whole) < 1e-5


def test_adapters_go_to_peft_and_come_back(ids, adapt, tmp_path):
    model, again = load(), load()
    before = model(ids)
    adapt(model)
    with torch.no_grad():
        ours = model(ids, ailia_py.KVCache(model).step(14))
        ailia_py.save_lora(model, tmp_path)
        theirs = peft.PeftModel.from_pretrained(copy.deepcopy(tiny_qwen35().reference), tmp_path)
        assert error(ours, theirs(input_ids=ids).logits) < 1e-4 < 0.1 < error(ours, before)
        ailia_py.load_lora(again, tmp_path)
        assert error(again(ids), ours) < 1e-5


@pytest.mark.parametrize("merged", [False, True])
@torch.no_grad()
def test_adapters_and_edits_are_saved_with_the_drafting_block(merged, ids, adapt, tmp_path):
    path = tiny_qwen35().gguf()
    model = load(
        rewrite(path, tmp_path / "in.gguf", tensors=merged_layout(path)) if merged else path
    )
    adapt(model)
    model.blk[0].ssm_a.mul_(2)
    model.blk[2].ssm_dt.bias.add_(1)
    ailia_py.save_model(model, saved := tmp_path / "model.gguf")
    assert error(load(saved)(ids), model(ids)) < 1e-4
    assert GGUFFile(saved).tensors.keys() == GGUFFile(path).tensors.keys()


@torch.no_grad()
def test_an_adapter_of_merged_tensors_changes_each_part(tmp_path):
    model, a, b = load(), torch.randn(2, 256), torch.randn(12, 2)
    adapter_gguf.write(model, tmp_path / "a.gguf", {"blk.0.ssm_beta_alpha": (a, b)}, alpha=2)
    ailia_py.load_lora(model, tmp_path / "a.gguf")
    parts = model.blk[0].ssm_beta, model.blk[0].ssm_alpha
    assert torch.equal(torch.cat([part.lora_b for part in parts]), b)
