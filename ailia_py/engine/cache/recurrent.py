"""The recurrent states of running sequences."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ailia_kernels.recurrence import UNREAD_ROW, ZERO_ROW
from ailia_py.errors import StateError
from ailia_py.models.state import LayerState, RecurrentState

__all__ = ["UNREAD_ROW", "ZERO_ROW", "RecurrentStates", "SequenceState", "state_bytes"]


def state_bytes(
    layers: Mapping[int, LayerState], devices: Mapping[int, torch.device]
) -> Counter[torch.device]:
    """What one sequence's recurrent state takes on each device."""
    sizes: Counter[torch.device] = Counter()
    for index, state in layers.items():
        if isinstance(state, RecurrentState):
            sizes[devices[index]] += 4 * math.prod(state.shape)
    return sizes


class SequenceState(NamedTuple):
    """One sequence's, in all layers."""

    parts: list[Tensor]  # one on each device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def clone(self) -> "SequenceState":
        return SequenceState([part.clone() for part in self.parts])


class RecurrentStates:
    """Two rows for each slot, since a step reads one and writes another, and one for each draft."""

    def __init__(
        self,
        layers: Mapping[int, LayerState],
        slots: int,
        devices: Mapping[int, torch.device],
        drafts: int = 0,
    ) -> None:
        self._each = 2 + drafts
        shapes = {i: s.shape for i, s in layers.items() if isinstance(s, RecurrentState)}
        self.rows: list[Tensor] = []  # on each device, for its layers
        self.layers: dict[int, Tensor] = {}
        for device, size in state_bytes(layers, devices).items():
            own = {i: shape for i, shape in shapes.items() if devices[i] == device}
            rows = torch.empty(
                self._first_row(slots), size // 4, dtype=torch.float32, device=device
            )
            rows[ZERO_ROW] = 0
            parts = rows.split([math.prod(shape) for shape in own.values()], 1)
            self.layers |= {i: x.unflatten(1, own[i]) for i, x in zip(own, parts, strict=True)}
            self.rows.append(rows)
        self._row_at: list[dict[int, int]] = [{} for _ in range(slots)]  # by a sequence's length

    def advance(self, slot: int, start: int, count: int, drafts: int = 0) -> list[list[int]]:
        """`RecurrentRows.before` and `after` for `count` tokens that follow `start` others.

        The last `drafts` of them may be taken back.
        """
        if not self.layers:
            return []
        before, own = (
            self.row(slot, start),
            range(self._first_row(slot), self._first_row(slot + 1)),
        )
        after = [row for row in own if row != before][: 1 + drafts]
        lengths = range(start + count - drafts, start + count + 1)
        self._row_at[slot] = {start: before, **dict(zip(lengths, after, strict=True))}
        return [[before] * count, [UNREAD_ROW] * (count - len(after)) + after]

    def read(self, slot: int, length: int) -> SequenceState:
        """A view of the slot's state after `length` tokens."""
        return SequenceState([rows[self.row(slot, length)] for rows in self.rows])

    def restore(self, slot: int, length: int, state: SequenceState) -> None:
        row = self._first_row(slot)
        for rows, part in zip(self.rows, state.parts, strict=True):
            rows[row] = part
        self._row_at[slot] = {length: row}

    def _first_row(self, slot: int) -> int:
        return UNREAD_ROW + 1 + self._each * slot

    def row(self, slot: int, length: int) -> int:
        """The one with the slot's state after `length` tokens."""
        if length and length not in self._row_at[slot]:
            raise StateError(
                f"this model's recurrent layers cannot go back to token {length:,}; "
                "start again from 0, or copy the sequence to another slot before extending it"
            )
        return self._row_at[slot][length] if length else ZERO_ROW
