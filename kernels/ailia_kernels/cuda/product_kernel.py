"""One kernel for every product: a block of tokens by a block of rows, then what follows it."""

import triton
import triton.language as tl

from .arrivals import arrives_last, sum_of_splits
from .exact_matmul import exact_matmul, own_token
from .functions import gate, soft_cap
from .matmul import matmul
from .matvec import dense_matvec, packed_matvec
from .overlap import await_inputs, prefetch
from .rows import store_normed
from .unpack import is_packed, row_bytes


@triton.jit
def multiply(
    x, gain, grids, data, up, first_row, rows, columns,
    TYPE: tl.constexpr, UP: tl.constexpr, METHOD: tl.constexpr, ROWS: tl.constexpr,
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
    if METHOD == "exact_matmul":
        y, up_y, squares = exact_matmul(
            x, gain, grids, data, up, first_row, rows, columns, TYPE, UP, ROWS
        )
    elif METHOD == "matmul":
        y, up_y = matmul(x, grids, *operands, TYPE, UP, PTX)
        squares = 0.0
    elif is_packed(TYPE):
        y, up_y, squares = packed_matvec(x, gain, grids, *operands, TYPE, UP, THREADS, WORDS, PTX)
    else:
        y, up_y, squares = dense_matvec(x, gain, *operands, TYPE, UP, THREADS, WORDS)
    return y, up_y, squares


@triton.jit(do_not_specialize=["tokens"])
def product_kernel(
    out, out_b, out_c,  # each [tokens, rows]
    a, b, c,  # the matrices' bytes; b and c may be None
    rows_a, rows_b, rows_c,
    x, tokens, columns,
    gain, eps,  # of a norm before the products
    factors, factor_stride,  # to multiply the activated product by
    cap,
    residual, last_gain, last_eps, scale,  # of an `add_norm` after the product
    partial,  # scratch [terms, splits, tokens, rows of all blocks], where programs join their work
    arrivals,
    grids,  # of the types that have one, or None
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,  # the types; of a missing matrix, A
    ACTIVATION: tl.constexpr,  # without `factors`, the product with b takes their place
    TOKENS: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr,
    WIDTH: tl.constexpr,  # the rows as a power of two, with a last norm, which is for one token
    METHOD: tl.constexpr,  # the file that multiplies: "matvec", "exact_matmul" or "matmul"
    WORDS: tl.constexpr,  # see `matvec.py`
    PTX: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is [blocks of rows * blocks of tokens, splits of the columns]."""
    # Neighbouring programs take the same rows, so that later tokens find them in the cache.
    token_blocks = tl.cdiv(tokens, TOKENS)
    token = (tl.program_id(0) % token_blocks * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    x += tl.minimum(own_token(THREADS) if METHOD == "exact_matmul" else token, tokens - 1) * columns

    block, which, data, rows = tl.program_id(0) // token_blocks, 0, a, rows_a
    if out_b is not None and block >= tl.cdiv(rows, ROWS):
        block, which, data, rows, out = block - tl.cdiv(rows, ROWS), 1, b, rows_b, out_b
        if out_c is not None and block >= tl.cdiv(rows, ROWS):
            block, which, data, rows, out = block - tl.cdiv(rows, ROWS), 2, c, rows_c, out_c

    # Matrices of one type share their code.
    place = block * ROWS, rows, columns
    if C != A and which == 2:
        y, up, squares = multiply(
            x, gain, grids, data, None, *place, C, C, METHOD, ROWS, THREADS, WORDS, PTX, OVERLAP
        )
    elif B != A and out_b is not None and which == 1:
        y, up, squares = multiply(
            x, gain, grids, data, None, *place, B, B, METHOD, ROWS, THREADS, WORDS, PTX, OVERLAP
        )
    else:
        gated = b if out_b is None else None
        y, up, squares = multiply(
            x, gain, grids, data, gated, *place, A, B, METHOD, ROWS, THREADS, WORDS, PTX, OVERLAP
        )

    token, row = token[:, None], block * ROWS + tl.arange(0, ROWS)[None, :]
    inside = (token < tokens) & (row < rows)
    if partial is not None:
        width = tl.num_programs(0) // token_blocks * ROWS
        splits, size = tl.num_programs(1), tokens * width
        at = partial + token * width + tl.program_id(0) // token_blocks * ROWS + row % ROWS
        # The terms are the product, then the second product and the squares where they are used.
        GATED: tl.constexpr = b is not None and out_b is None
        up_at, squares_at = at + splits * size, at + (1 + GATED) * splits * size
        own = tl.program_id(1) * size
        tl.store(at + own, y, inside)
        if GATED:
            tl.store(up_at + own, up, inside)
        if eps is not None:
            tl.store(squares_at + own, squares, inside)

        if last_eps is not None:  # the last of all programs has the whole row
            if arrives_last(arrivals, tl.num_programs(0) * splits):
                each = tl.arange(0, WIDTH)[None, :]
                total = sum_of_splits(partial + each, size, each < rows, THREADS)
                store_normed(
                    out, total, last_gain, last_eps, residual, scale, each, each, each < rows, rows
                )
            return
        if not arrives_last(arrivals + tl.program_id(0), splits):
            return
        y = sum_of_splits(at, size, inside, THREADS)
        if GATED:
            up = sum_of_splits(up_at, size, inside, THREADS)
        if eps is not None:
            squares = sum_of_splits(squares_at, size, inside, THREADS)

    if eps is not None:  # a norm's factor is the same for a whole row, so it can follow the product
        factor = tl.rsqrt(squares / columns + eps)
        y, up = y * factor, up * factor
    if factors is not None:
        up = tl.load(factors + token * factor_stride + row, inside, 0).to(tl.float32)
    if ACTIVATION is not None:
        y = gate(y, up, ACTIVATION)
    if cap is not None:
        y = soft_cap(y, cap)
    store_normed(out, y, None, None, residual, scale, token * rows + row, row, inside, rows)
