"""The types with blocks of 32 weights, evenly spaced codes and a float16 scale."""

from gguf import GGMLQuantizationType as Type

from .description import (
    EIGHT_WORDS,
    LOW_BITS,
    SPREAD,
    Block,
    Format,
    Group,
    Index,
    Lanes,
    Words,
    nibbles,
)


def _five_bits(block: Block, offset: int, words: Words) -> list[Lanes]:
    """A word with each weight's fifth bit, then the nibbles."""
    fifth = block.word(offset)
    return [
        low | (fifth >> 4 * i & 15) * (SPREAD << 4) & LOW_BITS << 4
        for i, low in zip(words, nibbles(block, offset + 4, words), strict=True)
    ]


def _q4_0(block: Block, _: Index, words: Words = EIGHT_WORDS) -> Group:
    return Group(nibbles(block, 2, words), block.half(0))


def _q4_1(block: Block, _: Index, words: Words = EIGHT_WORDS) -> Group:
    return Group(nibbles(block, 4, words), block.half(0), -block.half(2))


def _q5_0(block: Block, _: Index, words: Words = EIGHT_WORDS) -> Group:
    return Group(_five_bits(block, 2, words), block.half(0))


def _q5_1(block: Block, _: Index, words: Words = EIGHT_WORDS) -> Group:
    return Group(_five_bits(block, 4, words), block.half(0), -block.half(2))


def _q8_0(block: Block, _: Index, words: Words = EIGHT_WORDS) -> Group:
    sign_bits = ~0x7F7F7F7F  # flipping them adds 128 to each signed byte
    return Group([block.word(2 + 4 * i) ^ sign_bits for i in words], block.half(0))


Q4_0 = Format(Type.Q4_0, _q4_0, bits=4, halves=(0,), zero=8)
Q4_1 = Format(Type.Q4_1, _q4_1, bits=4, halves=(0, 2))
Q5_0 = Format(Type.Q5_0, _q5_0, bits=5, halves=(0,), zero=16)
Q5_1 = Format(Type.Q5_1, _q5_1, bits=5, halves=(0, 2))
Q8_0 = Format(Type.Q8_0, _q8_0, bits=8, halves=(0,), zero=128)
