"""Attaching, training and detaching."""

import pytest
import torch
import torch.nn.functional as F

import ailia_py
from ailia_py.errors import InvalidInputError, StateError
from ailia_py.research import lora_layers
from support.blocks import error
from support.tiny import tiny_gemma4, tiny_llama


@pytest.mark.parametrize(
    ("type", "weights"),
    [("Q4_K_M", "packed"), ("F16", "packed"), ("Q4_K_M", "float32"), ("Q4_K_M", "bfloat16")],
)
def test_an_adapter_learns_a_sequence_and_detaching_forgets_it(ids, type, weights):
    model = ailia_py.load_model(tiny_llama().gguf(type), "cpu", weights)
    before, state = model(ids), {k: v.clone() for k, v in model.state_dict().items()}
    parameters = ailia_py.attach_lora(model)
    assert {*parameters} == {each for each in model.parameters() if each.requires_grad}
    assert error(model(ids).detach(), before) < 0.03  # only the kernels' rounding differs
    optimizer = torch.optim.AdamW(parameters, 1e-2)
    for _ in range(12):
        with ailia_py.gradient_checkpointing(model):
            F.cross_entropy(model(ids)[0, :-1], ids[0, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert ailia_py.generate(model, ids[:, :2], max_tokens=12).ids == ids[0, 2:].tolist()
    ailia_py.detach_lora(model)
    assert torch.equal(model(ids), before)
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("targets", "names"),
    [
        ("attn_k", [f"blk.{i}.attn_k" for i in range(4)]),  # the other layers share their keys
        ("output", ["output"]),
        (["blk.1.attn_[qv]", "blk.1.attn_q"], ["blk.1.attn_q", "blk.1.attn_v"]),
        ("blk.5.ffn_*", ["blk.5.ffn_gate", "blk.5.ffn_up", "blk.5.ffn_down"]),
    ],
)
def test_patterns_match_whole_parts_of_names(targets, names):
    model = ailia_py.load_model(tiny_gemma4().gguf("Q4_K_M"), "cpu")
    ailia_py.attach_lora(model, targets)
    assert list(lora_layers(model)) == names


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"targets": ["attn_q", "q_proj"]}, "'q_proj' matches no linear layer; .* attn_q, attn_k"),
        ({"targets": "attn_norm"}, "'attn_norm' matches no linear layer"),
        ({"targets": []}, "at least one"),
        ({"rank": 0}, "rank"),
        ({"rank": 10**9}, "larger than both sides"),
        ({"alpha": float("nan")}, "alpha"),
        ({"dropout": 1}, "dropout"),
    ],
)
def test_bad_settings_attach_nothing(settings, cause):
    model = ailia_py.load_model(tiny_llama().gguf("Q4_K_M"), "cpu")
    with pytest.raises(InvalidInputError, match=cause):
        ailia_py.attach_lora(model, **settings)
    assert not lora_layers(model)


def test_a_layer_takes_one_adapter(packed):
    ailia_py.attach_lora(packed, "blk.1.ffn_up")
    with pytest.raises(StateError, match=r"blk\.1\.ffn_up already has an adapter"):
        ailia_py.attach_lora(packed)
    assert list(lora_layers(packed)) == ["blk.1.ffn_up"]


def test_dropout_acts_only_in_training(packed, ids, adapt):
    adapt(packed, dropout=0.5)
    assert torch.equal(packed(ids), packed(ids))
    packed.train()
    assert not torch.equal(packed(ids), packed(ids))


def test_an_encoder_takes_adapters(tmp_path):
    projector = ailia_py.load_projector(tiny_gemma4().mmproj("Q8_0"), "cpu")
    parameters = ailia_py.attach_lora(projector.vision)
    projector.vision(torch.rand(3, 48, 48))[0, 0].backward()
    assert len(parameters) == 28 and all(b.grad.any() for b in parameters[1::2])
    with pytest.raises(InvalidInputError, match="state_dict"):
        ailia_py.save_lora(projector, tmp_path)
