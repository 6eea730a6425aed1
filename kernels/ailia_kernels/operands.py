"""What the operations take, besides plain tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType
from torch import Tensor

from .formats import FORMATS, Format

TILE_ROWS = 16
PAGE_TOKENS = 64
Q8_SCALE_BYTES = 4  # after the codes of each row of an 8-bit cache; see `q8_rows.py`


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
# GELU is in its tanh form. The last is gpt-oss's, which `reference.apply_gate` defines.
Activation: TypeAlias = Literal["gelu", "silu", "clamped_swiglu"]
SWIGLU_LIMIT, SWIGLU_SLOPE = 7.0, 1.702


class Stack(NamedTuple):
    """A linear layer for each expert, all of one type and shape."""

    data: Tensor  # floats [experts, out, in]; with a `type`, each expert's `Packed.data` in tiles
    type: GGMLQuantizationType | None
    shape: tuple[int, int]  # of one matrix
    bias: Tensor | None = None  # [experts, out]
    scale: Tensor | None = None  # [experts]: multiplies the product, before the bias

    def matrix(self, expert: int) -> Weight:
        data = self.data[expert]
        return data if self.type is None else Packed(data, self.type, self.shape, TILE_ROWS)


class Routing(NamedTuple):
    """The experts of each token."""

    chosen: Tensor  # int64 [tokens, used]
    shares: Tensor  # float32 [tokens, used]


class ExpertStacks(NamedTuple):
    """The gated MLPs of a mixture of experts."""

    gate: Stack
    up: Stack
    down: Stack
    activation: Activation

    @property
    def stacks(self) -> tuple[Stack, Stack, Stack]:
        return self.gate, self.up, self.down

    def check(self, x: Tensor, routing: Routing) -> None:
        """Raise ValueError unless all the sizes agree: kernels check no address."""
        (hidden, width), count = self.gate.shape, len(self.gate.data)
        shapes = (hidden, width), (hidden, width), (width, hidden)
        if any(
            (len(s.data), s.shape) != (count, n) for s, n in zip(self.stacks, shapes, strict=True)
        ):
            raise ValueError("the experts' gate, up and down matrices do not fit each other")
        if x.shape != (len(routing.chosen), width) or routing.chosen.shape != routing.shares.shape:
            got = ", ".join(str(list(each.shape)) for each in (x, *routing))
            raise ValueError(f"experts that take {width} inputs got rows and a routing of {got}")


class LowRank(NamedTuple):
    """An adapter's change to a linear layer's product: `scale * x @ a.T @ b.T`."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: Tensor  # one number

    def padded(self, device: torch.device) -> "LowRank":
        """A float32 copy on `device`, with zeros up to a rank that 16 divides."""
        a, b, scale = (each.detach().to(device, torch.float32) for each in self)
        extra = -len(a) % 16
        a, b = F.pad(a, (0, 0, 0, extra)).contiguous(), F.pad(b, (0, extra)).contiguous()
        return LowRank(a, b, scale.clone())


