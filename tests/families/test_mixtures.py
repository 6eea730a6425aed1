"""`qwen3moe`, `qwen35moe` and Mixtral."""

import copy
import itertools
import json
import shutil

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from gguf import GGMLQuantizationType as Type

import ailia_py
from ailia_kernels.selfcheck import Operands
from ailia_loaders.convert import check_model, check_type, choose_types, convert
from ailia_py.engine import Engine, KVCache, Sampling
from ailia_py.errors import BrokenFileError, UnsupportedError
from ailia_py.models import load_model
from support.blocks import error
from support.rewrite import rewrite, tensors_of
from support.tiny_experts import MODEL_TYPES, change_tensors, tiny_mixture

IDS = torch.randint(5, 450, (2, 70), generator=torch.Generator().manual_seed(0))
SHORT = IDS[:1, :9]


def load(path, weights="float32"):
    return load_model(path, "cpu", weights)


def qwen3():
    return tiny_mixture(model_type="qwen3_moe")


def qwen35():
    return tiny_mixture(model_type="qwen3_5_moe_text")


def copy_of(tiny, folder):
    return shutil.copytree(tiny.folder, folder / "checkpoint")


def converted(folder):
    convert(folder, folder / "model.gguf", "F32")
    return folder / "model.gguf"


def reply_of(engine):
    prompt = engine.chat.raw_prompt("Hi")
    reply = engine.submit(prompt, Sampling(temperature=0), max_tokens=8, stop_ids=())
    list(engine.stream(reply))
    return reply


@pytest.fixture(params=MODEL_TYPES)
def tiny(request):
    return tiny_mixture(model_type=request.param)


def test_logits_and_gradients_match_transformers(tiny):
    model, truth = load(tiny.gguf()), tiny.reference(IDS, use_cache=False).logits
    assert error(model(IDS), truth) < 1e-4
    cache = KVCache(model)
    steps = [model(ids, cache.step(ids.shape[1])) for ids in IDS[:1].split([66, 1, 3], 1)]
    assert error(torch.cat(steps, 1), truth[:1]) < 1e-4

    ours, theirs = (model.embed(SHORT).requires_grad_() for _ in range(2))
    model(SHORT, embeddings=ours).square().sum().backward()
    tiny.reference(inputs_embeds=theirs, use_cache=False).logits.square().sum().backward()
    assert error(ours.grad, theirs.grad) < 1e-4


def test_weights_of_the_router_and_of_an_expert_get_their_gradients():
    model, reference = load(qwen3().gguf()), qwen3().reference
    block, mlp = model.blk[0], reference.model.layers[0].mlp
    ours = [block.ffn_gate_inp.weight, block.experts[2].ffn_down.weight]
    theirs = {"gate.weight": mlp.gate.weight, "experts.down_proj": mlp.experts.down_proj}
    theirs = {f"model.layers.0.mlp.{n}": x.clone().requires_grad_() for n, x in theirs.items()}
    for weight in ours:
        weight.requires_grad_()
    model(IDS).square().sum().backward()
    torch.func.functional_call(reference, theirs, IDS).logits.square().sum().backward()
    router, downs = theirs.values()
    assert error(ours[0].grad, router.grad) < 1e-4 and error(ours[1].grad, downs.grad[2]) < 1e-4


