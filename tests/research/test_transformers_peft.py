"""PEFT on packed layers, and what libraries get when they read or write a layer's `weight`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import ailia_py
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import InvalidInputError, UnsupportedError
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_families import tiny_decoder

slow = pytest.mark.slow


def view_of(tiny, weights="packed", type="Q4_K_M"):
    model = ailia_py.load_model(tiny.gguf(type), "cpu", weights, exact=weights == "packed")
    return ailia_py.to_transformers(model)[0]


def adapted(view, **settings):
    """With factors that, unlike new ones, change the model."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = peft.get_peft_model(view, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **settings))
    with torch.no_grad():
        for each in filter(lambda each: each.requires_grad, model.parameters()):
            each += torch.randn_like(each) * 0.02
    return model


def assert_close(ours, theirs):
    assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@slow
@pytest.mark.parametrize("build", [tiny_llama, tiny_gemma4])
def test_the_weights_are_held_once_and_stay_as_they_were(build, ids):
    packed = ailia_py.load_model(build().gguf("Q4_K_M"), "cpu")
    before = {name: each.data_ptr() for name, each in packed.named_parameters()}
    logits, count, names = packed(ids), packed.num_parameters(), list(packed.state_dict())
    view, _ = ailia_py.to_transformers(packed)
    held = {
        name.removeprefix("decoder."): each.data_ptr() for name, each in view.named_parameters()
    }
    assert view.decoder is packed and held == before
    assert torch.equal(view(ids).logits, logits)
    assert (view.num_parameters(), list(packed.state_dict())) == (count, names)
    for twin in (copy.deepcopy(view), pickle.loads(pickle.dumps(view))):
        assert torch.equal(twin(ids).logits, logits)
        assert twin.decoder.blk[0].attn_q.stored.dtype == torch.uint8
    assert torch.equal(
        torch.func.functional_call(packed, dict(packed.named_parameters()), ids), logits
    )
    assert {name: each.data_ptr() for name, each in packed.named_parameters()} == before


def test_a_weight_reads_as_its_matrix():
    layer = view_of(tiny_llama()).decoder.blk[0].ffn_down
    matrix, weight, rows = layer.dequantize(), layer.weight, torch.tensor([[5, -1], [0, 5]])
    assert isinstance(layer, nn.Linear)
    assert (weight.shape, weight.dtype) == (matrix.shape, torch.float32)
    for read in [
        lambda w: w[3:40:2].double().t(),
        lambda w: w[rows],
        lambda w: w[7],
        lambda w: w[:, 17],
        lambda w: w.data.T,
        lambda w: torch.cat([w, w.detach()]),
        lambda w: torch.ones(len(w)) @ w,
        lambda w: nn.functional.linear(matrix, weight=w),
        copy.deepcopy,
        lambda w: copy.deepcopy(w[3]).add_(1),
        lambda w: pickle.loads(pickle.dumps(w[3])).add_(1),
        lambda w: w[rows].add_(1),
        lambda w: w[3].topk(2).values.add_(1),
        lambda w: torch.func.vmap(lambda x: w[:4] @ x)(matrix[:2]),
    ]:
        assert torch.equal(read(weight), read(matrix))
    for write in [
        lambda: weight[3].zero_(),
        lambda: weight[:, 17].zero_(),
        weight.view(-1).zero_,
        lambda: weight.chunk(2)[0].zero_(),
        lambda: weight[:64].view(2, 32, -1).zero_(),
        lambda: [row.zero_() for row in weight],
        lambda: torch.neg(matrix[3], out=weight[3]),
        torch.inference_mode()(lambda: weight[:, 17].zero_()),
    ]:
        with pytest.raises(InvalidInputError, match="dequantized"):
            write()
    assert layer.stored.dtype == torch.uint8


@slow
def test_a_write_unpacks_that_layer_alone(ids):
    views = view_of(tiny_llama()), view_of(tiny_llama(), "float32")
    for view in views:
        view.decoder.blk[0].ffn_down.weight[:, 17] = 0
        view.decoder.blk[1].attn_q.weight.data *= 2
        view.decoder.blk[1].attn_k.weight.requires_grad_()
    assert_close(views[0](ids).logits, views[1](ids).logits)
    block = views[0].decoder.blk[1]
    assert block.attn_k.weight.requires_grad and block.attn_v.stored.dtype == torch.uint8


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        pytest.param(
            {"target_modules": ["token_embd", "attn_v"], "modules_to_save": ["output"]}, marks=slow
        ),
        pytest.param({}, marks=slow),
        pytest.param({"target_modules": ["attn_q", "output"], "use_dora": True}, marks=slow),
        pytest.param({"target_modules": ["ffn_up"], "init_lora_weights": "pissa"}, marks=slow),
        pytest.param({"modules_to_save": ["token_embd"]}, marks=slow),
    ],
    ids=["all-linear", "embeddings", "default", "dora", "pissa", "retrained-table"],
)
@pytest.mark.parametrize("build", [tiny_llama, pytest.param(tiny_gemma4, marks=slow)])
def test_peft_computes_what_it_does_on_floats(build, settings, ids):
    if build is tiny_gemma4 and settings.get("target_modules") == "all-linear":
        settings = settings | {"exclude_modules": ["per_layer_model_proj"]}  # an `nn.Linear` there
    ours, floats = (adapted(view_of(build(), w), **settings) for w in ("packed", "float32"))
    outputs = [model(input_ids=ids, labels=ids) for model in (ours, floats)]
    assert_close(outputs[0].logits, outputs[1].logits)
    assert (outputs[0].logits - view_of(build())(ids).logits).norm() > 1e-2
    gradients = []
    for model, output in zip((ours, floats), outputs, strict=True):
        trained = [each for each in model.parameters() if each.requires_grad]
        gradients.append(
            torch.cat([x.flatten() for x in torch.autograd.grad(output.loss, trained)])
        )
    assert_close(*gradients)
    assert_close(ours.merge_and_unload()(ids).logits, outputs[0].logits)


