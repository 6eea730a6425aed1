"""Kernels on packed weights: tiling, row look-up, and products with 8-bit activations."""

import torch
from gguf import GGMLQuantizationType

from ..formats import FORMATS
from ..operands import TILE_ROWS
from .language import I8, I32, LANES, PREFETCH_BYTES, Builder, Index, Pointer, Value, Variable
from .launch import Kernel

# 32 activations become a record: their int8 codes, the scale, the sum of the dequantized values,
# and for types with groups of 16, the sum of each half's codes times -32.
GROUP = 32
_SCALE, _SUM, _HALF_SUMS = 8, 9, 10  # in words
_HALF_ZERO = 32
RECORD_BYTES = 48


class _Block:
    """One block of a tile: all of its rows as a vector, or one row as scalars."""

    def __init__(self, start: Pointer, tile_rows: int, lane: Index | None = None) -> None:
        self._start, self._tile_rows, self._lane = start, tile_rows, lane

    def word(self, offset: int) -> Value:
        return self._field(offset, torch.int32)

    def half(self, offset: int) -> Value:
        return self._field(offset, torch.float16)

    def _field(self, offset: int, dtype: torch.dtype) -> Value:
        field = (self._start + offset * self._tile_rows).view(dtype)
        return field.load() if self._lane is None else field[self._lane]


@Kernel
def interleave(
    k: Builder,
    rows: Pointer,
    tiles: Pointer,
    count: Value,
    blocks: Value,
    *,
    type: GGMLQuantizationType,
) -> None:
    size = FORMATS[type].block_bytes
    first, last = k.share((count + TILE_ROWS - 1) // TILE_ROWS)
    for row in k.loop(first * TILE_ROWS, count.minimum(last * TILE_ROWS)):
        for block in k.loop(0, blocks):
            source = rows + (row * blocks + block) * size
            target = tiles + (row // TILE_ROWS * blocks + block) * (size * TILE_ROWS)
            for offset, width in FORMATS[type].fields():
                place = offset * TILE_ROWS + row % TILE_ROWS * width
                target.store(place, source.load(offset, width))


@Kernel
def dequantize_rows(
    k: Builder,
    table: Pointer,
    ids: Pointer,
    out: Pointer,
    count: Value,
    rows: Value,
    blocks: Value,
    *,
    type: GGMLQuantizationType,
    tile_rows: int,
) -> None:
    format = FORMATS[type]
    for index in k.loop(*k.share(count)):
        row = ids[index].maximum(0).minimum(rows - 1)  # never read outside the table
        for b in k.loop(0, blocks):
            start = table + (row // tile_rows * blocks + b) * (format.block_bytes * tile_rows)
            target = out + (index * blocks + b) * format.block_size
            for g in range(format.groups):
                codes, scale, minimum = format.read_group(
                    _Block(start, tile_rows, row % tile_rows), g
                )
                for i, word in enumerate(codes):
                    values = scale * (word.view(I8, 4).convert("zext", I32) - format.zero).float()
                    values = values if minimum is None else values - minimum
                    target.store(g * format.group_size + 4 * i, values)


@Kernel
def quantize(
    k: Builder, x: Pointer, records: Pointer, count: Value, groups: Value, panel_rows: Value
) -> None:
    """Write records as [panel, group, row], so that a product reads a panel front to back."""
    padded = (count + panel_rows - 1) // panel_rows * panel_rows
    for row in k.loop(*k.share(padded)):
        source = x + row.minimum(count - 1) * groups * GROUP
        first = row // panel_rows * groups * panel_rows + row % panel_rows
        for group in k.loop(0, groups):
            values = source.load(group * GROUP, GROUP)
            # Compared as integers, a NaN is the largest, and so reaches the result.
            peak = (values.view(I32) & 0x7FFFFFFF).reduce(Value.maximum).view(values.element)
            scale = peak * (1 / 127)
            rounded = (values * (127 / peak.maximum(1e-30))).apply("rint")
            codes = rounded.convert("fptosi", I32)
            low, high = (codes.pick(range(i, i + LANES)).sum() for i in (0, LANES))
            record = records + (first + group * panel_rows) * RECORD_BYTES
            record.store(0, codes.convert("trunc", I8))
            fields = [scale, scale * (low + high).float(), low * -_HALF_ZERO, high * -_HALF_ZERO]
            for index, field in enumerate(fields):
                record.view(torch.int32)[_SCALE + index] = field


def _multiply_block(
    k: Builder, start: Pointer, records: Pointer, sums: list[Variable], type: GGMLQuantizationType
) -> None:
    format, block = FORMATS[type], _Block(start, TILE_ROWS)
    steps, halved = format.block_size // GROUP, format.group_size < GROUP
    lines = range(0, format.block_bytes * TILE_ROWS, 64)
    for step in range(steps):
        for line in lines[step * len(lines) // steps : (step + 1) * len(lines) // steps]:
            start.prefetch(PREFETCH_BYTES + line)
        own = [records + (step * len(sums) + row) * RECORD_BYTES for row in range(len(sums))]
        words = [record.view(torch.int32) for record in own]
        if halved:
            halves = []
            for half in range(2):
                codes, scale, minimum = format.read_group(block, 2 * step + half)
                # Starting from -zero * sum(x) centres the codes at no cost.
                dots = [x[_HALF_SUMS + half].splat() * (format.zero // _HALF_ZERO) for x in words]
                dots = k.isa.dot(dots, codes, [x + 4 * half for x in words], format.bits)
                halves.append([dot.float() * scale for dot in dots])
            products = [first + second for first, second in zip(*halves, strict=True)]
        else:
            codes, scale, minimum = format.read_group(block, step)
            minimum = scale * format.zero if format.zero else minimum
            dots = k.isa.dot([k.zeros(I32) for _ in sums], codes, words, format.bits)
            products = [dot.float() * scale for dot in dots]
        for total, product, record in zip(sums, products, own, strict=True):
            total.value += product * record.view(torch.float32)[_SCALE]
            if minimum is not None:
                total.value -= minimum * record.view(torch.float32)[_SUM]
        k.forget_loads()


@Kernel
def multiply(
    k: Builder,
    weight: Pointer,
    records: Pointer,
    out: Pointer,
    tiles: Value,
    blocks: Value,
    panels: Value,
    *,
    type: GGMLQuantizationType,
    panel_rows: int,
) -> None:
    """A vector lane is an output, so nothing is summed across lanes.

    A task's tiles stay in its core's cache while every panel of activations passes them.
    """
    format = FORMATS[type]
    block_records = format.block_size // GROUP * panel_rows * RECORD_BYTES
    first, last = k.share(tiles)
    for panel in k.loop(0, panels):
        for tile in k.loop(first, last):
            sums = [Variable(k.zeros()) for _ in range(panel_rows)]
            for block in k.loop(0, blocks):
                start = weight + (tile * blocks + block) * (format.block_bytes * TILE_ROWS)
                _multiply_block(
                    k, start, records + (panel * blocks + block) * block_records, sums, type
                )
            for row, total in enumerate(sums):
                out.store(((panel * panel_rows + row) * tiles + tile) * TILE_ROWS, total.value)
