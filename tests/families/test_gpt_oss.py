"""`gpt-oss` against transformers: sinks, windows, clamped experts with biases, and MXFP4."""

import copy
import json
import shutil

import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from ailia_loaders.convert import check_model, convert
from ailia_loaders.gguf.file import GGUFFile
from ailia_py import Engine, KVCache, Sampling, load_lora, load_model
from ailia_py.chat import messages_from_json, parse_tools
from ailia_py.errors import BrokenFileError, UnsupportedError
from support.blocks import error
from support.chat import record, tool, user
from support.stepping import replayed_logits
from support.tiny_gpt_oss import YARN, tiny_gpt_oss

IDS = torch.randint(5, 450, (2, 40), generator=torch.Generator().manual_seed(0))


def load(**options):
    return load_model(tiny_gpt_oss(**options).gguf(), "cpu", "float32")


@pytest.mark.parametrize("options", [{}, {"mxfp4": True}], ids=["floats", "mxfp4"])
def test_logits_match_transformers_whole_and_in_chunks(options):
    model, expected = load(**options), tiny_gpt_oss().reference(IDS, use_cache=False).logits
    assert error(model(IDS), expected) < 1e-5
    cache = KVCache(model)
    parts = [model(ids, cache.step(ids.shape[1])) for ids in IDS[:1].split([15, 1, 1, 22, 1], 1)]
    assert error(torch.cat(parts, 1), expected[:1]) < 1e-5


def test_gradients_and_attention_weights_match_transformers():
    model, theirs, seen = load(), copy.deepcopy(tiny_gpt_oss().reference), []
    model.blk[2].attn_weights.register_forward_hook(lambda *call: seen.append(call[2].detach()))
    ours_wanted = [model.blk[0].attn_sinks.weight, model.blk[0].attn_norm.weight]
    first = theirs.model.layers[0]
    theirs_wanted = [first.self_attn.sinks, first.input_layernorm.weight]
    for each in ours_wanted + theirs_wanted:
        each.requires_grad_()
    output = theirs(IDS, output_attentions=True)
    found = torch.autograd.grad(model(IDS).square().sum(), ours_wanted)
    expected = torch.autograd.grad(output.logits.square().sum(), theirs_wanted)
    assert max(map(error, found, expected)) < 1e-4
    assert error(seen[0], output.attentions[2].detach()) < 1e-5


def test_an_adapter_gives_the_logits_of_peft(tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(copy.deepcopy(tiny_gpt_oss().reference), config)
    theirs.requires_grad_(False).save_pretrained(tmp_path)
    model = load()
    before = model(IDS)
    load_lora(model, tmp_path)
    ours = model(IDS).detach()
    assert error(ours, theirs(input_ids=IDS).logits) < 1e-4 < 0.01 < error(ours, before)


def test_mxfp4_stays_packed_and_a_decode_step_is_replayed():
    path = tiny_gpt_oss(mxfp4=True).gguf("F16")
    stacks = [x for name, x in GGUFFile(path).tensors.items() if name.endswith("_exps.weight")]
    assert {x.type for x in stacks} == {Type.MXFP4}
    model = load_model(path, "cpu")
    held = [stack.data.nbytes for block in model.blk for stack in block.experts.stacks.stacks]
    assert sum(held) == sum(x.n_bytes for x in stacks)

    rows = replayed_logits(model, IDS[0, :20])
    expected = tiny_gpt_oss().reference(IDS[:1, :20]).logits[0]
    errors = sorted(error(row[0, 0], x) for row, x in zip(rows, expected, strict=True))
    assert errors[len(errors) // 2] < 0.03  # rounding may change the choice of an expert

    engine = Engine(model)
    tools = parse_tools([tool("f", record(on={"type": "boolean"}))])
    prompt = engine.prompt(messages_from_json([user("Hi")]), tools)
    constraint = engine.chat.constraint(prompt, "required", parallel_calls=False)
    reply = engine.reply(prompt, Sampling(seed=0), max_tokens=200, constraint=constraint)
    [called] = reply.result().tool_calls
    assert (called.name, list(json.loads(called.arguments)), reply.finish) == ("f", ["on"], "stop")


def test_packed_experts_can_be_given_another_type(tmp_path):
    convert(tiny_gpt_oss(mxfp4=True).folder, tmp_path / "out.gguf", "F32", {"_exps": "BF16"})
    assert GGUFFile(tmp_path / "out.gguf").tensors["blk.0.ffn_up_exps.weight"].type == Type.BF16
    assert torch.equal(load_model(tmp_path / "out.gguf", "cpu", "float32")(IDS), load()(IDS))


@pytest.mark.parametrize(
    ("settings", "kind", "cause"),
    [
        ({"swiglu_limit": 5.0}, UnsupportedError, "swiglu_limit"),
        ({"layer_types": ["full_attention"] * 3}, UnsupportedError, "layer_types"),
        ({"rope_parameters": YARN | {"truncate": True}}, UnsupportedError, "truncate"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedError, "already quantized"),
        ({"quantization_config": None}, BrokenFileError, "lacks the tensor"),
    ],
)
def test_checkpoints_that_a_gguf_cannot_hold_are_refused(settings, kind, cause, tmp_path):
    config = shutil.copytree(tiny_gpt_oss(mxfp4=True).folder, tmp_path / "copy") / "config.json"
    check_model(config.parent)
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(kind, match=cause):
        convert(config.parent, tmp_path / "out.gguf")
