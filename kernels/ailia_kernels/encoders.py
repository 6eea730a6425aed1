"""The encoders' operations in plain PyTorch. On the CPU, both run in 16-bit integers."""

import torch.nn.functional as F
from torch import Tensor


def encoder_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x` [tokens, in] times an unquantized `weight` [out, in], plus `bias` [out]."""
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def encoder_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Every query attends to every key, with scores times `scale`.

    `queries`, `keys`, `values` and the result are [batch, tokens, heads, head size].
    """
    q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2)
