"""Attention of a flat run of tokens over their slots of the cache."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import reference, targets
from ..operands import LayerKV, Norm, Rotation, Scoring, SlotMapping
from .arrivals import counters
from .attention_kernels import decode_kernel, prefill_kernel
from .graph import forbid_capture
from .heads import head_arguments, rotate_and_store
from .launch import aligned, blocks, launch, power_of_two, settings

_MOST_DECODED = 64  # tokens; beyond this, neighbours share their keys
_MOST_ROTATED = 4  # tokens; every split rotates its own queries, which more would not repay
_LARGEST_HEAD = 512
_LEAST_PART = 16
_NO_WINDOW = 2**31 - 1


def cached_attention(
    queries: Tensor,
    cache: LayerKV,
    places: SlotMapping,
    scoring: Scoring,
    observe: Callable[[Tensor], Tensor] | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    if observe is not None or not _has_kernel(cache):
        forbid_capture()
        return reference.cached_attention(queries, cache, places, scoring, observe, sinks)
    return _attend([queries], [None], None, cache, places, scoring, sinks)


def rotary_attention(
    heads: Sequence[Tensor],
    norms: Sequence[Norm | None],
    rotation: Rotation,
    cache: LayerKV,
    places: SlotMapping,
    scoring: Scoring,
    sinks: Tensor | None = None,
) -> Tensor:
    if len(heads[0]) <= _MOST_ROTATED and _has_kernel(cache):
        return _attend(heads, norms, rotation, cache, places, scoring, sinks)
    queries = rotate_and_store(heads, norms, rotation, cache, places)
    return cached_attention(queries, cache, places, scoring, None, sinks)


def _has_kernel(cache: LayerKV) -> bool:
    """Tensor cores would round a float32 cache, which is there to be exact."""
    stored = cache.keys, cache.values
    narrow = all(part.element_size() == 2 and part.is_contiguous() for part in stored)
    return narrow and cache.shape[3] <= _LARGEST_HEAD


def _attend(
    heads: Sequence[Tensor],
    norms: Sequence[Norm | None],
    rotation: Rotation | None,
    cache: LayerKV,
    places: SlotMapping,
    scoring: Scoring,
    sinks: Tensor | None,
) -> Tensor:
    """Without a `rotation`, `heads` are the queries alone, ready for use."""
    queries, (slot_count, key_heads, capacity, _) = heads[0], cache.shape
    tokens, count, size = queries.shape
    group, output = count // key_heads, queries.new_empty(queries.shape)
    kernel = "decode_attention" if tokens <= _MOST_DECODED else "prefill_attention"
    if targets.of(queries.device).needs_small_tiles:
        kernel = f"small_{kernel}"
    chosen = settings(kernel, max(tokens, 1) * key_heads, size)
    part = max(_LEAST_PART, min(chosen["PART"], power_of_two(size)))
    chosen, parts = chosen | {"GROUP": group, "SIZE": size, "PART": part}, blocks(size, part)
    arguments = (
        cache.keys,
        cache.values,
        cache.block_table,
        *(column.contiguous() for column in places),
        capacity,
        scoring.window or _NO_WINDOW,
        float(scoring.scale),
        float(scoring.cap) or None,
        None if sinks is None else aligned(sinks.reshape(count)),
    )
    if tokens > _MOST_DECODED:
        chosen["ROWS"] = max(chosen["ROWS"], power_of_two(group))
        grid = (blocks(tokens, chosen["ROWS"] // group), key_heads, parts)
        launch(prefill_kernel, grid, output, *arguments, aligned(queries), tokens, **chosen)
        return output

    grid = (chosen["SPLITS"], key_heads * parts, tokens)
    launch(
        decode_kernel,
        grid,
        output,
        *arguments,
        queries.new_empty(*grid, power_of_two(group), part, dtype=torch.float32),
        queries.new_empty(*grid, power_of_two(group), 2, dtype=torch.float32),
        counters(queries.device, grid[1] * tokens),
        None if rotation is None else cache.keys.new_empty(*grid, group, size),
        slot_count,
        *head_arguments(heads, norms, rotation),
        PAIRS=0 if rotation is None else rotation.cos.shape[-1],
        INTERLEAVED=rotation is not None and rotation.interleaved,
        maxnreg=255,  # or ptxas may spill a few to fit one more program, which is idle
        **chosen,
    )
    return output
