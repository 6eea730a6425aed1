"""Top-k, top-p, min-p, temperature and the draw, for all rows of logits in two launches.

The k largest logits can only lie in the k blocks with the highest maxima, so the vocabulary is
read once and never sorted.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference import MOST_CANDIDATES
from .launch import aligned, blocks, launch, power_of_two
from .overlap import await_inputs

_BLOCK = tl.constexpr(64)  # logits
_BLOCKS_A_PROGRAM = tl.constexpr(32)
_LOWEST = tl.constexpr(-(2**63))


@triton.jit
def _read_blocks(logits, block, vocabulary):
    """Ids and logits [blocks, _BLOCK]. A NaN becomes infinite, so that it is not passed over."""
    ids = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    values = tl.load(logits + ids, ids < vocabulary, float("-inf"))
    return ids, tl.where(values != values, float("inf"), values)


@triton.jit
def _largest(values, ids, count, MOST: tl.constexpr):
    """Values and ids [MOST], in falling order; of equal ones, the lower id first.

    Beyond `count` they are NaN and -1.
    """
    bits = values.to(tl.int32, bitcast=True)
    keys = (bits ^ bits >> 31 & 0x7FFFFFFF).to(tl.int64) << 32 | 0x7FFFFFFF - ids
    found, last = tl.full((MOST,), _LOWEST, tl.int64), tl.full((), 2**63 - 1, tl.int64)
    for rank in range(count):
        last = tl.max(tl.where(keys < last, keys, _LOWEST))
        found = tl.where(tl.arange(0, MOST) == rank, last, found)
    bits = (found >> 32).to(tl.int32)
    values = (bits ^ bits >> 31 & 0x7FFFFFFF).to(tl.float32, bitcast=True)
    return values, tl.where(found == _LOWEST, -1, 0x7FFFFFFF - found.to(tl.int32))


@triton.jit
def maxima_kernel(out, logits, vocabulary, OVERLAP: tl.constexpr):
    """The grid is [rows, runs of blocks]."""
    await_inputs(OVERLAP)
    row, count = tl.program_id(0).to(tl.int64), tl.cdiv(vocabulary, _BLOCK)
    block = tl.program_id(1) * _BLOCKS_A_PROGRAM + tl.arange(0, _BLOCKS_A_PROGRAM)
    _, values = _read_blocks(logits + row * vocabulary, block, vocabulary)
    tl.store(out + row * count + block, tl.max(values, 1), block < count)


@triton.jit
def draw_kernel(
    out, logits, maxima, settings, vocabulary,
    BLOCKS: tl.constexpr, MOST: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row, count = tl.program_id(0).to(tl.int64), tl.cdiv(vocabulary, _BLOCK)
    settings += 5 * row
    top_k, top_p = tl.load(settings).to(tl.int32), tl.load(settings + 1).to(tl.float32)
    min_p, temperature = tl.load(settings + 2).to(tl.float32), tl.load(settings + 3).to(tl.float32)
    uniform = tl.load(settings + 4)

    block = tl.arange(0, BLOCKS)
    peaks = tl.load(maxima + row * count + block, block < count, float("-inf"))
    _, block = _largest(peaks, block, top_k, MOST)
    block = tl.where(block < 0, count, block)
    ids, values = _read_blocks(logits + row * vocabulary, block, vocabulary)
    values, ids = _largest(values, ids, top_k, MOST)

    values = tl.where(ids < 0, float("-inf"), values)
    values -= tl.max(values)
    shares, rank = tl.exp(values), tl.arange(0, MOST)
    before = (tl.cumsum(shares) - shares) / tl.sum(shares)
    limit = tl.where(top_p < 1, top_p, 2)  # 1 keeps all, however they round
    dropped = ((before >= limit) | (shares < min_p)) & (rank > 0)
    totals = tl.cumsum(tl.where(dropped, 0, tl.exp(values / temperature)).to(tl.float64))
    passed = tl.sum(tl.where(totals > tl.max(totals) * uniform, 0, 1))  # all of them, after a NaN
    tl.store(out + row, tl.max(tl.where(rank == passed, ids, -1)))


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    logits, (rows, vocabulary) = aligned(logits.float()), logits.shape
    count = blocks(vocabulary, _BLOCK.value)
    maxima, tokens = logits.new_empty(rows, count), logits.new_empty(rows, dtype=torch.long)
    launch(
        maxima_kernel, (rows, blocks(count, _BLOCKS_A_PROGRAM.value)), maxima, logits, vocabulary
    )
    arguments = logits, maxima, aligned(settings), vocabulary, power_of_two(count), MOST_CANDIDATES
    launch(draw_kernel, (rows,), tokens, *arguments, num_warps=8)
    return tokens
