"""`smollm3`, `granite` and `mistral3`: what each changes in Llama, against transformers."""

import copy
import json
import shutil

import peft
import pytest
import torch

from ailia_loaders.convert import check_model, convert
from ailia_py import KVCache, load_lora, load_model
from ailia_py.errors import UnsupportedError
from support.blocks import error
from support.rewrite import rewrite
from support.stepping import replayed_logits
from support.tiny_llama_kin import (
    MINISTRAL_ROPE,
    tiny_granite,
    tiny_granite4,
    tiny_ministral3,
    tiny_mistral_small,
    tiny_smollm3,
)

IDS = torch.randint(5, 450, (2, 40), generator=torch.Generator().manual_seed(0))
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 2.0,
    "original_max_position_embeddings": 2048,
}
FAMILIES = {"smollm3": tiny_smollm3, "granite": tiny_granite, "mistral3": tiny_ministral3}
MODELS = FAMILIES | {
    "smollm3 with yarn": lambda: tiny_smollm3(rope_parameters=YARN),
    "granite 4.0": tiny_granite4,
    "granite 4.0 with no rotary": lambda: tiny_granite4(position_embedding_type="nope"),
    "mistral3 with part of the gain": lambda: tiny_ministral3(mscale_all_dim=0.4),
    "mistral3 with all of the gain": lambda: tiny_ministral3(mscale=None),
    "mistral small": tiny_mistral_small,
}


def load(tiny):
    return load_model(tiny.gguf(), "cpu", "float32")


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers_whole_and_in_chunks(name):
    tiny = MODELS[name]()
    model, expected = load(tiny), tiny.reference(IDS, use_cache=False).logits
    assert error(model(IDS), expected) < 1e-5
    cache = KVCache(model)
    parts = [model(ids, cache.step(ids.shape[1])) for ids in IDS[:1].split([15, 1, 1, 22, 1], 1)]
    assert error(torch.cat(parts, 1), expected[:1]) < 1e-5


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_match_transformers_under_padding_and_a_hook(name):
    tiny, mask = FAMILIES[name](), torch.ones_like(IDS)
    mask[1, :9] = 0
    model, seen = load(tiny), []
    model.blk[1].attn_q.register_forward_hook(lambda *_: seen.append(1))
    rows = model.token_embd(IDS).detach().requires_grad_()
    ours = model(IDS, embeddings=rows * model.embedding_scale, attention_mask=mask)
    theirs = tiny.reference(
        inputs_embeds=rows, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)
    ).logits
    gradients = [torch.autograd.grad(x[mask > 0].square().sum(), rows)[0] for x in (ours, theirs)]
    assert error(*gradients) < 1e-4
    assert seen == [1]


@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_gives_the_logits_of_peft(name, tmp_path):
    tiny = FAMILIES[name]()
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    theirs = peft.get_peft_model(copy.deepcopy(tiny.reference), config).requires_grad_(False)
    theirs.save_pretrained(tmp_path)
    model = load(tiny)
    before = model(IDS)
    load_lora(model, tmp_path)
    ours = model(IDS).detach()
    assert error(ours, theirs(input_ids=IDS).logits) < 1e-4 < 0.01 < error(ours, before)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_packed_decode_step_is_replayed_at_later_positions(name):
    model = load_model(FAMILIES[name]().gguf("Q8_0"), "cpu")
    rows, other = replayed_logits(model, IDS[0, :20]), KVCache(model)
    stepped = [model(ids, other.step(1)) for ids in IDS[:1, :20].split(1, 1)]
    assert torch.equal(torch.cat(rows, 1), torch.cat(stepped, 1))
    assert error(torch.cat(rows, 1), FAMILIES[name]().reference(IDS[:1, :20]).logits) < 0.1


def test_a_moved_smollm3_block_still_has_no_rotary():
    model, reference = load(tiny_smollm3()), copy.deepcopy(tiny_smollm3().reference)
    del model.blk[0], reference.model.layers[0]
    reference.config.num_hidden_layers = 4
    assert error(model(IDS), reference(IDS, use_cache=False).logits) < 1e-5


def test_the_keys_that_llama_cpp_writes_for_a_dense_granite_4_change_nothing(tmp_path):
    keys = {
        "ssm.conv_kernel": 4,
        "ssm.state_size": 256,
        "expert_count": 0,
        "expert_used_count": 0,
        "expert_shared_feed_forward_length": 256,
        "attention.head_count_kv": [2, 2],
    }
    metadata = {f"granite.{key}": value for key, value in keys.items()}
    path = rewrite(tiny_granite4().gguf(), tmp_path / "theirs.gguf", metadata)
    assert torch.equal(load_model(path, "cpu", "float32")(IDS), load(tiny_granite4())(IDS))


@pytest.mark.parametrize(
    ("build", "settings", "cause"),
    [
        (tiny_smollm3, {"no_rope_layers": [1, 0, 1, 0, 1]}, "no_rope_layers"),
        (tiny_smollm3, {"use_sliding_window": True, "sliding_window": 8}, "use_sliding_window"),
        (tiny_granite, {"residual_multiplier": 0.0}, "residual_multiplier"),
        (tiny_granite4, {"layer_types": ["mamba", "attention"]}, "Mamba"),
        (tiny_granite4, {"num_local_experts": 4}, "num_local_experts"),
        (tiny_ministral3, {"rope_parameters": MINISTRAL_ROPE | {"mscale": 0.7}}, "mscale"),
    ],
)
def test_checkpoints_that_a_gguf_cannot_hold_are_refused(build, settings, cause, tmp_path):
    config = shutil.copytree(build().folder, tmp_path / "copy") / "config.json"
    check_model(config.parent)
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(UnsupportedError, match=cause):
        convert(config.parent, tmp_path / "out.gguf")
