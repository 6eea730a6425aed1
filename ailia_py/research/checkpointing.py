"""Gradient checkpointing: a block keeps its input, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from ailia_py.models.step import ForwardContext

from .recording import blocks_of

__all__ = ["gradient_checkpointing"]


@contextmanager
def gradient_checkpointing(
    model: nn.Module, *, every: int = 1, checkpoint: Callable[..., Any] = torch_checkpoint
) -> Iterator[None]:
    """Checkpoints the blocks of `model`, a decoder or encoder. `backward()` may come later.

    With `every` of 2, only every second block is. `checkpoint` stands in for PyTorch's function.
    """
    blocks = list(blocks_of(model).children())[::every]
    earlier = [(block, vars(block).get("forward")) for block in blocks]
    for block, _ in earlier:
        block.forward = partial(_checkpointed, checkpoint, block.forward)
    try:
        yield
    finally:
        for block, forward in earlier:
            if forward is None:
                del block.forward
            else:
                block.forward = forward


def _checkpointed(
    checkpoint: Callable[..., Any], forward: Callable[..., Tensor], x: Tensor, *rest: Any
) -> Tensor:
    context = rest[0] if rest and isinstance(rest[0], ForwardContext) else None
    # A second run would extend a cache again.
    if not torch.is_grad_enabled() or (context is not None and (context.step or context.past)):
        return forward(x, *rest)
    if context is None:
        return checkpoint(forward, x, *rest, use_reentrant=False)

    # Keys and values leave as results, with their gradients, for the layers that share them.
    # The graph must not hold the context that holds them: no collector frees such a cycle.
    before = replace(context, keys_and_values=dict(context.keys_and_values))

    def compute(x: Tensor, *others: Any) -> tuple[Tensor, dict[int, tuple[Tensor, Tensor]]]:
        own = replace(before, keys_and_values=dict(before.keys_and_values))
        return forward(x, own, *others), own.keys_and_values

    x, written = checkpoint(compute, x, *rest[1:], use_reentrant=False)
    context.keys_and_values.update(written)  # in place: each device's context has the same
    return x
