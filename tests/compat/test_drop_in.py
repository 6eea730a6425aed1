import runpy
import subprocess
import sys
import types
from importlib.util import find_spec

import numpy as np
import pytest
import soundfile

import ailia_py
from ailia_py.cli import execute
from ailia_py.errors import StateError
from support.programs import EXAMPLES, run_exec
from support.talker import ANSWER, talker


@pytest.fixture(autouse=True)
def no_drop_in_afterwards():
    yield
    sys.modules.pop("ailia_llm", None)


def test_one_call_serves_the_import():
    assert ailia_py.install_drop_in() is ailia_py.install_drop_in()
    import ailia_llm
    from ailia_llm import AILIA_LLM_STATUS_PARSE_ERROR, AiliaLLM, AILIALLMMediaData

    assert (AiliaLLM, AILIA_LLM_STATUS_PARSE_ERROR) == (ailia_py.AiliaLLM, -10)
    assert AILIALLMMediaData(width=3).width == 3
    assert find_spec("ailia_llm") and "AiliaLLMError" in dir(ailia_llm)
    assert not hasattr(ailia_llm, "load_model")


def test_it_does_not_replace_a_package_that_is_already_imported():
    sys.modules["ailia_llm"] = types.ModuleType("ailia_llm")
    with pytest.raises(StateError, match="already imported"):
        ailia_py.install_drop_in()


SCRIPT = """
import multiprocessing, subprocess, sys
import ailia_llm, sibling

def child():
    sys.exit(-ailia_llm.AILIA_LLM_STATUS_CONTEXT_FULL)

if __name__ == "__main__":
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
    code = "import ailia_llm; exit(-ailia_llm.AILIA_LLM_STATUS_BROKEN)"
    print(process.exitcode, subprocess.call([sys.executable, "-c", code]), sys.argv[1:], input())
    sys.exit(sibling.STATUS)
"""


def test_exec_runs_a_script_as_python_would(tmp_path):
    (script := tmp_path / "台本 1.py").write_text("\ufeff" + SCRIPT, "utf-8", newline="\r\n")
    (tmp_path / "sibling.py").write_text("STATUS = 7")
    (temporary := tmp_path / "temporary").mkdir()
    arguments = ["--help", "-m", "a b", "--", "-x"]
    result = run_exec(script, *arguments, input="typed", TMPDIR=temporary)
    assert (result.returncode, result.stdout, result.stderr) == (7, f"8 4 {arguments} typed\n", "")
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize("source", ["import ailia_llm\nopen('missing')", "def ("])
def test_exec_shows_a_failure_as_python_would(tmp_path, source):
    (script := tmp_path / "script.py").write_text(source)
    (tmp_path / "ailia_llm.py").write_text("")
    ours = run_exec(script)
    python = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (ours.returncode, ours.stderr) == (python.returncode, python.stderr)


def test_exec_serves_the_import_ahead_of_a_copy_beside_the_script(tmp_path):
    (tmp_path / "ailia_llm.py").write_text("AILIA_LLM_STATUS_BROKEN = 0")
    (tmp_path / "main.py").write_text("import ailia_llm; exit(-ailia_llm.AILIA_LLM_STATUS_BROKEN)")
    assert run_exec("main.py", cwd=tmp_path).returncode == 4


def test_exec_names_a_missing_script(capsys):
    assert execute(["exec", "missing.py"]) == 1
    assert "missing.py" in capsys.readouterr().err


def example(name, *arguments):
    runpy.run_path(str(EXAMPLES / name))["main"](*map(str, arguments))


def test_the_python_examples(tmp_path, capsys):
    files = talker()
    example("image.py", files.model, files.projector, EXAMPLES / "shapes.png")
    assert capsys.readouterr().out.count(ANSWER) == 2
    soundfile.write(sound := tmp_path / "silence.flac", np.zeros(4410), 44_100)
    example("audio.py", files.model, files.projector, sound)
    assert capsys.readouterr().out.startswith(ANSWER)
    ailia_py.install_drop_in()
    example("tool_round.py", files.model)
    call, answer = capsys.readouterr().out.splitlines()
    assert call.startswith("lookup_stock({'sku': ") and answer.startswith(ANSWER)


@pytest.mark.slow
def test_a_real_tool_round(smollm_large):
    call, answer = run_exec(EXAMPLES / "tool_round.py", smollm_large).stdout.split("\n", 1)
    assert call == "lookup_stock({'sku': 'DEMO-1'}) = 12"
    assert "12" in answer
