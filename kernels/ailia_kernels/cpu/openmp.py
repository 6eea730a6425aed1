"""Enters PyTorch's own OpenMP threads: a second pool would fight them for the cores."""

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

from ..torch_internals import extension_path

_PAUSE_SOFT = 1
# Intel's, which PyPI's torch brings, then LLVM's under its two names.
_WINDOWS_RUNTIMES = ("libiomp5md.dll", "libomp.dll", "libomp140.x86_64.dll")


class Pool(NamedTuple):
    """`run(code, data, threads)` calls the function at address `code` on so many threads.

    That function finds `data` as its argument number `data_argument`.
    """

    name: str
    run: Callable[[int, int, int], None]
    data_argument: int = 0


class _Location(ctypes.Structure):
    """`ident_t` of LLVM's and Intel's runtimes."""

    _fields_ = (("flags", ctypes.c_int32 * 4), ("source", ctypes.c_char_p))


def gnu_pool(runtime: ctypes.CDLL) -> Pool:
    """Through GCC's entry point, which LLVM's runtime has too, except on Windows."""
    parallel = runtime.GOMP_parallel
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return Pool("GOMP_parallel", lambda code, data, threads: parallel(code, data, threads, 0))


def kmp_pool(runtime: ctypes.CDLL) -> Pool:
    """Through the entry point of LLVM's and Intel's runtimes, which pass two thread ids first."""
    number, push, fork = (
        runtime[f"__kmpc_{name}"] for name in ("global_thread_num", "push_num_threads", "fork_call")
    )
    push.restype = fork.restype = None
    # The data is a variadic argument, which ctypes must find beyond the declared ones.
    fork.argtypes = [ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p]
    here = ctypes.pointer(_Location((0, 2, 0, 0), b";ailia_kernels;work;0;0;;"))

    def run(code: int, data: int, threads: int) -> None:
        push(here, number(here), threads)
        fork(here, 1, code, ctypes.c_void_p(data))

    return Pool("__kmpc_fork_call", run, data_argument=2)


@cache
def _python_threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "ailia-kernels")


def _run_on_python_threads(code: int, data: int, threads: int) -> None:
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code)
    others = [_python_threads(threads).submit(work, data) for _ in range(threads - 1)]
    try:
        work(data)
    finally:
        for other in others:
            other.result()


PYTHON_POOL = Pool("Python threads", _run_on_python_threads)


def _runtime() -> ctypes.CDLL | None:
    """A library in which the functions of PyTorch's OpenMP runtime are found."""
    if sys.platform != "win32":
        return ctypes.CDLL(extension_path())  # the search goes on in what it links to
    loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
    loaded.restype = ctypes.c_void_p
    found = (ctypes.CDLL(name, handle=loaded(name)) for name in _WINDOWS_RUNTIMES if loaded(name))
    return next(found, None)


@cache
def pool() -> Pool:
    """PyTorch's threads, or Python's where it was built without an OpenMP that can be entered."""
    runtime = _runtime()
    if runtime and sys.platform == "win32":
        return kmp_pool(runtime)
    if runtime is None or not hasattr(runtime, "GOMP_parallel"):
        return PYTHON_POOL
    # A forked child would wait forever for threads that it did not inherit. Both start new ones.
    if sys.platform == "linux" and hasattr(runtime, "omp_pause_resource_all"):
        os.register_at_fork(before=lambda: runtime.omp_pause_resource_all(_PAUSE_SOFT))
    return gnu_pool(runtime)


@cache
def yield_function() -> int:
    """The address of the system's function that lets another thread have this one's core."""
    if sys.platform == "win32":
        function = ctypes.WinDLL("kernel32").SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
