"""The script, trace and model map that are in force in this process."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ailia_loaders.text_file import MAX_TEXT_BYTES
from ailia_py.compat.scripting.calls import Call
from ailia_py.errors import ScriptError

if TYPE_CHECKING:  # imported where a variable asks for them: most processes have none
    from ailia_py.compat.scripting.model_map import ModelMap
    from ailia_py.compat.scripting.script import Script

__all__ = [
    "MODEL_MAP",
    "SCRIPT",
    "TRACE",
    "Harness",
    "current",
    "read_variables",
    "stamp_of",
    "using",
    "variable",
]

SCRIPT, TRACE, MODEL_MAP = "AILIA_PY_SCRIPT", "AILIA_PY_TRACE", "AILIA_PY_MODEL_MAP"
_LONGEST_VARIABLE = 1 << 15  # on Windows


@dataclass(frozen=True, eq=False)
class Harness:
    """`listener` is given each call once it has returned."""

    script: "Script | None" = None
    listener: Callable[[Call], None] | None = None
    model_map: "ModelMap | None" = None


@dataclass
class _State:
    chosen: list[Harness] = field(default_factory=list)  # by `using`
    harness: Harness = field(default_factory=Harness)  # of the variables
    values: tuple[str, ...] = ("", "", "")
    script_path: Path | None = None
    script_stamp: object = None


_state, _lock = _State(), threading.RLock()


@contextmanager
def using(harness: Harness) -> Iterator[None]:
    """Within the block, all threads use `harness`, whatever the variables say."""
    _state.chosen.append(harness)
    try:
        yield
    finally:
        _state.chosen.remove(harness)


def current() -> Harness:
    return [_state.harness, *_state.chosen][-1]


def read_variables(look_at_script: bool = False) -> None:
    """Follow the variables if they have changed; with `look_at_script`, a saved script too."""
    with _lock:
        if _state.chosen:
            return
        values = tuple(map(variable, (SCRIPT, TRACE, MODEL_MAP)))
        if values != _state.values:
            path = _path(values[0]) if values[0] else None
        elif look_at_script and stamp_of(_state.script_path) not in (None, _state.script_stamp):
            path = _state.script_path
        else:
            return
        stamp = stamp_of(path)
        _state.harness = Harness()  # a faulty script must not leave the last one in force
        _state.values = ()
        _state.harness = _harness(path, *values[1:])
        _state.values, _state.script_path, _state.script_stamp = values, path, stamp


def variable(name: str) -> str:
    """`os.environ` is a copy, which misses the `setenv` of a C host's test."""
    if sys.platform == "win32":
        value = ctypes.create_unicode_buffer(_LONGEST_VARIABLE)
        ctypes.windll.kernel32.GetEnvironmentVariableW(name, value, len(value))
        return value.value
    return os.fsdecode(_getenv()(name.encode()) or b"")


@cache
def _getenv() -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))


def _path(value: str) -> Path:
    return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111  (Path's raises on ~typo)


def stamp_of(path: Path | None) -> object:
    """It changes when the file is saved, even twice in a tick. None for a pipe or a lost file."""
    with suppress(OSError):
        if path is not None and path.is_file():
            with path.open("rb") as file:
                return path.stat().st_mtime_ns, hash(file.read(MAX_TEXT_BYTES))
    return None


def _harness(script_path: Path | None, trace_name: str, map_value: str) -> Harness:
    script = listener = model_map = None
    with suppress(OSError):
        if script_path and trace_name and script_path.samefile(_path(trace_name)):
            raise ScriptError(f"{SCRIPT} and {TRACE} are the same file; give the trace its own")
    if script_path:
        from ailia_py.compat.scripting.script import Script

        script = Script(str(script_path)).read(script_path)
    elif map_value:
        from ailia_py.compat.scripting.model_map import ModelMap

        model_map = ModelMap(map_value, MODEL_MAP)
    if trace_name:
        from ailia_py.compat.scripting.trace import TraceFile

        listener = TraceFile(_path(trace_name)).write
    return Harness(script, listener, model_map)
