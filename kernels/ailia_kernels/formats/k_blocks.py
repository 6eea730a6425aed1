"""The K-quants: blocks of 256 weights, whose groups have small integer scales."""

from gguf import GGMLQuantizationType as Type

from .description import LOW_BITS, NIBBLES, Block, Format, Group, Lanes, move_bits


def _scale_and_minimum(block: Block, group: int) -> tuple[Lanes, Lanes]:
    """Three words hold eight scales and eight minimums of six bits."""
    scales, minimums, extra = block.word(4), block.word(8), block.word(12)
    if group >= 4:
        scales = extra & NIBBLES | scales >> 2 & 0x30303030
        minimums = extra >> 4 & NIBBLES | minimums >> 2 & 0x30303030
    shift = 8 * (group % 4)
    return (
        block.half(0) * (scales >> shift & 63).float(),
        block.half(2) * (minimums >> shift & 63).float(),
    )


def _nibbles(block: Block, offset: int, group: int) -> list[Lanes]:
    """Two groups share 32 bytes: the even one has the low nibbles."""
    offset += 32 * (group // 2)
    return [block.word(offset + 4 * i) >> 4 * (group % 2) & NIBBLES for i in range(8)]


def _q4_k(block: Block, group: int) -> Group:
    return Group(_nibbles(block, 16, group), *_scale_and_minimum(block, group))


def _q5_k(block: Block, group: int) -> Group:
    codes = [
        low | move_bits(block.word(16 + 4 * i), group, 4) & LOW_BITS << 4
        for i, low in enumerate(_nibbles(block, 48, group))
    ]
    return Group(codes, *_scale_and_minimum(block, group))


def _q6_k(block: Block, group: int) -> Group:
    half, quarter, side = group // 8, group % 8 // 2, group % 2
    low = 64 * half + 32 * (quarter % 2) + 16 * side
    high = 128 + 32 * half + 16 * side
    codes = [
        block.word(low + 4 * i) >> 4 * (quarter // 2) & NIBBLES
        | move_bits(block.word(high + 4 * i), 2 * quarter, 4) & 0x30303030
        for i in range(4)
    ]
    signed_scale = block.word(192 + group // 4 * 4) << 24 - 8 * (group % 4) >> 24
    return Group(codes, block.half(208) * signed_scale.float())


Q4_K = Format(Type.Q4_K, _q4_k, bits=4, halves=(0, 2))
Q5_K = Format(Type.Q5_K, _q5_k, bits=5, halves=(0, 2))
Q6_K = Format(Type.Q6_K, _q6_k, bits=6, halves=(208,), zero=32, group_size=16)
