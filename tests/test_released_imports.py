"""What a release let people import still imports, from the source and from a wheel."""

import os
import re
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENTRIES = re.split(r"\n(?! )", (ROOT / "tests/released_imports.txt").read_text().strip())
RELEASED = {module: names for module, *names in map(str.split, ENTRIES) if module != "#"}


@pytest.mark.parametrize("module", RELEASED)
def test_a_released_module_has_its_names(module):
    if module.endswith("__main__"):  # importing it would run the program
        assert find_spec(module)
        return
    if module.startswith("ailia_kernels.cuda"):
        pytest.importorskip("triton")
    imported = __import__(module, fromlist=RELEASED[module])  # as `from module import names` does
    assert [name for name in RELEASED[module] if not hasattr(imported, name)] == []


def test_a_wheel_holds_the_source_and_serves_old_paths(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    for folder in "ailia_py", "kernels/ailia_kernels", "loaders/ailia_loaders":
        package = ROOT / folder
        files = [*package.rglob("*.py"), *package.rglob("*.json"), package / "py.typed"]
        assert [f for f in files if not (site / f.relative_to(package.parent)).is_file()] == []

    program = (
        "import inspect, pickle\n"
        "from ailia_py import capi\n"
        "from ailia_py.capi.structs import AILIALLMChatMessage as message\n"
        "error = pickle.loads(b'cailia_py.status\\nAiliaLLMError\\n.')\n"
        "file = pickle.loads(b'cailia_loaders.gguf_file\\nGGUFFile\\n.')\n"
        "print(*map(inspect.getfile, [capi, message, error, file]), sep='\\n')"
    )
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=site, env=environment)
    paths = [Path(os.fsdecode(line)) for line in output.splitlines()]
    assert len(paths) == 4 and all(path.is_relative_to(site) for path in paths)


def test_search_pattern_still_gives_one_terminal():
    from ailia_py.chat.lark import accepts, search_pattern

    grammar = f"start: TEXT\nTEXT: {search_pattern('^a+$|b[0-9]')}"
    assert [accepts(grammar, text) for text in ("aa", "xb1y", "ab")] == [True, True, False]


def test_json_rule_still_takes_a_style():
    from ailia_py.chat.lark import accepts, json_rule

    schema = {"type": "object"}
    assert accepts(f"start: {json_rule(schema)}", '{"a": 1, "b": 2}')
    assert not accepts(f"start: {json_rule(schema)}", '{"a" : 1}')
    assert accepts(f"start: {json_rule(schema, key_separator=' ?: ?')}", '{"a" : 1}')
