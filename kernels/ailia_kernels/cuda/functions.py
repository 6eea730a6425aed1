"""Elementwise functions that several kernels share."""

import triton
import triton.language as tl

from ..operands import SWIGLU_LIMIT, SWIGLU_SLOPE

_LIMIT, _SLOPE = tl.constexpr(SWIGLU_LIMIT), tl.constexpr(SWIGLU_SLOPE)


@triton.jit
def soft_cap(x, cap):
    """cap * tanh(x / cap)."""
    return cap - 2 * cap / (tl.exp(2 * x / cap) + 1)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    inner = x
    if ACTIVATION == "clamped_swiglu":
        x = tl.where(x > _LIMIT, _LIMIT, x)  # unlike a minimum, this keeps a NaN
        inner = _SLOPE * x
    if ACTIVATION == "gelu":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        inner = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    return x / (1 + tl.exp(-inner))


@triton.jit
def gate(gates, values, ACTIVATION: tl.constexpr):
    if ACTIVATION == "clamped_swiglu":
        values = tl.where(values > _LIMIT, _LIMIT, tl.where(values < -_LIMIT, -_LIMIT, values)) + 1
    return activate(gates, ACTIVATION) * values
