"""The types that store four bits a weight, as an index into 16 unevenly spaced values."""

from gguf import GGMLQuantizationType as Type
from gguf import quants

from .description import (
    EIGHT_WORDS,
    FOUR_WORDS,
    Block,
    Group,
    Index,
    Words,
    element,
    nibbles,
    with_codebook,
)


def _iq4_nl(block: Block, _: Index, words: Words = EIGHT_WORDS) -> Group:
    return Group(nibbles(block, 2, words), block.half(0))


def _iq4_xs(block: Block, group: Index, words: Words = EIGHT_WORDS) -> Group:
    scale = element(block, 4, group, 4) | block.narrow(2, 2) >> 2 * group << 4 & 0x30
    return Group(nibbles(block, 8 + 16 * group, words), block.half(0) * (scale - 32).float())


def _mxfp4(block: Block, _: Index, words: Words = EIGHT_WORDS) -> Group:
    """The scale is 2 ** (exponent - 128), of which the two smallest are subnormal."""
    exponent = block.narrow(0, 1)
    bits = (exponent - 1 << 23).maximum(exponent + 1 << 21)
    return Group(nibbles(block, 1, words), block.as_float(bits, 4))


def _nvfp4(block: Block, group: Index, words: Words = FOUR_WORDS) -> Group:
    """The scale is half of an unsigned E4M3, whose NaN counts as zero."""
    e4m3 = element(block, 0, group, 8)
    is_number = -(e4m3 ^ 0x7F) >> 31
    scale = block.as_float((e4m3 & is_number & 0x7F) << 7, 2) * 128.0  # the biases differ by 8
    return Group(nibbles(block, 4 + 8 * group, words, stored=2), scale)


IQ4_NL = with_codebook(Type.IQ4_NL, _iq4_nl, quants.IQ4_NL.kvalues, halves=(0,))
IQ4_XS = with_codebook(Type.IQ4_XS, _iq4_xs, quants.IQ4_NL.kvalues, halves=(0,), narrow=((2, 2),))
MXFP4 = with_codebook(Type.MXFP4, _mxfp4, quants.MXFP4.kvalues, halves=(), narrow=((0, 1),))
NVFP4 = with_codebook(Type.NVFP4, _nvfp4, quants.NVFP4.kvalues, halves=(), group_size=16)
