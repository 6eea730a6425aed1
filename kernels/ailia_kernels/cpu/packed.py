"""Kernels on packed weights: repacking into tiles, row look-up, and matmul on int8 activations."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from gguf import GGMLQuantizationType

from ..formats import FORMATS, Format
from ..formats.description import move_bits
from ..operands import TILE_ROWS
from . import neon
from .language import (
    I8,
    I16,
    I32,
    LANES,
    PREFETCH_BYTES,
    Builder,
    Index,
    Lazy,
    Pointer,
    Value,
    Variable,
)
from .launch import Kernel
from .tiles import (
    GROUP,
    HALF_SUMS,
    HALF_ZERO,
    Q8_BLOCK_BYTES,
    SCALE,
    SUM,
    TileBlock,
    block_parts,
    prefetch_share,
)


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
    """Repack `count` rows of `blocks` blocks each, from the file's layout into `tiles`."""
    for source, target, width in _tiled_fields(k, rows, tiles, count, blocks, FORMATS[type]):
        target.store(0, source.load(0, width))


@Kernel
def compare_tiles(
    k: Builder,
    rows: Pointer,
    tiles: Pointer,
    differs: Pointer,
    count: Value,
    blocks: Value,
    *,
    type: GGMLQuantizationType,
) -> None:
    """Set `differs[0]` if `interleave` would change any byte of `tiles`."""
    bits = Variable(k.constant(0, I32))
    for source, target, width in _tiled_fields(k, rows, tiles, count, blocks, FORMATS[type]):
        word = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[width]
        changed = source.view(word)[0] ^ target.view(word)[0]
        bits.value |= changed if width == 4 else changed.convert("zext", I32)
    with k.when((bits.value < 0) | (bits.value > 0)):
        differs[0] = bits.value


