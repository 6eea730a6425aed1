"""Products of a few tokens, in float32. Threads divide the columns, and add in a fixed order.

`x` points at each token's row. Each function gives the products [tokens, rows] with `data` and
with `up`, which may be None, and each token's sum of squares, for the norm: all over this
program's share of the columns.
"""

import triton
import triton.language as tl

from .arrivals import own_share
from .unpack import LIFT, REST, SPAN, elements, find_block, read_group, subnormal


@triton.jit
def load_four(at, PTX: tl.constexpr):
    """Four adjacent values. Triton would spread one wide load over threads, and then shuffle."""
    if PTX and at.dtype.element_ty == tl.float32:
        a, b, c, d = tl.inline_asm_elementwise(
            "ld.global.v4.f32 {$0, $1, $2, $3}, [$4];",
            "=f,=f,=f,=f,l",
            [at.to(tl.int64)],
            dtype=(tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=False,  # or it might be moved ahead of `await_inputs`
            pack=1,
        )
    else:
        a, b = tl.load(at).to(tl.float32), tl.load(at + 1).to(tl.float32)
        c, d = tl.load(at + 2).to(tl.float32), tl.load(at + 3).to(tl.float32)
    return a, b, c, d


@triton.jit
def _add_group(
    total, inputs, data, grids, row, span, first_word, columns,
    GROUP: tl.constexpr, TYPE: tl.constexpr, WORDS: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Add the products of a thread's words of one group with its lifted inputs."""
    block, lane = find_block(data, row // 16, span, GROUP, columns, TYPE, 16), row % 16
    codes, scales, minimums = read_group(
        block, lane, grids, span, first_word, GROUP, 8 // WORDS, TYPE, 16, 1.0, PTX
    )
    SIDES: tl.constexpr = len(scales)
    for side in tl.static_range(SIDES):
        dot, summed = -0.0, -0.0  # unlike 0.0, adding this is no instruction
        for index in tl.static_range(side * WORDS // SIDES, (side + 1) * WORDS // SIDES):
            for byte in tl.static_range(4):
                dot += inputs[index][byte] * subnormal(codes[index], byte, PTX)
                summed += inputs[index][byte]
        total = total + scales[side] * dot - minimums[side] * (summed * (1 / LIFT))
    return total


@triton.jit
def packed_matvec(
    x, gain, grids, data, up, row, rows, columns,
    TYPE: tl.constexpr, UP: tl.constexpr,
    THREADS: tl.constexpr, WORDS: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Tensors are [tokens, parts, rows]. A thread has four rows and one part of a span.

    A part is `WORDS` of each group's eight words, so that neighbours load adjacent inputs.
    """
    PARTS: tl.constexpr = THREADS * 4 // row.shape[0]
    SHARING: tl.constexpr = 8 // WORDS  # the parts of one span
    part = tl.arange(0, PARTS)[None, :, None]
    row = (tl.minimum(row // 16, (rows - 1) // 16) * 16 + row % 16)[None, None, :]
    total = tl.zeros((x.shape[0], PARTS, row.shape[2]), tl.float32)
    up_total, squares = total, tl.zeros((x.shape[0], PARTS, 1), tl.float32)
    first, stop = own_share(tl.cdiv(columns, SPAN * PARTS // SHARING))
    for step in range(first, stop):
        span, first_word = step * (PARTS // SHARING) + part // SHARING, part % SHARING
        for group in tl.static_range(4):
            column = span * SPAN + group * 32
            inside, column = column < columns, tl.minimum(column, columns - 32) + 4 * first_word
            inputs, square, lift = (), -0.0, tl.where(inside, LIFT, 0.0)
            for index in tl.static_range(WORDS):
                a, b, c, d = load_four(x[:, None, None] + column + 4 * SHARING * index, PTX)
                square = square + a * a + b * b + c * c + d * d
                if gain is not None:
                    ga, gb, gc, gd = load_four(gain + column + 4 * SHARING * index, PTX)
                    a, b, c, d = a * ga, b * gb, c * gc, d * gd
                inputs += ((a * lift, b * lift, c * lift, d * lift),)
            squares += tl.where(inside, square, 0.0)
            place = grids, row, span, first_word, columns
            total = _add_group(total, inputs, data, *place, group, TYPE, WORDS, PTX)
            if up is not None:
                up_total = _add_group(up_total, inputs, up, *place, group, UP, WORDS, PTX)
    return tl.sum(total, 1) * REST, tl.sum(up_total, 1) * REST, tl.sum(squares, 1)


@triton.jit
def dense_matvec(
    x, gain, data, up, row, rows, columns,
    TYPE: tl.constexpr, UP: tl.constexpr, THREADS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """Tensors are [tokens, rows, columns]. A thread takes eight weights for each of `WORDS`."""
    STEP: tl.constexpr = max(8, THREADS * 8 * WORDS // row.shape[0])
    starts = tl.minimum(row, rows - 1).to(tl.int64)[None, :, None] * columns
    total = tl.zeros((x.shape[0], row.shape[0], STEP), tl.float32)
    up_total, squares = total, tl.zeros((x.shape[0], 1, STEP), tl.float32)
    first, stop = own_share(tl.cdiv(columns, STEP))
    for step in range(first, stop):
        column = step * STEP + tl.arange(0, STEP)[None, None, :]
        inside = column < columns
        inputs = tl.load(x[:, None, None] + column, inside, 0).to(tl.float32)
        squares += inputs * inputs
        if gain is not None:
            inputs *= tl.load(gain + column, inside, 0).to(tl.float32)
        total += inputs * tl.load(elements(data, TYPE) + starts + column, inside, 0).to(tl.float32)
        if up is not None:
            weights = tl.load(elements(up, UP) + starts + column, inside, 0)
            up_total += inputs * weights.to(tl.float32)
    return tl.sum(total, 2), tl.sum(up_total, 2), tl.sum(squares, 2)
