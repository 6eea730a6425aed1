"""Builds `libailia_llm.so`, which runs this Python environment inside any program."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from ailia_py.compat.capi.embedding import source
from ailia_py.compat.capi.header import header
from ailia_py.compat.capi.signatures import PREFIX
from ailia_py.errors import FileAccessError, UnsupportedError

__all__ = ["build_library"]

_LIBRARY, _HEADER = "libailia_llm.so", "ailia_llm.h"


def build_library(folder: str | os.PathLike[str]) -> tuple[Path, Path]:
    """Write the library and its header, and return their paths. A failure replaces neither."""
    if sys.platform != "linux":
        raise UnsupportedError("the C library can be built only on Linux")
    compiler, libpython, target = _compiler(), _libpython(), Path(folder)
    include = Path(sysconfig.get_path("include"))
    if not (include / "Python.h").is_file():
        raise UnsupportedError(f"Python.h is not in {include}; on Debian, install python3-dev")
    try:
        target.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=".building-", dir=target)
    except OSError as error:
        raise FileAccessError(f"cannot write to the folder '{target}': {error.strerror}") from error
    with scratch:
        work = Path(scratch.name)
        (work / _HEADER).write_text(header())
        (work / "exports.map").write_text(f"{{ global: {PREFIX}*; local: *; }};")
        (work / "library.c").write_text(source(libpython))
        command = [
            *compiler,
            *("-shared", "-fPIC", "-O1", "-pthread", f"-I{include}", "library.c", "-o", _LIBRARY),
            *(str(libpython), "-ldl", "-Xlinker", "-rpath", "-Xlinker", str(libpython.parent)),
            # Python cannot be unloaded, so dlclose must leave the library in place.
            f"-Wl,-soname,{_LIBRARY},--version-script=exports.map,-z,nodelete",
        ]
        result = subprocess.run(command, cwd=work, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise UnsupportedError(f"{compiler[0]} failed: {result.stderr.strip()[-2000:]}")
        library = (work / _LIBRARY).replace(target / _LIBRARY)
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
