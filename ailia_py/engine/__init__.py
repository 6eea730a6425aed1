"""The KV cache, prefill and decode, sampling, speculation, batching and the reply loop.

Each name is imported when it is first used: `Sampling` and `Reply` do not need PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cache import KVCache as KVCache
    from .engine import Engine as Engine
    from .generation import Generation as Generation
    from .reply import Logprobs as Logprobs
    from .reply import Reply as Reply
    from .reply import Update as Update
    from .reply import Usage as Usage
    from .sampling import Sampler as Sampler
    from .sampling_params import Sampling as Sampling

_MODULE_OF = {
    "Engine": "engine",
    "Generation": "generation",
    "KVCache": "cache",
    "Logprobs": "reply",
    "Reply": "reply",
    "Sampler": "sampling",
    "Sampling": "sampling_params",
    "Update": "reply",
    "Usage": "reply",
}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