def test_packed_replies_are_the_same_replayed_or_not(tiny):
    model, replies = load(tiny.gguf("Q8_0"), "packed"), []
    exact = load(tiny.gguf())(IDS)
    # Rounding can send a token to another expert, so only the typical row is close.
    assert ((model(IDS) - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.1
    for model.replayable in (True, False):
        replies.append(reply_of(Engine(model, threads=1)).sequence)
    assert replies[0] == replies[1]


def test_fused_stacks_in_the_checkpoint_and_in_the_file(tmp_path):
    source, folder = qwen35().gguf(), copy_of(qwen35(), tmp_path)
    assert any(".experts.5." in name for name in tensors_in(folder))
    change_tensors(folder, lambda _: qwen35().reference.state_dict())
    truth = load(source)(SHORT)
    assert torch.equal(load(converted(folder))(SHORT), truth)

    stored, changes = tensors_of(source), {}
    for name, (values, _) in stored.items():
        if name.endswith("gate_exps.weight"):
            up, fused = (name.replace("gate", role) for role in ("up", "gate_up"))
            changes |= {name: None, up: None, fused: np.concatenate([values, stored[up][0]], 1)}
        elif name.endswith("inp_shexp.weight"):
            changes[name] = values[None]
    assert torch.equal(load(rewrite(source, tmp_path / "fused", tensors=changes))(SHORT), truth)


def tensors_in(folder):
    found = {}
    change_tensors(folder, lambda tensors: found.update(tensors) or tensors)
    return found


def test_the_drafting_block_has_experts_too(tmp_path):
    def add_drafting_block(tensors):
        layer = {n.partition("layers.1.")[2]: x for n, x in tensors.items() if "layers.1." in n}
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        tensors |= {f"mtp.{name}.weight": torch.zeros(256) for name in norms}
        tensors["mtp.fc.weight"] = torch.eye(256, 512)
        return tensors | {f"mtp.layers.0.{name}": x for name, x in layer.items()}

    change_tensors(folder := copy_of(qwen35(), tmp_path), add_drafting_block)
    engine = Engine(model := load(converted(folder)), threads=1)
    alone = reply_of(engine)
    engine.load_assistant(model.path)
    assert (assisted := reply_of(engine)).drafted and assisted.sequence == alone.sequence


def test_each_expert_has_its_own_scale_and_bias(tmp_path):
    make, source, scaled, multiplied = Operands(), qwen3().gguf(), {}, {}
    for role, rows, columns in (("gate", 96, 256), ("up", 96, 256), ("down", 256, 96)):
        name, scales = f"blk.0.ffn_{role}_exps", np.linspace(0.5, 3, 6, dtype=np.float32)
        data = make.stored(Type.Q8_0, 6 * rows, columns).data.view(6, rows, -1).numpy()
        values = gguf.dequantize(data, Type.Q8_0) * scales[:, None, None]
        bias = {f"{name}.bias": make.floats(6, rows).numpy()}
        scaled |= {f"{name}.weight": (data, Type.Q8_0), f"{name}.scale": scales} | bias
        multiplied |= {f"{name}.weight": values} | bias
    truth = load(rewrite(source, tmp_path / "multiplied", tensors=multiplied))(SHORT)
    path = rewrite(source, tmp_path / "scaled", tensors=scaled)
    for weights, tolerance in (("float32", 1e-5), ("packed", 0.03)):
        model = load(path, weights)
        assert error(model(SHORT), truth) < tolerance
        model.blk[0].experts[1].ffn_down.bias.add_(1)
        ailia_py.save_model(model, tmp_path / "saved")
        assert torch.equal(load(tmp_path / "saved", weights)(SHORT), edited := model(SHORT))
        for expert in model.blk[0].experts:
            expert.register_forward_hook(lambda *_: None)
        assert error(model(SHORT), edited) < 1e-3 and error(edited, truth) > 0.05


def test_the_default_adapter_is_saved_merged_and_read_by_peft(tiny, tmp_path):
    peft = pytest.importorskip("peft")
    model, generator = load(tiny.gguf()), torch.Generator().manual_seed(0)
    before = model(SHORT)
    for factor in ailia_py.attach_lora(model, rank=2):
        factor.data.normal_(0, 0.1, generator=generator)
    adapted = model(SHORT).detach()
    assert error(adapted, before) > 0.1
    ailia_py.save_model(model, tmp_path / "merged.gguf")
    assert error(load(tmp_path / "merged.gguf")(SHORT), adapted) < 1e-4
    for name in ("adapter.gguf", "adapter"):
        ailia_py.save_lora(model, tmp_path / name)
        ailia_py.load_lora(other := load(tiny.gguf()), tmp_path / name)
        assert error(other(SHORT).detach(), adapted) < 1e-5
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(tiny.reference), tmp_path / "adapter")
    assert error(theirs(SHORT, use_cache=False).logits.detach(), adapted) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "mlp", "roles"),
    [
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
        ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_an_adapter_of_each_expert_from_before_transformers_5(model_type, mlp, roles, tmp_path):
    peft = pytest.importorskip("peft")
    tiny, make, tensors = tiny_mixture(model_type=model_type), Operands(), {}
    count = tiny.reference.config.num_local_experts
    shapes = {"gate": (count, 256)}
    for role, shape in zip(roles, ((96, 256), (96, 256), (256, 96)), strict=True):
        shapes |= {f"experts.{number}.{role}": shape for number in range(count)}
    for layer, (name, (rows, columns)) in itertools.product(range(2), shapes.items()):
        module = f"base_model.model.model.layers.{layer}.{mlp}.{name}"
        tensors[f"{module}.lora_A.weight"] = 0.1 * make.floats(2, columns)
        tensors[f"{module}.lora_B.weight"] = 0.1 * make.floats(rows, 2)
    safetensors.torch.save_file(tensors, tmp_path / "adapter_model.safetensors")
    peft.LoraConfig(r=2, lora_alpha=4, target_modules=["gate", *roles]).save_pretrained(tmp_path)
    ailia_py.load_lora(model := load(tiny.gguf()), tmp_path)
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(tiny.reference), tmp_path)
    truth = theirs(SHORT).logits.detach()
    assert error(model(SHORT).detach(), truth) < 1e-4 < 0.1 < error(tiny.reference(SHORT)[0], truth)


