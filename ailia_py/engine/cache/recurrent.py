"""The recurrent states of running sequences."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ailia_kernels.recurrence import UNREAD_ROW, ZERO_ROW
from ailia_py.errors import StateError
from ailia_py.models.state import LayerState, RecurrentState

__all__ = ["UNREAD_ROW", "ZERO_ROW", "RecurrentStates", "state_size"]


def state_size(layers: Mapping[int, LayerState]) -> int:
    """The floats of one sequence's recurrent state, in all layers."""
    return sum(math.prod(s.shape) for s in layers.values() if isinstance(s, RecurrentState))


class RecurrentStates:
    """Two rows for each slot, since a step reads one and writes another, and one for each draft."""

    def __init__(
        self, layers: Mapping[int, LayerState], slots: int, device: torch.device, drafts: int = 0
    ) -> None:
        self._each = 2 + drafts
        shapes = {i: s.shape for i, s in layers.items() if isinstance(s, RecurrentState)}
        self.rows = torch.empty(
            self._first_row(slots), state_size(layers), dtype=torch.float32, device=device
        )
        self.rows[ZERO_ROW] = 0
        parts = self.rows.split([math.prod(shape) for shape in shapes.values()], 1)
        self.layers = {
            i: part.unflatten(1, shapes[i]) for i, part in zip(shapes, parts, strict=True)
        }
        self._row_at: list[dict[int, int]] = [{} for _ in range(slots)]  # by a sequence's length

    def advance(self, slot: int, start: int, count: int, drafts: int = 0) -> list[list[int]]:
        """`RecurrentRows.before` and `after` for `count` tokens that follow `start` others.

        The last `drafts` of them may be taken back.
        """
        if not self.layers:
            return []
        before, own = (
            self._row(slot, start),
            range(self._first_row(slot), self._first_row(slot + 1)),
        )
        after = [row for row in own if row != before][: 1 + drafts]
        lengths = range(start + count - drafts, start + count + 1)
        self._row_at[slot] = {start: before, **dict(zip(lengths, after, strict=True))}
        return [[before] * count, [UNREAD_ROW] * (count - len(after)) + after]

    def read(self, slot: int, length: int) -> Tensor:
        """A view of the slot's state after `length` tokens."""
        return self.rows[self._row(slot, length)]

    def restore(self, slot: int, length: int, state: Tensor) -> None:
        row = self._first_row(slot)
        self.rows[row] = state
        self._row_at[slot] = {length: row}

    def _first_row(self, slot: int) -> int:
        return UNREAD_ROW + 1 + self._each * slot

    def _row(self, slot: int, length: int) -> int:
        if length and length not in self._row_at[slot]:
            raise StateError(
                f"this model's recurrent layers cannot go back to token {length:,}; "
                "start again from 0, or copy the sequence to another slot before extending it"
            )
        return self._row_at[slot][length] if length else ZERO_ROW
