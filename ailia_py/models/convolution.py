"""A short causal convolution, whose last inputs are a layer's recurrent state."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ailia_kernels import ops, recurrence

from .config import LayerConfig
from .step import ForwardContext

__all__ = ["CausalConv", "wants_gradient"]


def wants_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


class CausalConv(nn.Module):
    """Depthwise over [batch, tokens, width]. The weight is [width, taps], the oldest tap first.

    It may have a `bias`, or end with SiLU.
    """

    def __init__(
        self, weight: nn.Parameter, bias: nn.Parameter | None = None, silu: bool = False
    ) -> None:
        super().__init__()
        self.weight, self.bias, self.silu = weight, bias, silu

    def forward(self, x: Tensor, context: ForwardContext, layer: LayerConfig) -> Tensor:
        layer = context.claim_cache(layer)
        if context.step is None:
            windows = _windows_after_past(x, context, layer)
            mixed = recurrence.convolve(windows, self.weight, self.silu).to(x.dtype)
        else:
            rows = context.state_rows(layer, (layer.conv_taps - 1, x.shape[-1]))
            plain = context.exact or wants_gradient(x, self.weight)
            convolve = recurrence.causal_conv if plain else ops.causal_conv
            mixed = convolve(x[0], self.weight, rows, self.silu)[None]
        return mixed if self.bias is None else mixed + self.bias

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, taps={self.weight.shape[1]}" + ", silu" * self.silu


def _windows_after_past(x: Tensor, context: ForwardContext, layer: LayerConfig) -> Tensor:
    kept, padding = layer.conv_taps - 1, context.padding
    if context.past is None:
        return _windows(x, layer.conv_taps, padding)
    x = last = torch.cat([context.past_state(layer, (kept, x.shape[-1])), x.float()], 1)
    if padding is not None:
        padding = F.pad(padding, (kept, 0))
        real_last = (~padding).argsort(dim=1, stable=True)
        last = x.take_along_dim(real_last[:, -kept:, None], 1)
    context.replace_past_state(layer, last[:, -kept:])
    return _windows(x, layer.conv_taps, padding)[:, kept:]


def _windows(x: Tensor, taps: int, padding: Tensor | None) -> Tensor:
    """What each token's taps see: [batch, tokens, taps, width]. Padding is passed over."""
    if padding is None:
        return F.pad(x.float(), (0, 0, taps - 1, 0)).unfold(1, taps, 1).mT
    order = padding.argsort(dim=1, stable=True)  # the real tokens first
    batch = torch.arange(len(x), device=x.device)[:, None]
    return _windows(x[batch, order], taps, None)[batch, order.argsort(dim=1)]
