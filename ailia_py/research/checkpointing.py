"""Gradient checkpointing: a block keeps its input, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ailia_py.models.step import Run

from .recording import blocks_of

__all__ = ["gradient_checkpointing"]


@contextmanager
def gradient_checkpointing(model: nn.Module) -> Iterator[None]:
    """Checkpoints the blocks of a decoder or encoder. `backward()` may come after the `with`."""
    earlier = [(block, vars(block).get("forward")) for block in blocks_of(model)]
    for block, _ in earlier:
        block.forward = partial(_checkpointed, block.forward)
    try:
        yield
    finally:
        for block, forward in earlier:
            if forward is None:
                del block.forward
            else:
                block.forward = forward


def _checkpointed(forward: Callable[..., Tensor], x: Tensor, *rest: Any) -> Tensor:
    run = rest[0] if rest and isinstance(rest[0], Run) else None
    if not torch.is_grad_enabled() or (run is not None and run.step is not None):
        return forward(x, *rest)
    if run is None:
        return checkpoint(forward, x, *rest, use_reentrant=False)

    # Keys and values leave as results, with their gradients, for the layers that share them.
    # The graph must not hold the run that holds them: no collector frees such a cycle.
    before = replace(run, keys_and_values=dict(run.keys_and_values))

    def compute(x: Tensor, *others: Any) -> tuple[Tensor, dict[int, tuple[Tensor, Tensor]]]:
        own = replace(before, keys_and_values=dict(before.keys_and_values))
        return forward(x, own, *others), own.keys_and_values

    x, run.keys_and_values = checkpoint(compute, x, *rest[1:], use_reentrant=False)
    return x
