"""The two operands of a packed matmul: a tile's blocks of weights, and Q8 blocks of activations."""

from collections.abc import Iterator

import torch

from ..formats import Format
from .language import F32, I16, I32, PREFETCH_BYTES, Builder, Index, Pointer, Value

# 32 activations become a Q8 block, much as in llama.cpp's Q8_1: their int8 codes, the scale, the
# sum of the dequantized values, and for types with groups of 16, each half's sum of codes × -32.
# For AVX2, which adds in int16, each of those is in two parts: see `packed._pair_sums`.
GROUP = 32
SCALE, SUM, HALF_SUMS = 8, 9, 10  # in words
HALF_ZERO = 32
Q8_BLOCK_BYTES = 48


class TileBlock:
    """One block of a tile: all of its rows as a vector, or one row as scalars."""

    def __init__(
        self, format: Format, start: Pointer, tile_rows: int, lane: Index | None = None
    ) -> None:
        self._format, self._start, self._tile_rows, self._lane = format, start, tile_rows, lane

    def word(self, offset: Index) -> Value:
        return self._field(offset, torch.int32)

    def half(self, offset: int) -> Value:
        return self._field(offset, torch.float16)

    def narrow(self, offset: int, size: int) -> Value:
        return self._field(offset, torch.uint8 if size == 1 else torch.int16).convert("zext", I32)

    def as_float(self, bits: Value, size: int) -> Value:
        return bits.view(F32) if size == 4 else bits.k.isa.widen_half(bits.convert("trunc", I16))

    def grid(self, index: Value) -> Value:
        assert self._format.grid
        return index.k.table(self._format.type.name, self._format.grid()).gather(index)

    def _field(self, offset: Index, dtype: torch.dtype) -> Value:
        field = (self._start + offset * self._tile_rows).view(dtype)
        return field.load() if self._lane is None else field[self._lane]


def block_parts(k: Builder, format: Format, count: int, long: bool = False) -> Iterator[Index]:
    """`range(count)` over a block. It is unrolled, so that shifts are constants.

    Types with a codebook gain nothing by that, and compile several times faster as a loop. `long`
    parts go in pairs, or they would overflow the processor's cache of decoded instructions.
    """
    if count <= 4 or not (format.codebook or long):
        return iter(range(count))
    if format.codebook:
        return (part.convert("trunc", I32) for part in k.loop(0, count))
    return (pair.convert("trunc", I32) * 2 + i for pair in k.loop(0, count // 2) for i in (0, 1))


def prefetch_share(start: Pointer, size: int, step: Index, steps: int) -> None:
    """Ask for one step's share of the cache lines that follow a block of `size` bytes."""
    lines = range(0, size, 64)
    if isinstance(step, int):
        lines = lines[step * len(lines) // steps : (step + 1) * len(lines) // steps]
    else:
        start, lines = start + step * (size // steps), range(0, size // steps, 64)
    for line in lines:
        start.prefetch(PREFETCH_BYTES + line)
