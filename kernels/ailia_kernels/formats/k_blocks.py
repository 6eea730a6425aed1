"""The K-quants: blocks of 256 weights, whose groups have small integer scales."""

from gguf import GGMLQuantizationType as Type

from .description import (
    EIGHT_WORDS,
    FOUR_WORDS,
    LOW_BITS,
    NIBBLES,
    Block,
    Format,
    Group,
    Index,
    Lanes,
    Words,
    either,
    element,
    move_bits,
    nibble,
    scaled_int8,
    scaled_uint6,
)


def _two_bits(block: Block, offset: int, group: Index, words: Words) -> list[Lanes]:
    """Each half of a block has 32 bytes, and its four quarters have two bits of each."""
    half, quarter, side = group // 8, group % 8 // 2, group % 2
    offset += 32 * half + 16 * side
    return [block.word(offset + 4 * i) >> 2 * quarter & 0x03030303 for i in words]


def _q2_k(block: Block, group: Index, words: Words = FOUR_WORDS) -> Group:
    return Group(
        _two_bits(block, 16, group, words),
        block.half(80) * element(block, 0, 2 * group, 4).float(),
        block.half(82) * element(block, 0, 2 * group + 1, 4).float(),
    )


def _q3_k(block: Block, group: Index, words: Words = FOUR_WORDS) -> Group:
    codes = [
        low | move_bits(block.word(16 * (group % 2) + 4 * i), group // 2, 2) & LOW_BITS << 2
        for i, low in zip(words, _two_bits(block, 32, group, words), strict=True)
    ]
    lows = block.word(96 + 4 * (group % 8 // 4)) >> 4 * (group // 8) & NIBBLES
    four_scales = lows | move_bits(block.word(104), 2 * (group // 4), 4) & 0x30303030
    return Group(codes, block.half(108) * ((four_scales >> 8 * (group % 4) & 255) - 32).float())


def _scale_and_minimum(block: Block, group: Index) -> tuple[Lanes, Lanes]:
    """Three words hold eight scales and eight minimums of six bits."""
    scales, minimums, extra = block.word(4), block.word(8), block.word(12)
    scales = either(group // 4, scales, extra & NIBBLES | scales >> 2 & 0x30303030)
    minimums = either(group // 4, minimums, nibble(block, extra, 1) | minimums >> 2 & 0x30303030)
    shift = 8 * (group % 4)
    return scaled_uint6(block, 0, scales, shift), scaled_uint6(block, 2, minimums, shift)


def _nibbles(block: Block, offset: int, group: Index, words: Words) -> list[Lanes]:
    """Two groups share 32 bytes: the even one has the low nibbles."""
    offset += 32 * (group // 2)
    return [nibble(block, block.word(offset + 4 * i), group % 2) for i in words]


def _q4_k(block: Block, group: Index, words: Words = EIGHT_WORDS) -> Group:
    return Group(_nibbles(block, 16, group, words), *_scale_and_minimum(block, group))


def _q5_k(block: Block, group: Index, words: Words = EIGHT_WORDS) -> Group:
    codes = [
        low | move_bits(block.word(16 + 4 * i), group, 4) & LOW_BITS << 4
        for i, low in zip(words, _nibbles(block, 48, group, words), strict=True)
    ]
    return Group(codes, *_scale_and_minimum(block, group))


def _q6_k(block: Block, group: Index, words: Words = FOUR_WORDS) -> Group:
    half, quarter, side = group // 8, group % 8 // 2, group % 2
    low = 64 * half + 32 * (quarter % 2) + 16 * side
    high = 128 + 32 * half + 16 * side
    codes = [
        nibble(block, block.word(low + 4 * i), quarter // 2)
        | move_bits(block.word(high + 4 * i), 2 * quarter, 4) & 0x30303030
        for i in words
    ]
    scales = block.word(192 + group // 4 * 4)
    return Group(codes, scaled_int8(block, 208, scales, 8 * (group % 4)))


Q2_K = Format(Type.Q2_K, _q2_k, bits=2, halves=(80, 82), group_size=16)
Q3_K = Format(Type.Q3_K, _q3_k, bits=3, halves=(108,), zero=4, group_size=16)
Q4_K = Format(Type.Q4_K, _q4_k, bits=4, halves=(0, 2))
Q5_K = Format(Type.Q5_K, _q5_k, bits=5, halves=(0, 2))
Q6_K = Format(Type.Q6_K, _q6_k, bits=6, halves=(208,), zero=32, group_size=16)
