"""Kernels for a mixture of experts. A pair is a token with one of its chosen experts."""

import triton
import triton.language as tl

from .functions import gate
from .overlap import await_inputs
from .product_kernel import multiply


@triton.jit
def route_kernel(
    shares, chosen, scores, factor, scales, experts,
    USED: tl.constexpr, EXPERTS: tl.constexpr, PLACES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is [tokens]. `EXPERTS` and `PLACES` are `experts` and `USED` as powers of two."""
    await_inputs(OVERLAP)
    token, index, place = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS), tl.arange(0, PLACES)
    scores += token * experts
    bits = tl.load(scores + index, index < experts, 0).to(tl.float32).to(tl.int32, bitcast=True)
    # These order the experts by score, and then by lower index. They order NaNs too.
    ranks = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) * EXPERTS + (EXPERTS - 1 - index)
    LOWEST: tl.constexpr = -(2**62)
    ranks, best = tl.where(index < experts, ranks, LOWEST), tl.zeros((PLACES,), tl.int64)
    for turn in range(USED):
        highest = tl.max(ranks)
        best = tl.where(place == turn, EXPERTS - 1 - (highest & (EXPERTS - 1)), best)
        ranks = tl.where(ranks == highest, LOWEST, ranks)
    logits = tl.load(scores + best).to(tl.float32) * factor
    logits = tl.where(place < USED, logits, float("-inf"))
    weights = tl.exp(logits - tl.max(logits))
    weights /= tl.sum(weights)
    if scales is not None:
        weights *= tl.load(scales + best).to(tl.float32)
    tl.store(shares + token * USED + place, weights, place < USED)
    tl.store(chosen + token * USED + place, best, place < USED)


@triton.jit(do_not_specialize=["pairs"])
def group_kernel(groups, chosen, pairs, PAIRS: tl.constexpr, OVERLAP: tl.constexpr):
    """The grid is [experts]. A row of `groups` is the count of an expert's pairs, then those."""
    await_inputs(OVERLAP)
    expert, count = tl.program_id(0), 0
    groups += expert.to(tl.int64) * (pairs + 1)
    for first in range(0, pairs, PAIRS):
        pair = first + tl.arange(0, PAIRS)
        # The first and the last expert also take the numbers beyond them.
        wanted = tl.load(chosen + pair, pair < pairs, 0)
        own = (tl.minimum(tl.maximum(wanted, 0), tl.num_programs(0) - 1) == expert) & (pair < pairs)
        tl.store(groups + count + tl.cumsum(own.to(tl.int32), 0), pair, own)
        count += tl.sum(own.to(tl.int32))
    tl.store(groups, count)


@triton.jit
def _scale_and_shift(y, scales, biases, expert, row, rows):
    if scales is not None:
        y *= tl.load(scales + expert).to(tl.float32)
    if biases is not None:
        y += tl.load(biases + expert * rows + row, row < rows, 0).to(tl.float32)
    return y


@triton.jit(do_not_specialize=["pairs"])
def expert_product_kernel(
    out,  # [pairs, rows]
    data, stride, scales, biases,  # a stack; the stride is in bytes
    up, up_stride, up_scales, up_biases,  # a second one, whose product the first one's gates
    x, pairs_per_row, chosen, shares,
    groups,  # see `group_kernel`; with None, a program has a single pair
    pairs, experts, rows, columns, grids,
    TYPE: tl.constexpr, UP: tl.constexpr, ACTIVATION: tl.constexpr, METHOD: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr, WORDS: tl.constexpr,
    PTX: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is [blocks of rows * experts], or without `groups`, [blocks of rows * pairs]."""
    await_inputs(OVERLAP)  # which weights to fetch is not known before
    row_blocks = tl.cdiv(rows, ROWS)
    job, first_row = (
        (tl.program_id(0) // row_blocks).to(tl.int64),
        tl.program_id(0) % row_blocks * ROWS,
    )
    if groups is None:
        expert, count = tl.minimum(tl.maximum(tl.load(chosen + job), 0), experts - 1), 1
    else:
        expert, count = job, tl.load(groups + job * (pairs + 1))
    second = None if up is None else up + expert * up_stride
    row = first_row + tl.arange(0, ROWS)[None, :]
    for first in range(0, count, TOKENS):
        place = first + tl.arange(0, TOKENS)
        if groups is None:
            pair = job + place
        else:
            pair = tl.load(groups + job * (pairs + 1) + 1 + tl.minimum(place, count - 1)).to(
                tl.int64
            )
        y, up_y, _ = multiply(
            x + pair // pairs_per_row * columns, None, grids, data + expert * stride, second,
            first_row, rows, columns, TYPE, UP, METHOD, ROWS, THREADS, WORDS, PTX, False,
        )  # fmt: skip
        y = _scale_and_shift(y, scales, biases, expert, row, rows)
        if up is not None:
            y = gate(y, _scale_and_shift(up_y, up_scales, up_biases, expert, row, rows), ACTIVATION)
        if shares is not None:
            y *= tl.load(shares + pair)[:, None]
        tl.store(out + pair[:, None] * rows + row, y, (place[:, None] < count) & (row < rows))
