"""The ailia LLM runtime in pure Python: GGUF models as PyTorch modules.

Each name is imported when it is first used, so that `ailia-py --help` does not wait for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .engine import Engine as Engine
    from .engine import KVCache as KVCache
    from .engine import Sampling as Sampling
    from .errors import AiliaError as AiliaError
    from .models import load_model as load_model
    from .projectors import load_projector as load_projector

_EXPORTS = {
    "engine": ["Engine", "KVCache", "Sampling"],
    "errors": ["AiliaError"],
    "models": ["load_model"],
    "projectors": ["load_projector"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
