"""`exact=True`: packed weights with float32's results, under each of PyTorch's transforms."""

import copy
import warnings

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.nn.modules.module import register_module_forward_hook

import ailia_py
from ailia_kernels import exact as exact_ops
from ailia_py.errors import InvalidInputError, UnsupportedError
from support.blocks import error
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_experts import tiny_mixture
from support.tiny_families import tiny_lfm2
from support.tiny_gemma3n import tiny_gemma3n
from support.tiny_gpt_oss import tiny_gpt_oss
from support.tiny_qwen35 import tiny_qwen35

FILES = {
    "dense": lambda: tiny_llama().gguf("Q4_K_M"),
    "experts": lambda: tiny_mixture(model_type="qwen3_moe").gguf("Q4_K_M"),
    "recurrent": lambda: tiny_qwen35().gguf("Q4_K_M"),
    "f16": lambda: tiny_llama().gguf("F16"),
    "f16-experts": lambda: tiny_mixture(model_type="qwen3_moe").gguf("F16"),
    "gemma4": lambda: tiny_gemma4().gguf("Q4_K_M"),
    "gemma3n": lambda: tiny_gemma3n().gguf("Q4_K_M"),
    "gpt-oss": lambda: tiny_gpt_oss().gguf("Q4_K_M"),
    "lfm2": lambda: tiny_lfm2().gguf("Q4_K_M"),
}
KINDS = [*list(FILES)[:3], *(pytest.param(k, marks=pytest.mark.slow) for k in list(FILES)[3:])]


def load(kind="dense", **options):
    return ailia_py.load_model(FILES[kind](), "cpu", **options)


def loss_of(model, ids):
    return lambda x: model(ids, embeddings=x).square().mean()


def gradient_of(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_logits_are_float32_s_and_an_idle_hook_changes_no_bit(kind, ids):
    model, truth = load(kind, exact=True), load(kind, weights="float32")(ids)

    def results():
        cache = ailia_py.KVCache(model)
        steps = [model(part, cache.step(part.shape[1])) for part in ids.split(13, 1)]
        return torch.cat([model(ids), torch.cat(steps, 1)])

    before = results()
    assert (before - truth).abs().max() < 1e-4
    with register_module_forward_hook(lambda *_: None):
        assert torch.equal(results(), before)
    assert ailia_py.generate(model, ids, max_tokens=1).ids == [truth[0, -1].argmax()]


@pytest.mark.parametrize("kind", KINDS)
def test_transforms_give_what_differences_and_float32_s_autograd_do(kind, ids):
    model = load(kind, exact=True)
    x = model.embed(ids)
    direction = torch.randn_like(x) * x.std()
    # Few tokens move, so that the differences cross no change of routing and no clamp.
    late = direction * (torch.arange(ids.shape[1]) >= 12)[:, None]
    _, tangent = func.jvp(lambda x: model(ids, embeddings=x), (x,), (late,))
    ahead, behind = (model(ids, embeddings=x + step * late) for step in (1e-3, -1e-3))
    assert error(tangent, (ahead - behind) / 2e-3) < 5e-3

    truth = gradient_of(loss_of(load(kind, weights="float32"), ids), x)
    assert error(gradient_of(loss_of(model, ids), x), truth) < 1e-4
    _, slope = func.jvp(loss_of(model, ids), (x,), (direction,))
    assert error(slope, (truth * direction).sum()) < 1e-3
    both = func.vmap(func.grad(loss_of(model, ids)))(torch.stack([direction, x]))
    assert error(both[1], truth) < 1e-4 < error(both[0], truth)
    assert error(func.vmap(model)(torch.stack([ids + 1, ids]))[1], model(ids)) < 1e-5


def test_a_product_in_several_slices_has_second_derivatives_and_ensembles(monkeypatch):
    monkeypatch.setattr(exact_ops, "_SLICE_ELEMENTS", 10_000)
    layer = load(exact=True).blk[0].attn_q
    matrix, x = layer.dequantize(), torch.randn(layer.in_features)
    assert error(func.hessian(lambda x: layer(x).square().sum())(x), 2 * matrix.T @ matrix) < 1e-5
    weights = torch.stack([layer.weight, torch.zeros_like(layer.weight)])
    own, zero = func.vmap(lambda w: func.functional_call(layer, {"weight": w}, x))(weights)
    assert error(own, matrix @ x) < 1e-5 and not zero.any()


def test_forward_mode_works_in_float32_and_is_refused_by_the_kernels(ids):
    model, packed, floats = load(exact=True), load(), load(weights="float32")
    x = model.embed(ids)
    direction = torch.randn_like(x)
    _, truth = func.jvp(lambda x: model(ids, embeddings=x), (x,), (direction,))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, direction)
        assert error(forward_ad.unpack_dual(floats(ids, embeddings=dual)).tangent, truth) < 1e-4
        with pytest.raises(UnsupportedError, match="exact=True"):
            packed(ids, embeddings=dual)
        with pytest.raises(UnsupportedError, match="without a step"):
            model(ids, ailia_py.KVCache(model).step(ids.shape[1]), embeddings=dual)
    for transformed in (func.grad(loss_of(packed, ids)), func.vmap(packed.output)):
        with pytest.raises(UnsupportedError, match="exact=True"):
            transformed(x)


