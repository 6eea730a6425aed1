"""What is noticed before a step, and what a foreign module slows."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn

import ailia_py
from ailia_py import KVCache, load_model
from ailia_py.models import survey
from ailia_py.models.layers import NarrowLinear, PackedLinear
from ailia_py.models.survey import Watcher
from support.blocks import error
from support.tiny import tiny_gemma4, tiny_llama

pytestmark = pytest.mark.filterwarnings("ignore:.*the kernels do not know")

IDS = torch.arange(20, 32)[None]


class Scaled(nn.Module):
    def __init__(self, inner, factor):
        super().__init__()
        self.inner, self.factor = inner, factor

    def forward(self, *inputs):
        return self.inner(*inputs) * self.factor


class Doubling(PackedLinear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.fixture
def model():
    return load_model(tiny_llama().gguf("Q4_K_M"), "cpu")


def wrap(model, name, factor=2):
    model.set_submodule(name, Scaled(model.get_submodule(name), factor))


def unfused_parts(model, monkeypatch):
    """Where a cached step calls a linear layer, which a fused part never does."""
    names, called = {each: name for name, each in model.named_modules()}, set()
    with monkeypatch.context() as patch:
        for kind in (PackedLinear, NarrowLinear):
            patch.setattr(
                kind, "forward", lambda m, x, f=kind.forward: called.add(names[m]) or f(m, x)
            )
        model(IDS, KVCache(model).step(12, last_only=True))
    return {".".join(name.split(".")[: 2 if name.startswith("blk") else 1]) for name in called}


def delete_nothing_then_swap(model):
    del model.blk[:0]  # which gives the list a new table
    model.blk[0], model.blk[1] = model.blk[1], model.blk[0]


CHANGES = {
    "in place": lambda m: m.blk[1].attn_norm.weight.neg_(),
    "buffer": lambda m: m.rotary.frequency_bits.zero_(),
    "data": lambda m: setattr(m.output_norm.weight, "data", m.output_norm.weight * 2),
    "parameter": lambda m: setattr(m.output_norm, "weight", copy.deepcopy(m.output_norm.weight)),
    "new bias": lambda m: setattr(m.output, "bias", nn.Parameter(torch.ones(512), False)),
    "module": lambda m: setattr(m.blk[0], "attn_v", m.blk[0].attn_v.dequantized()),
    "class": lambda m: setattr(m.blk[0].attn_v, "__class__", Doubling),
    "repeated block": lambda m: m.blk.append(m.blk[0]),
    "deleted block": lambda m: m.blk.pop(0),
    "new table": delete_nothing_then_swap,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_moves_the_fingerprint(model, name):
    watcher = Watcher(model)
    before = watcher.survey().fingerprint
    model(IDS)
    assert watcher.survey().fingerprint == before
    CHANGES[name](model)
    assert watcher.survey().fingerprint != before


@pytest.mark.parametrize("name", ["", "blk.1.ffn_up"])
def test_hooks_and_a_replaced_forward_count_while_they_are_there(model, name):
    watcher, module = Watcher(model), model.get_submodule(name)
    with module.register_forward_hook(print):
        assert watcher.survey()[:2] == (True, False)
    assert watcher.survey()[:2] == (False, True)
    module.forward = module.forward
    assert watcher.survey()[:2] == (True, False)
    del module.forward
    assert watcher.survey()[:2] == (False, True)


def test_steps_do_not_walk_the_modules_again(model, monkeypatch):
    wrap(model, "blk.0.ffn_up")
    cache = KVCache(model)
    model(IDS, cache.step(12))
    monkeypatch.setattr(survey, "walk", lambda _: pytest.fail("it walked"))
    model(IDS, cache.step(12))


def test_a_model_that_has_run_is_freed_without_the_collector():
    model = load_model(tiny_llama().gguf("Q4_K_M"), "cpu")
    model(IDS)
    weight = weakref.ref(model.blk[0].attn_q.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_copy_watches_itself(model):
    before, twin = model(IDS), copy.deepcopy(model)
    wrap(twin, "blk.0.ffn_up")
    assert error(twin(IDS), before) > 0.1 and torch.equal(model(IDS), before)


@pytest.mark.parametrize(
    ("name", "unfused"),
    [
        ("blk.1.ffn_up", {"blk.1"}),
        ("blk.3", {"blk.3"}),
        ("blk.4.attn_weights", {"blk.4"}),
        ("output", {"output"}),
        ("per_layer_model_proj", {"per_layer_model_proj"}),
        ("token_embd", set()),
    ],
)
def test_a_foreign_module_counts_and_slows_only_its_own_part(name, unfused, monkeypatch):
    model = load_model(tiny_gemma4().gguf("Q8_0"), "cpu")
    exact = load_model(tiny_gemma4().gguf(), "cpu", "float32")
    assert unfused_parts(model, monkeypatch) == set()
    wrap(model, name)
    assert unfused_parts(model, monkeypatch) == unfused
    assert not Watcher(model).survey().fusable

    with exact.get_submodule(name).register_forward_hook(lambda _, __, x: 2 * x):
        expected = exact(IDS)[:, -1:]
    wrap(exact, name)
    assert error(exact(IDS, KVCache(exact).step(12, last_only=True)), expected) < 1e-4


def test_a_subclass_slows_only_its_own_block_and_an_adapter_none(model, monkeypatch):
    model.blk[1].attn_v.__class__ = Doubling
    assert unfused_parts(model, monkeypatch) == {"blk.1"}
    model.blk[1].attn_v.__class__ = PackedLinear
    ailia_py.attach_lora(model, "blk.0.attn_q")
    with torch.no_grad():
        assert not unfused_parts(model, monkeypatch)


def test_a_gradient_that_a_foreign_module_starts_passes_the_later_blocks(model):
    gradients = []
    wrap(model, "blk.0.ffn_up", factor := torch.ones((), requires_grad=True))
    for _ in range(2):
        gradients += torch.autograd.grad(model(IDS).square().mean(), factor)
        model.register_forward_hook(lambda *_: None)  # now nothing is fused
    assert error(*gradients) < 1e-3


def test_a_foreign_class_is_named_once_and_an_adapter_never(model):
    ailia_py.attach_lora(model, "attn_q")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for name in ("blk.0.ffn_up", "blk.1.ffn_up"):
            wrap(model, name)
            ailia_py.generate(model, IDS, max_tokens=2)
    assert [str(each.message).split(",")[0] for each in caught] == ["blk.0.ffn_up is a Scaled"]
