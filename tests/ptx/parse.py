"""Reads the PTX of one kernel into a list of instructions on numbered registers."""

import re
import struct
from collections import ChainMap
from typing import NamedTuple


class UnknownInstruction(NotImplementedError):
    """An opcode, modifier, operand or directive that the executor has no meaning for."""


class Register(NamedTuple):
    """A value for each lane of a warp. Constants and parameters are registers too."""

    offset: int  # in bytes, in the warp's file
    bits: int  # 64, or 32 for all that is narrower


class Instruction(NamedTuple):
    opcode: str  # with its modifiers
    operands: tuple[tuple[Register, ...], ...]  # `{a, b}`, `p|q` and `[base+offset]` have several
    guard: Register | None
    negated: bool
    label: str | None  # where a branch goes
    text: str
    place: tuple[str, str] | None  # the number of a source file, and a line there


SPECIAL = ("%tid.x", "%laneid", *(f"%{n}ctaid.{axis}" for n in ("", "n") for axis in "xyz"))

_ENTRY = re.compile(r"\.entry\s+(\w+)\s*\((.*?)\)(.*?)\{(.*)\}", re.S)
_STATEMENT = re.compile(
    r"\s*(?:(?P<brace>[{}])|\.loc\s+(?P<file>\d+) (?P<line>\d+).*|(?P<label>[$\w]+):(?!:)"
    r"|(?P<text>[^;]*);)"
)
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_ADDRESS = re.compile(r"\[\s*([^\s+\]]+)\s*\+?\s*(\S*?)\s*\]")
_DECLARATION = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.S)


class Kernel:
    def __init__(self, ptx):
        self.files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx))
        ptx = re.sub(r"//.*", "", ptx.partition(".section")[0])
        self.name, parameters, directives, body = _ENTRY.search(ptx).groups()
        self.threads = int(re.search(r"\.(?:req|max)ntid (\d+)", directives)[1])
        self.file_bytes = 0
        self.instructions, self.labels, self.constants = [], {}, {}
        self.special = [self._allocate(32) for _ in SPECIAL]
        self.parameters = {}
        for type, name in re.findall(r"\.param\s+\.(\w+)[^,]*?(\w+)\s*(?:,|$)", parameters):
            self.parameters[name] = type, self._allocate(64 if "64" in type else 32)

        known = dict(zip(SPECIAL, self.special, strict=True))
        known |= {name: register for name, (_, register) in self.parameters.items()}
        known |= {"_": self._allocate(32), "%ntid.x": self._constant(self.threads, 32)}
        # Triton has one array in shared memory, whose size comes with the launch.
        shared = re.findall(r"\.extern \.shared .* (\w+)\[\]", ptx)
        self._names = ChainMap(known | dict.fromkeys(shared, self._constant(0, 32)))
        self._read(body)

    def _read(self, body):
        place = None
        for statement in _STATEMENT.finditer(body):
            brace, file, line, label, text = statement.groups()
            if brace:
                self._names = self._names.new_child() if brace == "{" else self._names.parents
            elif file:
                place = file, line
            elif label:
                if label in self.labels:
                    raise UnknownInstruction(f"a second label {label}")
                self.labels[label] = len(self.instructions)
            elif declaration := _DECLARATION.match(text):
                self._declare(*declaration.groups())
            elif text and not text.startswith(".pragma"):
                self.instructions.append(self._instruction(text, place))

    def _allocate(self, bits):
        register = Register(self.file_bytes, bits)
        self.file_bytes += 32 * bits // 8
        return register

    def _constant(self, value, bits):
        key = value % 2**bits, bits
        if key not in self.constants:
            self.constants[key] = self._allocate(bits)
        return self.constants[key]

    def _declare(self, type, names):
        """`%r<3>` stands for %r0, %r1 and %r2."""
        for stem, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", names):
            for name in [f"{stem}{n}" for n in range(int(count))] if count else [stem]:
                self._names[name] = self._allocate(64 if "64" in type else 32)

    def _instruction(self, text, place):
        negated, guard, opcode, rest = _INSTRUCTION.match(text).groups()
        label = rest.strip() if opcode.startswith("bra") else None
        operands = [] if label else [self._operand(x, opcode) for x in _OPERAND.findall(rest)]
        guard = guard and self._names[guard]
        return Instruction(opcode, tuple(operands), guard, bool(negated), label, text, place)

    def _operand(self, text, opcode):
        if text[0] == "[":
            base, offset = _ADDRESS.match(text).groups()
            return self._value(base, opcode), self._constant(int(offset or "0", 0), 32)
        return tuple(self._value(x.strip(), opcode) for x in re.split("[,|]", text.strip("{}")))

    def _value(self, text, opcode):
        if register := self._names.get(text):
            return register
        if re.fullmatch(r"0[fd][0-9A-Fa-f]+", text):  # a float's bits
            return self._constant(int(text[2:], 16), 32 if text[1] == "f" else 64)
        if re.fullmatch(r"-?\d+\.\d*", text) and opcode.endswith(".f32"):
            return self._constant(*struct.unpack("I", struct.pack("f", float(text))), 32)
        if re.fullmatch(r"-?(0[xX][0-9A-Fa-f]+|[1-9]\d*|0)U?", text):
            wide = "64" in opcode or "wide" in opcode
            return self._constant(int(text.rstrip("U"), 0), 64 if wide else 32)
        raise UnknownInstruction(f"the operand {text} of {opcode}")
