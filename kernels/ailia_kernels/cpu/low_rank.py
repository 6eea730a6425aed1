"""LoRA on the CPU: `shrink` multiplies rows by `a`, and `expand` adds their product with `b`.

A row's sums have one order whatever rows stand beside it, so a batch changes none of its bits.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .. import reference
from ..operands import LowRank, LowRankTable, Norm, check_low_rank
from .language import F32, I64, LANES, PREFETCH_BYTES, Builder, Pointer, Value, Variable, Vectors
from .launch import Kernel, Launch, run, tasks_for
from .memory import empty
from .rows import check_indices, rms_norm, vectorizable

_RANKS_AT_ONCE = 4  # rows of `a` that are read side by side
_ROWS_IN_REGISTERS = 4
_ROWS_AT_ONCE = 32  # that share each transposed piece of `b`
_BYTES_PER_TASK = 1 << 18


def _entry(entries: Pointer, number: Value) -> tuple[Value, Value, Value, Value]:
    """A row of `LowRankTable.entries`."""
    entry = entries + 4 * number
    return entry[0], entry[1], entry[2], (entry + 3).view(torch.int32)[0].view(F32)


@Kernel
def shrink(
    k: Builder,
    a: Pointer,
    x: Pointer,
    narrow: Pointer,
    entries: Pointer | None,
    numbers: Pointer | None,
    scale: Pointer,
    rank: Value,
    rows: Value,
    width: Value,
    stride: Value,
) -> None:
    """narrow = scale * x @ a.T, in rows of `stride`."""
    groups = (rank + _RANKS_AT_ONCE - 1) // _RANKS_AT_ONCE
    for index in k.loop(*k.share(rows * groups)):
        row, first = index // groups, index % groups * _RANKS_AT_ONCE
        own, own_rank, factor = a, rank, scale[0]
        if entries is not None and numbers is not None:
            distance, _, own_rank, factor = _entry(entries, numbers[row])
            own = a + distance
        with k.when(first < own_rank):
            sources = [
                own + (first + j).minimum(own_rank - 1) * width for j in range(_RANKS_AT_ONCE)
            ]
            sums = [Variable(k.zeros()) for _ in sources]
            for i in k.loop(0, width, LANES):
                inputs = x.load(row * width + i)
                for source, total in zip(sources, sums, strict=True):
                    source.prefetch(i + width * _RANKS_AT_ONCE)
                    total.value += source.load(i) * inputs
            for j, total in enumerate(sums):
                narrow[row * stride + first + j] = total.value.sum() * factor


def _columns(b: Pointer, rank: Value, count: int) -> Iterator[Value]:
    """The first `count` columns of a tile of rows, each as a vector.

    They are transposed in squares of four, so that no shuffle crosses 128 bits, which is slow.
    """
    low = [lane // 4 * 4 + lane % 4 // 2 + lane % 2 * LANES for lane in range(LANES)]
    high = [lane + 2 for lane in low]
    for start in range(0, count, 4):
        width, vectors = min(4, count - start), []
        for first in range(4):
            parts = [b.load(row * rank + start, width) for row in range(first, LANES, 4)]
            parts = [part.pick([min(i, width - 1) for i in range(4)]) for part in parts]
            halves = parts[0].pick(range(8), parts[1]), parts[2].pick(range(8), parts[3])
            vectors.append(halves[0].pick(range(LANES), halves[1]))
        for _ in range(2):
            pairs = zip(vectors[:2], vectors[2:], strict=True)
            vectors = [one.pick(order, other) for one, other in pairs for order in (low, high)]
        yield from vectors[:width]


@Kernel
def expand(
    k: Builder,
    b: Pointer,
    narrow: Pointer,
    out: Pointer,
    entries: Pointer | None,
    numbers: Pointer | None,
    rank: Value,
    rows: Value,
    outputs: Value,
    stride: Value,
    out_stride: Value,
    *,
    rest: int,
) -> None:
    """out += narrow @ b.T, with an output in each lane. `rest` is the rank modulo the lanes."""
    start = Variable(k.constant(0, I64))
    for _ in k.repeat(lambda: start.value < rows):
        first = start.value
        stop, own, own_rank = (first + _ROWS_AT_ONCE).minimum(rows), b, rank
        if entries is not None and numbers is not None:
            stop = _end_of_run(k, numbers, first, stop)
            _, distance, own_rank, _ = _entry(entries, numbers[first])
            own = b + distance
        for tile in k.loop(*k.share(outputs // LANES)):
            places = own + tile * LANES * own_rank, narrow, out + tile * LANES
            sizes = own_rank, stride, out_stride
            for column in k.loop(0, own_rank - rest, LANES):
                _add_piece(k, places, sizes, (first, stop), column, LANES)
            if rest:
                _add_piece(k, places, sizes, (first, stop), own_rank - rest, rest)
        start.value = stop


def _end_of_run(k: Builder, numbers: Pointer, first: Value, most: Value) -> Value:
    """The first row below `most` with another adapter than row `first` has, or else `most`."""
    end = Variable(most)
    for row in k.loop(first + 1, most):
        end.value = ((numbers[row] ^ numbers[first]) > 0).where(end.value.minimum(row), end.value)
    return end.value


def _add_piece(
    k: Builder,
    places: tuple[Pointer, Pointer, Pointer],
    sizes: tuple[Value, Value, Value],
    rows: tuple[Value, Value],
    column: Value,
    count: int,
) -> None:
    """What `count` columns of one tile of `b`, from `column` on, add to these rows."""
    (b, narrow, out), (rank, stride, out_stride) = places, sizes
    for lane in range(LANES):
        b.prefetch(lane * rank + column + PREFETCH_BYTES // 4)

    def add(columns: Iterable[Value], *some: Value) -> None:
        totals = [out.load(row * out_stride) for row in some]
        for j, weights in enumerate(columns):
            for i, row in enumerate(some):
                totals[i] += weights * narrow[row * stride + column + j]
        for row, total in zip(some, totals, strict=True):
            out.store(row * out_stride, total)

    first, stop = rows
    with k.when(stop - first < 2):  # each column is used as it is made, and stays in registers
        add(_columns(b + column, rank, count), first)
    with k.when(stop - first > 1):
        kept = k.scratch(count * LANES)
        for j, weights in enumerate(_columns(b + column, rank, count)):
            kept.store(j * LANES, weights)
        singles = stop - (stop - first) % _ROWS_IN_REGISTERS
        for row in k.loop(first, singles, _ROWS_IN_REGISTERS):
            k.forget_loads()
            add(Vectors(kept, count), *(row + i for i in range(_ROWS_IN_REGISTERS)))
        for row in k.loop(singles, stop):
            k.forget_loads()
            add(Vectors(kept, count), row)


def add_low_rank(
    products: Sequence[Tensor],
    x: Tensor,
    changes: Sequence[LowRank | LowRankTable],
    numbers: Tensor | None = None,
    norm: Norm | None = None,
) -> Sequence[Tensor]:
    """Add to each of `products`, in place, what its adapter makes of `x` after `norm`."""
    check_low_rank(products, x, changes, numbers)
    if not vectorizable(x):
        return reference.add_low_rank(products, x, changes, numbers, norm)
    x, (rows, width) = rms_norm(x, norm).contiguous(), x.shape
    shrinking: list[Launch] = []
    expanding: list[Launch] = []
    for product, change in zip(products, changes, strict=True):
        table = change if isinstance(change, LowRankTable) else None
        a, b, scale = change.widest if isinstance(change, LowRankTable) else change
        if not (vectorizable(product, a) and b.dtype == a.dtype and product.stride(1) == 1):
            reference.add_low_rank([product], x, [change], numbers)
            continue
        choice: tuple[Tensor | None, Tensor | None] = None, None
        if table is not None and numbers is not None:
            check_indices("adapter numbers", numbers, len(table.members))
            choice = table.entries, numbers.contiguous()
        (outputs, rank), groups = b.shape, -(-len(a) // _RANKS_AT_ONCE)
        narrow = empty(rows, stride := groups * _RANKS_AT_ONCE)
        tasks = tasks_for(rows * a.nbytes, _BYTES_PER_TASK, rows * groups)
        sizes = rank, rows, width, stride
        launch = shrink(tasks, a.contiguous(), x, narrow, *choice, scale.float(), *sizes)
        shrinking.append(launch._replace(independent=bool(shrinking)))
        tasks = tasks_for(rows * b.nbytes, 4 * _BYTES_PER_TASK, outputs // LANES)
        operands = b.contiguous(), narrow, product, *choice, rank, rows, outputs, stride
        launch = expand(tasks, *operands, product.stride(0), rest=rank % LANES)
        expanding.append(launch._replace(independent=bool(expanding)))
    if shrinking:
        run(*shrinking, *expanding)
    return products