def test_a_hook_or_a_gradient_warns_once_where_activations_are_rounded(ids):
    def hook(model):
        with ailia_py.record(model):
            model(ids)

    def gradient(model):
        loss_of(model, ids)(model.embed(ids).requires_grad_())

    def messages(model, *uses):
        with warnings.catch_warnings(record=True, action="always") as caught:
            for use in uses:
                use(model)
        return ["exact=True" in str(each.message) for each in caught]

    assert messages(load(), hook, gradient) == messages(load(), gradient, gradient) == [True]
    assert messages(load(), lambda model: model(ids)) == []
    assert messages(load(exact=True), hook) == messages(load(weights="float32"), hook) == []


def test_exact_keeps_the_bytes_survives_a_copy_and_refuses_bfloat16(ids):
    model = load(exact=True)
    assert all(map(torch.equal, model.parameters(), load().parameters()))
    twin = copy.deepcopy(model)
    assert twin.exact and torch.equal(twin(ids), model(ids))
    with pytest.raises(InvalidInputError, match="bfloat16 rounds"):
        load(weights="bfloat16", exact=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "experts", "f16-experts"])
def test_a_weight_of_one_s_own_gets_its_tangent(kind, ids):
    model, floats = load(kind, exact=True), load(kind, weights="float32")
    name = "blk.0.experts.1.ffn_up.weight" if kind == "f16-experts" else "blk.0.ffn_norm.weight"

    def tangent(model):
        weight = model.get_parameter(name)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(weight.detach(), torch.ones_like(weight))
            return forward_ad.unpack_dual(func.functional_call(model, {name: dual}, ids)).tangent

    assert error(tangent(model), truth := tangent(floats)) < 1e-4 and truth.any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "experts", "recurrent", "gemma4"])
def test_compiled_passes_give_the_same_values(kind, ids):
    torch.compiler.reset()
    model = load(kind, exact=True)
    loss, x = loss_of(model, ids), model.embed(ids)
    backend = "inductor" if kind == "dense" else "aot_eager"
    compiled = torch.compile(loss, backend=backend, fullgraph=kind == "dense")
    assert error(gradient_of(compiled, x), gradient_of(loss, x)) < 1e-4


@pytest.mark.slow
def test_the_compiler_takes_an_exact_model_whole_and_refuses_a_rounding_one(ids):
    torch.compiler.reset()
    model = load(exact=True)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(ids), model(ids))
    with pytest.raises(UnsupportedError, match="exact=True"):
        torch.compile(load(), backend="eager")(ids)
