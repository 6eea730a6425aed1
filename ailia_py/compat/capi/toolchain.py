"""The compiler's command for the shared library, on Linux, macOS and Windows."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple, Self

from ailia_py.errors import UnsupportedError

__all__ = ["IMPORT_LIBRARY", "LIBRARY", "Toolchain", "jni_include"]

_NAMES = {"linux": "libailia_llm.so", "darwin": "libailia_llm.dylib", "win32": "ailia_llm.dll"}
LIBRARY, IMPORT_LIBRARY = _NAMES.get(sys.platform, _NAMES["linux"]), "ailia_llm.lib"

_POSIX = "-fPIC", "-pthread", "-fvisibility=hidden"
_OPTIONS = {
    # With `nodelete`, a host may probe the library and close it before it has made any call.
    "linux": (*_POSIX, "-shared", "-ldl", f"-Wl,-soname,{_NAMES['linux']},-z,nodelete"),
    "darwin": (*_POSIX, "-dynamiclib", f"-Wl,-install_name,@rpath/{_NAMES['darwin']}"),
    # One word, which Microsoft's linker skips. Behind clang it writes that file anyway.
    "win32": ("-shared", "-DMS_WIN64", f"-Wl,--out-implib={IMPORT_LIBRARY}"),
}
_COMPILERS = {
    "linux": (["cc"], "Install gcc or clang"),
    "darwin": (["cc"], "Run xcode-select --install"),
    "win32": (["cl", "gcc", "clang"], "Use Visual Studio's x64 prompt, install MinGW-w64"),
}


class Toolchain(NamedTuple):
    """`system` is a value of `sys.platform`. `includes` has the folder of `Python.h`."""

    system: str
    compiler: list[str]
    includes: list[Path]
    libpython: Path

    @classmethod
    def find(cls) -> Self:
        """That of this machine and this Python."""
        if sys.platform not in _NAMES:
            raise UnsupportedError("the C library can be built only on Linux, macOS and Windows")
        compiler, libpython = _compiler(), _libpython()
        if not ((include := Path(sysconfig.get_path("include"))) / "Python.h").is_file():
            raise UnsupportedError(f"Python.h is not in {include}; on Debian, install python3-dev")
        return cls(sys.platform, compiler, [include], libpython)

    @property
    def library(self) -> str:
        return _NAMES[self.system]

    @property
    def is_microsofts(self) -> bool:
        """Whether the compiler takes the options of Microsoft's."""
        return Path(self.compiler[0]).stem.lower() in ("cl", "clang-cl")

    def command(self, sources: list[str], jni: Path | None) -> list[str]:
        """Builds the files `sources` in the current folder. `jni` is the folder of `jni.h`."""
        folders = [*self.includes, *([jni, jni / self.system] if jni else [])]
        start = [*self.compiler, "-O1", *(f"-I{folder}" for folder in folders), *sources]
        if self.is_microsofts:
            return [*start, "-nologo", "-std:c11", "-LD", f"-Fe{self.library}"]
        return [*start, "-o", self.library, *_OPTIONS[self.system]]


def jni_include() -> Path | None:
    """The folder of `jni.h`, in $JAVA_HOME or in the JDK of the `javac` on the path."""
    homes = [Path(home)] if (home := os.environ.get("JAVA_HOME")) else []
    if javac := shutil.which("javac"):
        homes.append(Path(javac).resolve().parents[1])
    folders = (home.absolute() / "include" for home in homes)
    return next((folder for folder in folders if (folder / "jni.h").is_file()), None)


def _compiler() -> list[str]:
    names, cure = _COMPILERS[sys.platform]
    options: list[str] = []
    if chosen := os.environ.get("CC", "").strip():
        escaped = chosen.replace("\\", "\\\\") if sys.platform == "win32" else chosen
        name, *options = [chosen] if shutil.which(chosen) else shlex.split(escaped)
        names = [name]
    if (found := next(filter(None, map(shutil.which, names)), None)) is None:
        raise UnsupportedError(
            f"no C compiler: {' or '.join(map(repr, names))} was not found. {cure}, or set CC. "
            "Only the C library needs one"
        )
    return [str(Path(found).absolute()), *options]


def _libpython() -> Path:
    if sys.platform == "win32":
        import _winapi

        return Path(_winapi.GetModuleFileName(sys.dllhandle))
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}{Path(LIBRARY).suffix}"
    folder = Path(sysconfig.get_config_var("LIBDIR"))
    if not (found := sorted(folder.glob(f"{name}*"))):
        raise UnsupportedError(
            f"{name} is not in {folder}; on Debian install python3-dev, "
            "or use a Python that was built with --enable-shared"
        )
    return found[-1]
