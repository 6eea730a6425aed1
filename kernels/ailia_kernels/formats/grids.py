"""The IQ1, IQ2 and IQ3 types, in which one index picks four or eight weights from a grid.

A grid has at most eight distinct levels, so a level and a sign make a four-bit index into a
codebook. An entry is one word of nibbles: the low ones are its first four weights, and the high
ones the rest. Eight weights, or two words of codes, are called a run.
"""

from collections.abc import Callable
from functools import cache, partial
from operator import or_
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from .description import (
    EIGHT_WORDS,
    FOUR_WORDS,
    NIBBLES,
    SPREAD,
    Block,
    Format,
    Group,
    Index,
    Lanes,
    Words,
    element,
    with_codebook,
)

_SIGNS, _LAST_SIGN = ~0x77777777, ~0x7FFFFFFF  # the top bit of each nibble, and of the word


@cache
def _entries(quant: Any) -> tuple[int, ...]:
    quant.init_grid()
    levels = np.searchsorted(quant.grid_map, quant.grid.reshape(quant.grid_shape)).astype(np.uint8)
    packed = levels if levels.shape[1] == 4 else levels[:, :4] | levels[:, 4:] << 4
    return tuple(packed.view("<i4").ravel().tolist())


def _seven_signs(bits: Lanes) -> Lanes:
    """The lowest seven `bits`, each at the top of its weight's nibble."""
    return (bits & 127) * (SPREAD << 3) & _SIGNS


def _even_signs(bits: Lanes) -> Lanes:
    """The eighth sign makes the count of negative weights even."""
    seven = _seven_signs(bits)
    return seven | seven * 0x11111111 & _LAST_SIGN  # the product adds up the nibbles


def _eight_signs(bits: Lanes) -> Lanes:
    return _seven_signs(bits) | bits << 24 & _LAST_SIGN


def _from_runs(read_run: Callable[[Index], Lanes], words: Words) -> list[Lanes]:
    """A group's `words`, given the eight nibbles of each of its runs."""
    read_run = cache(read_run)
    return [read_run(i // 2) >> 4 * (i % 2) & NIBBLES for i in words]


def _odd(number: Lanes) -> Lanes:
    return (number * 2 + 1).float()


def _iq1_s(block: Block, group: Index, words: Words = EIGHT_WORDS) -> Group:
    extra = element(block, 34, group, 16)  # the indices' high bits, a scale and a sign

    def run(i: Index) -> Lanes:
        index = element(block, 2, 4 * group + i, 8) | (extra >> 3 * i & 7) << 8
        return block.grid(index) | extra << 16 >> 31 & _SIGNS

    return Group(_from_runs(run, words), block.half(0) * _odd(extra >> 12 & 7) * 0.125)


def _iq1_m(block: Block, group: Index, words: Words = FOUR_WORDS) -> Group:
    def run(i: Index) -> Lanes:
        extra = element(block, 32, 2 * group + i, 4)  # the index's high bits, and a sign
        index = element(block, 0, 2 * group + i, 8) | (extra & 7) << 8
        return block.grid(index) | extra << 28 >> 31 & _SIGNS

    # Each 16 bits hold four scales, and above them a nibble of the block's float16.
    low, high = block.word(48), block.word(52)
    unit = low >> 12 & 0xF | low >> 24 & 0xF0 | high >> 4 & 0xF00 | high >> 16 & 0xF000
    scale = element(block, 48, group // 4, 16) >> 3 * (group % 4) & 7
    return Group(_from_runs(run, words), block.as_float(unit, 2) * _odd(scale) * 0.125)


def _iq2_xxs(block: Block, group: Index, words: Words = EIGHT_WORDS) -> Group:
    indices, extra = block.word(2 + 8 * group), block.word(6 + 8 * group)  # signs, then a scale

    def run(i: Index) -> Lanes:
        return block.grid(indices >> 8 * i & 255) | _even_signs(extra >> 7 * i)

    return Group(_from_runs(run, words), block.half(0) * _odd(extra >> 28 & 15) * 0.125)


def _iq2_xs(block: Block, group: Index, words: Words = FOUR_WORDS) -> Group:
    def run(i: Index) -> Lanes:
        both = element(block, 2, 2 * group + i, 16)
        return block.grid(both & 511) | _even_signs(both >> 9)

    return Group(_from_runs(run, words), block.half(0) * _odd(element(block, 66, group, 4)) * 0.125)


def _iq2_s(block: Block, group: Index, words: Words = FOUR_WORDS) -> Group:
    def run(i: Index) -> Lanes:
        at = 2 * group + i
        levels = block.grid(element(block, 2, at, 8) | element(block, 66, at, 2) << 8)
        return levels | _eight_signs(element(block, 34, at, 8))

    return Group(_from_runs(run, words), block.half(0) * _odd(element(block, 74, group, 4)) * 0.125)


def _iq3_xxs(block: Block, group: Index, words: Words = EIGHT_WORDS) -> Group:
    extra = block.word(66 + 4 * group)  # signs, then a scale
    levels = [block.grid(element(block, 2, 8 * group + i, 8)) for i in words]
    signs = _from_runs(lambda i: _even_signs(extra >> 7 * i), words)
    return Group([*map(or_, levels, signs)], block.half(0) * _odd(extra >> 28 & 15) * 0.25)


def _iq3_s(block: Block, group: Index, words: Words = EIGHT_WORDS) -> Group:
    levels = [
        block.grid(element(block, 2, 8 * group + i, 8) | element(block, 66, 8 * group + i, 1) << 8)
        for i in words
    ]
    signs = _from_runs(lambda i: _eight_signs(element(block, 74, 4 * group + i, 8)), words)
    return Group([*map(or_, levels, signs)], block.half(0) * _odd(element(block, 106, group, 4)))


def _signed(level: int, sign: int) -> int:
    return sign * level


def _offset(level: int, sign: int) -> int:
    """IQ1's sign is that of an eighth, which is added to the level. This counts in eighths."""
    return 8 * level + sign


def _format(
    type: Type,
    read_group: Callable[..., Group],
    value: Callable[[int, int], int],
    halves: tuple[int, ...] = (0,),
    group_size: int = 32,
) -> Format:
    quant = getattr(quants, type.name)
    levels = [*quant.grid_map, *[0] * 8][:8]
    values = [value(level, sign) for sign in (1, -1) for level in levels]
    grid = partial(_entries, quant)
    return with_codebook(type, read_group, values, halves=halves, group_size=group_size, grid=grid)


IQ1_S = _format(Type.IQ1_S, _iq1_s, _offset)
IQ1_M = _format(Type.IQ1_M, _iq1_m, _offset, halves=(), group_size=16)
IQ2_XXS = _format(Type.IQ2_XXS, _iq2_xxs, _signed)
IQ2_XS = _format(Type.IQ2_XS, _iq2_xs, _signed, group_size=16)
IQ2_S = _format(Type.IQ2_S, _iq2_s, _signed, group_size=16)
IQ3_XXS = _format(Type.IQ3_XXS, _iq3_xxs, _signed)
IQ3_S = _format(Type.IQ3_S, _iq3_s, _signed)
