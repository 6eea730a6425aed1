"""Kernels for a mixture of experts. A pair is a token with one of its chosen experts.

They read the routing from memory as they run, so that a captured step may route each token anew.
"""

from collections.abc import Iterator
from functools import partial

from gguf import GGMLQuantizationType

from ..formats import FORMATS
from ..operands import TILE_ROWS
from .floats import exp, multiply_dense
from .language import I32, I64, LANES, Builder, Index, Pointer, Value, Variable
from .launch import Kernel
from .packed import GROUP, Q8_BLOCK_BYTES, matmul_block
from .prefill import Stretch

_INDEX_BITS = 0xFFFFFFFF


def _rank(score: Value, index: Value) -> Value:
    """An int64 that orders experts by score, and then by lower index. It orders NaNs too."""
    bits = score.view(I32)
    return (bits ^ bits >> 31 & 0x7FFFFFFF).convert("sext", I64) << 32 | index ^ _INDEX_BITS


def _expert(chosen: Pointer, pair: Value, experts: Value) -> Value:
    return chosen[pair].maximum(0).minimum(experts - 1)  # never read outside the stack


@Kernel
def route(
    k: Builder,
    scores: Pointer,
    factor: Value,
    scales: Pointer | None,
    chosen: Pointer,
    shares: Pointer,
    tokens: Value,
    experts: Value,
    used: Value,
) -> None:
    """Each token's `used` best experts, best first, and the softmax of their scores."""
    for token in k.loop(*k.share(tokens)):
        row, first = scores + token * experts, token * used
        ceiling, total = Variable(k.constant(2**63 - 1, I64)), Variable(factor * 0)
        for pair in k.loop(first, first + used):
            best = Variable(k.constant(-(2**63), I64))
            for index in k.loop(0, experts):
                rank = _rank(row[index], index)
                best.value = (rank < ceiling.value).where(rank, -(2**63)).maximum(best.value)
            ceiling.value = best.value
            chosen[pair] = (best.value & _INDEX_BITS ^ _INDEX_BITS).minimum(experts - 1)
            shares[pair] = exp((row[chosen[pair]] - row[chosen[first]]) * factor)
            total.value += shares[pair]
        for pair in k.loop(first, first + used):
            share = shares[pair] / total.value
            shares[pair] = share if scales is None else share * scales[chosen[pair]]


@Kernel
def group(
    k: Builder, chosen: Pointer, order: Pointer, groups: Pointer, pairs: Value, experts: Value
) -> None:
    """A counting sort of the pairs by expert, into `order`, as one task.

    `groups` is [4, experts]. For each expert that was chosen, a column has its number and the start
    and end of its pairs in `order`; the other columns have no pairs. The last row is scratch.
    """
    numbers, starts, ends, places = (groups + row * experts for row in range(4))
    zero = k.constant(0, I64)
    for index in k.loop(0, 4 * experts):
        groups[index] = zero
    for pair in k.loop(0, pairs):
        places[_expert(chosen, pair, experts)] += 1
    column, start = Variable(zero), Variable(zero)
    for expert in k.loop(0, experts):
        count = places[expert]
        with k.when(count > 0):
            numbers[column.value], ends[column.value] = expert, start.value + count
            starts[column.value] = places[expert] = start.value
            column.value += 1
            start.value += count
    for pair in k.loop(0, pairs):
        expert = _expert(chosen, pair, experts)
        order[places[expert]] = pair
        places[expert] += 1


def _x_block(rows: list[Pointer], first: Index, step: Index, row: int) -> Pointer:
    return rows[row] + first * Q8_BLOCK_BYTES + step * Q8_BLOCK_BYTES


