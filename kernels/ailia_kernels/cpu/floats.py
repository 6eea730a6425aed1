"""Kernels on floats: norms, activations, rotation, and products with unquantized weights."""

import math

from ..operands import SWIGLU_LIMIT, SWIGLU_SLOPE, Activation
from .kv_cache import cache_offset
from .language import F32, I32, LANES, PREFETCH_BYTES, Builder, Index, Pointer, Value, Variable
from .launch import Kernel

DENSE_OUTPUTS = 4  # rows of an unquantized matrix that are read side by side


def exp(x: Value) -> Value:
    """e**x = 2**n * e**r for a small r. Exact to float32's rounding, and 0 far below zero."""
    x = x.maximum(-88).minimum(88)
    n = (x * math.log2(math.e)).apply("rint")
    r = x - n * 0.693359375 + n * (0.693359375 - math.log(2))  # the first product is exact
    series = r * (1 / math.factorial(6)) + 1 / math.factorial(5)
    for order in range(4, -1, -1):
        series = series * r + 1 / math.factorial(order)
    return series * (n.convert("fptosi", I32) + 127 << 23).view(F32)


def tanh(x: Value) -> Value:
    return 1 - 2 / (exp(2 * x) + 1)


def _inverse_rms(k: Builder, x: Pointer, width: Index, eps: Value) -> Value:
    squares = Variable(k.zeros())
    for i in k.loop(0, width, LANES):
        squares.value += x.load(i) * x.load(i)
    count = width.float() if isinstance(width, Value) else width
    return 1 / (squares.value.sum() / count + eps).apply("sqrt")


class _Normalized:
    """A row as it reads after its norm. With no `eps` there is no norm."""

    def __init__(self, x: Pointer, width: Index, weight: Pointer | None, eps: Value | None) -> None:
        self._x, self._weight = x, weight
        self._factor = None if eps is None else _inverse_rms(x.k, x, width, eps)

    def load(self, offset: Index) -> Value:
        values = self._x.load(offset)
        values = values if self._factor is None else values * self._factor
        return values if self._weight is None else values * self._weight.load(offset)


@Kernel
def normalize(
    k: Builder,
    x: Pointer,
    weight: Pointer | None,
    eps: Value | None,
    residual: Pointer | None,
    scale: Pointer | None,
    out: Pointer,
    rows: Value,
    width: Value,
) -> None:
    """(residual + norm(x)) * scale."""
    for row in k.loop(*k.share(rows)):
        normalized = _Normalized(x + row * width, width, weight, eps)
        for i in k.loop(0, width, LANES):
            values = normalized.load(i)
            values = values if residual is None else values + residual.load(row * width + i)
            out.store(row * width + i, values if scale is None else values * scale[0])


@Kernel
def gate(
    k: Builder, gates: Pointer, values: Pointer | None, vectors: Value, *, activation: Activation
) -> None:
    """gates = activation(gates) * values, if any. Each activation is x * sigmoid(something)."""
    for i in k.loop(*k.share(vectors)):
        x = inner = gates.load(i * LANES)
        up = k.constant(1, F32) if values is None else values.load(i * LANES)
        if activation == "clamped_swiglu":
            x, up = x.minimum(SWIGLU_LIMIT), up.minimum(SWIGLU_LIMIT).maximum(-SWIGLU_LIMIT) + 1
            inner = x * SWIGLU_SLOPE
        elif activation == "gelu":
            inner = x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)
        gates.store(i * LANES, x / (exp(-inner) + 1) * up)


@Kernel
def soft_cap(k: Builder, x: Pointer, cap: Value, vectors: Value) -> None:
    for i in k.loop(*k.share(vectors)):
        x.store(i * LANES, tanh(x.load(i * LANES) * (1 / cap)) * cap)


@Kernel
def place_heads(
    k: Builder,
    x: Pointer,
    weight: Pointer | None,
    eps: Value | None,
    cos: Pointer | None,
    sin: Pointer | None,
    out: Pointer,
    slots: Pointer | None,
    positions: Pointer | None,
    block_table: Pointer | None,
    capacity: Value,
    tokens: Value,
    heads: Value,
    *,
    size: int,
    pairs: int,
    interleaved: bool,
) -> None:
    """Normalize heads, turn their first `pairs`, and write them in order or into a cache."""
    for index in k.loop(*k.share(tokens * heads)):
        token, head = index // heads, index % heads
        source = _Normalized(x + index * size, size, weight, eps)
        target = out + index * size
        if slots is not None and positions is not None:
            row = slots[token], head, positions[token]
            target = out + cache_offset(block_table, capacity, heads, *row, size)
        for i in k.loop(0, pairs, LANES):
            first, second = (2 * i, 2 * i + LANES) if interleaved else (i, i + pairs)
            a, b = source.load(first), source.load(second)
            if cos is not None and sin is not None:
                c, s = cos.load(token * pairs + i), sin.load(token * pairs + i)
                if interleaved:
                    a, b = a.pick(range(0, 2 * LANES, 2), b), a.pick(range(1, 2 * LANES, 2), b)
                a, b = a * c - b * s, b * c + a * s
                if interleaved:
                    order = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
                    a, b = a.pick(order[:LANES], b), a.pick(order[LANES:], b)
            target.store(first, a)
            target.store(second, b)
        for i in k.loop(2 * pairs, size, LANES):
            target.store(i, source.load(i))


@Kernel
def multiply_dense(
    k: Builder,
    weight: Pointer,
    x: Pointer,
    out: Pointer,
    outputs: Value,
    width: Value,
    *,
    rows: int,
) -> None:
    """A few rows of activations times a row-major matrix, at the speed of reading it."""
    ahead = (width * DENSE_OUTPUTS).maximum(PREFETCH_BYTES // weight.dtype.itemsize)
    for group in k.loop(*k.share(outputs // DENSE_OUTPUTS)):
        first = group * DENSE_OUTPUTS
        sums = [[Variable(k.zeros()) for _ in range(rows)] for _ in range(DENSE_OUTPUTS)]
        for i in k.loop(0, width, LANES):
            for output, totals in enumerate(sums):
                source = weight + (first + output) * width + i
                source.prefetch(ahead)
                for row, total in enumerate(totals):
                    total.value += source.load() * x.load(row * width + i)
        for output, totals in enumerate(sums):
            for row, total in enumerate(totals):
                out[row * outputs + first + output] = total.value.sum()
