"""Each system's answers about an Arm processor, from C functions that stand in for its own.

`.ci/platforms-arm` asks the real Linux functions, under qemu.
"""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int32, c_size_t, c_ulong, c_void_p
from itertools import combinations
from types import SimpleNamespace

import pytest

from ailia_kernels.cpu import arm_features, isa

FEATURES = ("lse", "dotprod", "i8mm")


def linux(has):
    """Every other bit is set, so that a wrong one shows. They are from `asm/hwcap.h`."""
    hwcap = 2**32 - 1 - (("lse" not in has) << 8) - (("dotprod" not in has) << 20)
    entries = {16: hwcap, 26: 2**32 - 1 - (("i8mm" not in has) << 13)}
    return {None: SimpleNamespace(getauxval=CFUNCTYPE(c_ulong, c_ulong)(entries.get))}


def macos(has, knows_the_rest=True):
    names = {b"FEAT_LSE": "lse", b"FEAT_DotProd": "dotprod", b"FEAT_I8MM": "i8mm"}

    @CFUNCTYPE(c_int, c_char_p, POINTER(c_int32), POINTER(c_size_t), c_void_p, c_size_t)
    def sysctlbyname(name, value, size, new, new_size):
        feature = names.get(name.removeprefix(b"hw.optional.arm."))
        if not feature or size[0] != 4 or new or not (knows_the_rest or feature in has):
            return -1
        value[0] = feature in has
        return 0

    return {None: SimpleNamespace(sysctlbyname=sysctlbyname)}


def older_macos(has):
    return macos(has, knows_the_rest=False)


def windows(has):
    absent = {n for n, name in zip((34, 43, 66), FEATURES, strict=True) if name not in has}
    present = CFUNCTYPE(c_int, ctypes.c_uint32)(lambda number: number not in absent)
    return {"kernel32": SimpleNamespace(IsProcessorFeaturePresent=present)}


def runnable(monkeypatch, platform, triple, libraries):
    with monkeypatch.context() as patch:
        patch.setattr(arm_features, "sys", SimpleNamespace(platform=platform))
        patch.setattr(ctypes, "CDLL", libraries.__getitem__)
        patch.setattr(isa.binding, "get_process_triple", lambda: triple)
        patch.setattr(isa.binding, "get_host_cpu_features", lambda: {"neon": True, "avx2": False})
        return arm_features.arm_features(), isa.runnable.__wrapped__()


@pytest.mark.parametrize(
    ("platform", "triple", "system"),
    [
        ("linux", "aarch64-unknown-linux-gnu", linux),
        ("darwin", "arm64-apple-darwin23.6.0", macos),
        ("darwin", "arm64-apple-darwin23.6.0", older_macos),
        ("win32", "aarch64-pc-windows-msvc", windows),
    ],
)
def test_the_system_decides_which_kernels_run(monkeypatch, platform, triple, system):
    best = {FEATURES: ["arm-i8mm", "arm-sdot"], FEATURES[:2]: ["arm-sdot"]}
    for has in (each for count in range(4) for each in combinations(FEATURES, count)):
        found = runnable(monkeypatch, platform, triple, system(has))
        assert found == ({"neon", *has}, [*best.get(has, []), "portable"])


def test_an_unknown_system_gets_the_portable_kernels(monkeypatch):
    assert runnable(monkeypatch, "sunos5", "aarch64-pc-solaris", {}) == ({"neon"}, ["portable"])


def test_an_x86_python_on_an_arm_machine_gets_no_arm_kernels(monkeypatch):
    assert runnable(monkeypatch, "darwin", "x86_64-apple-darwin", macos(FEATURES))[1] == [
        "portable"
    ]
