"""`ailia-py exec`."""

import ctypes
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ailia_py import compat
from ailia_py.compat.bundled import bundled_copies, is_java
from ailia_py.compat.capi.library import cached_library, jni_include
from ailia_py.compat.drop_in import STRICT_VARIABLE, install_drop_in
from ailia_py.errors import AiliaError, FileAccessError, StateError, UnsupportedError

__all__ = ["SETTINGS", "command"]

# Options after the command are its own, and those in its place, such as -m, are Python's.
SETTINGS = {"context_settings": {"allow_interspersed_args": False, "ignore_unknown_options": True}}

_SERVED = Path(compat.__file__).with_name("served")
_LIBRARY_PATH = "-Djava.library.path="
_RUNNERS = {".dart": "dart", ".jar": "java -jar", ".java": "java", ".ps1": "powershell -File"}
if sys.platform != "win32":
    _RUNNERS[".exe"] = "mono"
_LOADER_PATHS = {"win32": "PATH", "darwin": "DYLD_LIBRARY_PATH"}
_UNCOMPILED = {".c", ".cc", ".cpp", ".cs", ".kt"}


def command(
    script: Annotated[str, typer.Argument(metavar="COMMAND")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...")] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="In Python, fail where the vendor's binding would.")
    ] = False,
) -> None:
    """Run a command with ailia-py in place of the vendor's library, and exit with its status.

    The command is a Python script, `-m MODULE`, or any program: `java`, `mono`, `dart`, a binary.
    """
    arguments = arguments or []
    script = os.path.expanduser(script)  # noqa: PTH111  (Windows's shells leave the tilde)
    if script.startswith("-") and not Path(script).is_file():
        script, arguments = sys.executable, [script, *arguments]
    _refuse_other_languages(Path(script))
    is_script = Path(script).is_file() and _is_python_source(Path(script))
    program = Path(script) if is_script else _find(script)
    library = _serve_library(needed=not _starts_python(program))
    _prepend("PYTHONPATH", _SERVED)
    if strict:
        os.environ[STRICT_VARIABLE] = "1"
    if is_script:
        if library:  # this process has read its search path already, but finds what is loaded
            ctypes.CDLL(str(library))
        _run_script(script, arguments)
        return
    if library:
        _refuse_bundled(program, arguments, library)
        if is_java(program):
            arguments = _for_java(arguments, library)
    _become(program, [script, *arguments])


def _refuse_other_languages(path: Path) -> None:
    """A file that the system cannot start would be taken for Python, or fail without a cause."""
    if not path.is_file() or path.suffix not in {*_RUNNERS, *_UNCOMPILED}:
        return
    with path.open("rb") as file:
        if file.read(4).startswith((b"#!", b"\x7fELF")):
            return
    if path.suffix in _UNCOMPILED:
        raise UnsupportedError(f"cannot run '{path}': compile it, and give the program")
    whole = f"ailia-py exec {_RUNNERS[path.suffix]} {_quoted(path)}"
    raise UnsupportedError(f"cannot run '{path}' by itself; try: {whole}")


def _quoted(path: Path) -> str:
    return subprocess.list2cmdline([path]) if sys.platform == "win32" else shlex.quote(str(path))


def _starts_python(program: Path) -> bool:
    """On Windows the launcher `py` is a binary, and so is a package's command, such as `pytest`."""
    name = program.name.lower()
    is_installed = name.endswith(".exe") and program.parent == Path(sysconfig.get_path("scripts"))
    return is_installed or name.startswith(("python", "py.exe")) or _is_python_source(program)


def _is_python_source(path: Path) -> bool:
    if path.suffix == ".py":
        return True
    if path.suffix.lower() in (".bat", ".cmd"):
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return b"python" in start.splitlines()[0] if start.startswith(b"#!") else b"\0" not in start


def _find(name: str) -> Path:
    if found := shutil.which(name) or shutil.which(f"./{name}"):
        return Path(found).absolute()
    cause = "it is not executable" if Path(name).is_file() else "there is no such file or command"
    raise FileAccessError(f"cannot run '{name}': {cause}")


def _serve_library(needed: bool) -> Path | None:
    """Put the library where loaders, linkers and compilers look. Python can do without it."""
    try:
        library = cached_library()
        if {os.pathsep, ";"} & set(str(library)):
            raise UnsupportedError(f"'{library}' cannot be on a search path; set AILIA_PY_CACHE")
    except AiliaError:
        if needed:
            raise
        return None
    variables = [_LOADER_PATHS.get(sys.platform, "LD_LIBRARY_PATH"), "LIBRARY_PATH", "CPATH"]
    if sys.platform == "win32":  # Visual Studio's. Where they are unset, clang finds its own way
        variables += [name for name in ("LIB", "INCLUDE") if name in os.environ]
    for variable in variables:
        _prepend(variable, library.parent)
    return library


def _prepend(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _refuse_bundled(program: Path, arguments: list[str], library: Path) -> None:
    if copies := [str(path) for path in bundled_copies(program, arguments)]:
        mend = "; ".join(shlex.join(["ln", "-sfb", str(library), path]) for path in copies)
        if sys.platform != "linux":
            mend = f"copy '{library}' over " + " and ".join(f"'{path}'" for path in copies)
        raise StateError(
            f"{program.name} would load '{copies[0]}' ahead of our library. Replace it: {mend}"
        )


def _for_java(arguments: list[str], library: Path) -> list[str]:
    """A `java.library.path` of the command's own hides the search path."""
    if not jni_include():
        raise UnsupportedError(
            "Java's entry points need a JDK to build; install one, or set JAVA_HOME"
        )
    ours = f"{os.pathsep}{library.parent}"
    return [each + ours if each.startswith(_LIBRARY_PATH) else each for each in arguments]


def _become(program: Path, words: list[str]) -> NoReturn:
    """Replace this process, so that the command has its signals, streams and status."""
    if sys.platform == "win32":  # which cannot: its `execv` would return to the shell at once
        for number in signal.SIGINT, signal.SIGBREAK:  # the console tells the command too
            signal.signal(number, lambda *_: None)
        raise typer.Exit(ctypes.c_int(subprocess.call([program, *words[1:]])).value)
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, words)


def _run_script(script: str, arguments: list[str]) -> None:
    """In this process, where the drop-in wins even over an `ailia_llm` beside the script."""
    install_drop_in()
    sys.argv = [script, *arguments]
    sys.path[:0] = str(Path(script).resolve().parent), str(_SERVED)
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        # The script's failure is shown as Python would show it, without our frames.
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        raise typer.Exit(1) from None
