"""Rotated queries and keys, and the scores before the softmax, against transformers' own."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from transformers.masking_utils import AttentionMaskInterface, eager_mask

import ailia_py
from ailia_py.errors import InvalidInputError
from ailia_py.models import ARCHITECTURES
from support.blocks import error
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_experts import tiny_mixture
from support.tiny_families import tiny_decoder, tiny_gemma2, tiny_gemma3, tiny_lfm2, tiny_phi4_mini
from support.tiny_gemma3n import tiny_gemma3n
from support.tiny_gpt_oss import tiny_gpt_oss
from support.tiny_llama_kin import tiny_granite, tiny_ministral3, tiny_smollm3
from support.tiny_qwen3vl import tiny_qwen_vision
from support.tiny_qwen35 import tiny_qwen35

MODELS = {
    "llama": tiny_llama,
    "gemma4": tiny_gemma4,
    "gemma2": tiny_gemma2,
    "gemma3": tiny_gemma3,
    "gemma3n": tiny_gemma3n,
    "gpt-oss": tiny_gpt_oss,
    "granite": tiny_granite,
    "lfm2": tiny_lfm2,
    "mistral3": tiny_ministral3,
    "phi3": tiny_phi4_mini,
    "qwen2": lambda: tiny_decoder(model_type="qwen2"),
    "qwen3": lambda: tiny_decoder(model_type="qwen3", head_dim=64, tie_word_embeddings=True),
    "qwen3moe": lambda: tiny_mixture(model_type="qwen3_moe"),
    "qwen35": tiny_qwen35,
    "smollm3": tiny_smollm3,
    **{
        name: lambda name=name: tiny_qwen_vision(architecture=name)
        for name in ("qwen3vl", "qwen3vlmoe", "qwen35moe")
    },
}
NAMES = [*list(MODELS)[:2], *(pytest.param(k, marks=pytest.mark.slow) for k in list(MODELS)[2:])]
POINTS = ("attn_q_rotated", "attn_k_rotated", "attn_scores")


def edit_vectors(x):
    """Not linear, so that it would give something else before the rotary."""
    return x.clamp(min=-0.2) * 1.5


def edit_scores(scores):
    return scores.clamp(min=-0.5) * 2  # which would also let masked keys in


def their_pass(tiny, ids, edited):
    """Their logits, and what each attention was given. Its formula is written out to be edited."""
    seen = []

    def attend(module, q, k, v, mask, scaling=None, softcap=None, s_aux=None, **_):
        own = {"attn_q_rotated": q.transpose(1, 2), "attn_k_rotated": k.transpose(1, 2)}
        q = edit_vectors(q) if edited == "attn_q_rotated" else q
        k = edit_vectors(k) if edited == "attn_k_rotated" else k
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.mT * scaling
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        seen.append(own | {"attn_scores": scores + mask})
        scores = (edit_scores(scores) if edited == "attn_scores" else scores) + mask
        if s_aux is not None:
            scores = torch.cat([scores, s_aux[:, None, None].expand_as(scores[..., :1])], -1)
        return (scores.softmax(-1)[..., : k.shape[2]] @ v).transpose(1, 2), None

    transformers.AttentionInterface.register("written_out", attend)
    AttentionMaskInterface.register("written_out", eager_mask)
    reference = copy.deepcopy(tiny.reference)
    reference.config.get_text_config()._attn_implementation = "written_out"
    with torch.no_grad():
        return reference(ids).logits, seen


def load(name="llama"):
    return ailia_py.load_model(MODELS[name]().gguf(), "cpu", "float32")


def points_of(model, point):
    return [module for name, module in model.named_modules() if name.endswith(point)]


def in_chunks(model, ids, size):
    cache = ailia_py.KVCache(model, n_ctx=ids.shape[1])  # which picks Phi-3's rotary factors
    return torch.cat([model(part, cache.step(part.shape[1])) for part in ids.split(size, 1)], 1)


def test_every_architecture_is_checked():
    assert set(MODELS) == set(ARCHITECTURES)


@pytest.mark.parametrize("name", NAMES)
def test_hooks_see_what_transformers_attention_is_given(name, ids):
    tiny, model, ours = MODELS[name](), load(name), {point: [] for point in POINTS}
    logits, theirs = their_pass(tiny, ids, None)
    assert error(logits, tiny.reference(ids).logits) < 1e-4
    for point, kept in ours.items():
        for module in points_of(model, point):
            module.register_forward_hook(lambda _, __, x, kept=kept: kept.append(x))
    model(ids)
    assert len(ours["attn_scores"]) == len(theirs) and ours["attn_k_rotated"]
    for point in POINTS[:2]:
        for x, truth in zip(ours[point], theirs, strict=point == "attn_q_rotated"):
            if model.rotary.interleaved:
                x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
            assert error(x, truth[point]) < 1e-4
    for x, truth in zip(ours["attn_scores"], theirs, strict=True):
        hidden = truth["attn_scores"] < -1e30
        assert torch.equal(x == torch.finfo(x.dtype).min, hidden)
        assert error(x[~hidden], truth["attn_scores"][~hidden]) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_an_edit_gives_transformers_logits_with_and_without_a_cache(name, ids):
    model = load(name)
    unedited = model(ids)
    for point in POINTS:
        edit = edit_scores if point == "attn_scores" else edit_vectors
        hooks = [
            module.register_forward_hook(lambda _, __, x, edit=edit: edit(x))
            for module in points_of(model, point)
        ]
        truth, _ = their_pass(MODELS[name](), ids, point)
        assert error(unedited, truth) > 1e-3
        assert error(model(ids), truth) < 1e-4
        assert error(in_chunks(model, ids, 13), truth) < 1e-4
        for hook in hooks:
            hook.remove()


@pytest.mark.filterwarnings("ignore:a hook or a gradient")
@pytest.mark.parametrize("exact", [False, True])
def test_the_cache_keeps_the_edited_key(exact, ids):
    model = ailia_py.load_model(tiny_llama().gguf("Q4_K_M"), "cpu", exact=exact)
    cache, keys = ailia_py.KVCache(model), torch.randn(1, 14, 2, 32).half().float()
    model.blk[1].attn_k_rotated.register_forward_hook(lambda *_: keys)
    model(ids, cache.step(14))
    assert torch.equal(cache.layers[1].keys[:1, :, :14].transpose(1, 2).float(), keys)


def test_a_key_s_edit_has_the_same_gradient_with_a_cache(ids):
    model, factor = load(), torch.ones((), requires_grad=True)
    model.blk[1].attn_k_rotated.register_forward_hook(lambda _, __, x: x * factor)
    whole, cached = (
        torch.autograd.grad(logits.square().mean(), factor)[0]
        for logits in (model(ids), in_chunks(model, ids, 14))
    )
    assert error(cached, whole) < 1e-3


def test_an_edit_acts_while_generating(ids):
    model = load()
    before = ailia_py.generate(model, ids, max_tokens=4).ids
    for block in model.blk:
        block.attn_k_rotated.register_forward_hook(lambda _, __, x: x.neg_())
        block.attn_scores.register_forward_hook(lambda _, __, x: edit_scores(x))
    after = ailia_py.generate(model, ids, max_tokens=4).ids
    whole = torch.cat([ids, torch.tensor([after])], 1)
    assert before != after == model(whole)[0, 13:-1].argmax(-1).tolist()


def test_masked_scores_stay_masked_and_spoil_no_gradient(ids):
    model, factor = load(), torch.zeros((), requires_grad=True)
    model.blk[0].attn_scores.register_forward_hook(lambda _, __, x: x * factor)
    with ailia_py.record(model, attention=True) as passes:
        model(ids).square().mean().backward()
    even = torch.ones(14, 14).tril() / torch.arange(1, 15)[:, None]
    assert torch.allclose(passes[0].attentions[0], even)
    assert factor.grad.isfinite() and factor.grad != 0


@pytest.mark.filterwarnings("ignore:.*kernels do not know")
def test_a_module_may_take_a_hook_point_s_place(ids):
    hooked, replaced = load("gemma4"), load("gemma4")
    for point in POINTS:
        getattr(hooked.blk[3], point).register_forward_hook(lambda _, __, x: x.tanh())
        setattr(replaced.blk[3], point, nn.Tanh())
    last = replaced(ids, ailia_py.KVCache(replaced).step(14, last_only=True))
    assert error(last, hooked(ids)[:, -1:]) < 1e-4 < error(last, load("gemma4")(ids)[:, -1:])


@pytest.mark.parametrize("point", POINTS)
def test_another_shape_is_refused(point, ids):
    model = load()
    getattr(model.blk[0], point).register_forward_hook(lambda _, __, x: x[:, :1])
    with pytest.raises(InvalidInputError, match=r"was given \[1, .*and returned \[1, 1, "):
        in_chunks(model, ids, 14)


def test_they_hold_no_state_and_a_pickle_without_them_runs(ids):
    model = load()
    keys, logits = list(model.state_dict()), model(ids)
    for block in model.blk:
        for point in POINTS:
            delattr(block, point)
    released = pickle.loads(pickle.dumps(model))
    released.blk[0].attn_weights.register_forward_hook(lambda *_: None)
    assert list(released.state_dict()) == keys and error(released(ids), logits) < 1e-5


@pytest.mark.parametrize("tower", ["vision", "audio"])
def test_an_encoder_s_weights_are_the_softmax_of_its_edited_scores(tower):
    projector = ailia_py.load_projector(tiny_gemma4().mmproj(), "cpu", "float32")
    encoder, seen = getattr(projector, tower), []
    encoder.blk[0].attention.scores.register_forward_hook(lambda _, __, x: seen.append(x) or x * 3)
    with ailia_py.record(encoder, attention=True) as passes:
        encoder(torch.rand(3, 48, 96) if tower == "vision" else torch.randn(4000) * 0.1)
    assert error(passes[0].attentions[0], (3 * seen[0]).softmax(-1)) < 1e-6
