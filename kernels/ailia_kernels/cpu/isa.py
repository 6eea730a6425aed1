"""The few primitives that differ between processors, and the table that picks them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce

from llvmlite import binding, ir

from ..formats.description import NIBBLES
from .arm_features import arm_features
from .language import F32, I8, I16, I32, LANES, Lazy, Pointer, Value, vector

# Adds to each int32 lane the products of unsigned weight bytes and signed activation bytes.
Dot = Callable[[Value, Sequence[Value], Sequence[Value]], Value]

# Replaces each byte, an index below 16, by that entry of a codebook.
Shuffle = Callable[[bytes, Value], Value]

_PMADD_256 = "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"
_PMADD_512 = "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"


def _by_register(lanes: int, operation: Callable[..., Value], *operands: Value) -> Value:
    """Apply an instruction of `lanes` int32 to longer vectors."""
    whole = operands[0].lanes or 0
    parts = [
        operation(*(operand.pick(range(start, start + lanes)) for operand in operands))
        for start in range(0, whole, lanes)
    ]
    while len(parts) > 1:
        both = range(2 * whole // len(parts))
        parts = [low.pick(both, high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _four_byte_dot(
    name: str, lanes: int, total: Value, codes: Sequence[Value], xs: Sequence[Value]
) -> Value:
    def instruction(total: Value, code: Value, x: Value) -> Value:
        if "sdot" in name:
            code, x = code.view(I8, 4 * lanes), x.view(I8, 4 * lanes)
        return total.k.call(name, total.ir.type, total, code, x)

    for code, x in zip(codes, xs, strict=True):
        total = _by_register(lanes, instruction, total, code, x)
    return total


def _pairwise_dot(
    names: tuple[str, str],
    lanes: int,
    total: Value,
    codes: Sequence[Value],
    xs: Sequence[Value],
) -> Value:
    k, shorts = total.k, vector(I16, 2 * lanes)

    def instructions(*operands: Value) -> Value:
        octets = [operand.view(I8, 4 * lanes) for operand in operands]
        pairs = [k.call(names[0], shorts, *octets[i : i + 2]) for i in range(0, len(octets), 2)]
        ones = k.constant(1, I16, 2 * lanes)
        return k.call(names[1], vector(I32, lanes), reduce(Value.__add__, pairs), ones)

    operands = [operand for pair in zip(codes, xs, strict=True) for operand in pair]
    return total + _by_register(lanes, instructions, *operands)


def _pairwise_dots_256(
    sums: list[Value], codes: Sequence[Value], rows: Sequence[Pointer]
) -> list[Value]:
    """`_pairwise_dot` for several rows, a word at a time: eight words would fill all 16 registers.

    Each lane of `sums` has two int16 to start from. They may wrap, if the result fits.
    Left to itself, LLVM finishes one row before the next, and reloads every word for each.
    """
    k, shorts = sums[0].k, vector(I16, LANES)

    def add_pairs(total: Value, code: Value, x: Value) -> Value:
        pairs = k.call(_PMADD_256[0], shorts, code.view(I8, 32), x.view(I8, 32))
        return (total.view(I16, LANES) + pairs).pinned().view(I32, 8)

    def widen(total: Value) -> Value:
        ones = k.constant(1, I16, LANES)
        return k.call(_PMADD_256[1], vector(I32, 8), total.view(I16, LANES), ones)

    for i, code in enumerate(codes):
        pairs = zip(sums, rows, strict=True)
        sums = [_by_register(8, add_pairs, total, code, x[i].splat()) for total, x in pairs]
    k.forget_loads()
    return [_by_register(8, widen, each) for each in sums]


def _portable_dot(total: Value, codes: Sequence[Value], xs: Sequence[Value]) -> Value:
    for code, x in zip(codes, xs, strict=True):
        code, x = code.view(I16, 2 * LANES), x.view(I16, 2 * LANES)
        pairs = ((code & 255) * (x << 8 >> 8) + (code >> 8) * (x >> 8)).view(I32, LANES)
        total += (pairs << 16 >> 16) + (pairs >> 16)
    return total


def _byte_shuffle(name: str, lanes: int, codebook: bytes, indices: Value) -> Value:
    k, octets = indices.k, vector(I8, 4 * lanes)
    table = Value(k, ir.Constant(octets, list(codebook * (lanes // 4))))  # once for each 128 bits

    def instruction(part: Value) -> Value:
        return k.call(name, octets, table, part.view(I8, 4 * lanes)).view(I32, lanes)

    return _by_register(lanes, instruction, indices)


def _portable_shuffle(codebook: bytes, indices: Value) -> Value:
    octets = indices.view(I8, 4 * LANES)
    choices = [indices.k.constant(code, I8, 4 * LANES) for code in codebook]
    for bit in (1, 2, 4, 8):
        is_odd, pairs = (octets & bit) > 0, zip(choices[::2], choices[1::2], strict=True)
        choices = [is_odd.where(odd, even) for even, odd in pairs]
    return choices[0].view(I32, LANES)


@dataclass(frozen=True)
class InstructionSet:
    """A SIMD target: the LLVM `features` that it needs, its int8 dot product and its shuffle."""

    name: str
    features: tuple[str, ...]
    dot_product: Dot
    rows: int  # of activations whose sums fit in the registers
    registers: int  # vectors of 16 floats that a loop may keep
    code_bits: int = 7  # the widest weight that the dot product takes
    sums_in_int16: bool = False
    native_half: bool = True
    native_gather: bool = False  # AVX2 has one, but many processors are slow at it
    shuffle: Shuffle = _portable_shuffle
    row_dots: Callable[..., list[Value]] | None = None  # for many rows, and codes that would spill

    @property
    def is_neon(self) -> bool:
        """Whether `neon.py` has its matmul."""
        return "neon" in self.features

    @property
    def has_i8mm(self) -> bool:
        return "i8mm" in self.features

    def planes(
        self, codes: Sequence[Value], bits: int, codebook: bytes
    ) -> Iterator[Sequence[Value]]:
        """Codes of `bits` bits for the dot product: whole, or the high nibbles and then the low.

        With a `codebook`, `codes` are indices into it.
        """

        def part(shift: int | None, code: Value) -> Value:
            if shift is None:
                return self.shuffle(codebook, code) if codebook else code
            table = bytes(entry >> shift & 15 for entry in codebook)
            return self.shuffle(table, code) if table else code >> shift & NIBBLES

        for shift in (None,) if bits <= self.code_bits else (4, 0):
            plane = Lazy(partial(part, shift), codes)
            yield plane if isinstance(codes, Lazy) else list(plane)

    def dot(
        self, totals: list[Value], codes: Sequence[Value], rows: Sequence[Pointer], bits: int
    ) -> list[Value]:
        """`dot_planes` for plain `codes`, as it was released."""
        return self.dot_planes(totals, self.planes(codes, bits, b""), rows, bits)

    def dot_planes(
        self,
        totals: list[Value],
        planes: Iterable[Sequence[Value]],
        rows: Sequence[Pointer],
        bits: int,
    ) -> list[Value]:
        """Add to each total the dot product of `planes`, weights of `bits` bits, with its row.

        `rows` point at int8 activations, four to a word: llama.cpp's `vec_dot` for several rows.
        """
        plane = iter(planes)
        if bits > self.code_bits:
            highs = self.dot_planes([total.k.zeros(I32) for total in totals], plane, rows, 4)
            totals = [total + (high << 4) for total, high in zip(totals, highs, strict=True)]
            return self.dot_planes(totals, plane, rows, 4)
        codes = next(plane)
        run = 32767 // (2 * 127 * (2**bits - 1)) if self.sums_in_int16 else 1
        if len(rows) == 1 and len(codes) > 4 and not self.sums_in_int16:
            half = len(codes) // 2  # two chains of additions, which can overlap
            [first] = self.dot_planes(totals, [codes[:half]], rows, bits)
            [second] = self.dot_planes([first.k.zeros(I32)], [codes[half:]], [rows[0] + half], bits)
            return [first + second]
        # The rows take turns, so that no instruction waits for the one before it.
        for start in range(0, len(codes), run):
            words = range(start, min(start + run, len(codes)))
            if self.row_dots and len(rows) > 1 and (isinstance(codes, Lazy) or len(words) > 4):
                zeros = [total.k.zeros(I32) for total in totals]
                dots = self.row_dots(zeros, codes[start : words.stop], [x + start for x in rows])
                totals = [a + b for a, b in zip(totals, dots, strict=True)]
                continue
            totals = [
                self.dot_product(total, [codes[i] for i in words], [x[i].splat() for i in words])
                for total, x in zip(totals, rows, strict=True)
            ]
        return totals

    def dot_shorts(self, total: Value, a: Value, b: Value) -> Value:
        """Add to each int32 lane of `total` the products of a pair of int16 of `a` and `b`."""
        if "avx2" not in self.features:
            for lanes in (range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)):
                total += a.pick(lanes).convert("sext", I32) * b.pick(lanes).convert("sext", I32)
            return total
        name, width = (_PMADD_512[1], 16) if "avx512bw" in self.features else (_PMADD_256[1], 8)

        def instruction(*words: Value) -> Value:
            return total.k.call(name, words[0].ir.type, *(w.view(I16, 2 * width) for w in words))

        return total + _by_register(width, instruction, a.view(I32, LANES), b.view(I32, LANES))

    def pinned(self, value: Value) -> Value:
        """`Value.pinned` for each x86 register of a vector. Elsewhere, `value` as it is."""
        lanes = 16 if "avx512f" in self.features else 8
        return _by_register(lanes, Value.pinned, value) if "avx2" in self.features else value

    def finished(self, value: Value) -> Value:
        """`value`, computed here and now if registers are too few to keep what it is made of."""
        return self.pinned(value) if self.row_dots else value

    def widen_half(self, bits: Value) -> Value:
        """float16, given as its `bits` in int16, to float32."""
        if self.native_half:
            return bits.view(ir.HalfType()).convert("fpext", F32)
        moved = bits.convert("sext", I32) << 13 & ~0x70000000
        return moved.view(F32) * 2.0**112

    def narrow_half(self, value: Value) -> Value:
        """float32 to the bits of float16, clamped to float16's range."""
        value = value.minimum(65504).maximum(-65504)
        if self.native_half:
            return value.convert("fptrunc", ir.HalfType()).view(I16)
        bits = (value * 2.0**-112).view(I32) + 0x1000
        return (bits >> 13 & 0x7FFF | bits >> 16 & 0x8000).convert("trunc", I16)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_ARM = ("neon", "dotprod", "lse")  # whatever has `sdot` has the atomics of Armv8.1 too
