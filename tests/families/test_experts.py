"""Gemma 4 26B-A4B's experts as modules, and the files that hold them."""

import copy
import io
import pickle

import gguf
import pytest
import torch
from torch import nn

import ailia_py
from ailia_py.engine import Engine, Sampling, runner
from ailia_py.errors import BrokenFileError, InvalidInputError
from ailia_py.models import load_model
from ailia_py.models.layers import PackedLinear
from support.blocks import error
from support.rewrite import rewrite
from support.tiny_families import tiny_large_gemma4

IDS = torch.randint(5, 450, (2, 12), generator=torch.Generator().manual_seed(0))


def path_of(type="F32"):
    return tiny_large_gemma4(size="26B").gguf(type)


def test_experts_stay_packed_and_their_hooks_take_effect():
    model, seen = load_model(path_of("Q4_K_M"), "cpu"), []
    experts, before = model.blk[1].experts, model(IDS)
    assert all(type(layer) is PackedLinear for each in experts for layer in each.children())
    for expert in experts:
        expert.register_forward_hook(lambda _, inputs, out: seen.append(out.shape[1]) or -out)
    assert error(model(IDS), before) > 0.1
    assert sum(seen) == 2 * IDS.numel()


def test_gradients_match_transformers():
    model = load_model(path_of(), "cpu", "float32")
    reference = tiny_large_gemma4(size="26B").reference
    ours, theirs = (model.embed(IDS).requires_grad_() for _ in range(2))
    model(IDS, embeddings=ours).square().sum().backward()
    hidden = reference.model.language_model(inputs_embeds=theirs).last_hidden_state
    (30 * torch.tanh(reference.lm_head(hidden) / 30)).square().sum().backward()
    assert error(ours.grad, theirs.grad) < 1e-3


def test_bfloat16_runs():
    logits = load_model(path_of(), "cpu", "bfloat16")(IDS)
    exact = load_model(path_of(), "cpu", "float32")(IDS)
    # Rounding can send a token to another expert, so only the typical row is close.
    assert ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.05


def greedy(engine):
    prompt = engine.chat.raw_prompt("Hello")
    reply = engine.submit(prompt, sampling=Sampling(temperature=0), max_tokens=12, stop_ids=())
    list(engine.stream(reply))
    return list(reply.sequence)


def are_closed(model):
    model.layout()
    return [block.experts.is_closed for block in model.blk]


@pytest.mark.parametrize("type", ["F32", "Q4_K_M"])
def test_a_replayed_step_routes_each_token_anew(type, monkeypatch):
    model, replayed = load_model(path_of(type), "cpu"), []

    def capture(function, *others, original=runner.ops.capture):
        result, replay = original(function, *others)
        replayed.append(replay is not function)
        return result, replay

    monkeypatch.setattr(runner.ops, "capture", capture)
    tokens = greedy(Engine(model, threads=1))
    assert replayed and all(replayed) and all(are_closed(model))
    model.replayable = False
    assert greedy(Engine(model, threads=1)) == tokens


def test_the_router_can_be_hooked_and_overruled():
    model, seen = load_model(path_of(), "cpu"), []
    forced = torch.tensor([0, 0, 9e3, 0, 9e3, 0])
    model.blk[1].ffn_gate_inp.register_forward_hook(lambda _, x, scores: scores + forced)
    from_stacks = model(IDS)
    assert all(are_closed(model))
    for number, expert in enumerate(model.blk[1].experts):
        expert.register_forward_hook(lambda *_, number=number: seen.append(number))
    assert error(model(IDS), from_stacks) < 1e-5 and seen == [2, 4]


def test_experts_are_made_when_asked_for_and_dropped_when_unused():
    model = load_model(path_of("Q4_K_M"), "cpu")
    assert len(model.blk[0].experts) == 6 and all(block.experts.is_closed for block in model.blk)
    assert "blk.3.experts.5.ffn_down" in dict(model.named_modules())
    assert all(are_closed(model))

    weight = model.get_parameter("blk.0.experts.1.ffn_up.weight")
    model.blk[1].experts[2].note = "mine"
    handle = model.blk[2].experts[-1].ffn_up.register_forward_hook(lambda *_: None)
    assert are_closed(model) == [False, False, False, True]
    assert model.blk[0].experts[1].ffn_up.weight is weight
    del weight
    handle.remove()
    assert are_closed(model) == [True, False, True, True]
    assert model.blk[1].experts[2].note == "mine"


def zero_in_place(experts):
    for expert in experts:
        expert.ffn_down.weight.zero_()


