"""Finds the copy of the vendor's library that a command would load ahead of `LD_LIBRARY_PATH`."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from ailia_py.compat.capi.library import LIBRARY

__all__ = ["bundled_copies"]

_OUR_MARK = b"ailia-py could not start"  # in every library that ailia-py has built


def bundled_copies(program: Path, arguments: Sequence[str]) -> list[Path]:
    """Those that ailia-py did not build, for the executable file `program` with `arguments`."""
    program = program.resolve()
    searches = _python, _java, _dotnet, _unity, _flutter, _linked
    found = dict.fromkeys(path for search in searches for path in search(program, arguments))
    return [path for path in found if path.is_file() and _OUR_MARK not in path.read_bytes()]


def _python(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    """The script's folder, or else the current one, comes before `PYTHONPATH`."""
    if program.name.startswith("python"):
        first = next(
            (each for each in arguments if each[:2] in ("-m", "-c") or each[:1] != "-"), ""
        )
        folder = Path(first).parent if first.endswith(".py") else Path()
        yield from (folder / "ailia_llm").rglob(LIBRARY)


def _java(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    """That property replaces `LD_LIBRARY_PATH`, and its last value counts."""
    inherited = (os.environ.get(name, "") for name in ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS"))
    options = [*" ".join(inherited).split(), *arguments]
    values = [each.partition("=")[2] for each in options if each.startswith("-Djava.library.path=")]
    if values and program.name == "java":
        yield from _first(values[-1].split(":"))


def _dotnet(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    """Mono and .NET look beside the assembly first."""
    if program.name.startswith(("mono", "dotnet")):
        assemblies = [each for each in arguments if each.lower().endswith((".exe", ".dll"))]
        yield from (Path(each).with_name(LIBRARY) for each in assemblies[:1])
    elif Path(f"{program}.dll").is_file():
        yield program.with_name(LIBRARY)


def _unity(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    """A built player's plugins, and those of a project that the editor opens."""
    yield from program.with_name(f"{program.stem}_Data").glob(f"Plugins/**/{LIBRARY}")
    for option, project in pairwise(arguments):
        if option.lower() == "-projectpath":
            for folder in "Assets", "Packages", "Library/PackageCache":
                yield from Path(project, folder).glob(f"**/linux/**/{LIBRARY}")


def _flutter(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    if (program.parent / "lib/libflutter_linux_gtk.so").is_file():
        yield program.parent / "lib" / LIBRARY


def _linked(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    """A library that was linked by its path, or lies on an RPATH. A RUNPATH comes after ours."""
    if not shutil.which("readelf"):
        return
    command = ["readelf", "--dynamic", "--wide", str(program)]
    listing = os.fsdecode(subprocess.run(command, capture_output=True).stdout)
    listing = re.sub(r"\$(ORIGIN|\{ORIGIN\})", lambda _: str(program.parent), listing)
    entries = re.findall(r"\((NEEDED|RPATH|RUNPATH)\).*?\[(.*)\]", listing)
    yield from (Path(name) for _, name in entries if name.endswith(f"/{LIBRARY}"))
    if "RUNPATH" not in (tags := dict(entries)) and "RPATH" in tags:
        yield from _first(tags["RPATH"].split(":"))


def _first(folders: Sequence[str]) -> list[Path]:
    return [path for folder in folders if (path := Path(folder, LIBRARY)).is_file()][:1]
