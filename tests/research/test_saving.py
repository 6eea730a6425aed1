"""A changed model as a GGUF, and merged adapters."""

import gguf
import numpy as np
import pytest
import torch
from torch import nn

import ailia_py
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.cli import execute
from ailia_py.errors import AiliaError
from support.blocks import error
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_families import tiny_large_gemma4


def changed_tensors(path, original):
    """The types of those that are new or have other bytes, by the gguf package's reader."""
    before = GGUFFile(original).tensors
    return {
        each.name: each.tensor_type.name
        for each in gguf.GGUFReader(path).tensors
        if each.name not in before or each.data.tobytes() != bytes(before[each.name].data.numpy())
    }


@pytest.mark.parametrize("weights", ["packed", "float32", "bfloat16"])
def test_an_unchanged_model_is_saved_byte_for_byte(tiny, weights, tmp_path):
    source = tiny.gguf("Q4_K_M")
    ailia_py.save_model(ailia_py.load_model(source, "cpu", weights), tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == source.read_bytes()


@pytest.mark.parametrize(("type", "written"), [(None, "Q8_0"), ("f32", "F32"), ("Q4_K_M", "Q4_K")])
def test_only_what_was_changed_is_written_anew(packed, tmp_path, type, written):
    block, path = packed.blk[1], tmp_path / "out.gguf"
    block.attn_q, block.ffn_up = block.attn_q.dequantized(), block.ffn_up.dequantized()
    block.ffn_up.weight[3] *= -2
    block.ffn_norm.weight.add_(1)
    ailia_py.save_model(packed, path, type)
    expected = {"blk.1.ffn_up.weight": written, "blk.1.ffn_norm.weight": "F32"}
    assert changed_tensors(path, packed.path) == expected
    saved = ailia_py.load_model(path, "cpu", "float32").blk[1]
    assert error(saved.ffn_up.weight, block.ffn_up.weight) < 0.02
    assert torch.equal(saved.ffn_norm.weight, block.ffn_norm.weight)


def test_packed_layers_may_come_from_another_file_or_another_place(ids, tmp_path):
    model, other = (ailia_py.load_model(tiny_llama().gguf(t), "cpu") for t in ("Q4_K_M", "Q4_0"))
    model.blk[0].attn_q = other.blk[1].attn_q
    model.blk[1] = model.blk[0]
    ailia_py.save_model(model, tmp_path / "out.gguf")
    assert torch.equal(ailia_py.load_model(tmp_path / "out.gguf", "cpu")(ids), model(ids))


@pytest.mark.parametrize("type", ["F32", "Q4_K_M"])
def test_llama_cpp_runs_a_merged_model_whose_head_came_untied(ids, adapt, tmp_path, type):
    llama_cpp = pytest.importorskip("llama_cpp")
    model, path = (
        ailia_py.load_model(tiny_gemma4().gguf(type), "cpu", "float32"),
        tmp_path / "m.gguf",
    )
    before = model(ids)
    adapt(model, "*")
    model.blk[2].layer_output_scale.mul_(2)
    ours = model(ids).detach()
    ailia_py.save_model(model, path, "F32")
    assert error(ailia_py.load_model(path, "cpu", "float32")(ids), ours) < 1e-4
    theirs = llama_cpp.Llama(
        str(path), logits_all=True, n_threads=1, n_threads_batch=1, verbose=False
    )
    theirs.eval(ids[0].tolist())
    assert (
        error(ours[0], np.array(theirs.scores[: ids.shape[1]])) < 0.01 < 0.1 < error(ours, before)
    )


@pytest.mark.parametrize("type", ["F32", "Q8_0"])
def test_experts_go_back_into_their_stacks(ids, adapt, tmp_path, type):
    source, path = tiny_large_gemma4(size="26B").gguf(type), tmp_path / "out.gguf"
    model = ailia_py.load_model(source, "cpu")
    ailia_py.save_model(model, path)
    assert path.read_bytes() == source.read_bytes()
    model = ailia_py.load_model(source, "cpu", "float32")
    before = model(ids)
    adapt(model, "blk.0.experts.[0-3].ffn_up", alpha=40)
    model.blk[0].expert_scales[1] = 3
    model.blk[0].ffn_gate_inp_norm.weight.mul_(2)
    ailia_py.save_model(model, path, "F32")
    ours = model(ids).detach()
    assert error(ailia_py.load_model(path, "cpu", "float32")(ids), ours) < 1e-4
    assert len(changed_tensors(path, source)) == 3 and error(ours, before) > 0.01


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.blk.pop(1), "number of blocks"),
        (lambda m: setattr(m.blk[0], "ffn_norm", nn.Identity()), "no longer has blk.0.ffn_norm"),
        (lambda m: setattr(m.blk[0], "ffn_up", nn.Linear(256, 512)), "no place for .*ffn_up.bias"),
        (
            lambda m: setattr(m.blk[0], "ffn_up", nn.Linear(256, 32, False)),
            "no longer has the shape",
        ),
        (
            lambda m: setattr(m.blk[0], "attn_weights", nn.Dropout()),
            "Dropout at blk.0.attn_weights",
        ),
        (lambda m: setattr(m, "output", nn.Linear(256, 512, False).apply(poison)), "output.weight"),
    ],
)
def test_a_change_that_no_file_can_hold_is_named_and_nothing_is_lost(change, cause, tmp_path):
    model, path = ailia_py.load_model(tiny_llama().gguf("Q4_K_M"), "cpu"), tmp_path / "out.gguf"
    path.write_bytes(b"earlier")
    change(model)
    with pytest.raises(AiliaError, match=cause):
        ailia_py.save_model(model, path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier"]


def poison(layer):
    nn.init.constant_(layer.weight, torch.nan)


@pytest.mark.parametrize("name", ["adapter.gguf", "folder"])
def test_the_commands_use_and_merge_an_adapter(name, ids, adapt, tmp_path, capsys):
    source, adapter, merged = tiny_llama().gguf("Q4_K_M"), tmp_path / name, tmp_path / "merged.gguf"
    model = ailia_py.load_model(source, "cpu", "float32")
    adapt(model, "attn_[qk]", alpha=32)
    ailia_py.save_lora(model, adapter)

    def run(*arguments):
        capsys.readouterr()
        return execute([str(each) for each in arguments]), *capsys.readouterr()

    merge = ["merge-lora", "-m", source, "--lora", adapter]
    assert run(*merge, "-o", merged, "--type", "F32")[0] == 0
    assert error(ailia_py.load_model(merged, "cpu", "float32")(ids), model(ids).detach()) < 1e-4
    assert len(changed_tensors(merged, source)) == 4

    ask = ["run", "Hello", "--weights", "float32", "--temperature", "0", "--max-tokens", "6", "-m"]
    plain, adapted, whole = (
        run(*ask, *m)[:2] for m in ([source], [source, "--lora", adapter], [merged])
    )
    assert adapted == whole != plain and adapted[0] == 0

    for target in (source, *([adapter] if adapter.is_file() else adapter.iterdir())):
        content = target.read_bytes()
        status, _, complaint = run(*merge, "-o", target)
        assert status == 1 and "one of the input files" in complaint
        assert target.read_bytes() == content