def test_types_are_those_that_llama_quantize_chose():
    def types_of(experts, *roles):
        shapes = {f"blk.{i}.{role}.weight": (256, 256) for i in range(8) for role in roles}
        shapes["blk.0.ffn_down_exps.weight"] = experts, 256, 256
        types = choose_types(shapes, check_type("Q4_K_M"))
        return [types[f"blk.3.{role}.weight"].name for role in roles]

    assert types_of(8, "attn_k", "attn_v", "attn_output") == ["Q8_0", "Q8_0", "Q5_K"]
    assert types_of(6, "attn_k", "ffn_down_shexp") == ["Q4_K", "Q6_K"]


@pytest.mark.parametrize(
    "setting", [{"norm_topk_prob": False}, {"mlp_only_layers": [0]}, {"num_experts_per_tok": 7}]
)
def test_routing_that_a_gguf_cannot_describe_is_refused(setting, tmp_path):
    path = copy_of(qwen3(), tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | setting))
    with pytest.raises((BrokenFileError, UnsupportedError), match=next(iter(setting))):
        check_model(path.parent)


def test_a_missing_expert_is_named(tmp_path):
    missing = "model.layers.1.mlp.experts.4.up_proj.weight"
    change_tensors(copy_of(qwen3(), tmp_path), lambda x: {n: x[n] for n in x if n != missing})
    with pytest.raises(BrokenFileError, match=f"lacks the tensor {missing}"):
        converted(tmp_path / "checkpoint")


@pytest.mark.parametrize(
    ("key", "harmless", "other"),
    [
        ("expert_shared_feed_forward_length", 0, 96),  # Qwen3-Coder has the 0
        ("expert_gating_func", 1, 2),
        ("expert_weights_norm", True, False),
        ("expert_weights_scale", 1.0, 2.5),
    ],
)
def test_another_kind_of_routing_is_refused(key, harmless, other, tmp_path):
    load(rewrite(qwen3().gguf(), tmp_path / "same", {f"qwen3moe.{key}": harmless}))
    with pytest.raises(UnsupportedError, match=key):
        load(rewrite(qwen3().gguf(), tmp_path / "other", {f"qwen3moe.{key}": other}))
