"""A kernel's PTX, ready to run on memory of this process."""

import ctypes
import itertools
import struct
from functools import cache
from pathlib import Path

import numpy as np

from . import arithmetic, collective, machine, memory, native
from .operands import Operand
from .parse import Kernel, UnknownInstruction

# The layout of `Instruction` in machine.py.
_INSTRUCTION = struct.Struct(f"Q4i{machine.MOST_OPERANDS}i")
_FAMILIES = (arithmetic, machine.PLAIN), (memory, machine.PLAIN), (collective, machine.COLLECTIVE)


class Fault(RuntimeError):
    """What a card would trap on, or what would give wrong results on one."""


class _Report(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("at", "block", "warp", "lane")),
        ("message", ctypes.c_char * 200),
    )


@cache
def _translate(opcode, widths):
    """The kind of an instruction with such operands, and its C function if it has one."""
    if (kind := machine.control(opcode)) is not None and (
        kind != machine.BARRIER or len(widths) == 1
    ):
        return kind, None
    index = itertools.count()
    operands = [[Operand(next(index), bits) for bits in operand] for operand in widths]
    for family, kind in _FAMILIES:
        if body := family.translate(opcode, operands):
            head = "void FUNCTION(Warp *restrict warp, u32 mask, const s32 *operands)"
            registers = " ".join(each.declaration() for operand in operands for each in operand)
            return kind, f"// {opcode}\n{head} {{\n{registers}\n{body}\n}}"
    raise UnknownInstruction(f"{opcode}, with operands of {widths} bits")


def _merged(ranges):
    """As `Range` in machine.py."""
    merged = []
    for start, stop in sorted(ranges):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        elif start < stop:
            merged.append([start, stop, 0])
    return merged


def _bits(value, type):
    if isinstance(value, float):
        return int.from_bytes(struct.pack("<d" if "64" in type else "<f", value), "little")
    return value % 2**64


class Program:
    def __init__(self, ptx, shared_bytes=0):
        self.kernel, self.shared_bytes = Kernel(ptx), shared_bytes
        instructions = self.kernel.instructions
        forms = [
            _translate(each.opcode, tuple(tuple(x.bits for x in xs) for xs in each.operands))
            for each in instructions
        ]
        sources = list({source for _, source in forms if source})
        self._launch, *functions = native.functions([machine.SCHEDULER, *sources])
        addresses = (ctypes.cast(each, ctypes.c_void_p).value for each in functions)
        runs = dict(zip(sources, addresses, strict=True))
        self._code = b"".join(
            self._encode(instruction, kind, runs.get(source, 0))
            for instruction, (kind, source) in zip(instructions, forms, strict=True)
        )
        self._constants = [(*x, value) for (value, _), x in self.kernel.constants.items()]

    def _encode(self, instruction, kind, run):
        guard = instruction.guard.offset if instruction.guard else -1
        target = self.kernel.labels[instruction.label] if instruction.label else 0
        offsets = [register.offset for operand in instruction.operands for register in operand]
        offsets += [0] * (machine.MOST_OPERANDS - len(offsets))
        return _INSTRUCTION.pack(run, kind, guard, instruction.negated, target, *offsets)

    def run(self, grid, arguments, ranges):
        """`arguments` are numbers and addresses. It may touch only `ranges`, each (start, stop)."""
        kernel, report = self.kernel, _Report()
        # Triton adds pointers to scratch memory, which our kernels do not use.
        values = itertools.chain(arguments, itertools.repeat(0))
        given = zip(kernel.parameters.values(), values, strict=False)
        uniforms = [(*register, _bits(value, type)) for (type, register), value in given]
        uniforms, ranges, grid = (
            np.array(table, np.uint64)
            for table in (uniforms + self._constants, _merged(ranges), (*grid, 1, 1)[:3])
        )
        numbers = [
            *(kernel.file_bytes, uniforms.ctypes.data, len(uniforms)),
            *(ranges.ctypes.data, len(ranges), grid.ctypes.data),
            *(kernel.threads // 32, self.shared_bytes),
        ]
        self._launch(self._code, *map(ctypes.c_uint64, numbers), ctypes.byref(report))
        if report.message:
            raise Fault(self._describe(report))

    def _describe(self, report):
        instruction, where = self.kernel.instructions[report.at], self.kernel.name
        if instruction.place:
            file, line = instruction.place
            where += f" ({Path(self.kernel.files[file]).name}:{line})"
        who = f"block {report.block}, warp {report.warp}"
        who += f", lane {report.lane}" if report.lane < 32 else ""
        return f"{report.message.decode()}; {who} of {where}: {' '.join(instruction.text.split())}"
