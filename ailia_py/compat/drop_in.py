"""Serves `import ailia_llm` in one process. No package of that name is ever installed."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from ailia_py.errors import StateError

__all__ = ["STRICT_VARIABLE", "install_drop_in"]

STRICT_VARIABLE = "AILIA_PY_STRICT"

_NAME = "ailia_llm"
_ORIGIN = "ailia-py"


def install_drop_in(strict: bool | None = None) -> ModuleType:
    """From now on, `import ailia_llm` gives ailia-py's classes, structs and constants.

    With `strict`, they take only what the vendor's binding takes, and fail as it does. None keeps
    an earlier call's choice; at first it is strict only under `ailia-py exec --strict`. Names that
    were already imported from the module keep their values.
    """
    if (module := sys.modules.get(_NAME)) is None:
        sys.modules[_NAME] = module = module_from_spec(ModuleSpec(_NAME, None, origin=_ORIGIN))
        _serve(module, os.environ.get(STRICT_VARIABLE) == "1")
    elif getattr(module.__spec__, "origin", None) != _ORIGIN:
        raise StateError(f"another {_NAME} is already imported; call install_drop_in() before that")
    if strict is not None:
        _serve(module, strict)
    return module


def _serve(module: ModuleType, strict: bool) -> None:
    source = import_module("ailia_py.compat.strict" if strict else "ailia_py")
    names = [name for name in source.__all__ if strict or name.startswith(("AiliaLLM", "AILIA"))]

    def find(name: str) -> Any:  # on first use, so that a script can set PyTorch's variables first
        if name not in names:
            raise AttributeError(f"module {_NAME!r} has no attribute {name!r}")
        return getattr(source, name)

    for name in getattr(module, "__all__", ()):  # an undone `monkeypatch` leaves the old value
        vars(module).pop(name, None)
    vars(module).update(__all__=names, __getattr__=find, __dir__=names.copy)