def _tiled_fields(
    k: Builder, rows: Pointer, tiles: Pointer, count: Value, blocks: Value, format: Format
) -> Iterator[tuple[Pointer, Pointer, int]]:
    """Each field of this task's rows: where it is in the file and in the tiles, and its size."""
    size = format.block_bytes
    for tile in k.loop(*k.share((count + TILE_ROWS - 1) // TILE_ROWS)):
        for block in k.loop(0, blocks):
            start = (tile * blocks + block) * (size * TILE_ROWS)
            for lane in k.loop(0, (count - tile * TILE_ROWS).minimum(TILE_ROWS)):
                for line in range(0, size, 64):
                    rows.prefetch(start + (blocks * TILE_ROWS + lane) * size + line)  # next tile's
                    tiles.prefetch(start + lane * size + line + PREFETCH_BYTES)
                source = rows + ((tile * TILE_ROWS + lane) * blocks + block) * size
                for offset, width in format.fields():
                    yield source + offset, tiles + start + lane * width + offset * TILE_ROWS, width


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
    """Write the `count` rows of `table` that `ids` names to `out`, as llama.cpp's `get_rows`."""
    format = FORMATS[type]
    for index in k.loop(*k.share(count)):
        row = ids[index].maximum(0).minimum(rows - 1)  # never read outside the table
        for b in k.loop(0, blocks):
            start = table + (row // tile_rows * blocks + b) * (format.block_bytes * tile_rows)
            target = out + (index * blocks + b) * format.block_size
            for g in block_parts(k, format, format.groups):
                block = TileBlock(format, start, tile_rows, row % tile_rows)
                codes, scale, minimum = format.read_group(block, g)
                for i, word in enumerate(codes):
                    if format.codebook:
                        word = k.isa.shuffle(format.codebook, word.splat()).pick([0])
                    values = scale * (word.view(I8, 4).convert("zext", I32) - format.zero).float()
                    values = values if minimum is None else values - minimum
                    target.store(g * format.group_size + 4 * i, values)


@Kernel
def quantize(
    k: Builder, x: Pointer, x_q8: Pointer, count: Value, groups: Value, panel_rows: Value
) -> None:
    """Round `x`, `count` rows of `groups` × 32 floats, to Q8 blocks in `x_q8`.

    They are laid out as [panel, group, row], so that `matmul` reads a panel of `panel_rows` rows
    front to back.
    """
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
            q8 = x_q8 + (first + group * panel_rows) * Q8_BLOCK_BYTES
            q8.store(0, codes.convert("trunc", I8))
            fields = [scale, scale * (low + high).float(), low * -HALF_ZERO, high * -HALF_ZERO]
            if k.isa.row_dots:
                fields[2:] = [_pair_sums(codes.pick(range(i, i + LANES))) for i in (0, LANES)]
            for index, field in enumerate(fields):
                q8.view(torch.int32)[SCALE + index] = field


def _pair_sums(codes: Value) -> Value:
    """A half's sum × -32 as two int16: of its words' first two codes, and of their last two."""
    by_byte = codes.pick(range(8)) + codes.pick(range(8, 16))
    by_byte = by_byte.pick(range(4)) + by_byte.pick(range(4, 8))
    pairs = (by_byte.pick([0, 2]) + by_byte.pick([1, 3])) * -HALF_ZERO
    return pairs.convert("trunc", I16).view(I32, 1).sum()


class Unpacked(NamedTuple):
    """A group of a tile, ready to multiply.

    `factors()` emits its scale and its minimum, which multiplies the sum that a Q8 block holds
    for a group of this size. Read before the products, they would only be spilled.
    """

    planes: Iterable[Sequence[Value]]
    factors: Callable[[], tuple[Value, Value | None]]


def unpack(
    k: Builder, format: Format, start: Pointer, group: Index, lazily: bool = False
) -> Unpacked:
    """One `group` of the tile's block at `start`; `lazily`, each word of codes as it is used."""
    read = partial(format.read_group, TileBlock(format, start, TILE_ROWS), group)
    whole = None if lazily else read()

    def factors() -> tuple[Value, Value | None]:
        _, scale, minimum = whole or read([])
        if format.group_size < GROUP:
            return scale, None if minimum is None else minimum * (1 / HALF_ZERO)
        return scale, scale * format.zero if format.zero else minimum

    words = range(format.group_size // 4)
    codes = whole.codes if whole else Lazy(lambda word: read([word]).codes[0], words)
    return Unpacked(k.isa.planes(codes, format.bits, format.codebook), factors)


def _half_products(
    k: Builder, format: Format, group: Unpacked, half: int, rows: list[Pointer]
) -> list[Value]:
    """A group of 16 weights times one `half` of each row's Q8 block, short of that one's scale."""

    def x_sum(x: Pointer) -> Value:
        word = x[HALF_SUMS + half].splat()
        if not k.isa.row_dots:
            return word
        return k.isa.dot_shorts(k.zeros(I32), word.view(I16, GROUP), k.constant(1, I16, GROUP))

    # Starting from -zero * sum(x) centres the codes.
    centre = partial(move_bits, source=HALF_ZERO.bit_length(), target=format.zero.bit_length())
    planes, words = group.planes, [x + 4 * half for x in rows]
    if k.isa.row_dots and 0 < format.zero <= HALF_ZERO:  # eight centred products fit in int16
        starts = [centre(x[HALF_SUMS + half].splat().view(I16, GROUP)) for x in rows]
        dots = k.isa.row_dots([start.view(I32, LANES) for start in starts], *planes, words)
    else:
        dots = [centre(x_sum(x)) if format.zero else k.zeros(I32) for x in rows]
        dots = k.isa.dot_planes(dots, planes, words, format.bits)
    scale, minimum = group.factors()
    products = [dot.float() * scale for dot in dots]
    if minimum is None:
        return products
    return [product + minimum * x_sum(x).float() for product, x in zip(products, rows, strict=True)]


def add_step(
    k: Builder,
    format: Format,
    group: Callable[[Index], Unpacked],
    step: Index,
    x_blocks: list[Pointer],
    sums: list[Variable],
) -> None:
    """Add 32 columns of a tile times each row's Q8 block to `sums`. `group(index)` has them."""
    words = [q8.view(torch.int32) for q8 in x_blocks]
    if format.group_size < GROUP:
        halves = (_half_products(k, format, group(2 * step + i), i, words) for i in (0, 1))
        firsts = [k.isa.finished(product) for product in next(halves)]
        products = [first + second for first, second in zip(firsts, next(halves), strict=True)]
        minimum = None
    else:
        planes, factors = group(step)
        dots = k.isa.dot_planes([k.zeros(I32) for _ in sums], planes, words, format.bits)
        scale, minimum = factors()
        products = [dot.float() * scale for dot in dots]
    for total, product, q8 in zip(sums, products, x_blocks, strict=True):
        total.value += product * q8.view(torch.float32)[SCALE]
        if minimum is not None:
            total.value -= minimum * q8.view(torch.float32)[SUM]
        if not format.codebook:
            total.value = k.isa.finished(total.value)
    k.forget_loads()


def matmul_block(
    k: Builder,
    start: Pointer,
    x_block: Callable[[Index, int], Pointer],
    sums: list[Variable],
    type: GGMLQuantizationType,
) -> None:
    """Add a block of a tile times each row to `sums`. `x_block(step, row)` finds a Q8 block."""
    format = FORMATS[type]
    if k.isa.is_neon:
        neon.matmul_block(k, start, x_block, sums, format)
        return
    lazily = k.isa.row_dots is not None and len(sums) > 1 and not format.codebook
    group, steps = partial(unpack, k, format, start, lazily=lazily), format.block_size // GROUP
    for step in block_parts(k, format, steps, long=lazily):
        prefetch_share(start, format.block_bytes * TILE_ROWS, step, steps)
        add_step(k, format, group, step, [x_block(step, row) for row in range(len(sums))], sums)


def in_panel(x_q8: Pointer, panel_rows: int, step: Index, row: int) -> Pointer:
    return x_q8 + (step * panel_rows + row) * Q8_BLOCK_BYTES


@Kernel
def matmul(
    k: Builder,
    weight: Pointer,
    x_q8: Pointer,
    out: Pointer,
    tiles: Value,
    blocks: Value,
    panels: Value,
    *,
    type: GGMLQuantizationType,
    panel_rows: int,
) -> None:
    """`out` = `x_q8`, of `panels` × `panel_rows` rows, times `weight`, of `tiles` × `blocks`.

    A vector lane is an output, so nothing is summed across lanes. A task's tiles stay in its core's
    cache while every panel of activations passes them, and are unpacked anew for each.
    """
    format = FORMATS[type]
    x_block_bytes = format.block_size // GROUP * panel_rows * Q8_BLOCK_BYTES
    first, last = neon.share(k, tiles) if k.isa.is_neon else k.share(tiles)
    for panel in k.loop(0, panels):
        for tile in k.loop(first, last):
            sums = [Variable(k.zeros()) for _ in range(panel_rows)]
            for block in k.loop(0, blocks):
                start = weight + (tile * blocks + block) * (format.block_bytes * TILE_ROWS)
                x = x_q8 + (panel * blocks + block) * x_block_bytes
                matmul_block(k, start, partial(in_panel, x, panel_rows), sums, type)
            for row, total in enumerate(sums):
                out.store(((panel * panel_rows + row) * tiles + tile) * TILE_ROWS, total.value)


multiply, RECORD_BYTES = matmul, Q8_BLOCK_BYTES  # the released spellings