def test_unloading_leaves_the_decoder_as_it_was(ids):
    view = view_of(tiny_llama())
    logits, held = view(ids).logits, [each.data_ptr() for each in view.parameters()]
    adapted(view, target_modules="all-linear").unload()
    assert [each.data_ptr() for each in view.parameters()] == held
    assert torch.equal(view(ids).logits, logits)


def test_a_name_that_peft_would_pass_over_is_refused():
    with pytest.raises(InvalidInputError, match="'output' for 'lm_head'"):
        adapted(view_of(tiny_llama()), modules_to_save=["lm_head"])


@slow
@pytest.mark.parametrize("type", ["Q4_K_M", "F16"])
def test_a_merged_model_is_saved_as_a_gguf(type, ids, tmp_path):
    model = adapted(view_of(tiny_llama(), type=type), target_modules=["attn_q", "ffn_down"])
    merged = model.merge_and_unload()
    expected = merged(ids).logits
    ailia_py.save_model(merged.decoder, tmp_path / "merged.gguf", "F32")
    logits = ailia_py.load_model(tmp_path / "merged.gguf", "cpu", exact=True)(ids)
    assert_close(logits, expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("adapter.gguf", {"target_modules": "all-linear", "use_rslora": True}),
        ("folder", {"target_modules": ["token_embd", "attn_k"], "modules_to_save": ["output"]}),
    ],
)
def test_pefts_adapter_is_exported_and_its_own_files_are_read(name, settings, ids, tmp_path):
    model = adapted(view_of(tiny_llama()), **settings)
    ailia_py.save_lora(model, tmp_path / name)
    model.save_pretrained(tmp_path / "checkpoint")
    for path in (name, "checkpoint"):
        decoder = view_of(tiny_llama()).decoder
        ailia_py.load_lora(decoder, tmp_path / path)
        assert_close(decoder(ids), model(input_ids=ids).logits)
    with pytest.raises(InvalidInputError, match="get_peft_model"):
        ailia_py.save_lora(model.decoder, tmp_path / name)


@slow
def test_an_export_is_the_active_adapter_for_transformers_own_model(ids, tmp_path):
    peft = pytest.importorskip("peft")
    model = adapted(view_of(tiny_llama(), "float32", "F32"), use_dora=True)
    with pytest.raises(UnsupportedError, match="use_dora"):
        ailia_py.save_lora(model, tmp_path)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model.add_adapter("second", config)
    model.set_adapter("second")
    ailia_py.save_lora(model, tmp_path)
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(tiny_llama().reference), tmp_path)
    assert_close(model(input_ids=ids).logits, theirs(input_ids=ids).logits)


@slow
def test_a_tied_head_is_still_known_as_one(tmp_path):
    decoder = view_of(tiny_gemma4()).decoder
    ailia_py.save_model(decoder, tmp_path / "same.gguf")
    assert "output.weight" not in GGUFFile(tmp_path / "same.gguf").tensors
    assert len(ailia_py.attach_lora(decoder, "blk.0.attn_q", retrain=["token_embd", "output"])) == 3


@slow
@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_learnt_prompts_act_as_on_transformers_own_model(method, ids):
    peft = pytest.importorskip("peft")
    found = []
    # llama's keys have another order in a GGUF, so a prefix is compared on Qwen.
    tiny = tiny_decoder(model_type="qwen2")
    for base in (view_of(tiny, "float32", "F32"), copy.deepcopy(tiny.reference)):
        torch.manual_seed(0)
        config = getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model = peft.get_peft_model(base, config)
        loss = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids).loss
        [trained] = [each for each in model.parameters() if each.requires_grad]
        reply = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=3)
        found.append((torch.autograd.grad(loss, trained)[0], reply.tolist()))
    assert_close(found[0][0], found[1][0])
    assert found[0][1] == found[1][1]


@pytest.mark.parametrize("switch", ["disable", "scale", "choose"])
def test_an_engine_reuses_no_prefix_from_before_a_switch(switch, ids):
    model = adapted(view_of(tiny_llama(), "float32"))
    model.add_adapter("new", copy.copy(model.peft_config["default"]))
    model.set_adapter("default", inference_mode=True)
    engine = ailia_py.Engine(model.decoder)

    def reply():
        generation = engine.submit(engine.chat.raw_prompt(ids[0].tolist()), **settings)
        list(engine.stream(generation))
        return generation

    settings = {"sampling": ailia_py.Sampling(temperature=0), "max_tokens": 1, "top_logprobs": 1}
    assert [reply().cached_tokens for _ in range(2)] == [0, 13]
    if switch == "disable":
        model.base_model.disable_adapter_layers()
    elif switch == "scale":
        model.decoder.blk[0].attn_v.scale_layer(3.0)
    else:
        model.set_adapter("new", inference_mode=True)
    expected = model(ids).logits[0, -1].log_softmax(0).max()
    assert reply().logprobs[0].chosen == pytest.approx(float(expected), abs=1e-4)
