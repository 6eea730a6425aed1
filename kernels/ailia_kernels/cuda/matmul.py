"""Products of many tokens, on the tensor cores in bfloat16.

The weights are the left operand, since the tokens are the side that may be short.
"""

import triton
import triton.language as tl

from .arrivals import own_share
from .unpack import REST, SPAN, elements, is_packed, read_span


@triton.jit
def _weights(data, grids, row, rows, span, columns, TYPE: tl.constexpr, PTX: tl.constexpr):
    """Bfloat16 [rows, SPAN]. Packed ones are divided by REST."""
    if is_packed(TYPE):
        tile = tl.minimum(row // 16, (rows - 1) // 16)
        weights = read_span(data, grids, tile, row % 16, span, columns, TYPE, 16, PTX, False)
    else:
        column = span * SPAN + tl.arange(0, SPAN)[None, :]
        starts = elements(data, TYPE) + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * columns
        weights = tl.load(starts + column, column < columns, 0)
        if TYPE == "F16":
            weights = weights.to(tl.float32)
    return weights.to(tl.bfloat16)


@triton.jit
def matmul(
    x, grids, data, up, row, rows, columns,
    TYPE: tl.constexpr, UP: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Float32 [tokens, rows] with `data` and with `up`, over this program's share of columns."""
    first, stop = own_share(tl.cdiv(columns, SPAN))
    total = tl.zeros((row.shape[0], x.shape[0]), tl.float32)
    up_total = total
    for span in range(first, stop):
        column = span * SPAN + tl.arange(0, SPAN)[None, :]
        inputs = tl.load(x[:, None] + column, column < columns, 0).T
        place = grids, row, rows, span, columns
        total = tl.dot(_weights(data, *place, TYPE, PTX), inputs, total)
        if up is not None:
            up_total = tl.dot(_weights(up, *place, UP, PTX), inputs, up_total)
    rest = REST if is_packed(TYPE) else 1.0
    return total.T * rest, up_total.T * rest
