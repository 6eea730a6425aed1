"""Strict mode against the vendor's binding.

With AILIA_LLM_BINDING set to that package's `__init__.py`, every case runs on it too, over our
library. That is where the expected outcomes come from.
"""

import ctypes
import inspect
import json  # noqa: F401  (the cases use it)
import os
import re
import runpy
import shutil
import sys
import types
from pathlib import Path

import pytest

import ailia_py
from ailia_py import compat
from support.c_client import built_library
from support.programs import EXAMPLES
from support.talker import ANSWER, talker

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
IMAGE = EXAMPLES / "shapes.png"

# Statements that ailia-py's own class takes, and what the vendor's binding raises for each.
ONLY_OURS = {
    "with llm: pass": TypeError,
    "llm.open(files.model)": AttributeError,
    "llm.open(bytes(files.model))": AttributeError,
    "llm.open(str(files.model), weights='packed')": TypeError,
    "llm.open_mtp_model(files.assistant, 3)": AttributeError,
    "llm.open_multimodal_projector(files.projector)": AttributeError,
    "llm.open_multimodal_projector(str(files.projector), image_tokens=70)": TypeError,
    "list(llm.generate(iter(HI)))": TypeError,
    "list(llm.generate(HI, temp='0'))": ctypes.ArgumentError,
    "list(llm.generate_json(json.dumps(HI)))": -1,
    "llm.set_tools(json.dumps(TOOLS))": -1,
    "see(file_path=IMAGE)": AttributeError,
    "see(data=IMAGE.read_bytes())": -1,
    "llm.model": AttributeError,
    "ailia_llm.AILIA_LLM_STATUS_BROKEN": AttributeError,
}
# Expressions, and their value or error on the vendor's binding.
THEIRS = {
    "''.join(llm.generate(HI))[:-1]": ANSWER,
    "list(llm.generate(HI))[3:6]": ["", "", "世"],
    "''.join(llm.generate(HI, top_k=-1, dist=-1))[:-1]": ANSWER,
    "''.join(llm.generate_json(HI)) == llm.get_response_json()['content']": True,
    "see(file_path=str(IMAGE))[:-1]": ANSWER,
    "llm.token_count('Hi\\0 there') == llm.token_count('Hi')": True,
    "llm.token_count(b'Hi')": AttributeError,
    "(list(llm.generate(HI)), llm.generated_token_count())[1]": 8,
    "llm.prompt_token_count()": -7,
    "list(llm.generate([{'role': 'user', 'content': '1 2 ' * 4096}])), llm.context_full()": (
        [],
        True,
    ),
    "list(llm.generate([{'role': 'user', 'content': None}]))": AttributeError,
    "list(llm.generate([{'role': 'user'}]))": KeyError,
    "list(llm.generate([HI[0] | {'media_data': [{}]}]))": RuntimeError,
    "llm.set_tools(TOOLS), list(llm.generate(HI))": -7,
    "llm.open('missing.gguf')": -2,
    "llm.set_num_threads(-1)": ValueError,
    "llm.open_mtp_model('any', 0)": ValueError,
    "llm.get_backend_list()[0]['backend_name']": "CPU",
    "llm.get_qnn_model_name()": -15,
    "llm.close(), llm.close(), llm.set_thinking(1)": -1,
}


@pytest.fixture(autouse=True)
def no_drop_in_afterwards():
    yield
    sys.modules.pop("ailia_llm", None)


@pytest.fixture(scope="module")
def vendors(tmp_path_factory):
    if not (path := os.environ.get("AILIA_LLM_BINDING")):
        pytest.skip("AILIA_LLM_BINDING is not set")
    alone = shutil.copy(path, tmp_path_factory.mktemp("binding"))  # away from the vendor's library
    ctypes.CDLL(built_library())
    served = runpy.run_path(str(Path(compat.__file__).with_name("served") / "ailia.py"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "ailia", types.SimpleNamespace(**served))
        return types.SimpleNamespace(**runpy.run_path(alone))


@pytest.fixture(params=["strict", "vendors"] if "AILIA_LLM_BINDING" in os.environ else ["strict"])
def module(request):
    if request.param == "vendors":
        return request.getfixturevalue("vendors")
    return ailia_py.install_drop_in(strict=True)


def outcome(module, code, run=eval):
    """The value of `code`, or the status or class of its error."""
    llm, files = module.AiliaLLM(), talker()
    llm.open(str(files.model))

    def see(**entry):
        llm.open_multimodal_projector(str(files.projector))
        message = {"role": "user", "content": "<__media__>", "media_data": [entry]}
        return "".join(llm.generate([message]))

    names = {"llm": llm, "files": files, "see": see, "ailia_llm": module}
    try:
        return run(code, globals() | names)
    except module.AiliaLLMError as error:
        return error.code
    except Exception as error:
        return type(error)
    finally:
        llm.close()


@pytest.mark.parametrize("code", ONLY_OURS)
def test_what_only_our_class_takes_fails(module, code):
    assert outcome(module, code, exec) == ONLY_OURS[code]
    assert outcome(ailia_py, code, exec) is None


@pytest.mark.parametrize("code", THEIRS)
def test_the_rest_behaves_as_on_the_vendors_binding(module, code):
    assert outcome(module, code) == THEIRS[code]


def test_the_methods_have_the_vendors_names_and_defaults(vendors):
    def methods(kind):
        return {
            name: [(each.name, each.default) for each in inspect.signature(f).parameters.values()]
            for name, f in inspect.getmembers(kind, inspect.isfunction)
            if not name.startswith("_")
        }

    assert methods(ailia_py.install_drop_in(strict=True).AiliaLLM) == methods(vendors.AiliaLLM)


def test_the_readme_example_runs(module, tmp_path, monkeypatch, capsys):
    readme = (EXAMPLES.parent / "README.md").read_text("utf-8")
    [code] = re.findall(r"(?s)```python\n(import ailia_llm\n.*?)```", readme)
    targets = talker().model, talker().projector, IMAGE
    for name, target in zip(re.findall(r'"([\w.-]+\.(?:gguf|jpg))"', code), targets, strict=True):
        (tmp_path / name).symlink_to(target)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ailia_llm", module)
    exec(code, {})
    assert capsys.readouterr().out.startswith(ANSWER)


def test_the_choice_can_be_changed_and_is_kept():
    strict = ailia_py.install_drop_in(strict=True).AiliaLLM
    assert ailia_py.install_drop_in().AiliaLLM is strict is not ailia_py.AiliaLLM
    assert ailia_py.install_drop_in(strict=False).AiliaLLM is ailia_py.AiliaLLM
