"""Compiles C functions, each one once: they are kept on disk, inside Triton's cache."""

import ctypes
import hashlib
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest
import triton

from . import arithmetic, global_memory, machine, operands, shared_memory

COMPILER = shutil.which("gcc")
needs_compiler = pytest.mark.skipif(not COMPILER, reason="executing PTX needs gcc")

_PRELUDE = machine.C + operands.C + arithmetic.C + global_memory.C + shared_memory.C
_FLAGS = ["-O2", "-march=native", "-ftree-vectorize", "-fvect-cost-model=dynamic", "-fPIC"]
_FLAGS += ["-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"]
_FLAGS += ["-fno-math-errno", "-fno-trapping-math"]


@cache
def folder():
    path = Path(triton.knobs.cache.dir) / "ptx-executor"
    path.mkdir(parents=True, exist_ok=True)
    return path


@cache
def _toolchain():
    """The compiler's macros name its version and the processor's features."""
    macros = subprocess.check_output([COMPILER, *_FLAGS, "-dM", "-E", "-"], input="", text=True)
    return _digest(f"{sorted(macros.splitlines())}{_FLAGS}{_PRELUDE}")


def _digest(text):
    return "f" + hashlib.sha256(text.encode()).hexdigest()[:24]


@cache
def _load(name):
    return ctypes.CDLL(folder() / f"{name}.so")[name]


def functions(sources):
    """The function called FUNCTION in each source. Those that are new share one compilation."""
    names = [_digest(_toolchain() + source) for source in sources]
    new = {
        name: source.replace("FUNCTION", name)
        for name, source in zip(names, sources, strict=True)
        if not (folder() / f"{name}.so").exists()
    }
    if new:
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            library = Path(scratch) / "library.so"
            command = [COMPILER, *_FLAGS, "-shared", "-o", library, "-xc", "-", "-lm"]
            subprocess.run(command, input=_PRELUDE + "\n".join(new.values()), text=True, check=True)
            for name in new:  # a rename, since other processes share the folder
                (link := library.with_name(name)).hardlink_to(library)
                link.replace(folder() / f"{name}.so")
    return [_load(name) for name in names]
