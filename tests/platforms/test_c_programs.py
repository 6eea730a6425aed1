"""A C program on the shared library, built and run by `ailia-py exec`, on whichever system."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from ailia_py.compat.capi.toolchain import IMPORT_LIBRARY, LIBRARY, Toolchain
from ailia_py.errors import UnsupportedError
from support.programs import EXAMPLES, run_exec
from support.talker import ANSWER, talker

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    try:
        toolchain = Toolchain.find()
    except UnsupportedError as error:
        pytest.skip(str(error))
    folder = tmp_path_factory.mktemp("an app")
    program = folder / ("host.exe" if sys.platform == "win32" else "host")
    if toolchain.is_microsofts:
        options = [IMPORT_LIBRARY, f"-Fe{program}"]
    else:
        options = ["-lailia_llm", "-o", program]
    source = Path(__file__).with_name("host.c")
    built = run_exec(*toolchain.compiler, source, *options, cwd=folder)
    assert built.returncode == 0, built.stdout + built.stderr
    return program


def test_a_program_chats_and_then_exits_during_a_call(host, tmp_path):
    shutil.copyfile(talker().model, tmp_path / "モデル 1.gguf")
    shutil.copyfile(talker().projector, tmp_path / "目.gguf")
    shutil.copyfile(EXAMPLES / "shapes.png", tmp_path / "café.png")
    python = "python{}{}.dll".format(*sys.version_info)
    result = run_exec(host, python, cwd=tmp_path, encoding=None)
    assert (result.returncode, result.stderr.decode()) == (42, "")
    answer, *rest = result.stdout.decode().split(os.linesep)  # its stream has kept its mode
    assert (answer[:-1], rest) == (ANSWER, ["the host's handler ran", ""])
    header, *calls = map(json.loads, (tmp_path / "trace.jsonl").read_bytes().splitlines())
    assert "recorded_by" in header and "モデル 1.gguf" in json.dumps(calls, ensure_ascii=False)


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows looks beside every program")
def test_a_copy_beside_the_program_is_refused(host, tmp_path):
    (tmp_path / LIBRARY).write_text("the vendor's")
    result = run_exec(shutil.copyfile(host, tmp_path / host.name))
    assert result.returncode == 1 and f"would load '{tmp_path / LIBRARY}'" in result.stderr


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has batch files")
def test_a_batch_file_keeps_its_arguments_and_status(host, tmp_path):
    (script := tmp_path / "build.bat").write_text("@echo %2\n@exit 7\n")
    result = run_exec(script, "--strict", "a b")
    assert (result.returncode, result.stdout) == (7, '"a b"\n')
