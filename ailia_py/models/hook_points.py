"""Modules that compute nothing, and are there so that the inside of attention can be hooked."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from ailia_kernels import reference
from ailia_kernels.torch_internals import is_hooked
from ailia_py.errors import InvalidInputError

__all__ = ["HookPoints", "add_hook_points", "hook_points", "is_watched", "pass_through"]


class HookPoints(NamedTuple):
    """A block's, in the order in which its attention passes them."""

    queries: nn.Module | None = None  # after the rotary: [batch, tokens, heads, head size]
    keys: nn.Module | None = None  # the same, before they are cached
    scores: nn.Module | None = None  # the softmax's input: [batch, heads, queries, keys]
    weights: nn.Module | None = None  # its output

    def observer(self, always: bool) -> Callable[[Tensor], Tensor] | None:
        """The `observe` of the attention operations; None lets them skip the scores' matrix."""
        if not (always or is_watched(self.scores) or is_watched(self.weights)):
            return None
        return reference.Observer(
            partial(pass_through, self.scores), partial(pass_through, self.weights)
        )


def add_hook_points(block: nn.Module, has_keys: bool = True) -> None:
    """Give them to a block that attends. One that reads another's cache has no keys."""
    block.attn_q_rotated = nn.Identity()
    block.attn_k_rotated = nn.Identity() if has_keys else None  # type: ignore[assignment]
    block.attn_scores = nn.Identity()
    block.attn_weights = nn.Identity()


def hook_points(block: nn.Module) -> HookPoints:
    """A block that was pickled by an earlier release has only the last."""
    names = "attn_q_rotated", "attn_k_rotated", "attn_scores", "attn_weights"
    return HookPoints(*(getattr(block, name, None) for name in names))


def is_watched(point: nn.Module | None) -> bool:
    """Whether it is hooked, or something else has taken its place."""
    return point is not None and (type(point) is not nn.Identity or is_hooked(point))


def pass_through(point: nn.Module | None, x: Tensor) -> Tensor:
    """`point(x)`. Another shape is refused, as the cache or a product might broadcast it."""
    if point is None:
        return x
    edited = point(x)
    if edited.shape != x.shape:
        raise InvalidInputError(
            f"a hook inside attention was given {list(x.shape)}, and returned {list(edited.shape)}"
        )
    return edited.to(x.dtype)
