"""The Colab notebook's cells. Its installation is left out: this environment stands in for it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOK = json.loads((ROOT / "examples/colab.ipynb").read_text(encoding="utf-8"))
FORM, *CELLS = ("".join(c["source"]) for c in NOTEBOOK["cells"] if c["cell_type"] == "code")


def run_all(**given):
    names = {}
    exec(FORM, names)
    names |= given
    for cell in CELLS:
        exec(cell, names)


def test_cuda_notebook_stops_at_once_without_an_address_or_a_card(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match="Set GIT_URL"):
        run_all(GIT_URL=" ")
    with pytest.raises(RuntimeError, match="no GPU"):
        run_all(GIT_URL=str(ROOT))


def test_cuda_notebook_stops_when_the_clone_fails(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(RuntimeError, match="git ended with status"):
        run_all(GIT_URL=str(tmp_path / "no such folder"), DEVICE="cpu")
    assert "no such folder" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_cuda_notebook_runs_on_the_cpu(smolvlm, monkeypatch, tmp_path, capsys):
    def start(command, start=subprocess.Popen, **options):
        program, *arguments = command
        if program == sys.executable:
            return start(["true"], **options)
        here = {"python": [sys.executable], "ailia-py": [sys.executable, "-m", "ailia_py"]}
        return start([*here.get(Path(program).name, [program]), *arguments], **options)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(subprocess, "Popen", start)
    run_all(GIT_URL=f" {ROOT.as_uri()}\n", DEVICE="cpu", SHAPE="tiny")
    output = capsys.readouterr().out
    assert "checks passed" in output and "circle" in output and "32 at once, 32 requests" in output
