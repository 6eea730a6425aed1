"""Runs kernels on PyTorch's threads. A whole list of launches costs one parallel region.

A launch is cut into tasks. Threads draw task numbers from one counter that runs through the
list, and a task starts once every task of the launches before its own has finished.
"""

import struct
from array import array
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from llvmlite import ir

from . import isa, openmp
from .compiler import Specialization, entry_point
from .language import ADDRESS, I32, I64, Builder, Pointer, Value, Variable

_DRAWN, _FINISHED, _TOTAL, _YIELD, _HEADER = 0, 16, 32, 33, 40  # a cache line for each counter
_CODE, _FIRST_TASK, _TASKS, _WAITS_FOR, _NEXT, _ARGUMENTS = range(6)
_SPINS = 1000  # before a waiting thread offers its core to others
_ARM_YIELD = 1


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


def _work(k: Builder, *, data_argument: int) -> None:
    data = k.ir.function.args[data_argument]
    program = Pointer(k, k.ir.inttoptr(data, ADDRESS) if data_argument else data, torch.int64)

    def increment(counter: int) -> Value:
        return Value(k, k.ir.atomic_rmw("add", (program + counter).ir, I64(1), "acq_rel"))

    def read(counter: int) -> Value:
        return Value(k, k.ir.load_atomic((program + counter).ir, "acquire", 8, typ=I64))

    def wait_for(launch: Pointer) -> None:
        spins = Variable(k.constant(0, I64))
        for _ in k.repeat(lambda: read(_FINISHED) < launch[_WAITS_FOR]):
            _relax(k)
            spins.value += 1
            with k.when(spins.value > _SPINS):  # the awaited thread may need this very core
                _call(k, program[_YIELD])

    total = program[_TOTAL]
    task, offset = Variable(increment(_DRAWN)), Variable(k.constant(_HEADER, I64))
    for _ in k.repeat(lambda: task.value < total):
        for _ in k.repeat(lambda: _end(program + offset.value) < task.value + 1):
            offset.value = (program + offset.value)[_NEXT]
        launch = program + offset.value
        wait_for(launch)
        number = task.value - launch[_FIRST_TASK]
        _call(k, launch[_CODE], launch + _ARGUMENTS, number, launch[_TASKS])
        increment(_FINISHED)
        # Wait before drawing: a thread that lost its core with a task in hand would stop them all.
        with k.when((read(_DRAWN) + 1 > _end(launch)) & (_end(launch) < total)):
            wait_for(program + launch[_NEXT])
        task.value = increment(_DRAWN)


def _end(launch: Pointer) -> Value:
    return launch[_FIRST_TASK] + launch[_TASKS]


def _call(k: Builder, address: Value, *arguments: Value | Pointer) -> None:
    operands = [argument.ir for argument in arguments]
    signature = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    k.ir.call(k.ir.inttoptr(address.ir, signature.as_pointer()), operands)


def _relax(k: Builder) -> None:
    """Tells the processor that this loop only waits."""
    if "avx2" in k.isa.features:
        k.call("llvm.x86.sse2.pause", ir.VoidType())
    elif "neon" in k.isa.features:
        k.call("llvm.aarch64.hint", ir.VoidType(), k.constant(_ARM_YIELD, I32))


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
        words[_TOTAL], words[_YIELD] = first, openmp.yield_function()
        self._pool = openmp.pool()
        constants = (("data_argument", self._pool.data_argument),)
        self._worker = entry_point(Specialization(_work, (), constants, isa.selected().name))

    def __call__(self) -> None:
        self._words[_DRAWN] = self._words[_FINISHED] = 0
        threads = torch.get_num_threads() if self._words[_TOTAL] > 1 else 1
        self._pool.run(self._worker, self._words.buffer_info()[0], threads)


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
