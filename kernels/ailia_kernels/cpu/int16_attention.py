"""Attention in which every query sees every key, with both of its products in `int16.py`'s form.

The softmax runs over blocks of keys, as in FlashAttention. Each block's weights have a scale of
their own, so one key that takes most of the attention does not round all the others to zero.
"""

import math

import torch

from . import int16
from .language import F32, I32, LANES, Builder, Pointer, Value, Variable
from .launch import Kernel

BLOCK = 256  # keys
QUERIES = 48  # that pass a block while it is in the cache: whole panels, on every processor
_ROW = BLOCK + LANES  # of scores, with room for a vector that masks what follows the last
_NO_SCORE = -1e30


@Kernel
def round_blocks(
    k: Builder,
    keys: Pointer,
    values: Pointer,
    codes: Pointer,
    scales: Pointer,
    batch: Value,
    length: Value,
    heads: Value,
    *,
    size: int,
) -> None:
    """For each head and block: tiles of the keys, then tiles of the values' transpose."""
    blocks, stride = (length + BLOCK - 1) // BLOCK, heads * size
    for index in k.loop(*k.share(batch * heads * blocks)):
        unit, first = index // blocks, index % blocks * BLOCK
        start = (unit // heads * length + first) * stride + unit % heads * size
        count = (length - first).minimum(BLOCK)
        tiles, tile_scales = codes + index * (2 * BLOCK * size), scales + index * (BLOCK + size)
        for key in k.loop(0, count, LANES):
            source, tile = keys + start + key * stride, tiles + key * size
            int16.round_tile(k, source, stride, count - key, size, tile, tile_scales + key)
        for column in k.loop(0, size, LANES):
            source, tile = values + start + column, tiles + (size + column) * BLOCK
            _round_columns(k, source, stride, count, tile, tile_scales + BLOCK + column)


def _round_columns(
    k: Builder, x: Pointer, stride: Value, count: Value, tile: Pointer, scales: Pointer
) -> None:
    """Fill a `tile` from 16 columns of `count` rows, and with zeros to the end of a chunk."""

    def values(row: Value) -> Value:
        return (row < count).where(x.load(row.minimum(count - 1) * stride), 0)

    squares = Variable(k.zeros())
    for row in k.loop(0, count):
        squares.value += values(row) * values(row)
    scales.store(0, int16.scale_for(squares.value))
    inverse = 1 / scales.load()
    for row in k.loop(0, (count + LANES - 1) & -LANES, 2):
        even, odd = (int16.nearest(values(each) * inverse) for each in (row, row + 1))
        (tile + row * LANES).view(torch.int32).store(0, even & 0xFFFF | odd << 16)


def _power_of_two(x: Value) -> Value:
    """For `x` up to 0, within 6e-5. It stops at 2⁻⁴⁰, so that no square is subnormal, and slow."""
    x, shift = x.maximum(-40), int16.ROUNDER + 127  # with the exponent's bias
    whole = x + shift
    rest = x - (whole - shift)
    series = x.k.constant(math.log(2) ** 4 / 24, F32)
    for order in range(3, -1, -1):
        series = series * rest + math.log(2) ** order / math.factorial(order)
    return series * (whole.view(I32) << 23).view(F32)


class _Softmax:
    """For each of a task's queries: the highest score so far, the weights' sum, and the values'."""

    def __init__(self, k: Builder, size: int) -> None:
        self._k, self._size, self._rows = k, size, int16.panel_rows(k.isa)
        self._highest, self._totals = k.scratch(QUERIES), k.scratch(QUERIES)
        self._mixed = k.scratch(QUERIES * size)
        self._decays, self._scales = k.scratch(self._rows), k.scratch(self._rows)
        self._weights = k.scratch(self._rows * BLOCK // 2).view(torch.int16)
        for row in range(0, QUERIES, LANES):
            self._highest.store(row, k.constant(_NO_SCORE, F32, LANES))
            self._totals.store(row, k.zeros())
        for i in k.loop(0, QUERIES * size, LANES):
            self._mixed.store(i, k.zeros())

    def weigh(self, top: Value, scores: Pointer, count: Value) -> None:
        """Turn a block's `count` `scores`, for the panel of queries from `top` on, into weights."""
        k = self._k
        for row in k.loop(0, self._rows):
            own, before = scores + row * _ROW, self._highest[top + row]
            own.store(count, k.constant(_NO_SCORE, F32, LANES))
            peaks = Variable(before.splat())
            for i in k.loop(0, count, LANES):
                peaks.value = peaks.value.maximum(own.load(i))
            self._highest[top + row] = highest = peaks.value.reduce(Value.maximum)
            total, squares = Variable(k.zeros()), Variable(k.zeros())
            for i in k.loop(0, count, LANES):
                own.store(i, weights := _power_of_two(own.load(i) - highest))
                total.value += weights
                squares.value += weights * weights
            self._decays[row] = decay = _power_of_two(before - highest)
            self._totals[top + row] = self._totals[top + row] * decay + total.value.sum()
            self._scales[row] = scale = int16.scale_for(squares.value.sum())
            int16.store_in_panel(k, own, count, scale, self._weights + row * LANES)

    def mix(self, top: Value, tiles: Pointer, scales: Pointer, count: Value) -> None:
        """Add the block's values, in `tiles`, by those weights."""
        for column in self._k.loop(0, self._size, LANES):
            sums = int16.products(self._k, self._weights, tiles + column * BLOCK, count)
            for row, dots in enumerate(sums):
                mixed = self._mixed + (top + row) * self._size + column
                added = dots * self._scales[row] * scales.load(column)
                mixed.store(0, mixed.load() * self._decays[row] + added)

    def write(self, out: Pointer, stride: Value, queries: Value) -> None:
        for row in self._k.loop(0, queries):
            for i in range(0, self._size, LANES):
                mixed = self._mixed.load(row * self._size + i)
                out.store(row * stride + i, mixed / self._totals[row])


@Kernel
def attend(
    k: Builder,
    queries: Pointer,
    codes: Pointer,
    scales: Pointer,
    out: Pointer,
    batch: Value,
    length: Value,
    heads: Value,
    scale: Value,
    *,
    size: int,
) -> None:
    """`codes` and `scales` are what `round_blocks` wrote. Scores are logarithms to base 2."""
    rows, stride = int16.panel_rows(k.isa), heads * size
    blocks, runs = (length + BLOCK - 1) // BLOCK, (length + QUERIES - 1) // QUERIES
    panels, query_scales = k.scratch(QUERIES * size // 2).view(torch.int16), k.scratch(QUERIES)
    scores = k.scratch(rows * _ROW)
    for index in k.loop(*k.share(batch * heads * runs)):
        unit, first = index // runs, index % runs * QUERIES
        start = (unit // heads * length + first) * stride + unit % heads * size
        own = (length - first).minimum(QUERIES)
        for top in k.loop(0, own, rows):
            source, panel = queries + start + top * stride, panels + top * size
            int16.round_panel(k, source, stride, own - top, size, panel, query_scales + top)
        softmax = _Softmax(k, size)
        for block in k.loop(0, blocks):
            count = (length - block * BLOCK).minimum(BLOCK)
            tiles = codes + (unit * blocks + block) * (2 * BLOCK * size)
            tile_scales = scales + (unit * blocks + block) * (BLOCK + size)
            for top in k.loop(0, own, rows):
                for key in k.loop(0, count, LANES):
                    sums = int16.products(k, panels + top * size, tiles + key * size, size)
                    factors = tile_scales.load(key) * (scale * math.log2(math.e))
                    for row, dots in enumerate(sums):
                        scores.store(row * _ROW + key, dots * query_scales[top + row] * factors)
                softmax.weigh(top, scores, count)
                softmax.mix(top, tiles + size * BLOCK, tile_scales + BLOCK, count)
        softmax.write(out + start, stride, own)
