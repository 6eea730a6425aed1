"""Products of two to four tokens on NVIDIA's tensor cores, about as exact as float32.

The codes go in unscaled, since bfloat16 holds them exactly, and each group's sum is scaled after.
An input is split into a high and a low bfloat16, so four tokens fill the instruction's eight
columns. `tl.dot` would send the codes through shared memory, so this issues `mma` itself.

Every tensor has one element for each thread. In a warp, thread 4 * i + j has word j of every 16
codes of rows i and i + 8, the matching inputs of column i, and the results of token j.
"""

import triton
import triton.language as tl

from .arrivals import own_share
from .matvec import load_four
from .unpack import REST, SPAN, code_bits, find_block, read_group

_MINUS_128 = tl.constexpr(-0x3CFF3D00)  # twice, in bfloat16: 0xC300C300


@triton.jit
def _mma(weights, inputs, sums):
    """Weights [16, 16] by inputs [16, 8], added to sums [16, 8]: each a thread's registers."""
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        weights + inputs + sums,
        dtype=(tl.float32, tl.float32, tl.float32, tl.float32),
        is_pure=True,
        pack=1,
    )


@triton.jit
def _rounded(a, b):
    """Two bfloat16 in a word."""
    return tl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [a, b], tl.int32, True, 1
    )


@triton.jit
def _term(a, b, is_low):
    """Two inputs rounded to bfloat16; or where `is_low`, what that rounding loses."""
    high = tl.where(is_low, _rounded(a, b), 0)
    first, second = high << 16, high & -0x10000
    return _rounded(a - first.to(tl.float32, bitcast=True), b - second.to(tl.float32, bitcast=True))


@triton.jit
def _widened(upper, lower):
    """The codes of two rows' words, each plus 128, in bfloat16. Only codes up to 128 fit."""
    return tl.inline_asm_elementwise(
        """prmt.b32 $0, $4, 0x43, 0x4140; prmt.b32 $1, $5, 0x43, 0x4140;
           prmt.b32 $2, $4, 0x43, 0x4342; prmt.b32 $3, $5, 0x43, 0x4342;""",
        "=&r,=&r,=&r,=&r,r,r",
        [upper, lower],
        dtype=(tl.int32, tl.int32, tl.int32, tl.int32),
        is_pure=True,
        pack=1,
    )


@triton.jit
def _add_group(
    totals, inputs, data, grids, tile, thread, span, columns,
    GROUP: tl.constexpr, TYPE: tl.constexpr,
):  # fmt: skip
    """Add one group of a tile to the `totals` of the thread's two rows."""
    block, lane = find_block(data, tile, span, GROUP, columns, TYPE, 16), thread % 32 // 4
    upper = read_group(block, lane, grids, span, thread % 4, GROUP, 4, TYPE, 16, 1.0, True)
    lower = read_group(block, lane + 8, grids, span, thread % 4, GROUP, 4, TYPE, 16, 1.0, True)
    SIDES: tl.constexpr = len(upper[1])
    zero, minus = tl.zeros(thread.shape, tl.float32), tl.full(thread.shape, _MINUS_128, tl.int32)
    first, second = totals
    for side in tl.static_range(SIDES):
        sums = zero, zero, zero, zero  # they start at what the 128s will add; all tiles share that
        for word in tl.static_range(side, side + 2 // SIDES):
            sums = _mma((minus, minus, minus, minus), inputs[word], sums)
        summed = (sums[0] + sums[1]) * (-REST / 128)
        if code_bits(TYPE) > 7:
            sums = 2 * sums[0], 2 * sums[1], 2 * sums[2], 2 * sums[3]
        for word in tl.static_range(side, side + 2 // SIDES):
            a, b = upper[0][word], lower[0][word]
            if code_bits(TYPE) > 7:  # the top bit goes in by itself
                sums = _mma(_widened(a & ~0x7F7F7F7F, b & ~0x7F7F7F7F), inputs[word], sums)
                a, b = a & 0x7F7F7F7F, b & 0x7F7F7F7F
            sums = _mma(_widened(a, b), inputs[word], sums)
        first = first + upper[1][side] * (sums[0] + sums[1]) - upper[2][side] * summed
        second = second + lower[1][side] * (sums[2] + sums[3]) - lower[2][side] * summed
    return first, second


@triton.jit
def _gathered(totals):
    """[tokens, rows], from each tile's `totals` in every warp."""
    TILES: tl.constexpr = len(totals)
    both = tl.join(*totals[0])
    if TILES == 2:
        both = tl.join(both, tl.join(*totals[1]))
    summed = tl.sum(both.reshape(both.shape[0] // 32, 8, 4, 2, TILES), 0)
    return summed.permute(1, 3, 2, 0).reshape(4, 16 * TILES)


@triton.jit
def own_token(THREADS: tl.constexpr):
    """The token whose inputs each thread loads."""
    return tl.arange(0, THREADS) % 32 // 8


@triton.jit
def exact_matmul(
    x, gain, grids, data, up, first_row, rows, columns,
    TYPE: tl.constexpr, UP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """As in `matvec.py`, but `x` points at the row of each thread's `own_token`.

    Each warp takes a span at a time, for one or two tiles.
    """
    tl.static_assert(ROWS == 16 or ROWS == 32)
    WARPS: tl.constexpr = x.shape[0] // 32
    thread, squares = tl.arange(0, x.shape[0]), tl.zeros(x.shape, tl.float32)
    totals = ((squares, squares),) if ROWS == 16 else ((squares, squares), (squares, squares))
    up_totals = totals
    first, stop = own_share(tl.cdiv(columns, SPAN * WARPS))
    for step in range(first, stop):
        span = step * WARPS + thread // 32
        for group in tl.static_range(4):
            column = span * SPAN + group * 32
            inside, column = column < columns, tl.minimum(column, columns - 32) + 4 * (thread % 4)
            inputs, square, is_low = (), -0.0, thread // 4 % 2 == 1
            for word in tl.static_range(2):
                a, b, c, d = load_four(x + column + 16 * word, True)
                square = square + a * a + b * b + c * c + d * d
                if gain is not None:
                    ga, gb, gc, gd = load_four(gain + column + 16 * word, True)
                    a, b, c, d = a * ga, b * gb, c * gc, d * gd
                ab, cd = _term(a, b, is_low), _term(c, d, is_low)
                inputs += ((tl.where(inside, ab, 0), tl.where(inside, cd, 0)),)
            squares += tl.where(inside, square, 0.0)
            added, up_added = (), ()
            for index in tl.static_range(ROWS // 16):
                place = grids, tl.minimum(first_row // 16 + index, (rows - 1) // 16), thread, span
                added += (_add_group(totals[index], inputs, data, *place, columns, group, TYPE),)
                if up is not None:
                    up_added += (
                        _add_group(up_totals[index], inputs, up, *place, columns, group, UP),
                    )
            totals, up_totals = added, up_totals if up is None else up_added
    squares = tl.sum(tl.sum(squares.reshape(WARPS, 4, 8), 0), 1, keep_dims=True) / 2
    return _gathered(totals), _gathered(up_totals), squares
