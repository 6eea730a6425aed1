"""What a layer keeps for a sequence between steps. A model declares it; a cache provides it."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from torch import Tensor

__all__ = ["DeltaNetSizes", "KeysAndValues", "LayerState", "RecurrentRows", "RecurrentState"]


class KeysAndValues(NamedTuple):
    """A row for each token."""

    key_heads: int
    head_size: int
    window: int = 0  # no layer reads rows this far back, or further; 0 where all are read


class RecurrentState(NamedTuple):
    """One float32 tensor, zero before the first token. It cannot be cut back to an earlier one."""

    shape: tuple[int, ...]


LayerState: TypeAlias = KeysAndValues | RecurrentState


class DeltaNetSizes(NamedTuple):
    """Of a gated delta net. Its state is its convolution's, then a matrix for each value head."""

    key_heads: int
    value_heads: int
    head_size: int

    @property
    def channels(self) -> int:
        """Of its queries, keys and values together."""
        return (2 * self.key_heads + self.value_heads) * self.head_size

    def state(self, conv_taps: int) -> RecurrentState:
        matrices = self.value_heads * self.head_size**2
        return RecurrentState(((conv_taps - 1) * self.channels + matrices,))


class RecurrentRows(NamedTuple):
    """Where a step finds recurrent states, and where it leaves them.

    No row is both read and written, so a step may run twice, or run ahead and be dropped.
    """

    states: Mapping[int, Tensor]  # by layer: [rows, *shape]
    before: Tensor  # int64 [tokens]: the row with the state of the token's sequence before the step
    after: Tensor  # the row for the state after the token; most are `UNREAD_ROW`
