"""The pytest plugin, in runs of pytest of their own."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
(PLUGIN,) = PROJECT["entry-points"]["pytest11"].values()
MAIN = "import ailia_py, pytest; pytest.main()"  # as a runner does that has used ailia-py itself


def run_pytest(folder, *arguments, **modules):
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    command = [sys.executable, "-c", MAIN, "-p", PLUGIN, "-Werror", *arguments]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ran = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return ran.stdout + ran.stderr


STRICT = """
import pathlib, sys, pytest, ailia_llm

def test_strict(ailia_script):
    with pytest.raises(AttributeError):
        ailia_llm.AiliaLLM().open(pathlib.Path("m.gguf"))
    assert "torch" not in sys.modules
"""


def test_the_page_leads_to_passing_tests(tmp_path):
    page = (ROOT / "docs/testing.md").read_text(encoding="utf-8")
    app, tests = re.findall(r"(?s)```python\n(.*?)```", page)
    flags = re.search(r"(?m)^pytest (.*)", page)[1].split()
    modules = {"app": app, "test_app": tests, "test_strict": STRICT, "conftest": "import app"}
    assert " 3 passed in " in run_pytest(tmp_path, *flags, **modules)


FIXTURE = """
import contextlib, functools, pytest, ailia_llm

HI = [{"role": "user", "content": "Hi"}]

@functools.cache
def model():
    llm = ailia_llm.AiliaLLM()
    llm.open("m.gguf")
    return llm

def test_members(ailia_script):
    ailia_script.set(backends=["Metal"])
    ailia_script.fail("BROKEN", on="OpenModelFile")
    ailia_script.tool_call("f", {"x": 1}, thought="So.")
    ailia_script.reply("Left over")
    assert ailia_llm.AiliaLLM.get_backend_list()[0]["backend_name"] == "Metal"
    with pytest.raises(ailia_llm.AiliaLLMError, match="test_it.py, line 14 asks"):
        model()
    list(model().generate_json(HI, top_k=7))
    assert model().get_response_json()["tool_calls"][0]["function"]["name"] == "f"
    (sampling,) = (call for call in ailia_script.calls if call.name == "SetSamplingParams")
    assert sampling.arguments["top_k"] == 7
    assert ailia_script.unused == [f"{__file__}, line 16"]

def test_a_kept_handle_follows_the_next_script(ailia_script, tmp_path):
    (tmp_path / "s.jsonl").write_text('{"reply": "New"}')
    ailia_script.load(tmp_path / "s.jsonl")
    assert list(model().generate(HI)) == ["New"]
    assert (ailia_script.prompts, ailia_script.unused) == ([HI], [])

def test_swallowed(ailia_script):
    with contextlib.suppress(Exception):
        list(model().generate(HI))
"""


def test_the_fixture(tmp_path):
    output = run_pytest(tmp_path, "--ailia", test_it=FIXTURE)
    assert " 3 passed, 1 error in " in output, output
    assert re.search(r"(?s)teardown of test_swallowed.*message 'Hi'. It has no replies", output)


OPENS_AT_IMPORT = """
import ailia_llm

llm = ailia_llm.AiliaLLM()
llm.open("m.gguf")
"""
OPENED_EARLY = """
import pytest, ailia_llm, app

HI = [{"role": "user", "content": "Hi"}]

@pytest.fixture(scope="session")
def shared():
    llm = ailia_llm.AiliaLLM()
    llm.open("m.gguf")
    return llm

def test_both_are_scripted(shared, ailia_script):
    ailia_script.reply("Yes", times="always")
    assert list(app.llm.generate(HI)) == list(shared.generate(HI)) == ["Yes"]

def test_no_reply_is_left_for_the_next_test():
    with pytest.raises(ailia_llm.AiliaLLMError, match="outside ailia_script"):
        list(app.llm.generate(HI))
"""


def test_a_model_that_is_opened_before_the_test(tmp_path):
    modules = {"app": OPENS_AT_IMPORT, "test_it": OPENED_EARLY, "conftest": "import app"}
    output = run_pytest(tmp_path, "--ailia-scripted", **modules)
    assert " 2 passed in " in output, output


UNUSED = """
import importlib.util, os, sys

def test_nothing_has_changed():
    assert not {"ailia_llm", "ailia_py.compat.session", "ailia_py.chat", "numpy"} & set(sys.modules)
    assert importlib.util.find_spec("ailia_llm").origin == os.path.abspath("ailia_llm.py")

def test_the_vendors_package_is_never_taken_for_scripted(request):
    import ailia_llm
    request.getfixturevalue("ailia_script")
"""


def test_a_run_that_does_not_use_it(tmp_path):
    # pytest does this to every package of an installed plugin's wheel.
    conftest = "import pytest; pytest.register_assert_rewrite('ailia_py', 'ailia_loaders')"
    output = run_pytest(tmp_path, test_it=UNUSED, ailia_llm="", conftest=conftest)
    assert " 1 failed, 1 passed in " in output and "Give pytest --ailia" in output, output
