"""One kernel for every product: a block of tokens by a block of rows, then what follows it."""

import triton
import triton.language as tl

from .functions import gate, soft_cap
from .matmul import matmul
from .matvec import dense_matvec, packed_matvec
from .overlap import await_inputs, prefetch
from .unpack import is_packed, row_bytes


@triton.jit
def multiply(
    x, gain, grids, data, up, first_row, rows, columns,
    TYPE: tl.constexpr, UP: tl.constexpr, ROWS: tl.constexpr,
    THREADS: tl.constexpr, WORDS: tl.constexpr, PTX: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Float32 [tokens, rows] with `data` and with `up`, and each token's sum of squares."""
    if tl.program_id(1) == 0:
        last_row, size = tl.minimum(first_row + ROWS, rows), row_bytes(columns, TYPE)
        prefetch(data, first_row * size, last_row * size, OVERLAP)
        if up is not None:
            size = row_bytes(columns, UP)
            prefetch(up, first_row * size, last_row * size, OVERLAP)
    await_inputs(OVERLAP)

    operands = data, up, first_row + tl.arange(0, ROWS), rows, columns
    if WORDS == 0:
        y, up_y = matmul(x, grids, *operands, TYPE, UP, PTX)
        squares = 0.0
    elif is_packed(TYPE):
        y, up_y, squares = packed_matvec(x, gain, grids, *operands, TYPE, UP, THREADS, WORDS, PTX)
    else:
        y, up_y, squares = dense_matvec(x, gain, *operands, TYPE, UP, THREADS, WORDS)
    return y, up_y, squares


@triton.jit(do_not_specialize=["tokens"])
def product_kernel(
    out, out_b, out_c,  # each [shares of the columns, tokens, rows]
    a, b, c,  # the matrices' bytes; b and c may be None
    rows_a, rows_b, rows_c,
    x, tokens, columns,
    gain, eps,  # of a norm before the products
    factors, factor_stride,  # to multiply the activated product by
    cap,
    grids,  # of the types that have one, or None
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,  # the types; of a missing matrix, A
    ACTIVATION: tl.constexpr,  # without `factors`, the product with b takes their place
    TOKENS: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr,
    WORDS: tl.constexpr,  # see `matvec.py`; 0 for the tensor cores
    PTX: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is [blocks of rows * blocks of tokens, shares of the columns]."""
    # Neighbouring programs take the same rows, so that later tokens find them in the cache.
    token_blocks = tl.cdiv(tokens, TOKENS)
    token = (tl.program_id(0) % token_blocks * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    x += tl.minimum(token, tokens - 1) * columns

    block, which, data, rows = tl.program_id(0) // token_blocks, 0, a, rows_a
    if out_b is not None and block >= tl.cdiv(rows, ROWS):
        block, which, data, rows, out = block - tl.cdiv(rows, ROWS), 1, b, rows_b, out_b
        if out_c is not None and block >= tl.cdiv(rows, ROWS):
            block, which, data, rows, out = block - tl.cdiv(rows, ROWS), 2, c, rows_c, out_c

    # Matrices of one type share their code.
    place = block * ROWS, rows, columns
    if C != A and which == 2:
        y, up, squares = multiply(
            x, gain, grids, data, None, *place, C, C, ROWS, THREADS, WORDS, PTX, OVERLAP
        )
    elif B != A and out_b is not None and which == 1:
        y, up, squares = multiply(
            x, gain, grids, data, None, *place, B, B, ROWS, THREADS, WORDS, PTX, OVERLAP
        )
    else:
        gated = b if out_b is None else None
        y, up, squares = multiply(
            x, gain, grids, data, gated, *place, A, B, ROWS, THREADS, WORDS, PTX, OVERLAP
        )

    if eps is not None:  # a norm's factor is the same for a whole row, so it can follow the product
        factor = tl.rsqrt(squares / columns + eps)
        y, up = y * factor, up * factor
    row = block * ROWS + tl.arange(0, ROWS)[None, :]
    inside = (token[:, None] < tokens) & (row < rows)
    if factors is not None:
        up = tl.load(factors + token[:, None] * factor_stride + row, inside, 0).to(tl.float32)
    if ACTIVATION is not None:
        y = gate(y, up, ACTIVATION)
    if cap is not None:
        y = soft_cap(y, cap)
    tl.store(out + (tl.program_id(1) * tokens + token[:, None]) * rows + row, y, inside)
