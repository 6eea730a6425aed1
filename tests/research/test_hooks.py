"""Hooks see every module, and what they return counts, in a plain call and while generating."""

import copy
import warnings
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.nn.modules import module as everywhere

import ailia_py
from ailia_py.chat import messages_from_json
from ailia_py.errors import InvalidInputError
from support.blocks import error
from support.tiny import tiny_gemma4, tiny_idefics3


@pytest.fixture(params=[tiny_gemma4, tiny_idefics3], ids=["gemma4", "idefics3"])
def seeing(request, media_messages):
    tiny = request.param()
    model = ailia_py.load_model(tiny.gguf("Q4_K_M"), "cpu")
    projector = ailia_py.load_projector(tiny.mmproj("F16"), "cpu", image_tokens=4)
    if not projector.has_audio:
        media_messages[0]["content"].pop()
    return model, projector, media_messages


def callable_modules(model, projector):
    both = nn.ModuleDict({"model": model, "projector": projector})
    containers = nn.ModuleList | nn.ModuleDict
    return {each: name for name, each in both.named_modules() if not isinstance(each, containers)}


@pytest.mark.parametrize("scope", ["each", "global"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_forward_hooks_fire_on_every_module_during_generation(seeing, scope, kind):
    model, projector, messages = seeing
    modules, seen = callable_modules(model, projector), []

    def hook(module, *_):
        seen.append(module)

    with ExitStack() as hooks:
        if scope == "global":
            hooks.enter_context(getattr(everywhere, f"register_module_{kind}")(hook))
        for module in modules if scope == "each" else ():
            hooks.enter_context(getattr(module, f"register_{kind}")(hook))
        reply = ailia_py.generate(model, messages, projector, max_tokens=3)
    assert len(reply.ids) == 3
    assert [name for module, name in modules.items() if module not in seen] == []
    assert {seen.count(module) for module in model.modules() if module in modules} == {3}


@pytest.mark.parametrize("scope", ["each", "global"])
def test_backward_hooks_fire_on_every_module_that_a_gradient_reaches(seeing, scope):
    model, projector, messages = seeing
    modules, seen = callable_modules(model, projector), set()

    def hook(module, *_):
        seen.add(module)

    with ExitStack() as hooks, warnings.catch_warnings(action="ignore"):  # ids have no gradient
        if scope == "global":
            hooks.callback(setattr, everywhere, "_global_is_full_backward_hook", None)
            hooks.enter_context(everywhere.register_module_full_backward_hook(hook))
        for module in modules if scope == "each" else ():
            hooks.enter_context(module.register_full_backward_hook(hook))
        inputs = ailia_py.prepare_inputs(model, messages, projector, requires_grad=True)
        model(inputs.ids, embeddings=inputs.embeddings).square().mean().backward()
    silent = {name.rpartition(".")[2] for module, name in modules.items() if module not in seen}
    # These take only ids or positions.
    assert silent <= {"token_embd", "per_layer_token_embd", "rotary", "rotary_swa", "attn_k_rel"}
    assert all(piece.grad.any() for span in inputs.media for piece in span.pieces)


def test_the_return_value_of_a_hook_on_any_module_takes_effect(seeing):
    model, projector, messages = seeing
    model = ailia_py.load_model(model.path, "cpu", "float32")  # no rounding to hide behind

    def run(name):
        if name.startswith("model"):
            return model(ids, ailia_py.KVCache(model).step(ids.shape[1]))
        return projector.encode(media[0 if ".audio" not in name else 1])

    def disturb(module, inputs, output):
        if isinstance(output, tuple):
            return output._replace(sin=-output.sin)
        return output + torch.rand_like(output)

    ids = torch.arange(20, 26)[None]
    media = messages_from_json(messages)[0].media
    for module, name in callable_modules(model, projector).items():
        if ".blk." in name and ".blk.1" not in name and ".blk.5" not in name:
            continue  # the same code as their neighbours'
        with module.register_forward_hook(lambda *_: None):
            before = run(name)
        with module.register_forward_hook(disturb):
            assert error(run(name), before) > 1e-3, name


def test_a_backward_hook_replaces_the_gradient(packed, ids):
    gradients = []
    for factor in (1, 3):
        inputs = ailia_py.prepare_inputs(packed, ids, requires_grad=True)
        with packed.output.register_full_backward_hook(lambda _, g, __, f=factor: (g[0] * f,)):
            packed(ids, embeddings=inputs.embeddings).sum().backward()
        gradients.append(inputs.embeddings.grad)
    assert error(gradients[1], 3 * gradients[0]) < 1e-5


def test_a_hook_steers_generation_only_while_it_is_there(packed, ids):
    plain = ailia_py.generate(packed, ids, max_tokens=4).ids
    boost = 1e3 * (torch.arange(packed.config.vocabulary) == 77) - 500
    with packed.output.register_forward_hook(lambda _, __, logits: logits + boost):
        assert ailia_py.generate(packed, ids, max_tokens=4).ids == [77] * 4
    assert ailia_py.generate(packed, ids, max_tokens=4).ids == plain != [77] * 4


def test_recorded_states_and_attention_are_those_of_transformers(tiny, exact, ids):
    reference = copy.deepcopy(tiny.reference)
    reference.set_attn_implementation("eager")
    truth = reference(ids, output_hidden_states=True, output_attentions=True)
    with ailia_py.record(exact, attention=True) as passes:
        exact(ids)
    [(states, attentions)] = passes
    states[-1] = exact.output_norm(states[-1])  # transformers gives the last one normalized
    pairs = [*zip(states, truth.hidden_states, strict=True)]
    pairs += zip(attentions, truth.attentions, strict=True)
    assert max(error(ours, theirs) for ours, theirs in pairs) < 1e-4


def test_recording_a_generation_gives_the_rows_of_one_long_pass(exact, ids):
    with ailia_py.record(exact, attention=True) as passes:
        reply = ailia_py.generate(exact, ids, max_tokens=3)
        exact(torch.cat([ids, torch.tensor([reply.ids[:2]])], 1))
    *steps, whole = passes
    assert len(steps) == 3
    for layer, states in enumerate(whole.hidden_states):
        assert error(torch.cat([step.hidden_states[layer] for step in steps], 1), states) < 1e-4
    for last, weights in zip(steps[-1].attentions, whole.attentions, strict=True):
        assert error(last, weights[:, :, -1:]) < 1e-4


def test_encoders_are_recorded_too(seeing):
    model, projector, messages = seeing
    for tower in list(projector.modules()):
        if hasattr(tower, "blk"):
            with ailia_py.record(tower, attention=True) as passes:
                ailia_py.prepare_inputs(model, messages, projector)
            [(states, attentions)] = passes
            assert (len(states), len(attentions)) == (3, 2)
            assert torch.allclose(attentions[1].sum(-1), torch.tensor(1.0))
    with pytest.raises(InvalidInputError, match=r"projector\.vision"), ailia_py.record(projector):
        pass
