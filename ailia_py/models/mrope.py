"""M-RoPE: a position is a time, a row and a column, which differ only within an image.

An image that starts at p has (p, p + row, p + column), and the text after it goes on from the
largest of those. A token's row and column travel in its id; see `grid_ids`.
"""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ailia_py.errors import InvalidInputError

from .config import Hyperparameters
from .rotary import Rotary

__all__ = ["MRotary", "SequencePositions", "batch_positions", "grid_ids", "read_sections"]

_FIRST_CELL = -2  # -1 is media that has no grid
_MOST_COLUMNS = 1 << 15


def grid_ids(rows: int, columns: int) -> list[int]:
    """The ids that stand for the embeddings of an image, row by row. All are below -1."""
    if not (0 < rows <= _MOST_COLUMNS and 0 < columns <= _MOST_COLUMNS):
        raise InvalidInputError(f"{rows} x {columns} tokens: a side has 1 to {_MOST_COLUMNS:,}")
    cells = (row * _MOST_COLUMNS + column for row in range(rows) for column in range(columns))
    return [_FIRST_CELL - cell for cell in cells]


def read_sections(hparams: Hyperparameters) -> tuple[int, ...]:
    """How many pairs turn with the time, the row and the column. Empty if the file does not say."""
    key = "rope.dimension_sections"
    if key not in hparams:
        return ()
    sections = hparams.get(key)
    counted = isinstance(sections, list) and all(type(n) is int and n >= 0 for n in sections)
    if not counted or len(sections) < 3 or any(sections[3:]):
        raise hparams.broken(key, f"{sections!r:.40}, not three counts and a 0")
    return tuple(sections[:3])


class MRotary(Rotary):
    """Takes positions [batch, tokens, 3], or [batch, tokens] where all three parts are equal.

    The pairs go to time, row and column in turn, and to time once a section is used up.
    """

    axes: Tensor

    def __init__(self, plain: Rotary, sections: tuple[int, ...]) -> None:
        frequencies = plain.frequency_bits.view(torch.float32)
        super().__init__(frequencies, plain.interleaved, plain.gain)
        turns = (divmod(pair, 3) for pair in range(len(frequencies)))
        axes = [axis if sections and turn < sections[axis] else 0 for turn, axis in turns]
        self.register_buffer("axes", torch.tensor(axes, device=frequencies.device), False)

    def per_pair(self, positions: Tensor) -> Tensor:
        if positions.ndim == 3:
            return positions.index_select(-1, self.axes)
        return super().per_pair(positions)


class _Cell(NamedTuple):
    at: int  # its index in the sequence
    position: tuple[int, int, int]
    following: int  # the position of text that comes next


class SequencePositions:
    """The positions of one sequence. Any token that was not written as an image's is text."""

    def __init__(self, ids: Iterable[int] = ()) -> None:
        self._cells: list[_Cell] = []
        self.write(0, ids)

    @property
    def has_images(self) -> bool:
        return bool(self._cells)

    def write(self, start: int, ids: Iterable[int]) -> None:
        """Replace the sequence from `start` on. Each run of negative ids is one image."""
        del self._cells[self._count_before(start) :]
        for index, token in enumerate(ids, start):
            if token >= 0:
                continue
            if token > _FIRST_CELL:
                raise InvalidInputError(
                    "this model must know the row and column of an image's tokens, and an id of -1 "
                    "has neither; take the ids from prepare_inputs, or from grid_ids(rows, columns)"
                )
            row, column = divmod(_FIRST_CELL - token, _MOST_COLUMNS)
            time = following = self._at(index)[0]
            if self._cells and self._cells[-1].at == index - 1:
                time = self._cells[-1].position[0]
            following = max(following, time + max(row, column) + 1)
            self._cells.append(_Cell(index, (time, time + row, time + column), following))

    def read(self, start: int, count: int) -> list[list[int]]:
        """The times, the rows and the columns of `count` tokens."""
        positions = list(map(self._at, range(start, start + count)))
        return [[position[axis] for position in positions] for axis in range(3)]

    def copy(self) -> Self:
        other = type(self)()
        other._cells = list(self._cells)
        return other

    def _count_before(self, index: int) -> int:
        return bisect_left(self._cells, (index,))

    def _at(self, index: int) -> tuple[int, int, int]:
        if count := self._count_before(index + 1):
            cell = self._cells[count - 1]
            if cell.at == index:
                return cell.position
            index += cell.following - cell.at - 1
        return index, index, index


def batch_positions(ids: Tensor, real: Tensor) -> Tensor:
    """[batch, tokens, 3] for whole sequences, which have padding where `real` is false."""
    kept = (row[mask].tolist() for row, mask in zip(ids, real, strict=True))
    axes = [torch.tensor(SequencePositions(row).read(0, len(row))).long() for row in kept]
    positions = ids.new_zeros(*ids.shape, 3, dtype=torch.long)
    positions[real] = torch.cat(axes, 1).T.to(ids.device)
    return positions
