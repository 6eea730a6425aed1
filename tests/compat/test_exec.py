"""`ailia-py exec` with commands other than a Python script, which test_drop_in.py has."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ailia_py.cli import execute
from ailia_py.compat.bundled import bundled_copies
from support.c_client import built_library
from support.programs import run_exec, tool

LIBRARY = "libailia_llm.so"
IS_STRICT = "import ailia_llm; print(not hasattr(ailia_llm.AiliaLLM, '__enter__'))"
MAIN = "int ailiaLLMCreate(void **); int main() { void *llm; return ailiaLLMCreate(&llm); }"


def test_a_program_keeps_its_arguments_streams_and_status():
    code = 'read line; echo "$line" "$@"; ls "${LD_LIBRARY_PATH%%:*}"; echo "${LD_LIBRARY_PATH#*:}"'
    arguments = ["-c", f"{code}; kill -PIPE $$", "sh", "--strict", "a b"]
    result = run_exec(tool("sh"), *arguments, input="typed\n", LD_LIBRARY_PATH="/earlier")
    assert result.stdout.splitlines() == ["typed --strict a b", "ailia_llm.h", LIBRARY, "/earlier"]
    assert result.returncode == -signal.SIGPIPE


def test_strict_reaches_a_module_and_its_children(tmp_path):
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {IS_STRICT!r}])"
    (tmp_path / "app.py").write_text(f"{child}\n{IS_STRICT}")
    assert run_exec("--strict", "-m", "app", cwd=tmp_path).stdout == "True\nTrue\n"


def test_python_needs_no_compiler_but_other_programs_do(tmp_path, monkeypatch, capsys):
    assert run_exec("-c", IS_STRICT, CC="missing-cc").stdout == "False\n"
    monkeypatch.setenv("CC", "missing-cc")
    assert execute(["exec", tool("true")]) == 1
    assert "no C compiler" in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"#!/bin/sh\n", b"MZ\x90\0", b"\x7fELF\2\1\1\0"])
def test_a_file_that_is_neither_python_nor_executable(tmp_path, capsys, content):
    (path := tmp_path / "app").write_bytes(content)
    assert execute(["exec", str(path)]) == 1
    assert "not executable" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "advice"),
    [("app.dart", "exec dart "), ("App.exe", "exec mono "), ("app.cpp", "compile it")],
)
def test_a_file_in_another_language_is_not_taken_for_python(tmp_path, capsys, name, advice):
    (path := tmp_path / name).write_text("void main() {}")
    path.chmod(0o755)
    assert execute(["exec", str(path)]) == 1
    assert advice in capsys.readouterr().err


def served_ailia(code, *folders):
    from ailia_py import compat

    path = os.pathsep.join(map(str, [Path(compat.__file__).with_name("served"), *folders]))
    command = [sys.executable, "-S", "-c", code]
    result = subprocess.run(command, env={"PYTHONPATH": path}, capture_output=True, text=True)
    return result.stdout + result.stderr


def test_the_little_of_ailia_that_the_vendors_binding_imports(tmp_path):
    code = "import ailia; print('time_license' in ailia.get_version()); ailia.Net"
    output = served_ailia(code)
    assert output.startswith("False\n") and "ailia.Net needs the vendor's ailia SDK" in output
    assert served_ailia("try: import ailia\nexcept ImportError: print('absent')") == "absent\n"
    (tmp_path / "ailia").mkdir()
    (tmp_path / "ailia/__init__.py").write_text("from .core import Net")
    (tmp_path / "ailia/core.py").write_text("Net = 'installed'")
    assert served_ailia("import ailia; print(ailia.Net)", tmp_path) == "installed\n"


# The command, the other files that show what it is, and the copy that it would load.
BUNDLES = {
    "mono": ("mono --debug bin/App.exe", [], f"bin/{LIBRARY}"),
    "dotnet": ("bin/App", ["bin/App.dll"], f"bin/{LIBRARY}"),
    "java": ("java -Djava.library.path=none:jni App", [], f"jni/{LIBRARY}"),
    "flutter": ("bundle/app", ["bundle/lib/libflutter_linux_gtk.so"], f"bundle/lib/{LIBRARY}"),
    "player": ("Game.x86_64", [], f"Game_Data/Plugins/x86_64/{LIBRARY}"),
    "editor": ("Unity -projectPath game", [], f"game/Packages/llm/Plugins/linux/{LIBRARY}"),
    "python": ("python3 -m pytest", [], f"ailia_llm/linux/x64/{LIBRARY}"),
}


@pytest.mark.parametrize("kind", BUNDLES)
def test_a_bundled_copy_is_found_unless_it_is_ours(kind, tmp_path, monkeypatch):
    command, others, copy = BUNDLES[kind]
    program, *arguments = command.split()
    monkeypatch.chdir(tmp_path)
    for path in map(Path, [program, *others, copy]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("someone else's")
    found = bundled_copies(Path(program), arguments)
    assert [path.absolute() for path in found] == [tmp_path / copy]
    Path(copy).write_bytes(built_library().read_bytes())
    assert bundled_copies(Path(program), arguments) == []


def test_the_advice_for_a_linked_copy_works(tmp_path):
    tool("readelf")
    (folder := tmp_path / "my app").mkdir()

    def cc(source, *options):
        command = [tool("cc"), "-xc", "-", *options]
        subprocess.run(command, input=source, text=True, cwd=folder, check=True)

    cc("int ailiaLLMCreate(void **llm) { return 9; }", "-shared", "-o", LIBRARY)
    cc(MAIN, "-L.", "-lailia_llm", "-Wl,-rpath,$ORIGIN,--disable-new-dtags", "-o", "rpath")
    cc(MAIN, "-L.", "-lailia_llm", "-Wl,-rpath,$ORIGIN,--enable-new-dtags", "-o", "runpath")
    assert bundled_copies(folder / "runpath", []) == []
    refusal = run_exec(folder / "rpath")
    assert refusal.returncode == 1 and f"would load '{folder / LIBRARY}'" in refusal.stderr
    assert subprocess.call([folder / "rpath"]) == 9
    subprocess.run(shlex.split(refusal.stderr.split("Replace it: ")[1]), check=True)
    assert subprocess.call([folder / "rpath"]) == 0
    assert (folder / f"{LIBRARY}~").is_file()
