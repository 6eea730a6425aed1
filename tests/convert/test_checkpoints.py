import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from ailia_loaders.convert import checkpoint, convert, convert_projector, has_projector
from ailia_loaders.errors import (
    BrokenFileError,
    FileAccessError,
    InvalidInputError,
    UnsupportedError,
)
from ailia_loaders.gguf.file import GGUFFile
from support.links import link
from support.tiny import tiny_gemma4, tiny_idefics3, tiny_llama

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out" / "model.gguf"


def contents(path):
    file = GGUFFile(path)
    tensors = {
        name: (t.shape, t.type, t.data.numpy().tobytes()) for name, t in file.tensors.items()
    }
    return file.metadata | {"general.name": None}, tensors


def change_weights(folder, change):
    path = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(weights)
    save_file(weights, path)


def test_shards_and_small_pieces_give_the_same_file(copy_of, output, monkeypatch):
    expected = contents(tiny_llama().gguf("Q4_K_M"))
    folder = copy_of(tiny_llama())
    (folder / "model.safetensors").unlink()
    tiny_llama().reference.save_pretrained(folder, max_shard_size="1MB")
    monkeypatch.setattr(checkpoint, "_PIECE", 30_000)
    convert(folder, output, "q4_k")
    assert contents(output) == expected

    next(folder.glob("model-00002-of-*")).unlink()
    with pytest.raises(FileAccessError, match="model-00002-of-"):
        convert(folder, output)


def test_files_saved_on_windows_give_the_same_file(copy_of, output):
    folder = copy_of(tiny_llama())
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    convert(str(folder), str(output), "F32")
    assert contents(output) == contents(tiny_llama().gguf())


def test_the_older_config_layout_gives_the_same_file(copy_of, output):
    folder = copy_of(tiny_llama())
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    config |= {"rope_theta": 50_000, "rope_scaling": None, "torch_dtype": config.pop("dtype")}
    (folder / "config.json").write_text(json.dumps(config))
    convert(folder, output, "F32")
    assert contents(output) == contents(tiny_llama().gguf())


def test_dead_tensors_are_left_out(copy_of, output):
    folder = copy_of(tiny_gemma4())
    dead = {"model.language_model.layers.5.self_attn.k_proj.weight": torch.ones(256, 256)}
    change_weights(folder, lambda weights: weights.update(dead))
    convert(folder, output, "F32")
    assert contents(output) == contents(tiny_gemma4().gguf())


def test_progress_goes_to_stderr(output, capsys):
    convert(tiny_llama().folder, output.with_name("[red].gguf"), "F16")
    printed = capsys.readouterr()
    assert not printed.out
    assert "[red].gguf" in printed.err
    assert "100%" in printed.err


def test_only_multimodal_checkpoints_have_a_projector(output):
    assert has_projector(tiny_gemma4().folder)
    assert has_projector(tiny_idefics3().folder)
    assert not has_projector(tiny_llama().folder)
    with pytest.raises(UnsupportedError, match="no image or audio encoder"):
        convert_projector(tiny_llama().folder, output)


def test_smolvlm2_converts_as_idefics3_does(copy_of, output):
    folder = copy_of(tiny_idefics3(), model_type="smolvlm")
    convert(folder, output, "F32")
    assert contents(output) == contents(tiny_idefics3().gguf())
    convert_projector(folder, output, "F32")
    assert contents(output) == contents(tiny_idefics3().mmproj())


def test_idefics3_preprocessing_is_read_from_either_file(copy_of, output):
    assert GGUFFile(tiny_idefics3().mmproj()).metadata["clip.vision.preproc_image_size"] == 256
    folder = copy_of(tiny_idefics3())
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text("{}")
    with pytest.raises(BrokenFileError, match="image_mean"):
        convert_projector(folder, output)
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    convert_projector(folder, output, "F32")
    assert contents(output) == contents(tiny_idefics3().mmproj())


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"model_type": "mamba"}, UnsupportedError, "'mamba'.*gemma4.*llama"),
        ({"model_type": None}, BrokenFileError, "no model_type"),
        ({"quantization_config": {"bits": 4}}, UnsupportedError, "already quantized"),
        ({"hidden_act": "relu"}, UnsupportedError, "hidden_act = 'relu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, UnsupportedError, "dynamic"),
        ({"hidden_size": "wide"}, BrokenFileError, "config.json.*hidden_size"),
        ({"num_attention_heads": 0}, BrokenFileError, "config.json"),
        ({"num_hidden_layers": 10**9}, BrokenFileError, "1000000000 layers"),
        ({"num_hidden_layers": 0}, BrokenFileError, "0 layers"),
        ({"num_hidden_layers": 3}, BrokenFileError, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 256}, BrokenFileError, r"shape \(512, 256\).*\(256, 256\)"),
    ],
)
def test_bad_settings_are_named(copy_of, output, settings, error, cause):
    with pytest.raises(error, match=cause):
        convert(copy_of(tiny_llama(), **settings), output)
    assert not output.exists()


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-20], ""),
        (lambda data: b"", ""),
        (lambda data: b"[]", ""),
        (lambda data: b"<!DOCTYPE html><title>\xff</title>", ""),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", " is a Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(copy_of, output, name, damage, cause):
    path = copy_of(tiny_llama()) / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BrokenFileError, match=name + cause):
        convert(path.parent, output)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(copy_of, output, name):
    folder = copy_of(tiny_llama())
    (folder / name).unlink()
    with pytest.raises(FileAccessError, match=name.removeprefix("model")):
        convert(folder, output)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda w: w.pop("lm_head.weight"), BrokenFileError, "lacks the tensor lm_head"),
        (lambda w: w.update({UP: w[UP].to(torch.int8)}), UnsupportedError, "up_proj.*I8"),
        (lambda w: w[UP][7].fill_(torch.nan), BrokenFileError, "blk.1.ffn_up.*nan"),
    ],
)
def test_bad_weights_are_named_and_leave_nothing(copy_of, output, change, error, cause):
    folder = copy_of(tiny_llama())
    change_weights(folder, change)
    with pytest.raises(error, match=cause):
        convert(folder, output)
    assert not list(output.parent.glob("*"))


def test_an_unknown_type_lists_the_known_ones(output):
    with pytest.raises(InvalidInputError, match=r"'Q3_K_XL'.*Q4_K_M"):
        convert(tiny_llama().folder, output, "Q3_K_XL")


def test_no_input_is_overwritten_but_an_earlier_conversion_is(copy_of, tmp_path):
    folder = copy_of(tiny_llama())
    link(tmp_path / "link.gguf", folder / "model.safetensors")
    for path in (folder / "model.safetensors", folder / "config.json", tmp_path / "link.gguf"):
        with pytest.raises(InvalidInputError, match="one of the input files"):
            convert(folder, path)
    convert(folder, folder / "model.gguf", "F16")
    convert(folder, folder / "model.gguf", "F32")
    assert contents(folder / "model.gguf") == contents(tiny_llama().gguf())
