"""`import ailia` under `ailia-py exec`: the two functions that the vendor's LLM binding calls.

An installed ailia SDK is used instead. An import within a `try` still fails: such a program can do
without the SDK, and would go on to use much more of it than is here, as the vendor's samples do.
"""

import dis
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def get_version() -> str:
    """It names no time licence, so the binding fetches none."""
    return "0.0.0 (ailia-py)"


def check_and_download_license() -> None:
    """ailia-py needs no licence."""


def __getattr__(name: str) -> None:
    raise AttributeError(f"ailia.{name} needs the vendor's ailia SDK, which is not installed")


def _is_import_guarded() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("importlib"):
        frame = frame.f_back
    handlers = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return any(each.start <= frame.f_lasti < each.end for each in handlers)


_elsewhere = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
if (_sdk := PathFinder.find_spec("ailia", _elsewhere)) and _sdk.loader:
    sys.modules["ailia"] = module_from_spec(_sdk)
    _sdk.loader.exec_module(sys.modules["ailia"])
elif _is_import_guarded():
    raise ModuleNotFoundError("No module named 'ailia'", name="ailia")
