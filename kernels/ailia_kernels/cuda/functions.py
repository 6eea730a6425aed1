"""Elementwise functions that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def soft_cap(x, cap):
    """cap * tanh(x / cap)."""
    return cap - 2 * cap / (tl.exp(2 * x / cap) + 1)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    inner = x
    if ACTIVATION == "gelu":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        inner = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    return x / (1 + tl.exp(-inner))
