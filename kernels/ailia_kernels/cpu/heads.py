"""Operations on attention heads and the cache."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import reference
from ..operands import LayerKV, Norm, Rotation, Scoring, SlotMapping
from . import attention, floats
from .graph import forbid_replay
from .language import LANES
from .launch import run, tasks_for
from .memory import empty
from .rows import ELEMENTS_PER_TASK, check_indices, norm_arguments, vectorizable

_FEW_TOKENS = 16
_TOGETHER = 8  # tokens of a prompt or a draft that share one pass over the keys and values


def _suits_kernels(heads: Sequence[Tensor], cache: LayerKV) -> bool:
    stored = cache.keys.dtype in (torch.float16, torch.float32)
    return stored and vectorizable(*heads, multiple=2 * LANES)


def rotate_and_store(
    heads: Sequence[Tensor],
    norms: Sequence[Norm | None],
    rotation: Rotation,
    cache: LayerKV,
    places: SlotMapping,
) -> Tensor:
    tokens, _, size = heads[0].shape
    if not _suits_kernels(heads, cache):
        forbid_replay()
        return reference.rotate_and_store(heads, norms, rotation, cache, places)
    slots, _, capacity, _ = cache.shape
    check_indices("slots", places.slots, slots)
    check_indices("positions", places.positions, capacity)
    angles: tuple[Tensor | None, ...] = rotation.cos.contiguous(), rotation.sin.contiguous()
    if (pairs := rotation.cos.shape[-1]) % LANES or 2 * pairs > size:  # not in whole vectors
        heads = [reference.rms_norm(x, norm) for x, norm in zip(heads, norms, strict=True)]
        heads = [reference.rotate(x, rotation) for x in heads[:2]] + heads[2:]
        norms, angles, pairs = [None] * len(heads), (None, None), 0
    queries, rows = empty(*heads[0].shape), (*places[:2], cache.block_table)
    targets = [
        (*angles, queries, None, None, None),
        (*angles, cache.keys, *rows),
        (None, None, cache.values, *rows),
    ]
    launches = [
        floats.place_heads(
            tasks_for(x.numel(), ELEMENTS_PER_TASK, tokens),
            *(x.contiguous(), *norm_arguments(norm, size), *target),
            *(capacity, tokens, x.shape[1]),
            size=size,
            pairs=pairs,
            interleaved=rotation.interleaved,
        )._replace(independent=index > 0)
        for index, (x, norm, target) in enumerate(zip(heads, norms, targets, strict=False))
    ]
    run(*launches)
    return queries


def cached_attention(
    queries: Tensor,
    cache: LayerKV,
    places: SlotMapping,
    scoring: Scoring,
    observe: Callable[[Tensor], Tensor] | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    # PyTorch would first copy the pages into one piece, which only a prompt repays.
    widened = queries.dtype == cache.keys.dtype == torch.bfloat16 and len(queries) <= _FEW_TOKENS
    if observe is None and widened and vectorizable(wide := queries.float(), multiple=2 * LANES):
        return _attend(wide, cache, places, scoring, sinks).bfloat16()
    if observe is not None or not _suits_kernels([queries], cache):
        forbid_replay()
        return reference.cached_attention(queries, cache, places, scoring, observe, sinks)
    return _attend(queries, cache, places, scoring, sinks)


def _attend(
    queries: Tensor, cache: LayerKV, places: SlotMapping, scoring: Scoring, sinks: Tensor | None
) -> Tensor:
    tokens, heads, size = queries.shape
    slots, key_heads, capacity, _ = cache.shape
    check_indices("slots", places.slots, slots)
    if sinks is not None:
        sinks = sinks.float().reshape(heads).contiguous()
    shape = {"group": heads // key_heads, "size": size}
    # Splits change the rounding, so a draft or a small batch gets as many as a token alone.
    units, threads = (tokens if tokens > _FEW_TOKENS else 1) * key_heads, torch.get_num_threads()
    splits = threads // math.gcd(units, threads) if units < 4 * threads else 1
    partials = empty(tokens * heads * splits, size + attention.PARTIAL_EXTRA)
    out = empty(*queries.shape)
    run(
        attention.attend_splits(
            min(-(-tokens // _TOGETHER) * key_heads * splits, 16 * threads),
            *(queries.contiguous(), cache.keys, cache.values, cache.block_table, partials, *places),
            *(tokens, key_heads, capacity, splits, _TOGETHER),
            *(scoring.window, float(scoring.scale), float(scoring.cap) or None),
            **shape,
        ),
        attention.merge_splits(
            tasks_for(partials.numel(), ELEMENTS_PER_TASK, tokens * heads),
            *(partials, sinks, out, tokens, heads, splits),
            **shape,
        ),
    )
    return out
