"""LoRA in two launches, for up to three layers that share an input. All is summed in float32."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..operands import LowRank, LowRankTable, Norm, check_low_rank
from .launch import aligned, blocks, launch, norm_arguments, power_of_two
from .overlap import await_inputs

_LAYERS_A_LAUNCH = 3
# Up to this many, as in decoding, each token has programs of its own. More go 16 at a time, and a
# program then takes a turn for each adapter among its tokens.
_FEW_TOKENS = 32


@triton.jit
def _adapters(numbers, count, token, tokens):
    """Each token's number, with 0 for none. Without `numbers` all have the one adapter, 1."""
    if numbers is None:
        own = (token < tokens).to(tl.int32)
    else:
        given = tl.load(numbers + token, token < tokens, 0)
        own = tl.where(given < count, given, 0).to(tl.int32)
    return own


@triton.jit
def _entry(factor, entries, number, rank, COLUMN: tl.constexpr):
    """That adapter's `a` (0) or `b` (1), and its rank."""
    if entries is not None:
        factor += tl.multiple_of(tl.load(entries + 4 * number + COLUMN), 16)
        rank = tl.multiple_of(tl.load(entries + 4 * number + 2).to(tl.int32), 16)
    return factor, rank


@triton.jit
def _times_transposed(x, weights, total):
    if x.shape[0] == 1:
        total += tl.sum(weights * x, 1)[None, :]
    else:
        total = tl.dot(x, weights.T, total, input_precision="ieee")
    return total


@triton.jit
def _shrink(
    narrow, x, gain, eps, own, token, columns, stride, a, entries, rank, scale,
    RANKS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    first, number = tl.program_id(1) * RANKS, tl.max(own)
    while number > 0:
        own_a, own_rank = _entry(a, entries, number, rank, 0)
        if first < own_rank:
            row, ours = first + tl.arange(0, RANKS), (own == number)[:, None]
            total = tl.zeros((token.shape[0], RANKS), tl.float32)
            squares = tl.zeros((token.shape[0], COLUMNS), tl.float32)
            for start in range(0, columns, COLUMNS):
                column = start + tl.arange(0, COLUMNS)[None, :]
                inside = column < columns
                inputs = tl.load(x + token[:, None] * columns + column, ours & inside, 0)
                inputs = inputs.to(tl.float32)
                squares += inputs * inputs
                if gain is not None:
                    inputs *= tl.load(gain + column, inside, 0).to(tl.float32)
                at = row.to(tl.int64)[:, None] * columns + column
                weights = tl.load(own_a + at, (row < own_rank)[:, None] & inside, 0)
                total = _times_transposed(inputs, weights.to(tl.float32), total)
            if eps is not None:
                total *= tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / columns + eps)
            if entries is None:
                total *= tl.load(scale).to(tl.float32)
            else:
                total *= tl.load(entries + 4 * number + 3).to(tl.int32).to(tl.float32, bitcast=True)
            place = narrow + token[:, None] * stride + row[None, :]
            tl.store(place, total, ours & (row < own_rank)[None, :])
        number = tl.max(tl.where(own < number, own, 0))


