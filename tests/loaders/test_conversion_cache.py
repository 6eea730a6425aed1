import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ailia_loaders import convert
from ailia_loaders.errors import FileAccessError
from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.hub.sources import resolve_model
from support.hub import REPOSITORY
from support.rewrite import rewrite
from support.tiny import tiny_llama

SOURCE = f"{REPOSITORY}:F32"


@pytest.fixture(autouse=True)
def _checkpoint(hub):
    hub.hold_folder(tiny_llama().folder)


@pytest.fixture
def released(hub):
    """As the first release left its cache: a list of files, and a conversion with no record."""
    listing = Path(f"cache/repositories/owner--model/{hub.revision}.json")
    path = Path(f"cache/converted/model-{hub.revision[:16]}/model-F32.gguf").absolute()
    for file in listing, path:
        file.parent.mkdir(parents=True)
    listing.write_text(str(list(hub.files)).replace("'", '"'))
    return rewrite(tiny_llama().gguf(), path, {"general.name": "released"})


def name_in(path):
    return GGUFFile(path).metadata["general.name"]


def test_a_damaged_conversion_is_made_again(hub):
    path = resolve_model(SOURCE)
    whole = path.read_bytes()
    hub.requests.clear()
    for damaged in whole[:-100], b"", whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]:
        path.write_bytes(damaged)
        assert resolve_model(SOURCE).read_bytes() == whole
    assert not hub.requests


def test_a_copied_cache_is_not_converted_again(monkeypatch):
    path = resolve_model(SOURCE)
    os.utime(path, (1, 1))
    monkeypatch.delattr(convert, "convert")
    assert resolve_model(SOURCE) == path
    monkeypatch.delattr("hashlib.file_digest")  # nor read through a second time
    assert resolve_model(SOURCE) == path


def test_a_newer_converter_replaces_a_conversion(released, monkeypatch):
    assert resolve_model(SOURCE) == released and name_in(released) == "model"
    monkeypatch.setattr(convert, "VERSION", convert.VERSION + 1)
    monkeypatch.setattr(convert, "convert", lambda folder, output, type: output.write_text("newer"))
    assert resolve_model(SOURCE).read_text() == "newer"


def test_a_released_conversion_opens_without_its_checkpoint(hub, released, capsys):
    hub.failure = 404, "RepoNotFound"
    assert name_in(resolve_model(SOURCE)) == "released"
    assert "from an earlier version" in capsys.readouterr().err
    released.write_bytes(released.read_bytes()[:-100])
    with pytest.raises(FileAccessError, match="no such repository"):
        resolve_model(SOURCE)


def test_a_changed_named_template_changes_the_folder(tmp_path):
    folder = shutil.copytree(tiny_llama().folder, tmp_path / "local")
    before = resolve_model(f"{folder}:F32")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("x")
    assert resolve_model(f"{folder}:F32") != before


TERMINATED = """
import os, signal, sys, torch
from gguf import GGMLQuantizationType
from pathlib import Path
from ailia_loaders.convert import TensorSource, write_gguf
from ailia_loaders.hub.conversions import CachedConversion

def pieces():
    yield torch.zeros(1, 32)
    signal.raise_signal(signal.SIGTERM)

def write(path):
    tensors, types = {"t": TensorSource((2, 32), pieces)}, {"t": GGMLQuantizationType.F32}
    write_gguf(path, {"general.architecture": "x"}, tensors, types)

if os.fork() == 0:
    write(Path("out/m.gguf"))
assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGTERM
CachedConversion(Path("out/cached.gguf")).write(write)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows ends a process without a signal")
def test_sigterm_during_a_conversion_leaves_nothing():
    done = subprocess.run([sys.executable, "-c", TERMINATED], capture_output=True, text=True)
    assert done.returncode == -signal.SIGTERM and "Traceback" not in done.stderr
    assert {path.name for path in Path("out").iterdir()} <= {"cached.lock"}
