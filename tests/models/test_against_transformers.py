"""Tiny seeded models, converted by us and computed by both sides."""

import pytest
import torch
from torch import nn

from ailia_py import KVCache, load_model
from support.blocks import eight_bit, error
from support.tiny import tiny_gemma4, tiny_idefics3, tiny_llama

LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
MODELS = {
    "llama": tiny_llama,
    "llama with biases, a tied head and odd sizes": lambda: tiny_llama(
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
        head_dim=24,
        intermediate_size=100,
        rope_parameters=LINEAR_ROPE,
    ),
    "idefics3": tiny_idefics3,
    "gemma4": tiny_gemma4,
}
IDS = torch.randint(5, 450, (2, 40), generator=torch.Generator().manual_seed(0))


def in_chunks(model, ids, size):
    cache = KVCache(model)
    return torch.cat([model(chunk, cache.step(chunk.shape[1])) for chunk in ids.split(size, 1)], 1)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("hooked", [False, True])
def test_float32_logits_at_any_chunk_size(name, hooked):
    tiny = MODELS[name]()
    model, truth = load_model(tiny.gguf(), "cpu", "float32"), tiny.reference(IDS).logits
    if hooked:
        model.blk[0].attn_weights.register_forward_hook(lambda *_: None)
    assert error(model(IDS), truth) < 1e-4
    for size in (1, 7, 40):
        assert error(in_chunks(model, IDS[:1], size), truth[:1]) < 1e-4


@pytest.mark.parametrize("build", [tiny_llama, tiny_gemma4])
@pytest.mark.parametrize("type", ["Q4_K_M", "Q5_0", "Q8_0"])
def test_packed_weights_cost_only_the_rounding_of_activations(build, type):
    """Seeded weights amplify that rounding, so the bound is what it does to the float32 model."""
    expanded, model = (
        load_model(build().gguf(type), "cpu", mode) for mode in ("float32", "packed")
    )
    truth = expanded(IDS)
    for module in expanded.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: eight_bit(inputs[0]))
    bound = 1.25 * error(expanded(IDS), truth)
    assert error(model(IDS), truth) < bound
    assert error(torch.cat([in_chunks(model, row[None], 1) for row in IDS]), truth) < bound


@pytest.mark.parametrize("build", [tiny_llama, tiny_gemma4])
@pytest.mark.parametrize(("type", "weights"), [("BF16", "packed"), ("Q4_K_M", "bfloat16")])
def test_sixteen_bit_weights_stay_close_to_float32(build, type, weights):
    path = build().gguf(type)
    truth, model = load_model(path, "cpu", "float32")(IDS), load_model(path, "cpu", weights)
    assert error(model(IDS), truth) < 0.06
    assert error(in_chunks(model, IDS[:1], 1), truth[:1]) < 0.06


@pytest.mark.parametrize("weights", ["float32", "bfloat16"])
def test_expanded_weights_are_plain_linears(weights):
    model = load_model(tiny_gemma4().gguf("Q4_K_M"), "cpu", weights)
    assert type(model.blk[3].attn_q) is type(model.output) is nn.Linear
    assert model.output.weight.data_ptr() == model.token_embd.weight.data_ptr()
    assert model.blk[3].attn_q.weight.dtype == getattr(torch, weights)
    assert model.per_layer_token_embd.weight.dtype == torch.uint8


@pytest.mark.parametrize("build", [tiny_llama, tiny_gemma4])
def test_only_the_wanted_rows_come_back(build):
    model = load_model(build().gguf(), "cpu", "float32")
    last = model(IDS[:1], KVCache(model).step(40, last_only=True))
    assert error(last, build().reference(IDS[:1]).logits[:, -1:]) < 1e-4
