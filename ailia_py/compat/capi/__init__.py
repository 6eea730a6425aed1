"""ailia's 32 C functions, called like those of a `ctypes.CDLL`.

    handle = ctypes.c_void_p()
    capi.ailiaLLMCreate(ctypes.byref(handle))

Each is a real C function pointer, whose `argtypes` and `restype` are set and may be replaced.
"""

import ctypes
from typing import Any

from ailia_py.compat.capi.signatures import SIGNATURES, Signature

_SIGNATURES = {signature.name: signature for signature in SIGNATURES}
_SCALARS = {
    "void ": None,
    "int ": ctypes.c_int,
    "unsigned int ": ctypes.c_uint,
    "float ": ctypes.c_float,
}
_STRINGS = {
    "char *": ctypes.c_char_p,
    "const char *": ctypes.c_char_p,
    "const wchar_t *": ctypes.c_wchar_p,
}

__all__ = sorted(_SIGNATURES)


def __getattr__(name: str) -> Any:
    if name not in _SIGNATURES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, _function_pointer(_SIGNATURES[name]))


def __dir__() -> list[str]:
    return __all__


def _function_pointer(signature: Signature) -> Any:
    from ailia_py.compat.capi.boundary import entry_point  # the structs need none of it

    kinds = [signature.result, *(parameter.type for parameter in signature.parameters)]
    received: list[Any] = [_SCALARS.get(kind, ctypes.c_void_p) for kind in kinds]
    function: Any = ctypes.CFUNCTYPE(*received)(entry_point(signature))
    function.restype, *function.argtypes = map(_STRINGS.get, kinds, received)
    return function
