"""Runs the descriptions of `formats/` inside a Triton kernel."""

import hashlib
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, reduce
from pathlib import Path
from typing import Any

import torch
import triton.language as tl
from gguf import GGMLQuantizationType
from torch import Tensor

from ..formats import FORMATS, Format
from .lanes import Index, Lanes, Product, index_below

_GRID_ENTRIES = 2048  # the room for each grid
_WITH_GRIDS = [type.name for type, format in FORMATS.items() if format.grid]


def source_digest() -> str:
    """Triton's cache knows the source of a kernel, but not that of the Python that this runs."""
    here = Path(__file__)
    sources = [here, here.with_name("lanes.py"), *sorted(here.parents[1].glob("formats/*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


@cache
def _all_grids(device: torch.device) -> Tensor:
    grids = [format.grid() for format in FORMATS.values() if format.grid]
    padded = [[*grid, *[0] * (_GRID_ENTRIES - len(grid))] for grid in grids]
    return torch.tensor(padded, dtype=torch.int32, device=device)


def grids_for(types: Iterable[str], device: torch.device) -> Tensor | None:
    """A kernel's `grids` argument: None unless it reads one of these `types` from a grid."""
    return _all_grids(device) if any(name in _WITH_GRIDS for name in types) else None


@dataclass(frozen=True)
class _Block:
    """A `formats.description.Block` at `start`, in the `lane` of a tile of `tile_rows`."""

    format: Format
    start: Lanes
    lane: Lanes
    tile_rows: int
    grids: Lanes

    def word(self, offset: Index | int) -> Lanes:
        if self.tile_rows > 1:
            return self._field(offset, tl.int32)
        size = 1 if self.format.block_bytes % 2 else 2  # all that the file's own blocks align to
        parts = [self.narrow(offset + at, size) << 8 * at for at in range(0, 4, size)]
        return reduce(Lanes.__or__, parts)

    def half(self, offset: int) -> Product:
        return Product((self._field(offset, tl.float16).float(),))

    def narrow(self, offset: Index | int, size: int) -> Lanes:
        return self._field(offset, tl.uint8 if size == 1 else tl.uint16).to(tl.int32)

    def as_float(self, bits: Lanes, size: int) -> Product:
        if size == 2:
            return Product((bits.to(tl.int16).to(tl.float16, bitcast=True).float(),))
        return Product((bits.to(tl.float32, bitcast=True),))

    def grid(self, index: Lanes) -> Lanes:
        at = self.grids + _WITH_GRIDS.index(self.format.type.name) * _GRID_ENTRIES + index
        if at.has_ptx:  # Triton would move the indices between threads, to suit its own load
            return at.to(tl.int64).ptx("ld.global.nc.b32 $0, [$1];", "=r,l")
        return at.load()

    def _field(self, offset: Index | int, dtype: Any) -> Lanes:
        at = self.start
        if isinstance(offset, Index):  # the constant comes last, to be a part of the instruction
            at, offset = at + (offset * self.tile_rows).variable(), offset.constant
        return ((at + offset * self.tile_rows).to(tl.pointer_type(dtype)) + self.lane).load()


def _permute(selectors: Lanes, low: Any, high: Any) -> Lanes:
    """PTX's `prmt`: each of four nibbles picks one of the eight bytes of two words."""
    if selectors.has_ptx:
        return selectors.ptx("prmt.b32 $0, $2, $3, $1;", "=r,r,r,r", low, high)
    picks = [selectors >> 4 * i for i in range(4)]
    found = [((pick & 4) > 0).where(high, low) >> (pick & 3) * 8 & 255 for pick in picks]
    return reduce(Lanes.__or__, [byte << 8 * i for i, byte in enumerate(found)])


def _translate(indices: Lanes, codebook: bytes) -> Lanes:
    """The codes for a word of four `indices`. The codebook is four constants, not memory."""
    table = struct.unpack("<4i", codebook)
    adjacent = _even_bytes(indices | indices >> 4)
    low, high = (_permute(adjacent & 0x7777, *table[i : i + 2]) for i in (0, 2))
    return _permute(adjacent >> 1 & 0x4444 | 0x3210, low, high)


def _even_bytes(word: Lanes) -> Lanes:
    """Bytes 0 and 2, side by side."""
    if word.has_ptx:
        return word.ptx("prmt.b32 $0, $1, 0, 0x4420;", "=r,r")
    return word & 0xFF | word >> 8 & 0xFF00


def unpack_group(start, lane, grids, second, first_word, constants, _semantic=None):
    """A Triton builtin, behind `unpack.read_group`, which explains it."""
    name, tile_rows, group, stride, scale_by, minimum_by, has_ptx = (
        getattr(each, "value", each) for each in constants
    )
    format = FORMATS[GGMLQuantizationType[name]]
    start, lane, grids, second, first_word = (
        Lanes(each, _semantic, has_ptx) for each in (start, lane, grids, second, first_word)
    )
    block, size = _Block(format, start, lane, tile_rows, grids), format.group_size // 4
    first = (32 * index_below(2, second) + 8 * group) % (format.block_size // 4)
    first += index_below(stride, first_word)
    codes, scales, minimums = [], [], []
    for side in range(0, 8, max(size, stride)):
        words = [first + side + i for i in range(0, size, stride)]
        found = format.read_group(block, words[0] // size, [word % size for word in words])
        for word in found.codes:
            codes.append(_translate(word, format.codebook) if format.codebook else word)
        scale, minimum = found.scale, found.minimum
        if scale_by is not None:
            minimum = (scale * format.zero if format.zero else minimum) * minimum_by
            scale *= scale_by
        scales.append(scale.value())
        minimums.append(None if minimum is None else minimum.value())
    return tuple(
        tl.tuple([tl.constexpr(0.0) if each is None else each.tensor for each in part])
        for part in (codes, scales, minimums)
    )


unpack_group.__triton_builtin__ = True  # type: ignore[attr-defined]
