"""How kernels address the KV cache."""

import triton
import triton.language as tl

from ..operands import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit
def cache_offset(block_table, capacity, heads, slot, head, position, real, SIZE: tl.constexpr):
    """In elements, from the `keys` or the `values` of a `LayerKV`. Any value where not `real`."""
    if block_table is None:
        offset = ((slot * heads + head) * capacity + position) * SIZE
    else:
        page = tl.load(block_table + slot * (capacity // _PAGE) + position // _PAGE, real, 0)
        offset = tl.multiple_of(page, 16) + (head * _PAGE + position % _PAGE) * SIZE
    return offset
