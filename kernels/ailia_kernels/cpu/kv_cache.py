"""How kernels address the KV cache."""

from ..operands import PAGE_TOKENS
from .language import Pointer, Value


def cache_offset(
    block_table: Pointer | None,
    capacity: Value,
    heads: Value,
    slot: Value,
    head: Value,
    position: Value,
    size: int,
) -> Value:
    """In elements, from the `keys` or the `values` of a `LayerKV`."""
    if block_table is None:
        return ((slot * heads + head) * capacity + position) * size
    page = block_table[(slot * capacity + position) // PAGE_TOKENS]
    return page + (head * PAGE_TOKENS + position % PAGE_TOKENS) * size
