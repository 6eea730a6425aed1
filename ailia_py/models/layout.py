"""Which layer stands where in `blk`, which may have been edited since the file was read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from ailia_py.errors import InvalidInputError

from .config import LayerConfig

__all__ = ["Layout", "assign_caches"]

# The `layer` of the block at each position; None for a module that has no block in it.
Layout: TypeAlias = tuple[LayerConfig | None, ...]


def assign_caches(layout: Layout, earlier: Sequence[LayerConfig | None] = ()) -> Layout:
    """The same layers, with the `cache_layer` that their positions give them.

    A layer that shares reads the last cache of its own kind before it. For an assistant, those
    are among `earlier`, its target's layers.
    """
    writers = {_kind(each): i for i, each in enumerate(earlier) if each and not each.shares_cache}
    assigned: list[LayerConfig | None] = []
    for index, layer in enumerate(layout):
        if layer is not None:
            if not layer.shares_cache:
                writers[_kind(layer)] = index
            if (source := writers.get(_kind(layer))) is None:
                raise InvalidInputError(
                    f"blk.{index} has no keys and values of its own, and no "
                    f"{'sliding' if layer.scoring.window else 'global'} block before it has any"
                )
            if source != layer.cache_layer:
                layer = replace(layer, cache_layer=source)
        assigned.append(layer)
    return tuple(assigned)


def _kind(layer: LayerConfig) -> tuple[bool, int]:
    return layer.scoring.window > 0, layer.head_size
