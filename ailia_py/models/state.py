"""What a layer keeps for a sequence between steps. A model declares it; a cache provides it."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from torch import Tensor

__all__ = ["KeysAndValues", "LayerState", "RecurrentRows", "RecurrentState"]


class KeysAndValues(NamedTuple):
    """A row for each token."""

    key_heads: int
    head_size: int
    window: int = 0  # no layer reads rows this far back, or further; 0 where all are read


class RecurrentState(NamedTuple):
    """One float32 tensor, zero before the first token. It cannot be cut back to an earlier one."""

    shape: tuple[int, ...]


LayerState: TypeAlias = KeysAndValues | RecurrentState


class RecurrentRows(NamedTuple):
    """Where a step finds recurrent states, and where it leaves them.

    No row is both read and written, so a step may run twice, or run ahead and be dropped.
    """

    states: Mapping[int, Tensor]  # by layer: [rows, *shape]
    before: Tensor  # int64 [tokens]: the row with the state of the token's sequence before the step
    after: Tensor  # the row for the state after the token; most name a row that nobody reads
