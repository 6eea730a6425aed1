"""Builds the shared library, which runs this Python environment inside any program."""

import hashlib
import os
import runpy
import subprocess
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ailia_py.compat.capi.embedding import source
from ailia_py.compat.capi.header import header
from ailia_py.compat.capi.jni import jni_source
from ailia_py.compat.capi.toolchain import IMPORT_LIBRARY, LIBRARY, Toolchain, jni_include
from ailia_py.errors import FileAccessError, UnsupportedError

__all__ = ["LIBRARY", "build_library", "cached_library", "jni_include"]

_HEADER = "ailia_llm.h"


class _Recipe(NamedTuple):
    files: dict[str, str]  # the text of each that the compiler reads
    command: list[str]
    library: str


def build_library(
    folder: str | os.PathLike[str], toolchain: Toolchain | None = None
) -> tuple[Path, Path]:
    """Write the library and its header, and return their paths. A failure replaces neither.

    On Windows the import library lies beside them. `toolchain` is this machine's by default.
    """
    return _build(Path(folder), _recipe(toolchain or Toolchain.find()))


def cached_library() -> Path:
    """The library of this environment in the cache folder, built if it is not there."""
    recipe = _recipe(Toolchain.find())
    # Not imported, since its package would bring PyTorch, which a scripted run does without.
    kernels = find_spec("ailia_kernels")
    assert kernels and kernels.origin
    module = runpy.run_path(str(Path(kernels.origin).with_name("cache_folder.py")))
    digest = hashlib.sha256(ascii(recipe).encode()).hexdigest()[:16]
    folder = module["cache_folder"]().absolute() / "libraries" / digest

    def is_built() -> bool:
        return all((folder / name).is_file() for name in (LIBRARY, _HEADER))

    if not is_built():
        try:
            _build(folder, recipe)
        except FileAccessError:
            if not is_built():  # Windows cannot replace one that another process has just loaded
                raise
    return folder / LIBRARY


def _recipe(toolchain: Toolchain) -> _Recipe:
    sources = {"library.c": source(toolchain.libpython)}
    if jni := jni_include():
        sources["jni.c"] = jni_source()
    command = toolchain.command(list(sources), jni)
    return _Recipe({_HEADER: header(), **sources}, command, toolchain.library)


def _build(target: Path, recipe: _Recipe) -> tuple[Path, Path]:
    try:
        target.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=".building-", dir=target)
    except OSError as error:
        raise FileAccessError(f"cannot write to the folder '{target}': {error.strerror}") from error
    with scratch:
        work = Path(scratch.name)
        for name, text in recipe.files.items():
            (work / name).write_text(text, encoding="utf-8")
        result = subprocess.run(
            recipe.command, cwd=work, capture_output=True, text=True, errors="replace"
        )
        if result.returncode:
            said = (result.stdout + result.stderr).strip()
            raise UnsupportedError(f"{recipe.command[0]} failed: {said[-2000:]}")
        for name in recipe.library, *(each.name for each in work.glob(IMPORT_LIBRARY)), _HEADER:
            try:
                (work / name).replace(target / name)
            except OSError as error:
                raise FileAccessError(
                    f"cannot replace '{target / name}', which may be in use: {error.strerror}"
                ) from error
    return target / recipe.library, target / _HEADER
