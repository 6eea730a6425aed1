"""The recurrent states of running sequences."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ailia_kernels.recurrence import UNREAD_ROW, ZERO_ROW
from ailia_py.errors import StateError
from ailia_py.models.state import LayerState, RecurrentState

__all__ = ["UNREAD_ROW", "ZERO_ROW", "RecurrentStates", "state_size"]

_FIRST_SLOT_ROW = UNREAD_ROW + 1


def state_size(layers: Mapping[int, LayerState]) -> int:
    """The floats of one sequence's recurrent state, in all layers."""
    return sum(math.prod(s.shape) for s in layers.values() if isinstance(s, RecurrentState))


class RecurrentStates:
    """Two rows for each slot: a step reads one and writes the other."""

    def __init__(self, layers: Mapping[int, LayerState], slots: int, device: torch.device) -> None:
        shapes = {i: s.shape for i, s in layers.items() if isinstance(s, RecurrentState)}
        self.rows = torch.empty(
            _FIRST_SLOT_ROW + 2 * slots, state_size(layers), dtype=torch.float32, device=device
        )
        self.rows[ZERO_ROW] = 0
        parts = self.rows.split([math.prod(shape) for shape in shapes.values()], 1)
        self.layers = {
            i: part.unflatten(1, shapes[i]) for i, part in zip(shapes, parts, strict=True)
        }
        self._row_at: list[dict[int, int]] = [{} for _ in range(slots)]  # by a sequence's length

    def advance(self, slot: int, start: int, count: int) -> list[list[int]]:
        """`RecurrentRows.before` and `after` for `count` tokens that follow `start` others."""
        if not self.layers:
            return []
        before, first = self._row(slot, start), _FIRST_SLOT_ROW + 2 * slot
        after = first + (before == first)
        self._row_at[slot] = {start: before, start + count: after}
        return [[before] * count, [UNREAD_ROW] * (count - 1) + [after]]

    def read(self, slot: int, length: int) -> Tensor:
        """A view of the slot's state after `length` tokens."""
        return self.rows[self._row(slot, length)]

    def restore(self, slot: int, length: int, state: Tensor) -> None:
        row = _FIRST_SLOT_ROW + 2 * slot
        self.rows[row] = state
        self._row_at[slot] = {length: row}

    def _row(self, slot: int, length: int) -> int:
        if length and length not in self._row_at[slot]:
            raise StateError(
                f"this model's recurrent layers cannot go back to token {length:,}; "
                "start again from 0, or copy the sequence to another slot before extending it"
            )
        return self._row_at[slot][length] if length else ZERO_ROW
