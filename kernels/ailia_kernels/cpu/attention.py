"""Attention over the cache for a few tokens, split along the length so that all threads share it.

Each split leaves, for each head, its weighted values, then its highest score and its sum of
weights. `merge_splits` rescales them to one softmax.
"""

from typing import NamedTuple

import torch

from ..operands import row_length
from . import q8_attention
from .floats import exp, tanh
from .kv_cache import cache_offset
from .language import F32, I64, LANES, Builder, Pointer, Value, Variable
from .launch import Kernel
from .q8_rows import hadamard

PARTIAL_EXTRA = LANES  # floats after a head's values: the highest score, the sum, padding
_BLOCK = 64  # positions scored before their values are mixed; no block crosses a page
_NO_SCORE = -1e30


class _Share(NamedTuple):
    """One token's part in one split."""

    start: Value
    stop: Value
    queries: Pointer
    partial: Pointer


def _score(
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
    """scores[head, position], for as many heads and positions at a time as registers hold."""
    span = 4 if 4 * group <= k.isa.registers else 2
    together = k.isa.registers // span
    for first in k.loop(0, count, span):
        rows = [(first + p).minimum(count - 1) * size for p in range(span)]
        for start in range(0, group, together):
            heads = range(start, min(start + together, group))
            sums = [[Variable(k.zeros()) for _ in rows] for _ in heads]
            for i in k.loop(0, size, 2 * LANES):
                for row in rows:
                    if 0 in heads:
                        values.prefetch(row + i)
                    if group - 1 in heads:
                        next_keys.prefetch(row + i)
                for part in (i, i + LANES):
                    for head, totals in zip(heads, sums, strict=True):
                        for row, total in zip(rows, totals, strict=True):
                            total.value += queries.load(head * size + part) * keys.load(row + part)
            for head, totals in zip(heads, sums, strict=True):
                scores.store(head * _BLOCK + first, _sums([total.value for total in totals]))


def _sums(vectors: list[Value]) -> Value:
    """The sum of each vector, sharing the shuffles between them."""
    count = len(vectors)
    while len(vectors) > 1:
        even, odd = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [a.pick(even, b) + a.pick(odd, b) for a, b in pairs]
    total = vectors[0]
    while (lanes := total.lanes or 0) > count:
        total = total.pick(range(0, lanes, 2)) + total.pick(range(1, lanes, 2))
    return total


def _weigh(
    k: Builder,
    scores: Pointer,
    decay: Pointer,
    partial: Pointer,
    count: Value,
    scale: Value,
    cap: Value | None,
    group: int,
    size: int,
) -> None:
    """The running softmax: scores become weights, and `decay` rescales what came before."""
    for head in k.loop(0, group):
        state = partial + head * (size + PARTIAL_EXTRA) + size
        row = scores.load(head * _BLOCK, _BLOCK) * scale
        row = row if cap is None else tanh(row / cap) * cap
        row = (k.lane_numbers(_BLOCK) < count.float()).where(row, _NO_SCORE)
        highest = row.reduce(Value.maximum).maximum(state[0])
        weights, decay[head] = exp(row - highest), exp(state[0] - highest)
        scores.store(head * _BLOCK, weights)
        state[0], state[1] = highest, state[1] * decay[head] + weights.sum()


def _mix(
    k: Builder,
    weights: Pointer,
    decay: Pointer,
    values: Pointer,
    heads: list[Pointer],
    count: Value,
    size: int,
) -> None:
    """Add the weighted values to the partial sum of each of `heads`."""
    group = len(heads)
    if group > (most := k.isa.registers):
        _mix(k, weights, decay, values, heads[:most], count, size)
        _mix(k, weights + most * _BLOCK, decay + most, values, heads[most:], count, size)
        return
    span = max(
        n
        for n in (1, 2, 4, 8)
        if n == 1 or (n * group <= k.isa.registers and size % (n * LANES) == 0)
    )
    for i in k.loop(0, size, span * LANES):
        columns = [i + part * LANES for part in range(span)]
        sums = [[Variable(out.load(c) * decay[h]) for c in columns] for h, out in enumerate(heads)]
        for position in k.loop(0, count):
            for head, totals in enumerate(sums):
                for column, total in zip(columns, totals, strict=True):
                    total.value += (
                        values.load(position * size + column) * weights[head * _BLOCK + position]
                    )
        for out, totals in zip(heads, sums, strict=True):
            for column, total in zip(columns, totals, strict=True):
                out.store(column, total.value)


@Kernel
def attend_splits(
    k: Builder,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    block_table: Pointer | None,
    partials: Pointer,
    slots: Pointer,
    positions: Pointer,
    lengths: Pointer,
    tokens: Value,
    key_heads: Value,
    capacity: Value,
    splits: Value,
    together: Value,
    window: Value,
    scale: Value,
    cap: Value | None,
    *,
    group: int,
    size: int,
) -> None:
    """`together` tokens in a row take each block in turn, so that it is read from memory once.

    With an 8-bit cache, `queries` are from `q8_rows.pack_heads`, and the results are still turned.
    """
    is_q8, length = keys.dtype == torch.uint8, row_length(keys.dtype, size)
    score, mix = (q8_attention.score, q8_attention.mix) if is_q8 else (_score, _mix)
    scores, decay = k.scratch(group * _BLOCK), k.scratch(group)
    stride, runs = size + PARTIAL_EXTRA, (tokens + together - 1) // together
    for index in k.loop(*k.share(key_heads * runs * splits)):
        key_head, run, split = index // splits // runs, index // splits % runs, index % splits
        run_of_tokens = run * together, ((run + 1) * together).minimum(tokens)

        def share(token: Value, key_head: Value = key_head, split: Value = split) -> _Share:
            oldest = (window > 0).where(positions[token] - window + 1, 0).maximum(0)
            seen = lengths[token].minimum(capacity).maximum(oldest) - oldest
            unit = token * key_heads + key_head
            return _Share(
                oldest + seen * split // splits,
                oldest + seen * (split + 1) // splits,
                queries + unit * (group * row_length(queries.dtype, size)),
                partials + (unit * splits + split) * (group * stride),
            )

        lowest, highest = Variable(capacity), Variable(k.constant(0, I64))
        for token in k.loop(*run_of_tokens):
            start, stop, _, partial = share(token)
            lowest.value, highest.value = lowest.value.minimum(start), highest.value.maximum(stop)
            for i in k.loop(0, group * stride, LANES):
                partial.store(i, k.zeros())
            for head in k.loop(0, group):
                partial[head * stride + size] = k.constant(_NO_SCORE, F32)

        for block in k.loop(lowest.value - lowest.value % _BLOCK, highest.value, _BLOCK):
            for token in k.loop(*run_of_tokens):
                start, stop, own, partial = share(token)
                first, end = block.maximum(start), (block + _BLOCK).minimum(stop)
                with k.when(first < end):
                    head_rows = block_table, capacity, key_heads, slots[token], key_head
                    count, offset = end - first, cache_offset(*head_rows, first, length)
                    ahead = keys + cache_offset(*head_rows, end.minimum(stop - 1), length)
                    score(k, own, keys + offset, ahead, values + offset, scores, count, group, size)
                    _weigh(k, scores, decay, partial, count, scale, cap, group, size)
                    heads = [partial + head * stride for head in range(group)]
                    mix(k, scores, decay, values + offset, heads, count, size)


@Kernel
def merge_splits(
    k: Builder,
    partials: Pointer,
    sinks: Pointer | None,
    out: Pointer,
    tokens: Value,
    heads: Value,
    splits: Value,
    *,
    group: int,
    size: int,
    turned: bool = False,
) -> None:
    stride = size + PARTIAL_EXTRA
    for head in k.loop(*k.share(tokens * heads)):
        first = partials + (head // group * splits * group + head % group) * stride
        sink = k.constant(_NO_SCORE, F32) if sinks is None else sinks[head % heads]
        highest = Variable(sink)
        for split in k.loop(0, splits):
            highest.value = highest.value.maximum(first[split * (group * stride) + size])
        total = Variable(k.constant(0, F32) if sinks is None else exp(sink - highest.value))
        for split in k.loop(0, splits):
            state = first + split * (group * stride) + size
            state[0] = exp(state[0] - highest.value)
            total.value += state[0] * state[1]
        for i in k.loop(0, size, LANES):
            mixed = Variable(k.zeros())
            for split in k.loop(0, splits):
                partial = first + split * (group * stride)
                mixed.value += partial.load(i) * partial[size]
            out.store(head * size + i, mixed.value / total.value)
        if turned:
            hadamard(k, out + head * size, out + head * size, size)
