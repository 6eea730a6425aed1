"""`lfm2` is opened up like any other model."""

import copy

import torch

import ailia_py
from support.blocks import error
from support.tiny_families import tiny_lfm2


def load(path=None):
    return ailia_py.load_model(path or tiny_lfm2().gguf(), "cpu", "float32")


def test_hooks_fire_on_every_module_and_see_what_transformers_computes(ids):
    model, seen = load(), set()
    called = {each for each in model.modules() if each is not model.blk}
    for module in called:
        module.register_forward_hook(lambda module, *_: seen.add(module))
    with ailia_py.record(model, attention=True) as passes:
        model(ids, ailia_py.KVCache(model).step(14))
    truth = tiny_lfm2().reference(ids, output_hidden_states=True, output_attentions=True)
    [(states, attentions)] = passes
    pairs = [*zip(states[:-1], truth.hidden_states[:-1], strict=True)]
    pairs += zip(attentions, truth.attentions, strict=True)
    assert seen == called and max(error(*pair) for pair in pairs) < 1e-4


def test_gradients_are_those_of_transformers(ids):
    model, reference = load(), copy.deepcopy(tiny_lfm2().reference)
    ours = model.blk[0].shortconv.conv.weight.requires_grad_()
    theirs = reference.model.layers[0].conv.conv.weight.requires_grad_()
    with ailia_py.gradient_checkpointing(model):
        model(ids).square().mean().backward()
    reference(ids).logits.square().mean().backward()
    assert error(ours.grad, theirs.grad[:, 0]) < 1e-4


def test_adapters_and_edits_are_saved(ids, adapt, tmp_path):
    model, again = load(), load()
    assert adapt(model) and "blk.0.shortconv.in_proj" in ailia_py.research.lora_layers(model)
    ailia_py.save_lora(model, tmp_path / "adapter.gguf")
    ailia_py.load_lora(again, tmp_path / "adapter.gguf")
    with torch.no_grad():
        assert error(again(ids), model(ids)) < 1e-5
        model.output_norm.weight.neg_()
        model.blk[1].shortconv.conv.weight.mul_(2)
        ailia_py.save_model(model, tmp_path / "model.gguf")
        assert error(load(tmp_path / "model.gguf")(ids), model(ids)) < 1e-4
