"""Finds the copy of the vendor's library that a command would load ahead of the search path."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from ailia_py.compat.capi.library import LIBRARY

__all__ = ["bundled_copies", "is_java"]

_OUR_MARK = b"ailia-py could not start"  # in every library that ailia-py has built


def bundled_copies(program: Path, arguments: Sequence[str]) -> list[Path]:
    """Those that ailia-py did not build, for the executable file `program` with `arguments`."""
    program = program.resolve()
    searches = _python, _java, _dotnet, _unity, _flutter, _beside, _linked
    found = dict.fromkeys(path for search in searches for path in search(program, arguments))
    return [path for path in found if path.is_file() and _OUR_MARK not in path.read_bytes()]


def is_java(program: Path) -> bool:
    return program.name.lower().removesuffix(".exe") in ("java", "javaw")


def _python(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    """The script's folder, or else the current one, comes before `PYTHONPATH`."""
    if program.name.lower().startswith("python"):
        first = next(
            (each for each in arguments if each[:2] in ("-m", "-c") or each[:1] != "-"), ""
        )
        folder = Path(first).parent if first.endswith(".py") else Path()
        yield from (folder / "ailia_llm").rglob(LIBRARY)


def _java(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    """That property replaces the search path, and its last value counts."""
    inherited = (os.environ.get(name, "") for name in ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS"))
    options = [*" ".join(inherited).split(), *arguments]
    values = [each.partition("=")[2] for each in options if each.startswith("-Djava.library.path=")]
    if values and is_java(program):
        yield from _first(values[-1].split(os.pathsep))


def _dotnet(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    """Mono and .NET look beside the assembly first."""
    if program.name.lower().startswith(("mono", "dotnet")):
        assemblies = [each for each in arguments if each.lower().endswith((".exe", ".dll"))]
        yield from (Path(each).with_name(LIBRARY) for each in assemblies[:1])
    elif Path(f"{program}.dll").is_file():
        yield program.with_name(LIBRARY)


def _unity(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    """A built player's plugins, and those of a project that the editor opens."""
    yield from program.with_name(f"{program.stem}_Data").glob(f"Plugins/**/{LIBRARY}")
    for option, project in pairwise(arguments):
        if option.lower() == "-projectpath":
            below = "**/linux/**" if sys.platform == "linux" else "**"  # Android's has Linux's name
            for folder in "Assets", "Packages", "Library/PackageCache":
                yield from Path(project, folder).glob(f"{below}/{LIBRARY}")


def _flutter(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    if (program.parent / "lib/libflutter_linux_gtk.so").is_file():
        yield program.parent / "lib" / LIBRARY


def _beside(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    """Windows looks beside the program, and then in the current folder, before `PATH`."""
    if sys.platform == "win32":
        yield from _first([str(program.parent), str(Path.cwd())])
    elif program.parent.match("*.app/Contents/MacOS"):  # a signed app ignores the search path
        yield from program.parents[1].rglob(LIBRARY)


def _linked(program: Path, arguments: Sequence[str]) -> Iterator[Path]:
    """A library that was linked by its path, or lies on an RPATH. A RUNPATH comes after ours."""
    if sys.platform != "linux" or not shutil.which("readelf"):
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
