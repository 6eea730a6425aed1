"""Compiles and runs programs in other languages against the shared library."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.c_client import built_library

EXAMPLES = Path(__file__).parents[2] / "examples"
AILIA_PY = sys.executable, "-c", "from ailia_py.cli import main; main()"
_SHORT_RUN = "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@functools.cache
def java():
    """The command, less a class's name, for the Java programs of the examples and the tests."""
    java.folder = tempfile.TemporaryDirectory()
    options = [*(f"-J{each}" for each in _SHORT_RUN), "-encoding", "UTF-8", "-d", java.folder.name]
    sources = [*EXAMPLES.rglob("*.java"), *Path(__file__).parents[1].rglob("*.java")]
    subprocess.run([tool("javac"), *options, *sources], check=True)
    return [tool("java"), *_SHORT_RUN, "-cp", java.folder.name]


def command_for(source, folder, *link_options):
    """The command that runs `source` wherever the loader finds the library."""
    program = folder / source.stem
    match source.suffix:
        case ".py":
            return [source]
        case ".dart":
            return [tool("dart"), "--disable-dart-dev", source]
        case ".java":
            return [*java(), source.stem]
        case ".cs":
            subprocess.run([tool("mcs"), source, f"-out:{program}.exe"], check=True)
            return [tool("mono"), f"{program}.exe"]
    home = built_library().parent
    options = ["-Wall", "-Werror", "-pthread", *link_options, f"-I{home}", f"-L{home}"]
    compiler = tool("cc" if source.suffix == ".c" else "c++")
    subprocess.run([compiler, source, *options, "-lailia_llm", "-o", program], check=True)
    return [program]


def compiled(source, folder, library=None):
    """The command that runs `source` against the library, with no variable set."""
    home = (library or built_library()).parent
    if source.suffix in (".c", ".cpp"):
        return command_for(source, folder, f"-Wl,-rpath,{home}")
    return ["/usr/bin/env", f"LD_LIBRARY_PATH={home}", *command_for(source, folder)]


def output_of(*command, **variables):
    """In an environment of `variables`. The program must exit cleanly, silent on stderr."""
    result = subprocess.run(command, env=variables, cwd="/", capture_output=True, timeout=1800)
    assert (result.returncode, result.stderr.decode()) == (0, "")
    return result.stdout.decode()


def run_exec(*arguments, cwd=None, input=None, encoding="utf-8", **variables):
    return subprocess.run(
        [*AILIA_PY, "exec", *arguments],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        cwd=cwd,
        input=input,
        capture_output=True,
        encoding=encoding,
    )