def zero_through_data(experts):
    for expert in experts:
        expert.ffn_down.weight.data = torch.zeros(256, 96)


def zero_by_new_layers(experts):
    for number in range(6):
        layer = nn.Linear(96, 256, bias=False).requires_grad_(False)
        experts.set_submodule(f"{number}.ffn_down", layer.apply(lambda m: m.weight.zero_()))


def zero_by_a_state(experts):
    experts.load_state_dict({k: v * ("down" not in k) for k, v in experts.state_dict().items()})


@pytest.mark.parametrize(
    "edit", [zero_in_place, zero_through_data, zero_by_new_layers, zero_by_a_state]
)
def test_edits_reach_a_running_engine_and_copies(edit):
    model, silenced = (load_model(path_of(), "cpu", "float32") for _ in range(2))
    silenced.blk[0].expert_scales.zero_()
    engine = Engine(model, threads=1)
    before = greedy(engine)
    edit(model.blk[0].experts)
    assert greedy(engine) == greedy(Engine(silenced, threads=1)) != before
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.double().float()):
        assert error(each(IDS), silenced(IDS)) < 1e-5


def test_reordered_and_sliced_experts():
    model = load_model(path_of(), "cpu", "float32")
    block, before = model.blk[0], model(IDS)
    block.experts[0], block.experts[1] = block.experts[1], block.experts[0]
    assert error(swapped := model(IDS), before) > 0.01
    block.experts = block.experts[:3] + block.experts[3:]
    assert torch.equal(model(IDS), swapped)
    for values in (block.ffn_gate_inp.weight, block.expert_scales):
        values[:2] = values[:2].flip(0)
    assert error(model(IDS), before) < 1e-5


def test_a_deleted_expert_is_not_taken_for_its_neighbour():
    model = load_model(path_of(), "cpu", "float32")
    del model.blk[0].experts[1]
    with pytest.raises(InvalidInputError, match="the router scores"):
        model(IDS)


def test_an_expert_that_is_held_moves_with_its_model():
    model = load_model(path_of(), "cpu", "float32")
    weight, before = model.blk[0].experts[0].ffn_down.weight, model(IDS)
    model.double().float()
    assert torch.equal(model(IDS), before) and model.blk[0].experts.is_as_made()
    weight.neg_()
    assert error(model(IDS), before) > 0.01
    assert all(each.is_meta for each in model.blk[1].to("meta").parameters())


def test_the_state_has_each_expert_apart():
    model = load_model(path_of("Q4_K_M"), "cpu")
    state = model.blk[0].experts.state_dict()
    names = [f"{e}.ffn_{r}.weight" for e in range(6) for r in ("gate", "up", "down")]
    assert [name for name in state if ".quantization=" not in name] == names
    torch.save(weight := state["2.ffn_up.weight"], file := io.BytesIO())
    assert file.tell() < 2 * weight.nbytes


def test_an_adapter_on_one_expert_trains_and_comes_off():
    model = load_model(path_of("Q4_K_M"), "cpu")
    before = model(IDS)
    _, b = ailia_py.attach_lora(model, "blk.0.experts.3.ffn_down")
    model(IDS).square().sum().backward()
    assert b.grad.any() and not any(are_closed(model))  # a training loop keeps asking for them
    with torch.no_grad():
        assert are_closed(model) == [False, True, True, True]
    ailia_py.detach_lora(model)
    assert torch.equal(model(IDS), before) and all(are_closed(model))


def test_separate_gate_and_up_tensors_give_the_same_logits(tmp_path):
    tensors = {}
    for tensor in gguf.GGUFReader(path_of()).tensors:
        if "gate_up" in tensor.name:
            tensors[tensor.name] = None
            tensors[tensor.name.replace("gate_up", "gate")] = tensor.data[:, :96].copy()
            tensors[tensor.name.replace("gate_up", "up")] = tensor.data[:, 96:].copy()
    separate = rewrite(path_of(), tmp_path / "separate.gguf", tensors=tensors)
    assert torch.equal(load_model(separate, "cpu")(IDS), load_model(path_of(), "cpu")(IDS))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("expert_used_count", 7, "expert_used_count is 7, of 6"),
        ("expert_count", 3, "ffn_gate_inp.weight has the shape"),
        ("expert_feed_forward_length", 48, "ffn_gate_up_exps.weight has the shape"),
    ],
)
def test_counts_that_do_not_fit_are_named(key, value, cause, tmp_path):
    broken = rewrite(path_of(), tmp_path / "broken.gguf", {f"gemma4.{key}": value})
    with pytest.raises(BrokenFileError, match=cause):
        load_model(broken, "cpu")
