"""What the operations take, besides plain tensors."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from gguf import GGMLQuantizationType
from torch import Tensor

from .formats import FORMATS, Format

TILE_ROWS = 16


@dataclass(frozen=True, eq=False)
class Packed:
    """A quantized matrix, in the file's own layout or in tiles.

    A tile interleaves 16 rows field by field, so that one vector load gives the same word of
    each. With `n` rows to a tile, the field at `offset` of a block has its lane `row % n` at byte

        (row // n * blocks_per_row + block) * block_bytes * n + offset * n + row % n * field_size

    The file's layout is the case `n = 1`. Products need tiles; row look-up takes either.
    """

    data: Tensor  # uint8 [tiles, tile bytes]; the last tile is padded with zeros
    type: GGMLQuantizationType
    shape: tuple[int, int]
    tile_rows: int = 1

    @property
    def format(self) -> Format:
        return FORMATS[self.type]


Weight: TypeAlias = Packed | Tensor  # [out, in]
Activation: TypeAlias = Literal["gelu", "silu"]  # GELU in its tanh form


class Norm(NamedTuple):
    """RMS normalization over the last dimension."""

    weight: Tensor | None
    eps: float


class Rotation(NamedTuple):
    """Turns element i with i + n/2, or with its neighbour, among a head's first n elements."""

    cos: Tensor  # float32 [tokens, n / 2]
    sin: Tensor
    interleaved: bool = False


class LayerCache(NamedTuple):
    keys: Tensor  # [slots, key heads, capacity, head size]; unwritten rows hold garbage
    values: Tensor


class Places(NamedTuple):
    """Where each token of a flat run stands. All are int64 [tokens]."""

    slots: Tensor  # -1 in the padding that `ops.captured_shape` asks for, whose length is 0
    positions: Tensor
    lengths: Tensor  # the token sees its slot's positions below this: position + 1 when causal


class Scoring(NamedTuple):
    """How attention scores are scaled, capped and masked."""

    scale: float
    window: int = 0  # keys this far back, or further, are hidden; 0 for none
    cap: float = 0.0
