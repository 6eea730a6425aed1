"""Builds `libailia_llm.so`, which runs this Python environment inside any program."""

import hashlib
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from ailia_py.compat.capi.embedding import source
from ailia_py.compat.capi.header import header
from ailia_py.compat.capi.jni import JNI_PREFIX, jni_source
from ailia_py.compat.capi.signatures import PREFIX
from ailia_py.errors import FileAccessError, UnsupportedError

__all__ = ["LIBRARY", "build_library", "cached_library", "jni_include"]

LIBRARY, _HEADER = "libailia_llm.so", "ailia_llm.h"


def build_library(folder: str | os.PathLike[str]) -> tuple[Path, Path]:
    """Write the library and its header, and return their paths. A failure replaces neither."""
    return _build(Path(folder), *_recipe())


def cached_library() -> Path:
    """The library of this environment in the cache folder, built if it is not there."""
    recipe = _recipe()
    # Not imported, since its package would bring PyTorch, which a scripted run does without.
    kernels = find_spec("ailia_kernels")
    assert kernels and kernels.origin
    module = runpy.run_path(str(Path(kernels.origin).with_name("cache_folder.py")))
    digest = hashlib.sha256(ascii(recipe).encode()).hexdigest()[:16]
    folder = module["cache_folder"]().absolute() / "libraries" / digest
    if not all((folder / name).is_file() for name in (LIBRARY, _HEADER)):
        _build(folder, *recipe)
    return folder / LIBRARY


def jni_include() -> Path | None:
    """The folder of `jni.h`, in $JAVA_HOME or in the JDK of the `javac` on the path."""
    homes = [Path(home)] if (home := os.environ.get("JAVA_HOME")) else []
    if javac := shutil.which("javac"):
        homes.append(Path(javac).resolve().parents[1])
    folders = (home.absolute() / "include" for home in homes)
    return next((folder for folder in folders if (folder / "jni.h").is_file()), None)


def _recipe() -> tuple[dict[str, str], list[str]]:
    """The text of each file that the compiler reads, and its command."""
    if sys.platform != "linux":
        raise UnsupportedError("the C library can be built only on Linux")
    compiler, libpython = _compiler(), _libpython()
    includes = [Path(sysconfig.get_path("include"))]
    if not (includes[0] / "Python.h").is_file():
        raise UnsupportedError(f"Python.h is not in {includes[0]}; on Debian, install python3-dev")
    files = {
        _HEADER: header(),
        "exports.map": f"{{ global: {PREFIX}*; {JNI_PREFIX}*; local: *; }};",
        "library.c": source(libpython),
    }
    if jni := jni_include():
        files["jni.c"] = jni_source()
        includes += [jni, jni / "linux"]
    command = [
        *(*compiler, "-shared", "-fPIC", "-O1", "-pthread", "-o", LIBRARY),
        *(f"-I{folder}" for folder in includes),
        *(name for name in files if name.endswith(".c")),
        *(str(libpython), "-ldl", "-Xlinker", "-rpath", "-Xlinker", str(libpython.parent)),
        # Python cannot be unloaded, so dlclose must leave the library in place.
        f"-Wl,-soname,{LIBRARY},--version-script=exports.map,-z,nodelete",
    ]
    return files, command


def _build(target: Path, files: dict[str, str], command: list[str]) -> tuple[Path, Path]:
    try:
        target.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=".building-", dir=target)
    except OSError as error:
        raise FileAccessError(f"cannot write to the folder '{target}': {error.strerror}") from error
    with scratch:
        work = Path(scratch.name)
        for name, text in files.items():
            (work / name).write_text(text)
        result = subprocess.run(command, cwd=work, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise UnsupportedError(f"{command[0]} failed: {result.stderr.strip()[-2000:]}")
        library = (work / LIBRARY).replace(target / LIBRARY)
        return library, (work / _HEADER).replace(target / _HEADER)


def _compiler() -> list[str]:
    name, *options = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if (found := shutil.which(name)) is None:
        raise UnsupportedError(
            f"no C compiler: {name!r} was not found. Install gcc or clang, or set CC. "
            "Only the C library needs one"
        )
    return [str(Path(found).absolute()), *options]


def _libpython() -> Path:
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so"
    folder = Path(sysconfig.get_config_var("LIBDIR"))
    if not (found := sorted(folder.glob(f"{name}*"))):
        raise UnsupportedError(
            f"{name} is not in {folder}; on Debian install python3-dev, "
            "or use a Python that was built with --enable-shared"
        )
    return found[-1]
