"""The gated delta rule, as a block: linear attention whose state is a matrix for each head."""

from torch import Tensor, nn

from ailia_kernels import ops, recurrence

from .config import LayerConfig
from .convolution import wants_gradient
from .step import ForwardContext

__all__ = ["Bias", "delta_rule"]


class Bias(nn.Module):
    def __init__(self, bias: nn.Parameter) -> None:
        super().__init__()
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


def delta_rule(
    context: ForwardContext,
    layer: LayerConfig,
    qkv: Tensor,
    betas: Tensor,
    alphas: Tensor,
    rate: Tensor,
    alpha_bias: Bias,
) -> Tensor:
    """[batch, tokens, value heads, head size], from the output of the layer's convolution.

    `ailia_kernels.recurrence.delta_rule` has the arithmetic.
    """
    layer = context.placed(layer)
    sizes = layer.delta_net
    assert sizes is not None
    heads = qkv.unflatten(-1, (-1, sizes.head_size))
    if context.fused:
        decay = recurrence.Decay(rate, alpha_bias.bias)
    else:
        alphas, decay = alpha_bias(alphas), recurrence.Decay(rate, None)
    shape = sizes.value_heads, sizes.head_size, sizes.head_size
    start = (layer.conv_taps - 1) * sizes.channels
    if context.step is None:
        state = None if context.past is None else context.past_state(layer, shape, start)
        mixed, state = recurrence.chunked_delta_rule(
            heads, betas, alphas, decay=decay, state=state, padding=context.padding
        )
        if context.past is not None:
            context.replace_past_state(layer, state, start)
        return mixed
    rows = context.state_rows(layer, shape, start)
    plain = context.exact or wants_gradient(qkv, betas, alphas, rate)
    rule = recurrence.delta_rule if plain else ops.delta_rule
    return rule(heads[0], betas[0], alphas[0], decay, rows)[None]
