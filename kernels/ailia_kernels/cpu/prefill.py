"""Matmul for many rows: a stretch of weights is unpacked once, and then every row passes it.

The arithmetic and its order are those of `packed.matmul`, so a row's result is the same in both.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from gguf import GGMLQuantizationType

from ..formats import FORMATS, Format
from ..operands import TILE_ROWS
from . import isa, neon
from .language import I32, LANES, Builder, Index, Pointer, Value, Variable, Vectors
from .launch import Kernel
from .packed import GROUP, Q8_BLOCK_BYTES, Unpacked, add_step, in_panel, unpack

_STACK_BYTES = 48 << 10  # 2,048 columns of most types; a host's thread may have little more to give


def pays(format: Format, panels: int) -> bool:
    """Whether so many `panels` of rows repay the weights' trip through memory.

    Beside a dot product instruction, most unpacking runs on units that would otherwise idle.
    """
    instructions = isa.selected()
    if format.grid or instructions.has_i8mm:  # only the kernels of this file use i8mm
        return panels >= 2
    if instructions.name == "avx2":  # eight rows then take up to a fifth less time
        return panels >= 2
    return panels >= (3 if instructions.sums_in_int16 or instructions.is_neon else 8)


class UnpackedGroups:
    """How groups of a tile are kept, `size` floats each: a scale, a minimum and the codes."""

    def __init__(self, k: Builder, format: Format) -> None:
        self._k, self._format = k, format
        self._words = format.group_size // 4
        self._planes = 1 + (format.bits > k.isa.code_bits)
        self.size = (2 + self._planes * self._words) * LANES

    def store_block(self, memory: Pointer, start: Pointer, block: Value) -> None:
        """Unpack the tile's block at `start` into `memory`, as number `block` there."""
        k, format = self._k, self._format
        for g in k.loop(0, format.groups):
            group = unpack(k, format, start, g.convert("trunc", I32))
            index = block * format.groups + g
            scale, minimum = group.factors()
            self._has_minimum = minimum is not None
            codes = [word for plane in group.planes for word in plane]
            for place, vector in enumerate([scale, minimum, *codes]):
                if vector is not None:
                    memory.store(index * self.size + place * LANES, vector)

    def add_step(
        self, memory: Pointer, step: Value, x_blocks: list[Pointer], sums: list[Variable]
    ) -> None:
        """Add 32 columns from `memory`, times each row's Q8 block, to `sums`."""
        add_step(self._k, self._format, partial(self._load, memory), step, x_blocks, sums)

    @contextmanager
    def sums(self, outs: list[Pointer], first_step: Value) -> Iterator[list[Variable]]:
        """The sums for `add_step`. They end in `outs`, and start there unless `first_step` is 0."""
        sums = [Variable(self._k.zeros()) for _ in outs]
        with self._k.when(first_step > 0):
            for total, out in zip(sums, outs, strict=True):
                total.value = out.load()
        yield sums
        for total, out in zip(sums, outs, strict=True):
            out.store(0, total.value)

    def _load(self, memory: Pointer, index: Index) -> Unpacked:
        floats = memory + index * self.size
        codes = Vectors(floats.view(torch.int32) + 2 * LANES, self._planes * self._words)
        planes = [codes[start : start + self._words] for start in range(0, len(codes), self._words)]
        return Unpacked(
            planes, lambda: (floats.load(), floats.load(LANES) if self._has_minimum else None)
        )


class Stretch:
    """Some columns of one tile, unpacked on the stack."""

    def __init__(self, k: Builder, format: Format) -> None:
        self._k, self._format = k, format
        kind = neon.UnpackedGroups if k.isa.is_neon else UnpackedGroups
        self._groups: Any = kind(k, format)
        self._blocks = _STACK_BYTES // (4 * format.groups * self._groups.size)
        self._memory = k.scratch(self._blocks * format.groups * self._groups.size)

    def along(self, tile: Pointer, blocks: Value) -> Iterator[None]:
        """A loop that moves the stretch over a `tile` of so many `blocks`."""
        k, format = self._k, self._format
        size, steps = format.block_bytes * TILE_ROWS, format.block_size // GROUP
        for first in k.loop(0, blocks, self._blocks):
            count = (blocks - first).minimum(self._blocks)
            for block in k.loop(0, count):
                self._groups.store_block(self._memory, tile + (first + block) * size, block)
            self._first_step, self._steps = first * steps, count * steps
            self._next, self._fetched = tile + (first + count) * size, Variable(first * 0)
            yield

    def multiply(self, x_block: Callable[[Index, int], Pointer], outs: list[Pointer]) -> None:
        """Add the stretch times each row to `outs`, which a tile's first stretch overwrites.

        `x_block(step, row)` finds a Q8 block.
        """
        k, size = self._k, self._blocks * self._format.block_bytes * TILE_ROWS
        step_bytes = self._format.block_bytes * TILE_ROWS * GROUP // self._format.block_size
        ahead = 64 * -(-step_bytes // 128)  # all of it, within the two panels that are the least
        with self._groups.sums(outs, self._first_step) as sums:
            for step in k.loop(0, self._steps):
                for line in range(0, ahead, 64):  # the next stretch arrives meanwhile
                    self._next.prefetch(self._fetched.value + line)
                self._fetched.value = (self._fetched.value + ahead).minimum(size)
                x_blocks = [x_block(self._first_step + step, row) for row in range(len(outs))]
                self._groups.add_step(self._memory, step, x_blocks, sums)


@Kernel
def matmul(
    k: Builder,
    weight: Pointer,
    x_q8: Pointer,
    out: Pointer,
    tiles: Value,
    blocks: Value,
    panels: Value,
    *,
    type: GGMLQuantizationType,
    panel_rows: int,
) -> None:
    """Takes the arguments of `packed.matmul`."""
    format = FORMATS[type]
    stretch = Stretch(k, format)
    panel_bytes = blocks * (format.block_size // GROUP * panel_rows * Q8_BLOCK_BYTES)
    for tile in k.loop(*k.share(tiles)):
        for _ in stretch.along(weight + tile * blocks * (format.block_bytes * TILE_ROWS), blocks):
            for panel in k.loop(0, panels):
                rows = [panel * panel_rows + row for row in range(panel_rows)]
                outs = [out + (row * tiles + tile) * TILE_ROWS for row in rows]
                stretch.multiply(partial(in_panel, x_q8 + panel * panel_bytes, panel_rows), outs)
