"""Attention of a flat run of tokens over their slots of the cache."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .. import reference
from ..operands import LayerKV, Scoring, SlotMapping
from .attention_kernels import decode_kernel, prefill_kernel
from .graph import forbid_capture
from .launch import aligned, blocks, launch, power_of_two, settings

_MOST_DECODED = 64  # tokens; beyond this, neighbours share their keys
_LARGEST_HEAD = 512
_LEAST_PART = 16
_NO_WINDOW = 2**31 - 1

# Counters that the decode kernel leaves at zero; clearing them would cost a launch a layer. They
# live as long as their cache, which only one stream can be using.
_arrivals = WeakTensorKeyDictionary()


def cached_attention(
    queries: Tensor,
    cache: LayerKV,
    places: SlotMapping,
    scoring: Scoring,
    observe: Callable[[Tensor], Tensor] | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    tokens, heads, size = queries.shape
    _, key_heads, capacity, _ = cache.shape
    # Tensor cores would round a float32 cache, which is there to be exact.
    stored = cache.keys, cache.values
    narrow = all(part.element_size() == 2 and part.is_contiguous() for part in stored)
    if observe is not None or not narrow or size > _LARGEST_HEAD:
        forbid_capture()
        return reference.cached_attention(queries, cache, places, scoring, observe, sinks)

    group, output = heads // key_heads, queries.new_empty(queries.shape)
    kernel = "decode_attention" if tokens <= _MOST_DECODED else "prefill_attention"
    chosen = settings(kernel, max(tokens, 1) * key_heads, size)
    part = max(_LEAST_PART, min(chosen["PART"], power_of_two(size)))
    chosen, parts = chosen | {"GROUP": group, "SIZE": size, "PART": part}, blocks(size, part)
    arguments = (
        aligned(queries),
        *stored,
        cache.block_table,
        *(column.contiguous() for column in places),
        capacity,
        scoring.window or _NO_WINDOW,
        float(scoring.scale),
        float(scoring.cap) or None,
        None if sinks is None else aligned(sinks.reshape(heads)),
    )
    if tokens > _MOST_DECODED:
        chosen["ROWS"] = max(chosen["ROWS"], power_of_two(group))
        grid = (blocks(tokens, chosen["ROWS"] // group), key_heads, parts)
        launch(prefill_kernel, grid, output, *arguments, tokens, **chosen)
        return output

    if cache.keys not in _arrivals:
        most = _MOST_DECODED * key_heads * blocks(size, _LEAST_PART)
        _arrivals[cache.keys] = queries.new_zeros(most, dtype=torch.int32)
    grid = (chosen["SPLITS"], key_heads * parts, tokens)
    partial = queries.new_empty(*grid, power_of_two(group), part, dtype=torch.float32)
    totals = queries.new_empty(*grid, power_of_two(group), 2, dtype=torch.float32)
    chosen["maxnreg"] = 255  # or ptxas may spill a few to fit one more program, which is idle
    launch(
        decode_kernel, grid, output, *arguments, partial, totals, _arrivals[cache.keys], **chosen
    )
    return output
