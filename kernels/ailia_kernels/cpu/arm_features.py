"""Asks the operating system what a 64-bit Arm processor has.

LLVM does not tell: it reports neither `dotprod` nor `i8mm` on Linux, and nothing on macOS.
"""

import ctypes
import sys
from typing import Any, NamedTuple

_AT_HWCAP, _AT_HWCAP2 = 16, 26


class _Feature(NamedTuple):
    """How each system names a feature."""

    hwcap: tuple[int, int]  # Linux: an entry of the auxiliary vector, and its bit
    sysctl: bytes  # macOS
    processor_feature: int  # Windows: a PF_ARM_* constant


# By LLVM's names.
_FEATURES = {
    "lse": _Feature((_AT_HWCAP, 8), b"hw.optional.arm.FEAT_LSE", 34),
    "dotprod": _Feature((_AT_HWCAP, 20), b"hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": _Feature((_AT_HWCAP2, 13), b"hw.optional.arm.FEAT_I8MM", 66),
}


def _on_linux(libc: Any, feature: _Feature) -> bool:
    libc.getauxval.argtypes, libc.getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    entry, bit = feature.hwcap
    return bool(libc.getauxval(entry) >> bit & 1)


def _on_macos(libc: Any, feature: _Feature) -> bool:
    value, size = ctypes.c_int32(), ctypes.c_size_t(4)
    pointers = ctypes.byref(value), ctypes.byref(size)
    failed = libc.sysctlbyname(feature.sysctl, *pointers, None, ctypes.c_size_t(0))
    return bool(value.value and not failed)


def _on_windows(kernel32: Any, feature: _Feature) -> bool:
    return bool(kernel32.IsProcessorFeaturePresent(feature.processor_feature))


_SYSTEMS = {
    "linux": (None, _on_linux),
    "darwin": (None, _on_macos),
    "win32": ("kernel32", _on_windows),
}


def arm_features() -> set[str]:
    """The features that the kernels can use. Only for a process that runs on 64-bit Arm."""
    if sys.platform not in _SYSTEMS:
        return {"neon"}
    path, has = _SYSTEMS[sys.platform]
    library = ctypes.CDLL(path)
    return {"neon", *(name for name, feature in _FEATURES.items() if has(library, feature))}
