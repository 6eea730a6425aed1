"""The rows of an 8-bit KV cache, in plain PyTorch.

A key or a value is turned by a Hadamard matrix, which spreads its outliers over all channels, so
that one scale can serve the whole row. The row is then its int8 codes, and that scale in float32.
The matrix is orthogonal and its own inverse: attention may turn queries and results instead.
"""

from functools import cache

import torch
from torch import Tensor

from .operands import Q8_SCALE_BYTES

LEAST_PEAK = 1e-30  # a row of zeros still has a scale to divide by


def hadamard_order(size: int) -> int:
    """How many neighbouring channels are turned together: the largest power of two in `size`."""
    return size & -size


@cache
def _hadamard_matrix(order: int) -> Tensor:
    matrix = torch.ones(1, 1, device="cpu")
    while len(matrix) < order:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix * order**-0.5


def hadamard(x: Tensor) -> Tensor:
    """`x` [..., size], turned. Twice gives `x` again."""
    order = hadamard_order(x.shape[-1])
    return (x.unflatten(-1, (-1, order)) @ _hadamard_matrix(order).to(x)).flatten(-2)


def pack(x: Tensor) -> Tensor:
    """Rows [..., size] as the cache holds them: uint8 [..., size + `Q8_SCALE_BYTES`]."""
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError("no gradient passes an 8-bit cache; use torch.no_grad(), or another type")
    turned = hadamard(x.float())
    scale = turned.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK) / 127
    codes = (turned / scale).round().to(torch.int8)
    return torch.cat([codes.view(torch.uint8), scale.view(torch.uint8)], -1)


def unpack(rows: Tensor) -> Tensor:
    """What `pack` was given, up to its rounding, in float32."""
    codes, scale = rows.tensor_split([-Q8_SCALE_BYTES], -1)
    scale = scale.clone(memory_format=torch.contiguous_format).view(torch.float32)
    return hadamard(codes.view(torch.int8) * scale)
