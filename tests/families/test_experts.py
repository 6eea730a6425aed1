"""Gemma 4 26B-A4B's experts as modules, and the files that hold them."""

import gguf
import pytest
import torch

from ailia_py.engine import Engine, runner
from ailia_py.errors import BrokenFileError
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


def test_a_step_with_experts_is_never_captured(monkeypatch):
    monkeypatch.setattr(runner.ops, "capture", lambda *_: pytest.fail("it was captured"))
    engine = Engine(load_model(path_of(), "cpu"), threads=1)
    reply = engine.submit(engine.chat.raw_prompt("Hello"), max_tokens=3, stop_ids=())
    assert len(list(engine.stream(reply))) == 3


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
