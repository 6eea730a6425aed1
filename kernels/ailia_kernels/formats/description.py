"""How a quantization type is described, once, for PyTorch and for the CPU compiler alike.

A description reads a block's bytes as 32-bit words and 16-bit floats, and combines them with
integer operators. Those act on tensors in `reference.py` and on vector registers in a kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

Lanes: TypeAlias = Any  # the same field of many blocks; `>>` keeps the sign

NIBBLES = 0x0F0F0F0F
LOW_BITS = 0x01010101


class Block(Protocol):
    """One quantization block's fields by byte `offset`: an int32 `word`, or a float16 `half`."""

    def word(self, offset: int) -> Lanes: ...
    def half(self, offset: int) -> Lanes: ...


class Group(NamedTuple):
    """Consecutive weights with one scale: weight = scale * (code - zero) - minimum."""

    codes: list[Lanes]  # four unsigned codes to a word, a byte each
    scale: Lanes
    minimum: Lanes | None = None


@dataclass(frozen=True)
class Format:
    """A quantization type. `read_group(block, index)` unpacks one of a block's groups.

    Its codes have `bits` bits, `zero` is their zero point, and `group_size` weights share a scale.
    """

    type: GGMLQuantizationType
    read_group: Callable[[Block, int], Group]
    bits: int
    halves: tuple[int, ...]  # offsets of the float16 fields; the rest of a block is words
    zero: int = 0
    group_size: int = 32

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
        fields, offset = [], 0
        while offset < self.block_bytes:
            fields.append((offset, 2 if offset in self.halves else 4))
            offset += fields[-1][1]
        return fields


def move_bits(word: Lanes, source: int, target: int) -> Lanes:
    """Shift so that bit `source` lands on bit `target`."""
    return word >> (source - target) if source >= target else word << (target - source)
