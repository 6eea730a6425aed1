"""Quantization with error feedback, as in GPTQ.

A layer's output changes by its weights' errors times its inputs. Inputs are correlated, so the
columns that are not yet rounded can make up for much of the error of those that are.

With the inputs' second moments factored as U D Uᵀ, U unit upper triangular, the expected squared
change is the sum over columns k of D[k] * (target[k] - rounded[k])², where a target is the
column plus the earlier columns' errors times U[:k, k]. So each group's scale is searched when its
turn comes, on its targets, with D as the importance.
"""

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from .quantize import check_values
from .quantize_search import SCHEMES, SPAN, Rounded, Scheme

__all__ = ["ErrorFeedback"]

_ROWS = 4096  # at a time: a few operations run for each column, whatever its length


class ErrorFeedback:
    """Quantizes the matrices that read one input.

    `moments` [columns, columns] is the mean of x xᵀ over that input, and positive definite.
    """

    def __init__(self, moments: Tensor) -> None:
        self._order = order = _rounding_order(moments.diagonal())
        backwards = order.flip(0)
        factor = torch.linalg.cholesky(moments[backwards][:, backwards]).flip(0, 1)
        self._importance = factor.diagonal().square()
        self._factor = factor.div_(factor.diagonal().clone())
        # Scales are searched a span ahead of its rounding, so its targets must assume that the
        # span's own columns will meet theirs: the inverse of its part of U sees to that.
        self._inverses = []
        for start in range(0, len(order), SPAN):
            span = slice(start, start + SPAN)
            own = factor[span, span]
            identity = torch.eye(len(own), device=own.device)
            self._inverses.append(torch.linalg.solve_triangular(own, identity, upper=True))
            factor[:start, span] = factor[:start, span] @ self._inverses[-1]

    def quantize(self, values: Tensor, type: Type) -> Tensor:
        """Packs `values` [rows, columns] as `type`, into uint8 [rows, row bytes] on the CPU."""
        packed = []
        for rows in values.split(_ROWS):
            rows = rows.to(self._order.device, torch.float32)
            check_values(rows, type)
            packed.append(SCHEMES[type].to_bytes(self._round(SCHEMES[type], rows)).cpu())
        return torch.cat(packed)

    def _round(self, scheme: Scheme, rows: Tensor) -> Rounded:
        errors = rows.T.contiguous()[self._order]  # the weights, until they are rounded
        spans = []
        for start, inverse in zip(range(0, len(errors), SPAN), self._inverses, strict=True):
            span = slice(start, start + SPAN)
            targets = errors[span].addmm(self._factor[:start, span].T, errors[:start])
            rounded, restored = _round_span(
                scheme, targets, self._importance[span], self._factor[span, span], inverse
            )
            errors[span] -= restored
            spans.append(rounded)
        levels, grids, units = zip(*spans, strict=True)
        return Rounded(
            torch.cat(levels)[self._order.argsort()],
            torch.cat(grids, 1)[:, self._order[:: scheme.group_size].argsort()],
            torch.cat(units, 1)[:, self._order[::SPAN].argsort()],
        )


def _round_span(
    scheme: Scheme, targets: Tensor, importance: Tensor, factor: Tensor, inverse: Tensor
) -> tuple[Rounded, Tensor]:
    """Rounds `targets` [columns, rows], and turns them into the weights that the file holds."""
    size, levels, grids = scheme.group_size, torch.empty_like(targets), []
    units = scheme.units(targets.unflatten(0, (-1, size)))
    for start in range(0, len(targets), size):
        own, later = slice(start, start + size), slice(start + size, None)
        grid = scheme.search(targets[None, own], importance[None, own], units)[:, 0]
        steps = scheme.in_steps(targets[own], grid)
        carried = inverse[own, own].T.contiguous()
        for index, (column, level) in enumerate(zip(steps, levels[own], strict=True)):
            if index:
                column.addmv_(steps[:index].T, carried[index, :index], alpha=-1)
            column.sub_(scheme.round_(level.copy_(column)))
        restored = scheme.restore(levels[own], grid)
        onward = factor[own, own] @ inverse[own, later]
        targets[later].addmm_(onward.T, restored - targets[own])
        targets[own] = restored
        grids.append(grid)
    return Rounded(levels.to(torch.int8), torch.cat(grids, 1), units), targets


def _rounding_order(importance: Tensor) -> Tensor:
    """The columns with the largest inputs go first, while most others can still make up for them.

    Blocks and groups stay together, since each shares a scale.
    """
    order = torch.arange(len(importance), device=importance.device)
    sizes = [size for size in (1, 16, 32, SPAN) if len(order) % size == 0]
    for inner, outer in zip(sizes, [*sizes[1:], len(order)], strict=True):
        runs = order.view(-1, outer // inner, inner)
        ranks = importance[runs].sum(2).argsort(dim=1, descending=True, stable=True)
        order = runs.take_along_dim(ranks[:, :, None], dim=1).flatten()
    return order
