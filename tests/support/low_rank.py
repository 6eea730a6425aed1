"""Seeded operands of `add_low_rank`, in shapes that fill no block."""

import torch

from ailia_kernels.selfcheck import Operands


def ragged_case(tokens, columns, outputs, ranks, several, normed=True, seed=0):
    """A layer for each of `outputs`. With `several`, each has all `ranks`, in another order."""
    make = Operands(seed)
    products, x = [make.floats(tokens, rows) for rows in outputs], make.floats(tokens, columns)
    norm = make.norm(columns) if normed else None
    if not several:
        changes = [make.low_rank(ranks[i % len(ranks)], n, columns) for i, n in enumerate(outputs)]
        return products, x, changes, None, norm
    ranks = [*ranks, 0]
    changes = [make.low_ranks(ranks[i:] + ranks[:i], n, columns) for i, n in enumerate(outputs)]
    drawn = torch.randint(len(ranks) + 1, (tokens,), generator=torch.Generator().manual_seed(seed))
    numbers = drawn.repeat_interleave(1 + seed % 3 * 10)[:tokens]  # in runs of 1, 11 or 21 rows
    return products, x, changes, numbers, norm
