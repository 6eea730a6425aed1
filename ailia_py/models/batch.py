"""What a pass without a `Step` may be told, when it runs on tensors [batch, tokens, width]."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

__all__ = ["Batch", "Past"]


@dataclass
class Past:
    """The earlier tokens of a padded batch. The caller keeps them, and gradients may reach them."""

    columns: int
    # Appends keys and values [batch, key heads, tokens, head size] to those of the layer with
    # this index, and returns all of them, or at least as many as its window needs.
    extend: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]
    states: dict[int, Tensor]  # of recurrent layers, [batch, elements]; the pass replaces them
    requires_grad: bool = False  # whether any of its tensors does
    n_ctx: int = 0  # how long the sequences may get, where that is known


@dataclass
class Batch:
    """For `model(ids, batch=...)`. An `attention_mask` then covers the past's columns too."""

    positions: Tensor | None = None  # for the rotary: [batch, tokens], or [.., 3] with M-RoPE
    sequences: Tensor | None = None  # [batch, tokens]: tokens attend only where these are equal
    past: Past | None = None
    wanted: Tensor | slice | None = None  # the columns that need logits; None for all
    hidden: Tensor | None = None  # set by the model: every column, after the last norm
