"""How a quantization type is described, once, for PyTorch, the CPU compiler and Triton alike.

A description reads a block's bytes as 32-bit words and 16-bit floats, and combines them with
integer operators. Those act on tensors in `reference.py` and on registers in a kernel.

It never branches on the number of a group or of a word, which a kernel may know only as it runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, NamedTuple, Protocol, TypeAlias

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

Lanes: TypeAlias = Any  # the same field of many blocks; `>>` keeps the sign, and `*` wraps
Index: TypeAlias = Any  # an int, or a kernel's variable that is never negative
Words: TypeAlias = Sequence[Index]  # which of a group's words of codes are wanted

NIBBLES = 0x0F0F0F0F
SIX_BITS = 0x3F3F3F3F
LOW_BITS = 0x01010101
SPREAD = 0x00204081  # multiplying by this moves bit i, of the lowest four, to bit 0 of byte i
FOUR_WORDS, EIGHT_WORDS = range(4), range(8)  # all of a group of 16 weights, and of 32


class Block(Protocol):
    """One quantization block's fields, by byte `offset`."""

    def word(self, offset: Index) -> Lanes:
        """An int32."""

    def half(self, offset: int) -> Lanes:
        """A float16, as float32."""

    def narrow(self, offset: int, size: int) -> Lanes:
        """An unsigned integer of `size` bytes, as int32."""

    def as_float(self, bits: Lanes, size: int) -> Lanes:
        """The float of `size` bytes that has these `bits`, as float32."""

    def grid(self, index: Lanes) -> Lanes:
        """An entry of the format's grid."""


class Group(NamedTuple):
    """Consecutive weights with one scale: weight = scale * (code - zero) - minimum.

    A scale or a minimum is a product that starts with one of the block's floats.
    """

    codes: list[Lanes]  # four unsigned codes to a word, a byte each; or indices into a codebook
    scale: Lanes
    minimum: Lanes | None = None


@dataclass(frozen=True)
class Format:
    """A quantization type. `read_group(block, index[, words])` unpacks one of a block's groups.

    Its codes have `bits` bits, `zero` is their zero point, and `group_size` weights share a scale.
    """

    type: GGMLQuantizationType
    read_group: Callable[..., Group]
    bits: int
    halves: tuple[int, ...]  # offsets of the float16 fields
    zero: int = 0  # or a power of two
    group_size: int = 32
    narrow: tuple[tuple[int, int], ...] = ()  # offset and size of small integers; the rest is words
    codebook: bytes = b""  # the 16 codes that four-bit indices stand for
    grid: Callable[[], Sequence[int]] | None = None  # gives the table of int32 behind `Block.grid`

    @property
    def block_size(self) -> int:
        return GGML_QUANT_SIZES[self.type][0]

    @property
    def block_bytes(self) -> int:
        return GGML_QUANT_SIZES[self.type][1]

    @property
    def groups(self) -> int:
        return self.block_size // self.group_size

    def fields(self) -> list[tuple[int, int]]:
        """The offset and size of each field of a block."""
        sizes = dict.fromkeys(self.halves, 2) | dict(self.narrow)
        fields, offset = [], 0
        while offset < self.block_bytes:
            fields.append((offset, sizes.get(offset, 4)))
            offset += fields[-1][1]
        return fields


def with_codebook(
    type: GGMLQuantizationType,
    read_group: Callable[..., Group],
    values: Sequence[int],
    **layout: Any,
) -> Format:
    """A format whose groups hold indices into 16 signed `values`."""
    bits = max(map(abs, values)).bit_length() + 1
    zero = 1 << bits - 1
    codebook = bytes(value + zero for value in values)
    return Format(type, read_group, bits, zero=zero, codebook=codebook, **layout)


def move_bits(word: Lanes, source: Index, target: int) -> Lanes:
    """Shift so that bit `source` lands on bit `target`. The bits below it are left undefined."""
    if not isinstance(source, int):
        return word >> source << target
    return word >> (source - target) if source >= target else word << (target - source)


def element(block: Block, offset: int, index: Index, bits: int) -> Lanes:
    """Number `index` in an array of unsigned integers of `bits` bits, from byte `offset` on."""
    word, place = index // (32 // bits), index % (32 // bits)
    return block.word(offset + 4 * word) >> bits * place & (1 << bits) - 1


# A back end with a shorter way to one of the next three registers it for its class of `Block`.


@singledispatch
def nibble(block: Block, word: Lanes, index: Index) -> Lanes:
    """The low nibble of each byte of `word` if `index` is 0, and the high one if it is 1."""
    return word >> 4 * index & NIBBLES


@singledispatch
def scaled_uint6(block: Block, half: int, word: Lanes, shift: Index) -> Lanes:
    """The float16 at offset `half`, times the low six bits of the byte at bit `shift` of `word`."""
    return block.half(half) * ((word & SIX_BITS) >> shift & 255).float()


@singledispatch
def scaled_int8(block: Block, half: int, word: Lanes, shift: Index) -> Lanes:
    """The float16 at offset `half`, times the signed byte at bit `shift` of `word`."""
    byte = word << 24 - shift >> 24
    return block.half(half) * byte.float()


def nibbles(block: Block, offset: Index, words: Words, stored: int = 4) -> list[Lanes]:
    """From `stored` words at `offset`: first all their low nibbles, then the high ones."""
    return [nibble(block, block.word(offset + 4 * (i % stored)), i // stored) for i in words]


def either(index: Index, first: Lanes, second: Lanes) -> Lanes:
    """`first` if `index` is 0, and `second` if it is 1."""
    return (first, second)[index] if isinstance(index, int) else (index > 0).where(second, first)