def _panels(
    k: Builder, order: Pointer, first: Value, end: Value, panel_rows: int
) -> Iterator[list[Value]]:
    """A loop over the pairs from `first` to `end`, in panels that halve as the pairs run out."""
    place = Variable(first)
    for size in (panel_rows >> halvings for halvings in range(panel_rows.bit_length())):
        for _ in k.repeat(lambda size=size: end - place.value > size // 2):  # type: ignore[misc]
            # A panel that is not full repeats its last pair.
            yield [order[(place.value + row).minimum(end - 1)] for row in range(size)]
            place.value += size


@Kernel
def grouped_matmul(
    k: Builder,
    weights: Pointer,
    stride: Value,
    x_q8: Pointer,
    pairs_per_row: Value,
    order: Pointer,
    groups: Pointer,
    out: Pointer,
    experts: Value,
    tiles: Value,
    blocks: Value,
    pieces: Value,
    *,
    type: GGMLQuantizationType,
    panel_rows: int,
    unpack_once: bool,
) -> None:
    """Each pair's row of `x_q8` times its expert's matrix, as llama.cpp's `mul_mat_id`.

    The matrices are `stride` bytes apart. A task is one of the `pieces` of one group's matrix, and
    passes the group's pairs over it in panels: with `unpack_once`, as `prefill.matmul` does.
    """
    format = FORMATS[type]
    steps, block_bytes = format.block_size // GROUP, format.block_bytes * TILE_ROWS
    column, piece = k.task // pieces, k.task % pieces
    matrix = weights + groups[column] * stride
    first, end = groups[experts + column], groups[2 * experts + column]
    # A column without pairs has no tiles to unpack.
    share = piece * tiles // pieces, (end > first).where((piece + 1) * tiles // pieces, 0)

    def rows_of(pairs: list[Value]) -> list[Pointer]:
        return [x_q8 + p // pairs_per_row * blocks * (steps * Q8_BLOCK_BYTES) for p in pairs]

    if unpack_once:
        stretch = Stretch(k, format)
        for tile in k.loop(*share):
            for _ in stretch.along(matrix + tile * blocks * block_bytes, blocks):
                for pairs in _panels(k, order, first, end, panel_rows):
                    outs = [out + (pair * tiles + tile) * TILE_ROWS for pair in pairs]
                    stretch.multiply(partial(_x_block, rows_of(pairs), 0), outs)
        return
    for pairs in _panels(k, order, first, end, panel_rows):
        rows = rows_of(pairs)
        for tile in k.loop(*share):
            sums = [Variable(k.zeros()) for _ in pairs]
            for block in k.loop(0, blocks):
                start = matrix + (tile * blocks + block) * block_bytes
                matmul_block(k, start, partial(_x_block, rows, block * steps), sums, type)
            for pair, total in zip(pairs, sums, strict=True):
                out.store((pair * tiles + tile) * TILE_ROWS, total.value)


@Kernel
def dense_matmul(
    k: Builder,
    weights: Pointer,
    stride: Value,
    x: Pointer,
    pairs_per_row: Value,
    chosen: Pointer,
    out: Pointer,
    pairs: Value,
    experts: Value,
    outputs: Value,
    width: Value,
) -> None:
    """The same for unquantized matrices, `stride` elements apart, a pair at a time."""
    for pair in k.loop(0, pairs):
        matrix = weights + _expert(chosen, pair, experts) * stride
        row = x + pair // pairs_per_row * width
        multiply_dense.source(k, matrix, row, out + pair * outputs, outputs, width, rows=1)


@Kernel
def scale_and_shift(
    k: Builder,
    products: Pointer,
    scales: Pointer | None,
    biases: Pointer | None,
    chosen: Pointer,
    pairs: Value,
    experts: Value,
    width: Value,
) -> None:
    """Each pair's product times its expert's scale, plus its expert's bias, in place."""
    for pair in k.loop(*k.share(pairs)):
        row, expert = products + pair * width, _expert(chosen, pair, experts)
        for i in k.loop(0, width, LANES):
            values = row.load(i) if scales is None else row.load(i) * scales[expert]
            row.store(i, values if biases is None else values + biases.load(expert * width + i))


@Kernel
def combine(
    k: Builder,
    products: Pointer,
    shares: Pointer,
    out: Pointer,
    tokens: Value,
    used: Value,
    width: Value,
) -> None:
    """The sum of each token's products, in their shares."""
    for token in k.loop(*k.share(tokens)):
        for i in k.loop(0, width, LANES):
            total = Variable(k.zeros())
            for pair in k.loop(token * used, (token + 1) * used):
                total.value += products.load(pair * width + i) * shares[pair]
            out.store(token * width + i, total.value)
