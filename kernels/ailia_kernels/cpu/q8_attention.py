"""The two products of attention over a block of an 8-bit cache, in integers.

Queries and weights are rounded to int16, which adds next to no error, and one instruction then
multiplies twice as many of them as it would floats. Integer sums are exact in any order.
"""

import torch

from ..operands import PAGE_TOKENS, row_length
from .language import I16, I32, LANES, Builder, Pointer, Value, Variable
from .q8_rows import round_row, scale_of

_BLOCK, _CACHE_LINE = PAGE_TOKENS, 64
# The order of channels in which two rows interleave cheaply: x86 does that within each 128 bits.
_ORDER = [*range(4), *range(8, 12), *range(4, 8), *range(12, 16)]  # its own inverse


def _row_scales(k: Builder, rows: Pointer, count: Value, size: int) -> Pointer:
    """Those of a block's first `count` rows, and then zeros."""
    scales = k.scratch(_BLOCK)
    for i in range(0, _BLOCK, LANES):
        scales.store(i, k.zeros())
    for position in k.loop(0, count):
        scales[position] = scale_of(rows + position * row_length(rows.dtype, size), size)[0]
    return scales


def _sums(vectors: list[Value]) -> Value:
    """The sum of each vector. Halves are added first, as they may be separate registers."""
    width = LANES
    while width > 1:
        width //= 2
        lanes = range((vectors[0].lanes or 0) * min(2, len(vectors)))
        low, high = ([lane for lane in lanes if lane // width % 2 == odd] for odd in (0, 1))
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [a.pick(low, b) + a.pick(high, b) for a, b in pairs]
    return vectors[0]


def score(
    k: Builder,
    queries: Pointer,
    keys: Pointer,
    next_keys: Pointer,
    values: Pointer,
    scores: Pointer,
    count: Value,
    group: int,
    size: int,
) -> None:
    """scores[head, position], for a few heads and a few positions at a time."""
    length, query_length = row_length(keys.dtype, size), row_length(queries.dtype, size)
    span = 4 if 4 * group <= k.isa.registers else 2
    together = k.isa.registers // span
    products = scores.view(torch.int32)
    for first in k.loop(0, count, span):
        rows = [(first + p).minimum(count - 1) * length for p in range(span)]
        for start in range(0, group, together):
            heads = range(start, min(start + together, group))
            sums = [[Variable(k.zeros(I32)) for _ in rows] for _ in heads]
            for i in k.loop(0, size, 2 * LANES):
                for line in range(0, span * 2 * LANES, _CACHE_LINE):
                    if 0 in heads:
                        values.prefetch(first * length + i * span + line)
                    if group - 1 in heads:
                        next_keys.prefetch(first * length + i * span + line)
                codes = [keys.load(row + i, 2 * LANES).convert("sext", I16) for row in rows]
                for head, totals in zip(heads, sums, strict=True):
                    query = queries.load(head * query_length + i, 2 * LANES)
                    for code, total in zip(codes, totals, strict=True):
                        total.value = k.isa.dot_shorts(total.value, code, query)
            for head, totals in zip(heads, sums, strict=True):
                products.store(head * _BLOCK + first, _sums([total.value for total in totals]))
    scales = _row_scales(k, keys, count, size)
    for index in k.loop(0, group):
        scale = scale_of(queries + index * query_length, size)[0]
        row = products.load(index * _BLOCK, _BLOCK).float()
        scores.store(index * _BLOCK, row * scales.load(0, _BLOCK) * scale)


def _interleaved(first: Pointer, second: Pointer) -> Value:
    """Each channel's codes in two rows, as a pair of int16."""
    a, b = (row.load().convert("sext", I16) for row in (first, second))
    if "avx2" in a.k.isa.features:  # or LLVM would interleave the bytes, with slower shuffles
        a, b = a.pinned(), b.pinned()
    return a.pick([lane + LANES * row for lane in _ORDER for row in (0, 1)], b)


def mix(
    k: Builder,
    weights: Pointer,
    decay: Pointer,
    values: Pointer,
    partials: list[Pointer],
    count: Value,
    size: int,
) -> None:
    """Add the weighted values to each head's partial sum, two positions to an instruction."""
    group, length = len(partials), row_length(values.dtype, size)
    scales, stride = _row_scales(k, values, count, size), row_length(torch.int16, _BLOCK)
    rounded = k.scratch(group * stride // 2).view(torch.int16)
    for index in k.loop(0, group):
        row = weights + index * _BLOCK
        row.store(0, row.load(0, _BLOCK) * scales.load(0, _BLOCK))
        round_row(k, row, rounded + index * stride, _BLOCK)

    together = min(group, k.isa.registers)
    span = max(n for n in (1, 2, 4) if n * together <= k.isa.registers and size % (n * LANES) == 0)
    for i in k.loop(0, size, span * LANES):
        columns = [i + part * LANES for part in range(span)]
        for start in range(0, group, together):
            heads = range(start, min(start + together, group))
            sums = [[Variable(k.zeros(I32)) for _ in columns] for _ in heads]
            for position in k.loop(0, count, 2):
                # After an odd count, the last row comes again with a weight of zero.
                even, odd = position * length, (position + 1).minimum(count - 1) * length
                codes = [_interleaved(values + even + c, values + odd + c) for c in columns]
                for head, totals in zip(heads, sums, strict=True):
                    pair = (rounded + head * stride + position).view(torch.int32)[0]
                    pairs = pair.splat().view(I16, 2 * LANES)
                    for code, total in zip(codes, totals, strict=True):
                        total.value = k.isa.dot_shorts(total.value, code, pairs)
            for head, totals in zip(heads, sums, strict=True):
                out, scale = partials[head], scale_of(rounded + head * stride, _BLOCK)[0]
                for column, total in zip(columns, totals, strict=True):
                    added = total.value.pick(_ORDER).float() * scale
                    out.store(column, out.load(column) * decay[head] + added)
