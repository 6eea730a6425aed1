import shutil

import gguf
import numpy as np
import pytest

from ailia_py import load_projector
from support.rewrite import rewrite
from support.tiny import tiny_idefics3, tiny_llama


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def fields(path):
    return {key: (f.types, f.contents()) for key, f in gguf.GGUFReader(path).fields.items()}


def test_a_checkpoint_with_its_projector(cli, tmp_path):
    model, projector = tmp_path / "モデル 1.gguf", tmp_path / "new" / "p.gguf"
    options = "--type", "q8_0", "--tensor-type", "attn_v=F16", "--mmproj", projector
    outcome = cli("convert", tiny_idefics3().folder, "-o", model, *options)
    assert (outcome.status, outcome.out) == (0, "")
    types = {name: tensor.tensor_type.name for name, tensor in tensors(model).items()}
    assert (types["blk.0.attn_q.weight"], types["blk.0.attn_v.weight"]) == ("Q8_0", "F16")
    assert load_projector(projector).has_vision


def test_requantizing_float32_equals_converting_the_checkpoint(cli, tmp_path):
    assert cli("convert", tiny_llama().gguf(), "-o", tmp_path / "q.gguf").status == 0
    assert (tmp_path / "q.gguf").read_bytes() == tiny_llama().gguf("Q4_K_M").read_bytes()


def test_patterns_change_only_what_they_match(cli, tmp_path):
    source, output = tiny_llama().gguf("Q4_K_M"), tmp_path / "q.gguf"
    patterns = r"blk\.0\.attn_q=f32", "*.attn_q.weight = Q8_0", "^output=BF16"
    options = [f"--tensor-type={pattern}" for pattern in patterns]
    assert cli("convert", source, "-o", output, "--type", "copy", *options).status == 0
    before, after = tensors(source), tensors(output)
    changed = {
        name: tensor.tensor_type.name
        for name, tensor in after.items()
        if tensor.data.tobytes() != before[name].data.tobytes()
    }
    assert changed == {
        "blk.0.attn_q.weight": "F32",
        "blk.1.attn_q.weight": "Q8_0",
        "output.weight": "BF16",
    }
    old = before["blk.0.attn_q.weight"]
    np.testing.assert_allclose(
        after[old.name].data, gguf.dequantize(old.data, old.tensor_type), atol=1e-7
    )


def test_split_parts_are_joined_and_metadata_keeps_its_types(cli, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "example", split_max_tensors=1)
    writer.add_int32("signed", 5)
    writer.add_uint8("byte", 5)
    writer.add_float64("double", 0.1)
    writer.add_key_value("sizes", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
    writer.add_tensor("a.weight", np.ones((2, 32), np.float32))
    writer.add_tensor("indices", np.arange(3, dtype=np.int32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second = sorted(tmp_path.iterdir())
    assert "'example'" in cli("convert", first, "-o", tmp_path / "out.gguf").complaint
    assert "input" in cli("convert", first, "-o", second, "--type", "COPY").complaint

    assert cli("convert", first, "-o", tmp_path / "out.gguf", "--type", "COPY").status == 0
    before, after = fields(first), fields(tmp_path / "out.gguf")
    assert all(after[key] == before[key] for key in ("signed", "byte", "double", "sizes"))
    assert "split.count" not in after
    assert tensors(tmp_path / "out.gguf")["indices"].data.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--tensor-type", "q_proj=Q8_0"], "'q_proj' matches no tensor"),
        (["--tensor-type", "norm=Q8_0"], "never quantized"),
        (["--tensor-type", "attn=Q8_0", "--tensor-type", "attn_v=F16"], "earlier pattern"),
        (["--tensor-type", "attn_(=Q8_0"], "not a regular expression"),
        (["--tensor-type", "attn_v=Q4_K_M"], "not a type for a tensor"),
        (["--tensor-type", "attn_v"], "PATTERN=TYPE"),
        (["--type", "Q9"], "unknown type"),
        (["--mmproj", "out.gguf"], "both"),
        (["--mmproj", "p.gguf"], "--mmproj"),
    ],
)
@pytest.mark.parametrize("is_gguf", [True, False])
def test_bad_input_leaves_nothing(cli, tmp_path, monkeypatch, is_gguf, options, cause):
    monkeypatch.chdir(tmp_path)
    source = tiny_llama().gguf() if is_gguf else tiny_llama().folder
    assert cause in cli("convert", source, "-o", "out.gguf", *options).complaint
    assert not list(tmp_path.iterdir())


def test_the_input_is_never_overwritten(cli, tmp_path):
    source = shutil.copy(tiny_llama().gguf(), tmp_path / "m.gguf")
    (tmp_path / "link.gguf").symlink_to(source)
    for output in (source, tmp_path / "link.gguf"):
        assert "input" in cli("convert", source, "-o", output).complaint
    assert source.read_bytes() == tiny_llama().gguf().read_bytes()


def test_a_failure_halfway_keeps_the_old_output(cli, tmp_path):
    damage = {"blk.1.attn_q.weight": np.full((256, 256), np.nan)}
    source = rewrite(tiny_llama().gguf(), tmp_path / "m.gguf", tensors=damage)
    (output := tmp_path / "out.gguf").write_text("old")
    outcome = cli("convert", source, "-o", output, "--type", "Q8_0")
    assert outcome.status == 1 and "blk.1.attn_q.weight" in outcome.err.splitlines()[-1]
    assert output.read_text() == "old" and sorted(tmp_path.iterdir()) == [source, output]
