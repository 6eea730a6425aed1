"""Serves `import ailia_llm` in one process. No package of that name is ever installed."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from ailia_py.errors import StateError

__all__ = ["install_drop_in"]

_NAME = "ailia_llm"
_ORIGIN = "ailia-py"


def install_drop_in() -> ModuleType:
    """From now on, `import ailia_llm` gives ailia-py's classes, structs and constants."""
    if (present := sys.modules.get(_NAME)) is None:
        sys.modules[_NAME] = present = _module()
    elif getattr(present.__spec__, "origin", None) != _ORIGIN:
        raise StateError(f"another {_NAME} is already imported; call install_drop_in() before that")
    return present


def _module() -> ModuleType:
    package = import_module("ailia_py")
    names = [name for name in package.__all__ if name.startswith(("AiliaLLM", "AILIA"))]

    def find(name: str) -> Any:  # on first use, so that a script can set PyTorch's variables first
        if name not in names:
            raise AttributeError(f"module {_NAME!r} has no attribute {name!r}")
        return getattr(package, name)

    module = module_from_spec(ModuleSpec(_NAME, None, origin=_ORIGIN))
    vars(module).update(__all__=names, __getattr__=find, __dir__=names.copy)
    return module
