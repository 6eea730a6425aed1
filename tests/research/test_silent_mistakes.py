"""Experiments that could go wrong without a word: each gives the right value, or is refused."""

import copy
import pickle

import pytest
import safetensors.torch
import torch

import ailia_py
from ailia_py.errors import InvalidInputError
from support.tiny import tiny_llama


def load(type="Q4_K_M", weights="packed"):
    return ailia_py.load_model(tiny_llama().gguf(type), "cpu", weights)


def through_safetensors(module):
    return safetensors.torch.load(safetensors.torch.save(module.state_dict()))


def test_a_state_keeps_its_type_through_safetensors():
    block, other = load().blk[0], load("Q4_0").blk[0]
    before, state = block.attn_q.dequantize(), through_safetensors(block)
    with pytest.raises(RuntimeError, match="weight is Q4_0 in the state, and Q4_K"):
        block.attn_q.load_state_dict(through_safetensors(other.attn_q))
    assert torch.equal(block.attn_q.dequantize(), before)
    block.attn_q.weight.zero_()
    block.load_state_dict(state)
    assert torch.equal(block.attn_q.dequantize(), before)
    assert "attn_q.quantization=Q4_K" in state


def test_a_released_state_is_checked_by_its_metadata_or_else_warned_of():
    layer = load().blk[0].attn_q
    state = layer.state_dict()
    del state["quantization=Q4_K"]
    with pytest.warns(RuntimeWarning, match="does not name the quantization type"):
        layer.load_state_dict(state)
    state._metadata[""]["quantization"] = "Q4_0"
    with pytest.raises(RuntimeError, match="weight is Q4_0 in the state"):
        layer.load_state_dict(state)


def test_a_part_of_a_packed_weight_cannot_be_written():
    original = load().blk[0].attn_q
    before = original.dequantize()
    edits = [
        "weight[:, 17] = 0",
        "weight[3] = 0",
        "weight.data[:, 17] = 0",
        "weight[:, 17].zero_()",
        "weight[3][17] = 0",
        "weight.data[3] *= 0",
        "weight.index_fill_(1, torch.tensor([17]), 0)",
        "weight.detach()[:, 17] = 0",
        "layer.state_dict()['weight'][:, 17] = 0",
        "weight[3].view(2, -1).zero_()",
        "weight[3].chunk(2)[0].zero_()",
        "weight.mul_(2)",
        "weight.mul_(weight > 9)",
        "weight.masked_fill_(weight > 9, 0)",
        "weight.data *= 2",
        "weight.data += 1",
        "weight.neg_()",
        "torch.nn.init.ones_(weight)",
    ]
    for layer in (original, copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        for edit in edits:
            with pytest.raises(InvalidInputError, match=r"dequantized\(\)"):
                exec(edit, {"layer": layer, "weight": layer.weight, "torch": torch})
        assert torch.equal(layer.dequantize(), before)
        assert torch.equal(layer.weight[3].clone().add_(0), layer.weight.detach()[3])
        layer.weight[:] = 0
        assert not layer.dequantize().any()
        layer.weight.data = load().blk[0].attn_q.weight.data


def test_a_packed_weight_can_be_multiplied_by_zero():
    layer = load().blk[0].attn_q
    layer.weight.data *= 0
    assert not layer.dequantize().any()


def test_a_recording_has_a_pre_hooks_edit_of_a_later_block(ids):
    model = load(weights="float32")
    with ailia_py.record(model) as passes:
        model(ids)
        model.blk[1].register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2, *inputs[1:]))
        model(ids)
    plain, edited = (each.hidden_states for each in passes)
    assert len(edited) == len(plain)
    assert torch.equal(edited[0], plain[0]) and torch.equal(edited[1], 2 * plain[1])


def test_ids_may_be_scalar_tensors_and_bytes_are_no_ids(ids):
    model = load(weights="float32")
    assert ailia_py.prepare_inputs(model, list(ids[0])).ids.equal(ids)
    assert ailia_py.score(model, ids, [ids[0, 3]]).ids == [ids[0, 3]]
    for prompt in (b"Hello", {30, 20}):
        with pytest.raises(InvalidInputError, match=f"not a {type(prompt).__name__}"):
            ailia_py.generate(model, prompt)


def test_parameters_count_as_in_transformers():
    count = tiny_llama().reference.num_parameters()
    assert load().num_parameters() == load(weights="float32").num_parameters() == count


def test_a_recording_has_the_edits_of_hooks_that_were_added_inside_it(ids):
    model = load(weights="float32")
    with ailia_py.record(model, attention=True) as passes:
        model.blk[0].register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2, *inputs[1:]))
        model.blk[0].register_forward_hook(lambda _, __, x: torch.ones_like(x))
        model.blk[1].attn_weights.register_forward_hook(lambda _, __, x: x * 0)
        model(ids)
    [(states, attentions)] = passes
    assert len(states) == len(model.blk) + 1
    assert torch.equal(states[0], 2 * model.embed(ids)) and (states[1] == 1).all()
    assert attentions[0].any() and not attentions[1].any()


def test_replies_without_a_seed_differ_and_follow_pytorch_s(ids):
    model = load()

    def replies(torch_seed, **settings):
        torch.manual_seed(torch_seed)
        sampling = ailia_py.Sampling(temperature=1, **settings)
        return [ailia_py.generate(model, ids, max_tokens=4, sampling=sampling).ids for _ in "ab"]

    first, second = replies(0, seed=None)
    assert first != second and replies(0, seed=None) == [first, second] != replies(1, seed=None)
    assert replies(0) == replies(1, seed=1234)