@triton.jit(do_not_specialize=["numbers", "count", "tokens", "rank0", "rank1", "rank2"])
def lora_shrink_kernel(
    narrow, x, gain, eps, numbers, count, tokens, columns, stride,
    a0, entries0, rank0, scale0, a1, entries1, rank1, scale1, a2, entries2, rank2, scale2,
    TOKENS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is [token blocks, rank blocks, layers], and `narrow` [layers, tokens, stride]."""
    await_inputs(OVERLAP)
    token, layer = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS), tl.program_id(2)
    own = _adapters(numbers, count, token, tokens)
    narrow += layer.to(tl.int64) * tokens * stride
    if layer == 0:
        _shrink(narrow, x, gain, eps, own, token, columns, stride,
                a0, entries0, rank0, scale0, RANKS, COLUMNS)  # fmt: skip
    if a1 is not None:  # noqa: SIM102 - the first test is the compiler's
        if layer == 1:
            _shrink(narrow, x, gain, eps, own, token, columns, stride,
                    a1, entries1, rank1, scale1, RANKS, COLUMNS)  # fmt: skip
    if a2 is not None:  # noqa: SIM102
        if layer == 2:
            _shrink(narrow, x, gain, eps, own, token, columns, stride,
                    a2, entries2, rank2, scale2, RANKS, COLUMNS)  # fmt: skip


@triton.jit
def _expand(narrow, own, token, stride, out, outputs, b, entries, rank, OUTPUTS: tl.constexpr):
    first = tl.program_id(0) * OUTPUTS
    output, number = first + tl.arange(0, OUTPUTS), tl.max(own)
    if first < outputs:
        place = out + token[:, None] * outputs + output[None, :]
        changed = (own > 0)[:, None] & (output < outputs)[None, :]
        before = tl.load(place, changed, 0).to(tl.float32)
        total = tl.zeros((token.shape[0], OUTPUTS), tl.float32)
        while number > 0:
            own_b, own_rank = _entry(b, entries, number, rank, 1)
            ours, change = (own == number)[:, None], tl.zeros_like(total)
            for start in range(0, own_rank, 16):
                column = start + tl.arange(0, 16)[None, :]
                inside = column < own_rank
                inputs = tl.load(narrow + token[:, None] * stride + column, ours & inside, 0)
                at = output.to(tl.int64)[:, None] * own_rank + column
                weights = tl.load(own_b + at, (output < outputs)[:, None] & inside, 0)
                change = _times_transposed(inputs, weights.to(tl.float32), change)
            total = tl.where(ours, change, total)
            number = tl.max(tl.where(own < number, own, 0))
        tl.debug_barrier()  # several warps may have loaded what one stores
        tl.store(place, before + total, changed)


@triton.jit(do_not_specialize=["numbers", "count", "tokens"])
def lora_expand_kernel(
    out0, outputs0, b0, entries0, rank0, out1, outputs1, b1, entries1, rank1,
    out2, outputs2, b2, entries2, rank2, narrow, numbers, count, tokens, stride,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is [output blocks, token blocks, layers]."""
    await_inputs(OVERLAP)
    token, layer = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS), tl.program_id(2)
    own = _adapters(numbers, count, token, tokens)
    narrow += layer.to(tl.int64) * tokens * stride
    if layer == 0:
        _expand(narrow, own, token, stride, out0, outputs0, b0, entries0, rank0, OUTPUTS)
    if b1 is not None:  # noqa: SIM102
        if layer == 1:
            _expand(narrow, own, token, stride, out1, outputs1, b1, entries1, rank1, OUTPUTS)
    if b2 is not None:  # noqa: SIM102
        if layer == 2:
            _expand(narrow, own, token, stride, out2, outputs2, b2, entries2, rank2, OUTPUTS)


def add_low_rank(
    products: Sequence[Tensor],
    x: Tensor,
    changes: Sequence[LowRank | LowRankTable],
    numbers: Tensor | None = None,
    norm: Norm | None = None,
) -> Sequence[Tensor]:
    check_low_rank(products, x, changes, numbers)
    if x.dtype == torch.float64 or not all(each.is_contiguous() for each in products):
        return reference.add_low_rank(products, x, changes, numbers, norm)
    for at in range(0, len(changes), _LAYERS_A_LAUNCH):
        part = slice(at, at + _LAYERS_A_LAUNCH)
        _add(products[part], x, changes[part], numbers, norm)
    return products


def _add(
    products: Sequence[Tensor],
    x: Tensor,
    changes: Sequence[LowRank | LowRankTable],
    numbers: Tensor | None,
    norm: Norm | None,
) -> None:
    (tokens, columns), count, stride = x.shape, 0, 0
    firsts: list[Any] = []
    seconds: list[Any] = []
    for product, change in zip(products, changes, strict=True):
        if isinstance(change, LowRankTable):
            (a, b, scale), entries, count = change.widest, change.entries, len(change.members)
            rank = 0  # each entry has its own
        else:
            (a, b, scale), entries, rank = change, None, len(change.a)
        stride = max(stride, 16 * blocks(len(a), 16))
        firsts += aligned(a), entries, rank, scale
        seconds += product, len(b), aligned(b), entries, rank
    missing = _LAYERS_A_LAUNCH - len(changes)
    narrow = x.new_empty(len(changes), tokens, stride, dtype=torch.float32)
    choice = None if numbers is None else numbers.contiguous(), count, tokens
    few = tokens <= _FEW_TOKENS
    together, ranks = (1, 1) if few else (16, 16)
    launch(
        lora_shrink_kernel,
        (blocks(tokens, together), stride // ranks, len(changes)),
        narrow,
        aligned(x),
        *norm_arguments(norm),
        *choice,
        columns,
        stride,
        *firsts,
        *[None] * 4 * missing,
        TOKENS=together,
        RANKS=ranks,
        COLUMNS=min(2048, max(128, power_of_two(columns))) if few else 32,
        num_stages=1,
        maxnreg=255,  # left to itself, the assembler spills to stay at a round number
    )
    outputs = 64
    widest = max(product.shape[1] for product in products)
    launch(
        lora_expand_kernel,
        (blocks(widest, outputs), blocks(tokens, together), len(changes)),
        *seconds,
        *[None] * 5 * missing,
        narrow,
        *choice,
        stride,
        TOKENS=together,
        OUTPUTS=outputs,
        num_stages=1,
    )
