"""Runs kernels on PyTorch's threads. A whole list of launches costs one parallel region.

A launch is cut into tasks. Threads draw task numbers from one counter that runs through the
list, and a task starts once every task of the launches before its own has finished.
"""

import ctypes
import os
import struct
import sys
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from llvmlite import ir

from ..torch_internals import extension_path
from . import isa
from .compiler import Specialization, entry_point
from .language import ADDRESS, I64, Builder, Pointer, Value, Variable

_DRAWN, _FINISHED, _TOTAL, _HEADER = 0, 16, 32, 40  # the counters have cache lines of their own
_CODE, _FIRST_TASK, _TASKS, _WAITS_FOR, _NEXT, _ARGUMENTS = range(6)
_OMP_PAUSE_SOFT = 1


class Launch(NamedTuple):
    code: int
    tasks: int
    words: list[int]
    tensors: Sequence[Any]  # held so that the addresses in `words` stay valid
    independent: bool = False  # of the launch before it, so that both may run at once


class Kernel:
    """Decorates `def name(k: Builder, arguments..., *, constants...)`.

    `name(tasks, arguments..., constants...)` then makes a `Launch`. Contiguous tensors arrive as
    `Pointer`s and numbers as `Value`s; None and the constants specialize the code.
    """

    def __init__(self, source: Callable[..., None]) -> None:
        self.source = source

    def __call__(self, tasks: int, *arguments: Any, **constants: Any) -> Launch:
        types: list[Any] = []
        words = []
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                if not argument.is_cpu:
                    raise ValueError(f"a CPU kernel got a tensor that is on {argument.device}")
                types.append(argument.dtype)
                words.append(argument.data_ptr())
            elif isinstance(argument, float):
                types.append(float)
                words.append(int.from_bytes(struct.pack("<f", argument), "little"))
            else:
                types.append(None if argument is None else int)
                words.append(argument or 0)
        name = isa.selected().name
        kernel = Specialization(self.source, tuple(types), tuple(constants.items()), name)
        return Launch(entry_point(kernel), tasks, words, arguments)


def _work(k: Builder) -> None:
    program = k.arguments

    def increment(counter: int) -> Value:
        return Value(k, k.ir.atomic_rmw("add", (program + counter).ir, I64(1), "acq_rel"))

    def finished() -> Value:
        return Value(k, k.ir.load_atomic((program + _FINISHED).ir, "acquire", 8, typ=I64))

    total = program[_TOTAL]
    task, offset = Variable(increment(_DRAWN)), Variable(k.constant(_HEADER, I64))
    for _ in k.repeat(lambda: task.value < total):
        for _ in k.repeat(lambda: _last_task(program + offset.value) < task.value):
            offset.value = (program + offset.value)[_NEXT]
        launch = program + offset.value
        for _ in k.repeat(lambda launch=launch: finished() < launch[_WAITS_FOR]):  # type: ignore[misc]
            if "avx2" in k.isa.features:
                k.call("llvm.x86.sse2.pause", ir.VoidType())
        signature = ir.FunctionType(ir.VoidType(), [ADDRESS, I64, I64])
        code = k.ir.inttoptr(launch[_CODE].ir, signature.as_pointer())
        number = task.value - launch[_FIRST_TASK]
        k.ir.call(code, [(launch + _ARGUMENTS).ir, number.ir, launch[_TASKS].ir])
        increment(_FINISHED)
        task.value = increment(_DRAWN)


def _last_task(launch: Pointer) -> Value:
    return launch[_FIRST_TASK] + launch[_TASKS] - 1


@cache
def _openmp_parallel() -> Callable[..., None] | None:
    """PyTorch's own OpenMP entry point: a second pool would fight its threads for the cores."""
    if sys.platform != "linux":
        return None
    library = ctypes.CDLL(extension_path())
    parallel = getattr(library, "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    # A forked child would wait forever for threads that it did not inherit. Both start new ones.
    if end_threads := getattr(library, "omp_pause_resource_all", None):
        os.register_at_fork(before=lambda: end_threads(_OMP_PAUSE_SOFT))
    return parallel


@cache
def _python_threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "ailia-kernels")


class Program:
    """Launches in the form that the workers read. It can be run again and again."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches = launches
        self._words = words = array("q", bytes(8 * _HEADER))
        first = waits_for = 0
        for launch in launches:
            waits_for = waits_for if launch.independent else first
            end = len(words) + _ARGUMENTS + len(launch.words)
            words.extend([launch.code, first, launch.tasks, waits_for, end, *launch.words])
            first += launch.tasks
        words[_TOTAL] = first
        self._worker = entry_point(Specialization(_work, (), (), isa.selected().name))

    def __call__(self) -> None:
        self._words[_DRAWN] = self._words[_FINISHED] = 0
        address = self._words.buffer_info()[0]
        threads = torch.get_num_threads() if self._words[_TOTAL] > 1 else 1
        if parallel := _openmp_parallel():
            parallel(self._worker, address, threads, 0)
            return
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._worker)
        others = [_python_threads(threads).submit(work, address) for _ in range(threads - 1)]
        try:
            work(address)
        finally:
            for other in others:
                other.result()


class Recorder(Protocol):
    def add_launches(self, launches: Sequence[Launch]) -> None: ...
    def give_up(self) -> None: ...


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def run(*launches: Launch) -> None:
    if recording := recorder.get():
        recording.add_launches(launches)
    Program(launches)()


def tasks_for(work: int, per_task: int, most: int) -> int:
    """A task count that keeps every thread busy, unless the work is too small to share."""
    threads = torch.get_num_threads()
    if work * 16 < per_task:
        return 1
    return max(1, min(most, threads * -(-work // (per_task * threads))))
