"""Maps a model's tiles from the start-up cache, which saves filling new memory with them.

An entry is just the tiles, in the order in which loading asks for them. Every byte is compared with
the model file's, so no other file, other layout or damage can get past, whatever the entry's name.
"""

import mmap
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ailia_kernels import Packed, ops
from ailia_kernels.operands import TILE_ROWS
from ailia_loaders.startup_cache import HUGE_PAGE, Entry, size_limit

__all__ = ["TileCache"]

MIN_BYTES = 200 * 10**6  # fewer are tiled in a moment
_CACHE_LINE = 64


class TileCache:
    """For one loading of the file at `path` onto the CPU: `tile` each matrix, then `save`."""

    def __init__(self, path: Path) -> None:
        self._entry = Entry("tiles", os.fsencode(path.resolve()))
        self._pays = True
        self._map = self._fast_map()
        self._tiles: list[Tensor] = []
        self._size = 0
        self._missed = False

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
        if not (self._pays and self._missed and MIN_BYTES <= self._size <= size_limit()):
            return
        self._map = None  # so that its room on the disk is freed
        if _has_huge_pages():  # a trial, as many file systems have none
            self._entry.write([memoryview(bytes([1]) * 4 * HUGE_PAGE)])
            if self._fast_map() is None:
                return
        parts = []
        for tiles in self._tiles:
            parts += [tiles.flatten().numpy().data, memoryview(bytes(-tiles.numel() % _CACHE_LINE))]
        self._entry.write(parts)

    def _fast_map(self) -> mmap.mmap | None:
        """The entry, unless it has smaller pages than new memory would: they slow decoding."""
        found = self._entry.map()
        if found is None or not (_has_huge_pages() and _has_small_pages(found)):
            return found
        found.close()
        self._entry.drop_pages()  # huge ones may just have been short when it was written
        self._pays = False
        return None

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


def _has_huge_pages() -> bool:
    with suppress(OSError):  # only Linux has the file
        return b"[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_bytes()
    return False


def _has_small_pages(mapped: mmap.mmap) -> bool:
    """Whether over a quarter of a sample of its pages are small."""

    def huge_bytes() -> int:
        summary = Path("/proc/self/smaps_rollup").read_bytes()
        return 1024 * sum(map(int, re.findall(rb"PmdMapped: *(\d+)", summary)))

    pages = range(0, len(mapped) - HUGE_PAGE + 1, HUGE_PAGE)
    sample = pages[:: len(pages) // 16 + 1]
    with suppress(OSError):
        if sys.platform == "linux":
            mapped.madvise(mmap.MADV_HUGEPAGE)  # for those that must come from the disk
        before = huge_bytes()
        bytes(mapped[start] for start in sample)
        return huge_bytes() - before < 0.75 * len(sample) * HUGE_PAGE
    return True
