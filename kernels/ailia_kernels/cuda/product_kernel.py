"""One kernel for every product: a block of tokens by a block of rows, then what follows it.

A few tokens are multiplied in float32. The threads of a program divide the columns among them,
and add their sums in a fixed order. Many tokens go through the tensor cores, in bfloat16.
"""

import triton
import triton.language as tl

from .functions import activate, soft_cap
from .unpack import find_block, read_codes, read_scales, read_weights, values


@triton.constexpr_function
def _is_packed(name: str) -> bool:
    return name.startswith("Q")


@triton.jit
def _elements(data, TYPE: tl.constexpr):
    if TYPE == "F32":
        typed = data.to(tl.pointer_type(tl.float32))
    elif TYPE == "F16":
        typed = data.to(tl.pointer_type(tl.float16))
    else:
        typed = data.to(tl.pointer_type(tl.bfloat16))
    return typed


@triton.jit
def _four(at, PTX: tl.constexpr):
    """Four adjacent values. Triton would spread one wide load over threads, and then shuffle."""
    if PTX and at.dtype.element_ty == tl.float32:
        a, b, c, d = tl.inline_asm_elementwise(
            "ld.global.nc.v4.f32 {$0, $1, $2, $3}, [$4];",
            "=f,=f,=f,=f,l",
            [at.to(tl.int64)],
            dtype=(tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=True,
            pack=1,
        )
    else:
        a, b = tl.load(at).to(tl.float32), tl.load(at + 1).to(tl.float32)
        c, d = tl.load(at + 2).to(tl.float32), tl.load(at + 3).to(tl.float32)
    return a, b, c, d


@triton.jit
def _few_packed(
    x, gain, data, row, rows, columns, TYPE: tl.constexpr, STEP: tl.constexpr, PTX: tl.constexpr
):
    """Tensors are [tokens, units, rows]: a thread takes a unit of four rows, for every token."""
    tile = tl.minimum(row // 16, (rows - 1) // 16)[None, None, :]
    lane = (row % 16)[None, None, :]
    total = tl.zeros((x.shape[0], STEP, row.shape[0]), tl.float32)
    for first in range(0, columns // 32, STEP):
        wanted = first + tl.arange(0, STEP)[None, :, None]
        unit = tl.minimum(wanted, columns // 32 - 1)
        block = find_block(data, tile, unit, columns, TYPE, 16)
        product = 0.0
        for side in tl.static_range(2):
            dot, inputs = 0.0, 0.0
            for word in tl.static_range(4 * side, 4 * side + 4):
                a, b, c, d = _four(x[:, None, None] + unit * 32 + 4 * word, PTX)
                if gain is not None:
                    ga, gb, gc, gd = _four(gain + unit * 32 + 4 * word, PTX)
                    a, b, c, d = a * ga, b * gb, c * gc, d * gd
                wa, wb, wc, wd = values(read_codes(block, lane, unit, word, TYPE, 16), TYPE)
                dot = dot + a * wa + b * wb + c * wc + d * wd
                inputs = inputs + a + b + c + d
            scale, minimum = read_scales(block, lane, unit, side, TYPE, 16)
            product += scale * dot
            if TYPE != "Q4_0" and TYPE != "Q5_0" and TYPE != "Q8_0" and TYPE != "Q6_K":
                product -= minimum * inputs
        total += tl.where(wanted == unit, product, 0)
    return tl.sum(total, 1)


@triton.jit
def _few_dense(x, gain, data, row, rows, columns, TYPE: tl.constexpr, STEP: tl.constexpr):
    """Tensors are [tokens, rows, columns]."""
    matrix = _elements(data, TYPE) + tl.minimum(row, rows - 1).to(tl.int64)[None, :, None] * columns
    total = tl.zeros((x.shape[0], row.shape[0], STEP), tl.float32)
    for first in range(0, columns, STEP):
        column = first + tl.arange(0, STEP)[None, None, :]
        inputs = tl.load(x[:, None, None] + column, column < columns, 0).to(tl.float32)
        if gain is not None:
            inputs *= tl.load(gain + column, column < columns, 0).to(tl.float32)
        total += inputs * tl.load(matrix + column, column < columns, 0).to(tl.float32)
    return tl.sum(total, 2)


@triton.jit
def _many(x, data, row, rows, columns, TYPE: tl.constexpr, STEP: tl.constexpr):
    total = tl.zeros((x.shape[0], row.shape[0]), tl.float32)
    for first in range(0, columns, STEP):
        column = first + tl.arange(0, STEP)
        inputs = tl.load(x[:, None] + column[None, :], column[None, :] < columns, 0)
        if _is_packed(TYPE):
            tile = tl.minimum(row // 16, (rows - 1) // 16)
            weights = read_weights(data, tile, row % 16, first // 32, columns, STEP // 32, TYPE, 16)
        else:
            starts = _elements(data, TYPE) + tl.minimum(row, rows - 1).to(tl.int64) * columns
            weights = tl.load(starts[None, :] + column[:, None], column[:, None] < columns, 0)
            if TYPE == "F16":
                weights = weights.to(tl.float32)
        total = tl.dot(inputs, weights.to(tl.bfloat16), total)
    return total


@triton.jit
def _multiply(
    x,
    gain,
    data,
    row,
    rows,
    columns,
    TYPE: tl.constexpr,
    STEP: tl.constexpr,
    MANY: tl.constexpr,
    PTX: tl.constexpr,
):
    """Float32 [tokens, rows], where `x` points at each token's row."""
    if MANY:
        total = _many(x, data, row, rows, columns, TYPE, STEP)
    elif _is_packed(TYPE):
        total = _few_packed(x, gain, data, row, rows, columns, TYPE, STEP, PTX)
    else:
        total = _few_dense(x, gain, data, row, rows, columns, TYPE, 4 * STEP)
    return total


@triton.jit
def _inverse_rms(x, columns, eps):
    """A norm's factor is the same for a whole row, so it can follow the product."""
    squares = tl.zeros((x.shape[0], 512), tl.float32)
    for first in range(0, columns, 512):
        column = first + tl.arange(0, 512)[None, :]
        inputs = tl.load(x[:, None] + column, column < columns, 0).to(tl.float32)
        squares += inputs * inputs
    return tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / columns + eps)


@triton.jit(do_not_specialize=["tokens"])
def product_kernel(
    out, out_b, out_c,
    a, b, c,  # the matrices' bytes; b and c may be None
    rows_a, rows_b, rows_c,
    x, tokens, columns,
    gain, eps,  # of a norm before the products
    factors, factor_stride,  # to multiply the activated product by
    cap,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,  # the types; of a missing matrix, A
    ACTIVATION: tl.constexpr,  # without `factors`, the product with b takes their place
    TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
    MANY: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs take the same rows, so that later tokens find them in the cache.
    token_blocks = tl.cdiv(tokens, TOKENS)
    token = (tl.program_id(0) % token_blocks * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    x += tl.minimum(token, tokens - 1) * columns

    block, which, data, rows = tl.program_id(0) // token_blocks, 0, a, rows_a
    if out_b is not None and block >= tl.cdiv(rows, ROWS):
        block, which, data, rows, out = block - tl.cdiv(rows, ROWS), 1, b, rows_b, out_b
        if out_c is not None and block >= tl.cdiv(rows, ROWS):
            block, which, data, rows, out = block - tl.cdiv(rows, ROWS), 2, c, rows_c, out_c
    row = block * ROWS + tl.arange(0, ROWS)

    # Matrices of one type share their code.
    if C != A and which == 2:
        y = _multiply(x, gain, data, row, rows, columns, C, STEP, MANY, PTX)
    elif B != A and out_b is not None and which == 1:
        y = _multiply(x, gain, data, row, rows, columns, B, STEP, MANY, PTX)
    else:
        y = _multiply(x, gain, data, row, rows, columns, A, STEP, MANY, PTX)

    factor = 1.0 if eps is None else _inverse_rms(x, columns, eps)
    y *= factor
    inside = (token[:, None] < tokens) & (row[None, :] < rows)
    if factors is not None:
        at = factors + token[:, None] * factor_stride + row[None, :]
        y = activate(y, ACTIVATION) * tl.load(at, inside, 0).to(tl.float32)
    elif ACTIVATION is not None:
        up = _multiply(x, gain, b, row, rows, columns, B, STEP, MANY, PTX)
        y = activate(y, ACTIVATION) * up * factor
    if cap is not None:
        y = soft_cap(y, cap)
    tl.store(out + token[:, None] * rows + row[None, :], y, inside)
