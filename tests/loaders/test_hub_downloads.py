"""What is refused before it is downloaded, and what a download shows."""

import json
import re

import gguf
import numpy as np
import pytest

from ailia_loaders.convert import check_model
from ailia_loaders.errors import AiliaError, UnsupportedError
from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.hub.sources import resolve_checkpoint, resolve_model, resolve_projector
from ailia_py import load_model, load_projector
from ailia_py.cli import execute
from ailia_py.models import check_loadable
from support.hub import REPOSITORY, downloaded
from support.rewrite import rewrite
from support.tiny import tiny_gemma4, tiny_idefics3, tiny_llama
from support.tiny_families import tiny_gemma2, tiny_lfm2

MIB = 1 << 20


def hold_gguf(hub, tmp_path, metadata, tensors=None):
    """With 8 MiB after the header, which takes three reads."""
    metadata = metadata | {"general.description": "x" * (MIB // 2)}
    path = rewrite(tiny_llama().gguf("Q8_0"), tmp_path / "changed.gguf", metadata, tensors)
    hub.files = {"m-Q8_0.gguf": path.read_bytes() + bytes(8 * MIB)}


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba'; the supported ones are .*llama"),
        ({"general.architecture": "gemma4-assistant"}, {}, "an MTP assistant"),
        ({"general.architecture": "clip"}, {}, "a projector"),
        ({"llama.no_such_setting": 1}, {}, "llama.no_such_setting"),
        ({"tokenizer.ggml.pre": "no-such"}, {}, "no-such"),
        ({}, {"blk.0.ffn_up.weight": None, "blk.0.ffn_up_exps.weight": np.ones(4)}, "ffn_up"),
    ],
)
def test_a_gguf_is_refused_from_its_header(hub, tmp_path, metadata, tensors, words):
    hold_gguf(hub, tmp_path, metadata, tensors)
    with pytest.raises(AiliaError, match=f"m-Q8_0.gguf was not downloaded: .*{words}"):
        load_model(REPOSITORY)
    assert not downloaded() and hub.sent["m-Q8_0.gguf"] == MIB


def test_a_mirror_without_ranges_still_gives_the_header(hub, tmp_path):
    hub.has_ranges = False
    hold_gguf(hub, tmp_path, {"general.architecture": "mamba"})
    with pytest.raises(UnsupportedError, match="mamba"):
        load_model(REPOSITORY)
    assert not downloaded()
    assert resolve_model(REPOSITORY).is_file()  # to be inspected, or copied


def test_a_supported_gguf_is_downloaded_and_then_asks_nothing(hub):
    hub.files = {"m.gguf": tiny_gemma4().gguf().read_bytes()}
    path = resolve_model(REPOSITORY, check_loadable)
    assert path.read_bytes() == hub.files["m.gguf"]
    hub.requests.clear()
    assert resolve_model(REPOSITORY, check_loadable) == path and not hub.requests


def test_a_projector_is_judged_by_its_header(hub, tmp_path):
    good = tiny_idefics3().mmproj()
    bad = rewrite(good, tmp_path / "bad.gguf", {"clip.projector_type": "no-such"})
    hub.files = {"mmproj-BF16.gguf": bad.read_bytes(), "mmproj-F32.gguf": good.read_bytes()}
    with pytest.raises(UnsupportedError, match=r"was not downloaded: .*no-such"):
        load_projector(REPOSITORY)
    assert not downloaded()
    assert load_projector(f"{REPOSITORY}:mmproj-F32.gguf").has_vision


def test_a_split_model_is_judged_by_all_its_parts(hub, tmp_path):
    reader = gguf.GGUFReader(tiny_llama().gguf())
    names = [tensor.name for tensor in reader.tensors]
    for number, others in enumerate([names[:5], names[5:]]):
        place = {"split.no": number, "split.count": 2}
        name = f"m-0000{number + 1}-of-00002.gguf"
        part = rewrite(tiny_llama().gguf(), tmp_path / name, place, dict.fromkeys(others))
        hub.files[name] = part.read_bytes()
    assert len(GGUFFile(resolve_model(REPOSITORY, check_loadable)).tensors) == len(names)


def change_config(hub, settings):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"model_type": None}, "names no model_type"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
    ],
)
def test_a_checkpoint_is_refused_from_its_config(hub, capsys, settings, words):
    hub.hold_folder(tiny_llama().folder)
    change_config(hub, settings)
    with pytest.raises(AiliaError, match=words):
        load_model(REPOSITORY)
    assert execute(["convert", f"hf.co/{REPOSITORY}@main", "-o", "m.gguf"]) == 1
    assert words in capsys.readouterr().err
    assert "model.safetensors" not in hub.sent


@pytest.mark.parametrize("tiny", [tiny_gemma2, tiny_gemma4, tiny_lfm2])
def test_a_supported_checkpoint_passes_without_its_weights(hub, tiny):
    hub.hold_folder(tiny().folder)
    assert (resolve_checkpoint(REPOSITORY, check_model) / "model.safetensors").is_file()


def test_a_projector_is_refused_from_its_config(hub):
    hub.hold_folder(tiny_llama().folder)
    change_config(hub, {"vision_config": {}})
    with pytest.raises(UnsupportedError, match="projector of architecture 'llama'"):
        resolve_projector(REPOSITORY)
    assert "model.safetensors" not in hub.sent


def test_a_supported_checkpoint_converts_as_its_folder_does(hub, tmp_path):
    tiny = tiny_idefics3()
    hub.hold_folder(tiny.folder)
    page = f"https://huggingface.co/{REPOSITORY}"
    assert execute(["convert", page, "-o", "m.gguf", "--type", "F32", "--mmproj", "p.gguf"]) == 0
    assert (tmp_path / "m.gguf").read_bytes()[-MIB // 8 :] == tiny.gguf().read_bytes()[-MIB // 8 :]


SHARDS = dict.fromkeys(["a.safetensors", "b.safetensors", "c.safetensors"], "x" * 1000)
SETTINGS = ["config.json", "tokenizer.json", "additional_chat_templates/tool_use.jinja"]


def test_a_log_gets_one_line_for_a_whole_checkpoint(hub, capsys):
    hub.files = SHARDS | dict.fromkeys(SETTINGS, "{}")
    resolve_checkpoint(REPOSITORY)
    assert capsys.readouterr() == ("", f"Downloading {REPOSITORY}/a.safetensors and 2 more\n")
    assert downloaded() == {name.rpartition("/")[2] for name in hub.files}


def test_a_terminal_gets_one_bar_for_all_the_files(hub, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    hub.files = SHARDS | dict.fromkeys(SETTINGS, "{}")
    resolve_checkpoint(REPOSITORY)
    shown = capsys.readouterr().err.partition("a.safetensors and 2 more\n")[2]
    assert shown.count("\n") == 1 and re.findall(r"[\d.]+/[\d.]+ kB", shown)[-1] == "3.0/3.0 kB"