class LowRankTable:
    """One layer's `LowRank.padded` in each of several adapters, by number. Number 0 is none.

    Nothing is stacked, so ranks may differ at no cost. As with pages, a kernel finds an adapter's
    factors by their distances from those of one of them, `widest`.
    """

    def __init__(self, members: Sequence[LowRank | None]) -> None:
        self.members = members
        self.widest = origin = max(filter(None, members), key=lambda each: len(each.a))
        rows = [[0, 0, 0, 0] for _ in members]
        for row, each in zip(rows, members, strict=True):
            if each is not None:
                pairs = (each.a, origin.a), (each.b, origin.b)
                row[:2] = ((own.data_ptr() - first.data_ptr()) // 4 for own, first in pairs)
                row[2] = len(each.a)
                if row[0] % 16 or row[1] % 16 or row[2] % 16 or members[0] is not None:
                    raise ValueError("a table takes None, and then results of LowRank.padded")
        # int64 [adapters, 4]: the distances of `a` and `b` in elements, the rank, the scale's bits.
        self.entries = torch.tensor(rows, device=origin.a.device)
        scales = [(origin if each is None else each).scale.reshape(()) for each in members]
        self.entries[:, 3] = torch.stack(scales).view(torch.int32)


def check_low_rank(
    products: Sequence[Tensor],
    x: Tensor,
    changes: Sequence[LowRank | LowRankTable],
    numbers: Tensor | None,
) -> None:
    """Raise ValueError unless these operands of `add_low_rank` agree: kernels check no address."""
    for product, change in zip(products, changes, strict=True):
        is_table = isinstance(change, LowRankTable)
        a, b, scale = change.widest if isinstance(change, LowRankTable) else change
        if is_table != (numbers is not None) or (numbers is not None and len(numbers) != len(x)):
            raise ValueError("tables of adapters, and only they, need a number for each row")
        shapes = x.shape[1:], product.shape, b.shape[1:], scale.numel()
        if shapes != (a.shape[1:], (len(x), len(b)), a.shape[:1], 1):
            got = ", ".join(str(list(each.shape)) for each in (a, b, scale))
            raise ValueError(f"factors and a scale of {got} do not fit a layer's {shapes[:2]}")


class Norm(NamedTuple):
    """RMS normalization over the last dimension."""

    weight: Tensor | None
    eps: float


class Rotation(NamedTuple):
    """Turns element i with i + n/2, or with its neighbour, among a head's first n elements."""

    cos: Tensor  # float32 [tokens, n / 2]
    sin: Tensor
    interleaved: bool = False


def row_length(dtype: torch.dtype, head_size: int) -> int:
    """The elements that a head takes in a cache of `dtype`. One of integers ends with its scale."""
    return head_size + (0 if dtype.is_floating_point else Q8_SCALE_BYTES // dtype.itemsize)


def _head_size(rows: Tensor) -> int:
    return rows.shape[-1] - row_length(rows.dtype, 0)


class LayerCache(NamedTuple):
    """One layer's KV cache, with the rows of each slot in one piece.

    Here and in `LayerPages`, tensors of uint8 hold the rows of `q8_rows.pack`.
    """

    keys: Tensor  # [slots, key heads, capacity, head size]; unwritten rows hold garbage
    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.keys.shape[:3], _head_size(self.keys)

    @property
    def block_table(self) -> None:
        return None


@dataclass(frozen=True, eq=False)
class LayerPages:
    """One layer's KV cache, in pages of `PAGE_TOKENS` rows. A page may hold other layers too.

    Every page is an allocation of its own, so that memory follows the tokens in use and nothing
    moves as the cache grows. All are laid out like page zero, which stands for missing pages and
    stays zero. A kernel finds a page by its distance from that one.
    """

    keys: Tensor  # [1, key heads, PAGE_TOKENS, head size], within page zero
    values: Tensor
    block_table: Tensor  # int64 [slots, pages]: distances in elements, each a multiple of 16
    pages: Mapping[int, Tensor]  # by distance

    @property
    def shape(self) -> tuple[int, ...]:
        """What it would be in one piece."""
        slots, pages = self.block_table.shape
        return slots, self.keys.shape[1], pages * PAGE_TOKENS, _head_size(self.keys)

    def page(self, distance: int) -> tuple[Tensor, ...]:
        """Views of this layer's keys and values there: [key heads, PAGE_TOKENS, head size]."""
        view = self.pages[distance].as_strided
        return tuple(
            view(part.shape[1:], part.stride()[1:], part.storage_offset())
            for part in (self.keys, self.values)
        )


LayerKV: TypeAlias = LayerCache | LayerPages


class SlotMapping(NamedTuple):
    """Where each token of a flat run stands. All are int64 [tokens]."""

    slots: Tensor  # -1 in the padding that `ops.captured_shape` asks for, whose length is 0
    positions: Tensor
    lengths: Tensor  # the token sees its slot's positions below this: position + 1 when causal


Places = SlotMapping  # its released name


class Scoring(NamedTuple):
    """How attention scores are scaled, capped and masked."""

    scale: float
    window: int = 0  # keys this far back, or further, are hidden; 0 for none
    cap: float = 0.0
