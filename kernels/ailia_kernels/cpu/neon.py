"""The inner loops of the packed matmul on Arm, whose registers hold four outputs, not sixteen.

`sdot` multiplies four outputs by one word of a row's activations, and `smmla` (i8mm) two outputs
by two words of two rows. Their integer sums are exact and the floats that follow are the same, so
a row's result does not depend on which of them ran.

The vector units are the limit, while the load units have time to spare. So a register that an
instruction will overwrite is loaded, not copied, and sums become floats without `scvtf`, which
costs as much as four additions. Results are pinned in order, or LLVM would spill most of them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import torch

from ..formats import Format
from ..formats.description import SIX_BITS, move_bits, nibble, scaled_int8, scaled_uint6
from ..operands import TILE_ROWS
from .language import F32, I8, I32, I64, Builder, Index, Pointer, Reloaded, Value, Variable, Vectors
from .tiles import GROUP, HALF_SUMS, HALF_ZERO, SCALE, SUM, TileBlock, block_parts, prefetch_share

_WORDS, _BYTES = 4, 16  # of a register
_QUADS = TILE_ROWS // _WORDS

# The bits of 1.5 * 2 ** 23. Adding an integer below 2 ** 22 to them adds it to the float too.
_SUM_BASE = 0x4B400000
_BYTE_BASE = 0x47000000  # likewise for 2 ** 15, and an integer in the second byte

# A group of a few outputs: registers of signed codes, then the scales, and any minimums.
Registers = Sequence[Value]


def _bytes(value: Value) -> Value:
    return value.view(I8, _BYTES)


def _words(value: Value) -> Value:
    return value.view(I32, _WORDS)


def _fma(a: Value, b: Value, addend: Value) -> Value:
    """Fused for certain: left to choose, LLVM might round two kernels differently."""
    return a.k.call("llvm.fma.v4f32", a.ir.type, a, b, addend)


def _dot(instruction: str, total: Value, codes: Value, x: Value) -> Value:
    name = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8"
    return total.k.call(name, total.ir.type, total, _bytes(codes), _bytes(x))


def _zero(format: Format) -> int:
    """The zero point of the codes that `_Quad.read` gives: it centres them where that is free."""
    return 0 if format.codebook or format.bits == 8 else format.zero


class _Quad(TileBlock):
    """Four rows of a tile's block. A field that one group has loaded still serves the next."""

    def __init__(self, format: Format, start: Pointer, quad: Index) -> None:
        super().__init__(format, start, TILE_ROWS)
        self._quad = quad
        self._fields: dict[Index, Value] = {}
        self._earlier: dict[Index, Value] = {}
        self._addends: dict[int, Reloaded] = {}

    def read(self, group: Index) -> Registers:
        """One `group`. Codes lose their zero point where that is free: see `_zero`."""
        format = self._format
        self._earlier, self._fields = self._fields, {}
        codes, scale, minimum = format.read_group(self, group)
        if format.codebook:
            signed = bytes(code - format.zero & 255 for code in format.codebook)
            codes = [code.k.isa.shuffle(signed, code) for code in codes]
        elif format.bits == 8:  # LLVM cancels this against the description's own flip
            codes = [code ^ ~0x7F7F7F7F for code in codes]
        return [*codes, scale] if minimum is None else [*codes, scale, minimum]

    def _field(self, offset: Index, dtype: torch.dtype) -> Value:
        if offset not in self._fields:
            first = self._start + self._quad * (_WORDS * dtype.itemsize)
            field = (first + offset * TILE_ROWS).view(dtype)
            self._fields[offset] = self._earlier.get(offset) or field.load(0, _WORDS)
        return self._fields[offset]

    def nibble(self, word: Value, index: int) -> Value:
        """A shift of each byte needs no mask."""
        assert isinstance(index, int)  # `block_parts` unrolls every type that needs this
        return _words(_bytes(word).shift_in_zeros(4) if index else _bytes(word) & 15)

    def scaled_uint6(self, half: int, word: Value, shift: int) -> Value:
        return self._scaled_byte(half, _bytes(word & SIX_BITS), shift, 0)

    def scaled_int8(self, half: int, word: Value, shift: int) -> Value:
        return self._scaled_byte(half, _bytes(word) ^ 128, shift, 128)

    def _scaled_byte(self, half: int, octets: Value, shift: int, bias: int) -> Value:
        """The byte goes into a float, and `half * (base + byte) - half * base` is exact."""
        k, scale = octets.k, self.half(half)
        if half not in self._addends:
            self._addends[half] = Reloaded(scale * -(2**15 + bias))
        # For each word's second byte, where to find it. `tbx` leaves the others as they are.
        places = [~0xFF00 | (4 * lane + shift // 8) << 8 for lane in range(_WORDS)]
        base, order = _bytes(k.reloaded([_BYTE_BASE] * _WORDS)), _bytes(k.reloaded(places))
        name = "llvm.aarch64.neon.tbx1.v16i8"
        lifted = k.call(name, base.ir.type, base, octets, order)
        return _fma(lifted.view(F32, _WORDS), scale, self._addends[half].load())


nibble.register(_Quad, _Quad.nibble)
scaled_uint6.register(_Quad, _Quad.scaled_uint6)
scaled_int8.register(_Quad, _Quad.scaled_int8)


def _offset(q8: Pointer, zero: int, halves: range) -> Value:
    """What a sum holds besides the true product with these `halves` of a Q8 block."""
    base = q8.k.constant(_SUM_BASE, I32)
    if not zero:
        return base
    sums = sum(q8[HALF_SUMS + half] for half in halves)
    return base - move_bits(sums, HALF_ZERO.bit_length(), zero.bit_length())


class _Row:
    """One row's Q8 block, for `sdot`. A register of sums has four outputs."""

    columns = 4  # of one instruction

    def __init__(self, q8: Pointer) -> None:
        self._q8 = q8.view(torch.int32)
        self._register = cache(lambda first: self._q8.load(first, _WORDS).pinned())
        self.offset = cache(self._offset)

    def word(self, index: int) -> Value:
        """In every lane. An instruction takes it from a lane of a whole register at no cost."""
        return self._register(index - index % _WORDS).pick([index % _WORDS] * _WORDS)

    def dot(self, total: Value, codes: Value, index: int) -> Value:
        return _dot("sdot", total, codes, self.word(index))

    def _offset(self, zero: int, halves: range) -> Value:
        offset = _offset(self._q8, zero, halves).splat(_WORDS)
        return offset.pinned() if zero else offset


class _RowPair:
    """Two rows' Q8 blocks, for `smmla`. A register of sums has both rows for two outputs."""

    columns = 8

    def __init__(self, first: Pointer, second: Pointer) -> None:
        rows = first.view(torch.int32), second.view(torch.int32)
        self._codes: list[Value] = []
        for start in (0, _WORDS):
            a, b = (q8.load(start, _WORDS) for q8 in rows)
            high = a.pick([2, 3, 6, 7], b).pinned()  # first, as the other overwrites `a`
            self._codes += [a.pick([0, 1, 4, 5], b).pinned(), high]
        self.word = cache(lambda index: self._alternate(q8[index] for q8 in rows))
        self.offset = cache(lambda *which: self._alternate(_offset(q8, *which) for q8 in rows))

    def dot(self, total: Value, codes: Value, index: int) -> Value:
        return _dot("smmla", total, codes, self._codes[index])

    @staticmethod
    def _alternate(words: Iterable[Value]) -> Value:
        """A word of each row, twice. Joined as scalars, they cost the vector units nothing."""
        first, second = (word.convert("zext", I64) for word in words)
        return _words((first | second << 32).splat(2))


Rows = Sequence[_Row | _RowPair]


def _products(k: Builder, format: Format, group: Registers, rows: Rows, part: int) -> list[Value]:
    """The exact dot products of a group's codes with each row, as floats."""
    count = format.group_size // rows[0].columns
    if format.bits == 8 and len(rows) == 1:  # with nothing to unpack, the load units are the limit
        dots = [k.constant(_SUM_BASE, I32, _WORDS)]
    else:
        dots = [k.reloaded([_SUM_BASE] * _WORDS) for _ in rows]
    for i in range(count):
        codes, index = group[i], part * count + i
        dots = [x.dot(dot, codes, index).pinned() for x, dot in zip(rows, dots, strict=True)]
    halves = range(2) if format.group_size == GROUP else range(part, part + 1)
    offsets = [x.offset(_zero(format), halves) for x in rows]
    return [dot.view(F32) - offset.view(F32) for dot, offset in zip(dots, offsets, strict=True)]


def _x_sum(format: Format, x: _Row | _RowPair, part: int) -> Value:
    """The sum of the activations that meet one group."""
    if format.group_size == GROUP:
        return x.word(SUM).view(F32)
    return x.word(HALF_SUMS + part).float() * (x.word(SCALE).view(F32) * (-1 / HALF_ZERO))


def _add_step(
    k: Builder,
    format: Format,
    read: Callable[[Index], Registers],
    step: Index,
    rows: Rows,
    totals: Sequence[Variable],
) -> None:
    """As `packed.add_step`, for one register of sums in each of `rows`."""
    parts, count = GROUP // format.group_size, format.group_size // rows[0].columns
    sums: list[Value] = []
    for part in range(parts):
        group = read(step * parts + part)
        if len(group) > count + 1:
            minimum = group[count + 1].view(F32)
            for x, total in zip(rows, totals, strict=True):
                total.value = _fma(-minimum, _x_sum(format, x, part), total.value).pinned()
        products, scale = _products(k, format, group, rows, part), group[count].view(F32)
        if part:
            sums = [_fma(new, scale, old) for new, old in zip(products, sums, strict=True)]
        else:
            sums = [product * scale for product in products]
    for x, scaled, total in zip(rows, sums, totals, strict=True):
        total.value = _fma(scaled, x.word(SCALE).view(F32), total.value).pinned()


def share(k: Builder, tiles: Value) -> tuple[Value, Value]:
    """As `Builder.share`, with one 32-bit division: no weight can be loaded until it has ended."""
    size = (tiles.convert("trunc", I32) // k.tasks.convert("trunc", I32)).convert("zext", I64)
    longer = tiles - size * k.tasks  # so many tasks take one more
    first, last = (task * size + task.minimum(longer) for task in (k.task, k.task + 1))
    return first, last


def _quads(k: Builder, format: Format) -> Iterable[Index]:
    """A long block is a loop over its quads, which leaves all the registers to each in turn."""
    return k.loop(0, _QUADS) if format.block_size > 2 * GROUP else range(_QUADS)


def matmul_block(
    k: Builder,
    start: Pointer,
    x_block: Callable[[Index, int], Pointer],
    sums: list[Variable],
    format: Format,
) -> None:
    """As `packed.matmul_block`, by `sdot`."""
    steps = format.block_size // GROUP
    only_row = [_Row(x_block(0, 0))] if steps == len(sums) == 1 else None  # stays in registers
    has_room = len(sums) == 1 and format.bits <= 4  # for the sums of every quad
    for index in range(_QUADS) if has_room else _quads(k, format):
        quad = _Quad(format, start, index)
        outs = [total.memory(torch.float32) + index * _WORDS for total in sums]
        totals = [Variable(out.load(0, _WORDS)) for out in outs]
        for step in block_parts(k, format, steps):
            rows = only_row or [_Row(x_block(step, row)) for row in range(len(sums))]
            _add_step(k, format, quad.read, step, rows, totals)
        for out, total in zip(outs, totals, strict=True):
            out.store(0, total.value)
        prefetch_share(start, format.block_bytes * TILE_ROWS, index, _QUADS)


def _interleave(registers: Sequence[Value]) -> list[Value]:
    """The lanes of one register or two, in turn."""
    n = len(registers)
    order = [lane // n + lane % n * _WORDS for lane in range(n * _WORDS)]
    return [registers[0].pick(order[i * _WORDS :][:_WORDS], registers[-1]) for i in range(n)]


def _deinterleave(registers: Sequence[Value]) -> list[Value]:
    n = len(registers)
    return [registers[0].pick(range(i, n * _WORDS, n), registers[-1]) for i in range(n)]


class UnpackedGroups:
    """As `prefill.UnpackedGroups`. A group is the `Registers` of each four outputs, or each two."""

    def __init__(self, k: Builder, format: Format) -> None:
        self._k, self._format = k, format
        self._rows = 2 if k.isa.has_i8mm else 1  # of one instruction
        self._sets = _QUADS * self._rows  # of outputs
        self._stride = (format.group_size // self._sets + 2) * _WORDS
        self.size = self._sets * self._stride

    def store_block(self, memory: Pointer, start: Pointer, block: Value) -> None:
        k, format, n = self._k, self._format, self._rows
        count = format.group_size // 4
        memory += block * (format.groups * self.size)
        for index in _quads(k, format):
            quad, first = _Quad(format, start, index), memory + index * (n * self._stride)
            for g in block_parts(k, format, format.groups):
                group, target = quad.read(g), first + g * self.size
                # For `smmla`, an output's words come two at a time, and its floats twice.
                fields = [group[i : i + n] for i in range(0, count, n)]
                fields += [[each] * n for each in group[count:]]
                self._count = len(fields)
                for i, field in enumerate(fields):
                    for place, value in enumerate(_interleave(field)):
                        target.store(place * self._stride + i * _WORDS, value.pinned())

    def add_step(
        self, memory: Pointer, step: Value, x_blocks: list[Pointer], sums: list[list[Variable]]
    ) -> None:
        memory = memory.view(torch.int32) + step * (GROUP // self._format.group_size * self.size)
        pairs = [_RowPair(*pair) for pair in self._together(x_blocks) if len(pair) == 2]
        for index, totals in enumerate(zip(*sums, strict=True)):
            read = partial(self._load, memory + index * self._stride)
            rows: Rows = pairs or [_Row(q8) for q8 in x_blocks]
            _add_step(self._k, self._format, read, 0, rows, totals)

    @contextmanager
    def sums(self, outs: list[Pointer], first_step: Value) -> Iterator[list[list[Variable]]]:
        k, n, together = self._k, self._rows, self._together(outs)
        zeros = k.constant(0, F32, _WORDS)
        sums = [[Variable(zeros) for _ in range(self._sets)] for _ in together]
        quads = [
            ([out + quad * _WORDS for out in rows], totals[quad * n :][:n])
            for rows, totals in zip(together, sums, strict=True)
            for quad in range(_QUADS)
        ]
        with k.when(first_step > 0):
            for places, totals in quads:
                values = _interleave([place.load(0, _WORDS) for place in places])
                for total, value in zip(totals, values, strict=True):
                    total.value = value.pinned()
        yield sums
        for places, totals in quads:
            values = _deinterleave([total.value.pinned() for total in totals])
            for place, value in zip(places, values, strict=True):
                place.store(0, value)

    def _together(self, rows: list[Pointer]) -> list[list[Pointer]]:
        """The rows of each instruction. An odd last one is paired with itself."""
        padded = [*rows, rows[-1]]
        return [padded[i : i + self._rows] for i in range(0, len(rows), self._rows)]

    def _load(self, memory: Pointer, group: Index) -> Registers:
        return Vectors(memory + group * self.size, self._count, _WORDS)
