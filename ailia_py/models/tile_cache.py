"""Maps a model's tiles from the start-up cache, which saves filling new memory with them.

An entry is just the tiles, in the order in which loading asks for them. Every byte is compared with
the model file's, so no other file, other layout or damage can get past, whatever the entry's name.
"""

import mmap
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ailia_kernels import Packed, ops
from ailia_kernels.operands import TILE_ROWS
from ailia_loaders.startup_cache import Entry

__all__ = ["TileCache"]

MIN_BYTES = 200 * 10**6  # fewer are tiled in a moment
_CACHE_LINE = 64


class TileCache:
    """For one loading of the file at `path` onto the CPU: `tile` each matrix, then `save`."""

    def __init__(self, path: Path) -> None:
        self._entry = Entry("tiles", os.fsencode(path.resolve()))
        self._map = self._entry.map()
        self._tiles: list[Tensor] = []
        self._size = 0
        self._missed = False
        if self._map is not None and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # a kernel built without them
                self._map.madvise(mmap.MADV_HUGEPAGE)  # for what must come from the disk

    def tile(self, weight: Packed) -> Packed:
        """`ops.tile`, in memory that other processes share if the cache has the result."""
        if weight.shape[0] % TILE_ROWS:  # the last tile's padding could not be compared
            return ops.tile(weight)
        if (tiled := self._mapped(weight)) is None:
            tiled, self._missed = ops.tile(weight), True
        self._tiles.append(tiled.data)
        self._size += tiled.data.numel() + -tiled.data.numel() % _CACHE_LINE
        return tiled

    def save(self) -> None:
        """Call it before anyone can edit the model."""
        if self._missed and self._size >= MIN_BYTES:
            self._map = None  # so that its room on the disk is freed
            parts = []
            for tiles in self._tiles:
                parts += [
                    tiles.flatten().numpy().data,
                    memoryview(bytes(-tiles.numel() % _CACHE_LINE)),
                ]
            self._entry.write(parts)

    def _mapped(self, weight: Packed) -> Packed | None:
        from ailia_kernels.cpu.rows import is_tiling  # here, as it loads LLVM

        count = weight.data.numel()
        if self._map is None or self._size + count > len(self._map):
            return None
        data = torch.frombuffer(self._map, dtype=torch.uint8, offset=self._size, count=count)
        tiled = replace(
            weight, data=data.view(weight.shape[0] // TILE_ROWS, -1), tile_rows=TILE_ROWS
        )
        return tiled if is_tiling(tiled, weight) else None
