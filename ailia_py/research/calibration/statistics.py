"""What is kept of a matrix's inputs: their squares, or all their second moments."""

import torch
from torch import Tensor

__all__ = ["Moments", "Squares"]

_STRIP = 512  # rows of a symmetric matrix that are summed at a time, up to its diagonal
_TOKENS_PER_COLUMN = 1.2  # at which a measured correlation is half believed
_PRIOR_TOKENS = 128  # the weight of the belief that all columns are alike
_LEAST_DOUBT = 0.01


class Squares:
    """Each column's sum of squares: a row of an importance matrix."""

    def __init__(self) -> None:
        self.sums, self.count = torch.zeros(()), 0

    def add(self, rows: Tensor) -> None:
        self.sums = self.sums + rows.square().sum(0)
        self.count += len(rows)


class Moments(Squares):
    """The sum of x xᵀ. The inputs themselves are kept while that is less, as for most experts."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[Tensor] = []
        self._lower: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        super().add(rows)
        self._waiting.append(rows)
        if self.count >= rows.shape[1]:
            self._sum_waiting()

    def estimate(self, damping: float = 0) -> Tensor:
        """The mean of x xᵀ that other text is likely to have. It uses these sums up.

        Few tokens show correlations by chance, and a quantizer that believed them would fit the
        calibration text alone. So they are shrunk, the more the fewer tokens there are to a column.
        `damping` times the mean square is added to each column's own.
        """
        lower = self._sum_waiting().tril_()
        self._lower = None
        squares = self.sums / self.count
        doubt = 1 / (1 + self.count / (_TOKENS_PER_COLUMN * len(squares)))
        moments = lower.add(lower.T).mul_((1 - max(doubt, _LEAST_DOUBT)) / self.count)
        # The median, since a few columns are often thousands of times the rest.
        typical = squares.median().clamp(min=1e-6 * float(squares.mean()) or 1)
        alike = (_PRIOR_TOKENS / self.count + _LEAST_DOUBT) * typical + damping * squares.mean()
        moments.diagonal().copy_(squares + alike)
        return moments

    def _sum_waiting(self) -> Tensor:
        columns = len(self.sums)
        if self._lower is None:
            self._lower = self.sums.new_zeros(columns, columns)
        if self._waiting:
            rows, self._waiting = torch.cat(self._waiting), []
            for end in range(_STRIP, columns + _STRIP, _STRIP):
                strip = slice(end - _STRIP, end)
                self._lower[strip, :end].addmm_(rows[:, strip].T, rows[:, :end])
        return self._lower
