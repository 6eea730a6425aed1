"""Turns and rounds rows for an 8-bit KV cache, as `ailia_kernels.q8_rows` defines them."""

import torch

from ..operands import row_length
from ..q8_rows import LEAST_PEAK, hadamard_order
from .kv_cache import cache_offset
from .language import I8, I16, I32, LANES, Builder, Pointer, Value, Variable
from .launch import Kernel


def scale_of(row: Pointer, size: int) -> Pointer:
    return (row + size).view(torch.float32)


def hadamard(k: Builder, x: Pointer, out: Pointer, size: int) -> None:
    """The fast Walsh-Hadamard transform, first within vectors and then between them."""
    order = hadamard_order(size)
    for i in k.loop(0, size, LANES):
        values = x.load(i) * order**-0.5
        for step in (1, 2, 4, 8):
            other = values.pick([lane ^ step for lane in range(LANES)])
            chosen = [lane + LANES * bool(lane & step) for lane in range(LANES)]
            values = (other + values).pick(chosen, other - values)
        out.store(i, values)
    for step in (1 << bit for bit in range(4, order.bit_length() - 1)):
        for start in k.loop(0, size, 2 * step):
            for i in k.loop(start, start + step, LANES):
                low, high = out.load(i), out.load(i + step)
                out.store(i, low + high)
                out.store(i + step, low - high)


def round_row(k: Builder, x: Pointer, out: Pointer, size: int) -> None:
    """Write `x` to `out` as bytes or as int16, and then its scale."""
    # A row of int16 times one of bytes must fit int32.
    element, limit = (I8, 127) if out.dtype == torch.uint8 else (I16, min(32767, 2**24 // size))
    peaks, nans = Variable(k.zeros() + LEAST_PEAK), Variable(k.zeros())
    for i in k.loop(0, size, LANES):
        peaks.value = peaks.value.maximum(x.load(i).apply("fabs"))
        nans.value += x.load(i) * 0  # integers have no NaN, so the scale carries it
    peak = peaks.value.reduce(Value.maximum)
    for i in k.loop(0, size, LANES):
        codes = (x.load(i) * (limit / peak)).apply("rint").convert("fptosi", I32)
        out.store(i, codes.convert("trunc", element))
    scale_of(out, size)[0] = peak * (1 / limit) + nans.value.sum()


@Kernel
def pack_heads(
    k: Builder,
    x: Pointer,
    out: Pointer,
    slots: Pointer | None,
    positions: Pointer | None,
    block_table: Pointer | None,
    capacity: Value,
    tokens: Value,
    heads: Value,
    *,
    size: int,
) -> None:
    """Turn and round heads, and write them in order or into a cache."""
    turned, length = k.scratch(size), row_length(out.dtype, size)
    for index in k.loop(*k.share(tokens * heads)):
        offset, token = index * length, index // heads
        if slots is not None and positions is not None:
            row = slots[token], index % heads, positions[token]
            offset = cache_offset(block_table, capacity, heads, *row, length)
        hadamard(k, x + index * size, turned, size)
        round_row(k, turned, out + offset, size)
