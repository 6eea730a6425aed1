"""Products of floats as 16-bit integers, of which x86 multiplies twice as many at a time.

Each row of both operands is scaled to one Euclidean length and rounded. By Cauchy and Schwarz no
dot product then leaves an int32, so a whole row needs one scale and one conversion back.

The left operand lies in panels, as [chunk of 16 columns, row, column]. The right one lies in tiles
of 16 rows, as [pair of columns, row, column], so that a vector lane is an output.
"""

import torch

from .isa import InstructionSet
from .language import I16, I32, LANES, Builder, Index, Pointer, Value, Variable, Vectors
from .launch import Kernel

TASK_ROWS = 264  # whole panels, on every processor
ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest integer in the low bits
_LENGTH = 32700  # a row's codes fit int16 even if one of them has all of it
_LEAST_SQUARES = 1e-30  # smaller ones lose their precision, and then the bound would not hold
_PAIRS = LANES // 2  # in a chunk


def panel_rows(isa: InstructionSet) -> int:
    """As many as make twelve registers of sums."""
    return 12 if "avx512f" in isa.features else 6


def scale_for(squares: Value) -> Value:
    """What a code stands for, in a row with this sum of `squares`. A NaN stays one."""
    return squares.maximum(_LEAST_SQUARES).apply("sqrt") * (1 / _LENGTH)


def nearest(x: Value) -> Value:
    """`x` rounded, in the low 16 bits of an int32."""
    return (x + ROUNDER).view(I32)


def _scale_of(k: Builder, row: Pointer, width: Index) -> Value:
    squares = Variable(k.zeros())
    for i in k.loop(0, width, LANES):
        squares.value += row.load(i) * row.load(i)
    return scale_for(squares.value.sum())


def store_in_panel(k: Builder, source: Pointer, width: Index, scale: Value, row: Pointer) -> None:
    """Round `width` floats at `source` to multiples of `scale`, into the `row` of a panel."""
    inverse = 1 / scale
    for i in k.loop(0, width, LANES):
        row.store(i * panel_rows(k.isa), nearest(source.load(i) * inverse).convert("trunc", I16))


def round_panel(
    k: Builder,
    x: Pointer,
    stride: Index,
    count: Value,
    width: Index,
    panel: Pointer,
    scales: Pointer,
) -> None:
    """Fill a `panel` from rows that are `stride` apart. The last of `count` stands for the rest."""
    for row in k.loop(0, panel_rows(k.isa)):
        source = x + row.minimum(count - 1) * stride
        scales[row] = scale = _scale_of(k, source, width)
        store_in_panel(k, source, width, scale, panel + row * LANES)


def round_tile(
    k: Builder,
    x: Pointer,
    stride: Index,
    count: Value,
    width: Index,
    tile: Pointer,
    scales: Pointer,
) -> None:
    """`round_panel`, for a `tile`."""
    inverses, chunk = k.scratch(LANES), k.scratch(LANES * _PAIRS).view(torch.int16)
    for row in k.loop(0, LANES):
        scales[row] = _scale_of(k, x + row.minimum(count - 1) * stride, width)
    inverses.store(0, 1 / scales.load())
    for i in k.loop(0, width, LANES):
        for row in k.loop(0, LANES):
            values = x.load(row.minimum(count - 1) * stride + i) * inverses[row]
            chunk.store(row * LANES, nearest(values).convert("trunc", I16))
        for half in (0, _PAIRS):
            square = Vectors(chunk.view(torch.int32) + half * _PAIRS, _PAIRS, _PAIRS)
            for pair, words in enumerate(_transposed(list(square))):
                (tile + i * LANES).view(torch.int32).store(pair * LANES + half, words)


def _transposed(rows: list[Value]) -> list[Value]:
    """Of a square of vectors: each round swaps one bit of the row's number with the lane's."""
    size = len(rows)
    for bit in (1 << power for power in range(size.bit_length() - 1)):
        low = [lane + (size - bit if lane & bit else 0) for lane in range(size)]
        for row in (row for row in range(size) if not row & bit):
            a, b = rows[row], rows[row + bit]
            rows[row], rows[row + bit] = a.pick(low, b), a.pick([lane + bit for lane in low], b)
    return rows


def products(k: Builder, panel: Pointer, tile: Pointer, width: Index) -> list[Value]:
    """For each row of `panel`, the dot products of its codes with those of the `tile`'s rows."""
    rows = panel_rows(k.isa)
    sums = [Variable(k.zeros(I32)) for _ in range(rows)]
    for i in k.loop(0, width, LANES):
        left, right = (panel + i * rows).view(torch.int32), (tile + i * LANES).view(torch.int32)
        # Unrolled, LLVM would split VNNI's one instruction into a product and a sum.
        for pair in range(_PAIRS) if k.isa.sums_in_int16 else k.loop(0, _PAIRS):
            codes = right.load(pair * LANES).view(I16, 2 * LANES)
            for row, total in enumerate(sums):
                x = left[row * _PAIRS + pair].splat().view(I16, 2 * LANES)
                # Or LLVM reorders the additions, and spills the products that wait for them.
                total.value = k.isa.pinned(k.isa.dot_shorts(total.value, codes, x))
    return [total.value.float() for total in sums]


@Kernel
def round_panels(
    k: Builder, x: Pointer, codes: Pointer, scales: Pointer, count: Value, width: Value
) -> None:
    """Round `count` rows of `x` to panels in `codes`, with a scale for each row."""
    rows = panel_rows(k.isa)
    for panel in k.loop(*k.share((count + rows - 1) // rows)):
        row = panel * rows
        start = row * width
        round_panel(k, x + start, width, count - row, width, codes + start, scales + row)


@Kernel
def round_tiles(
    k: Builder, x: Pointer, codes: Pointer, scales: Pointer, count: Value, width: Value
) -> None:
    """`round_panels`, for rows that fill whole tiles."""
    for tile in k.loop(*k.share(count // LANES)):
        row = tile * LANES
        round_tile(k, x + row * width, width, count - row, width, codes + row * width, scales + row)


@Kernel
def multiply(
    k: Builder,
    x: Pointer,
    x_scales: Pointer,
    weight: Pointer,
    weight_scales: Pointer,
    bias: Pointer,
    out: Pointer,
    rows: Value,
    outputs: Value,
    width: Value,
    runs: Value,
) -> None:
    """A task takes one of `runs` of the weight's tiles, which stay cached while its rows pass."""
    start, run, tiles = k.task // runs * TASK_ROWS, k.task % runs, outputs // LANES
    for top in k.loop(start, (start + TASK_ROWS).minimum(rows), panel_rows(k.isa)):
        for left in k.loop(run * tiles // runs * LANES, (run + 1) * tiles // runs * LANES, LANES):
            for row, dots in enumerate(products(k, x + top * width, weight + left * width, width)):
                scaled = dots * x_scales[top + row] * weight_scales.load(left)
                out.store((top + row) * outputs + left, scaled + bias.load(left))
