"""Small things that systems do differently."""

import asyncio
import json
import os
import shutil
import sysconfig
from datetime import datetime

import pytest
import torch

import ailia_py
from ailia_loaders.convert.checkpoint import Checkpoint
from ailia_loaders.errors import FileAccessError
from ailia_loaders.hub.sources import resolve_model
from ailia_py.chat.templates.template import _strftime_now
from ailia_py.cli import execute
from ailia_py.cli.exec_script import _starts_python
from ailia_py.compat.scripting.trace import TraceFile
from ailia_py.compat.status import Status, status_of
from ailia_py.research.adapters import read_lora
from ailia_py.research.training.workspace import open_workspace
from support.threads import together
from support.tiny import tiny_llama


def test_a_templates_date_may_drop_its_padding():
    assert _strftime_now("%-m %%-d") == f"{datetime.now().month} %-d"


def test_pytorchs_words_for_a_lack_of_memory_are_known():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(2**60, dtype=torch.uint8)
    assert status_of(refusal.value) == Status.MEMORY_INSUFFICIENT


def test_writers_of_one_trace_lose_no_line(tmp_path):
    trace = TraceFile(path := tmp_path / "trace.jsonl")
    starts = together(4, lambda number: [trace._append(b"[%d]\n" % number) for _ in range(25)])
    _, *lines = map(json.loads, path.read_bytes().splitlines())
    assert sorted(lines) == [[number] for number in range(4) for _ in range(25)]
    assert len({start for each in starts for start in each}) == 100


@pytest.mark.skipif(os.name != "nt", reason="only Windows has drives")
def test_a_drives_letter_is_no_folder_with_a_type(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / tmp_path.drive[0]).mkdir()
    with pytest.raises(FileAccessError, match="no such file or folder"):
        resolve_model(str(tmp_path / "absent.gguf"))


@pytest.mark.parametrize("name", ["folder", "adapter.gguf"])
def test_an_adapter_that_was_read_holds_no_file(name, tmp_path):
    """Windows would refuse to write to a mapped one. Elsewhere the tensors would change with it."""
    model = ailia_py.load_model(tiny_llama().gguf(), "cpu", "float32")
    ailia_py.attach_lora(model)
    ailia_py.save_lora(model, tmp_path / name)
    adapter = read_lora(model, tmp_path / name)
    for path in filter(os.path.isfile, list(tmp_path.rglob("*"))):
        path.write_bytes(bytes(path.stat().st_size))
    assert adapter and all(factors.a.any() for factors in adapter.values())


@pytest.mark.skipif(os.name != "nt", reason="only Windows's event loop accepts in this way")
def test_the_server_outlives_a_client_that_left_before_it_was_accepted(monkeypatch):
    from ailia_py.engine import Engine
    from support.serving import serving

    accept, resets = asyncio.IocpProactor.accept, [64, 10054]

    def fail_at_first(proactor, listener):
        if not resets:
            return accept(proactor, listener)
        (failed := asyncio.Future()).set_exception(OSError(0, "reset", None, resets.pop()))
        return failed

    monkeypatch.setattr(asyncio.IocpProactor, "accept", fail_at_first)
    with serving(Engine(ailia_py.load_model(tiny_llama().gguf(), "cpu"))) as site:
        assert site.post("no JSON").status_code == 400 and not resets


def test_a_tilde_that_the_shell_left_is_the_home_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    (tmp_path / "in.jsonl").write_text("{}")
    (tmp_path / "app.c").touch()
    (tmp_path / "out").mkdir()
    assert execute(["batch", "-m", "absent.gguf", "~/in.jsonl", "~/out"]) == 1
    assert f"{tmp_path / 'out'} is not a regular file" in capsys.readouterr().err
    assert execute(["exec", "~/app.c"]) == 1
    assert "compile it" in capsys.readouterr().err


def test_windows_s_launchers_count_as_python(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", {"scripts": tmp_path / "Scripts"}.get)
    (tmp_path / "Scripts").mkdir()
    for name, expected in {"Scripts/pytest.EXE": True, "py.exe": True, "app.exe": False}.items():
        (tmp_path / name).write_bytes(b"MZ\0")
        assert _starts_python(tmp_path / name) == expected


def test_what_macos_leaves_in_a_folder_is_passed_over(tmp_path):
    folder = shutil.copytree(tiny_llama().folder, tmp_path / "checkpoint")
    weights = (folder / "model.safetensors").rename(folder / "weights.safetensors")
    (folder / "._weights.safetensors").write_bytes(b"\0\5\x16\7")
    assert Checkpoint(folder)._weight_files() == [weights]
    (left := tmp_path / "a.gguf.training").mkdir()
    (left / ".DS_Store").touch()
    with open_workspace(tmp_path / "a.gguf") as workspace:
        assert workspace.folder == left
