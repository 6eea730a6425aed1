"""What people expect of any `nn.Module`."""

import copy
import io

import pytest
import torch
from torch import nn

import ailia_py
from ailia_py.chat import messages_from_json
from ailia_py.models.layers import PackedEmbedding, PackedLinear
from support.blocks import error
from support.tiny import tiny_gemma4, tiny_llama


def pickled(module):
    buffer = io.BytesIO()
    torch.save(module, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=isinstance(module, dict))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("hooked", [False, True])
def test_padding_changes_no_logits(exact, ids, side, hooked):
    if hooked:
        exact.blk[0].attn_weights.register_forward_hook(lambda *_: None)
    rows = [ids[0], ids[0, 3:], ids[0, :1]]
    batch = nn.utils.rnn.pad_sequence(rows, True, -1, side)
    logits = exact(batch.clamp(min=0), attention_mask=batch >= 0)
    assert logits.isfinite().all()
    for row, real, padded in zip(rows, batch >= 0, logits, strict=True):
        assert error(padded[real], exact(row[None])[0]) < 1e-4


def test_dequantized_layers_give_the_float32_model(packed, ids):
    truth = ailia_py.load_model(packed.path, "cpu", "float32")(ids)
    before = error(packed(ids), truth)
    for name, layer in list(packed.named_modules()):
        if hasattr(layer, "dequantized"):
            packed.set_submodule(name, layer.dequantized())
    assert not any(isinstance(each, PackedLinear | PackedEmbedding) for each in packed.modules())
    assert error(packed(ids), truth) < 1e-5 < before


def test_one_dequantized_layer_trains_among_packed_ones(packed, ids):
    layer = packed.blk[0].attn_k = packed.blk[0].attn_k.dequantized()
    before = ailia_py.generate(packed, ids, max_tokens=2).ids
    layer.requires_grad_()
    packed(ids).square().mean().backward()
    assert layer.weight.grad.any()
    assert ailia_py.generate(packed, ids, max_tokens=2).ids == before


def test_a_state_dict_is_packed_and_restores_the_model(packed, ids):
    before, state = packed(ids), pickled(packed.state_dict())
    assert state["blk.0.attn_q.weight"].dtype == torch.uint8
    for parameter in packed.parameters():
        parameter.zero_()
    assert not packed(ids).any()
    packed.load_state_dict(state)
    assert torch.equal(packed(ids), before)


def test_a_state_of_another_type_with_the_same_size_is_refused():
    model, other = (ailia_py.load_model(tiny_llama().gguf(t), "cpu") for t in ("Q4_K_M", "Q4_0"))
    before = model.blk[0].attn_q.weight.clone()
    assert before.shape == other.blk[0].attn_q.weight.shape
    with pytest.raises(RuntimeError, match=r"attn_q\.weight is Q4_0 in the state, and Q4_K"):
        model.load_state_dict(pickled(other.state_dict()))
    assert torch.equal(model.blk[0].attn_q.weight, before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_equal_and_independent(packed, ids, adapt, duplicate):
    adapt(packed, "attn_q")
    before, twin = packed(ids), duplicate(packed)
    assert torch.equal(twin(ids), before)
    assert (twin.output.weight is twin.token_embd.weight) == (
        packed.output.weight is packed.token_embd.weight
    )
    messages = [{"role": "user", "content": "Hello"}]
    replies = [ailia_py.generate(each, messages, max_tokens=3).ids for each in (packed, twin)]
    assert replies[0] == replies[1]
    twin.blk[0].ffn_up.weight.zero_()
    assert torch.equal(packed(ids), before) and not torch.equal(twin(ids), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_projector_is_copied_with_towers_that_it_has_not_loaded(media_messages, duplicate):
    projector = ailia_py.load_projector(tiny_gemma4().mmproj("Q8_0"), "cpu", image_tokens=4)
    twin = duplicate(projector)
    twin.load_state_dict(pickled(projector.state_dict()))
    for media in messages_from_json(media_messages)[0].media:
        assert torch.equal(twin.encode(media), projector.encode(media))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_to_changes_the_activations_and_leaves_the_bytes(packed, ids, dtype):
    before, stored = packed(ids), packed.blk[0].attn_q.weight.clone()
    packed.to(dtype)
    assert packed.dtype == dtype and torch.equal(packed.blk[0].attn_q.weight, stored)
    assert error(packed(ids), before) < 0.1
    assert len(ailia_py.generate(packed, ids, max_tokens=2).ids) == 2


def test_to_moves_every_tensor(packed, adapt):
    adapt(packed)
    packed.to("meta")
    assert packed.device.type == "meta"
    for module in packed.modules():
        held = [*vars(module).values(), *module.parameters(False), *module.buffers(False)]
        assert all(each.is_meta for each in held if isinstance(each, torch.Tensor))


def test_each_change_of_adapter_or_weights_empties_an_engine_cache(packed, ids, adapt):
    engine, greedy = ailia_py.Engine(packed), ailia_py.Sampling(temperature=0)
    parameters = []

    def reply():
        generation = engine.submit(engine.chat.raw_prompt(ids[0], False), greedy, max_tokens=3)
        return list(engine.stream(generation)), generation.cached_tokens

    def train(**settings):
        packed(ids).square().mean().backward()
        torch.optim.AdamW(parameters, 0.1, **settings).step()

    changes = {
        "attach": lambda: parameters.extend(adapt(packed)),
        "train": train,
        "train fused": lambda: train(fused=True),
        "scale": lambda: packed.blk[0].attn_q.scale.fill_(3),
        "detach": lambda: ailia_py.detach_lora(packed),
        "edit": lambda: packed.blk[0].attn_norm.weight.neg_(),
        "swap": lambda: setattr(packed.blk[0], "attn_v", packed.blk[0].attn_v.dequantized()),
        "load": lambda: packed.load_state_dict(packed.state_dict()),
    }
    reply()
    for name, change in changes.items():
        assert reply()[1] == ids.shape[1] - 1
        change()
        assert reply() == (ailia_py.generate(packed, ids, max_tokens=3).ids, 0), name