_VNNI_512 = partial(_four_byte_dot, "llvm.x86.avx512.vpdpbusd.512", 16)
_VNNI_256 = partial(_four_byte_dot, "llvm.x86.avx512.vpdpbusd.256", 8)
_SDOT = partial(_four_byte_dot, "llvm.aarch64.neon.sdot.v4i32.v16i8", 4)
_PAIRS_512 = partial(_pairwise_dot, _PMADD_512, 16)
_PAIRS_256 = partial(_pairwise_dot, _PMADD_256, 8)
_SHUFFLE_512 = partial(_byte_shuffle, "llvm.x86.avx512.pshuf.b.512", 16)
_SHUFFLE_256 = partial(_byte_shuffle, "llvm.x86.avx2.pshuf.b", 8)
_TBL = partial(_byte_shuffle, "llvm.aarch64.neon.tbl1.v16i8", 4)
_X86_512 = partial(InstructionSet, rows=8, registers=16, shuffle=_SHUFFLE_512, native_gather=True)
_X86_256 = partial(InstructionSet, rows=4, registers=4, shuffle=_SHUFFLE_256)
_NEON = partial(InstructionSet, dot_product=_SDOT, rows=4, registers=4, shuffle=_TBL)

# Best first.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        _X86_512("avx512-vnni", (*_AVX512, "avx512vnni"), _VNNI_512, code_bits=8),
        _X86_512("avx512", _AVX512, _PAIRS_512, sums_in_int16=True),
        _X86_256("avx-vnni", (*_AVX2, "avxvnni"), _VNNI_256, code_bits=8),
        _X86_256("avx2", _AVX2, _PAIRS_256, sums_in_int16=True, row_dots=_pairwise_dots_256),
        _NEON("arm-i8mm", (*_ARM, "i8mm")),
        _NEON("arm-sdot", _ARM),
        InstructionSet("portable", (), _portable_dot, 2, 2, native_half=False),
    )
}


@cache
def runnable() -> list[str]:
    """The instruction sets that this processor has, best first."""
    if binding.get_process_triple().startswith(("aarch64", "arm64")):
        host = arm_features()
    else:
        host = {name for name, has in binding.get_host_cpu_features().items() if has}
    return [name for name, isa in INSTRUCTION_SETS.items() if host.issuperset(isa.features)]


@cache
def fast_bfloat16() -> bool:
    """Whether bfloat16 matmul beats float32 on this processor.

    Intel needs AMX: its bfloat16 vectors run at half the speed of its float32 ones.
    """
    host = dict(binding.get_host_cpu_features())
    is_amd = host.get("sse4a")
    return bool(host.get("amx-bf16") or (is_amd and host.get("avx512bf16")))


def selected() -> InstructionSet:
    """The best instruction set, or the one that $AILIA_PY_ISA forces."""
    name = os.environ.get("AILIA_PY_ISA") or runnable()[0]
    if name not in runnable():
        raise ValueError(f"AILIA_PY_ISA is {name!r}; this processor runs {', '.join(runnable())}")
    return INSTRUCTION_SETS[name]
