"""A short causal convolution, whose last inputs are a layer's recurrent state."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import LayerConfig
from .step import ForwardContext

__all__ = ["CausalConv"]


class CausalConv(nn.Module):
    """Depthwise over [batch, tokens, width]. The weight is [width, taps], the oldest tap first."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor, context: ForwardContext, layer: LayerConfig) -> Tensor:
        layer = context.claim_cache(layer)
        if context.step is None:
            windows = _windows(x, layer.conv_taps, context.padding)
        else:
            windows = _continued_windows(x[0], context, layer)[None]
        mixed = (windows * self.weight.T).sum(-2).to(x.dtype)
        return mixed if self.bias is None else mixed + self.bias

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, taps={self.weight.shape[1]}"


def _windows(x: Tensor, taps: int, padding: Tensor | None) -> Tensor:
    """What each token's taps see: [batch, tokens, taps, width]. Padding is passed over."""
    if padding is None:
        return F.pad(x.float(), (0, 0, taps - 1, 0)).unfold(1, taps, 1).mT
    order = padding.argsort(dim=1, stable=True)  # the real tokens first
    batch = torch.arange(len(x), device=x.device)[:, None]
    return _windows(x[batch, order], taps, None)[batch, order.argsort(dim=1)]


def _continued_windows(x: Tensor, context: ForwardContext, layer: LayerConfig) -> Tensor:
    """The same for a step's tokens [tokens, width], whose states it reads and stores."""
    assert context.step is not None and context.step.recurrent is not None
    layers, before, after = context.step.recurrent
    states = layers[layer.cache_layer]
    # Right for a sequence's first token. Not `states[before]`, which a CPU replay gives up on.
    windows = torch.cat([states.index_select(0, before), x[:, None].float()], 1)
    if len(x) > 1:
        rows = context.window_rows(context.step, layer.conv_taps)
        windows = windows.flatten(0, 1).index_select(0, rows).view_as(windows)
    states.index_copy_(0, after, windows[:, 1:].detach())
    return windows
