"""Operations on attention heads and the cache."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import reference
from ..operands import LayerCache, Norm, Places, Rotation, Scoring
from . import attention, floats
from .graph import forbid_replay
from .language import LANES
from .launch import run, tasks_for
from .rows import ELEMENTS_PER_TASK, check_indices, norm_arguments, vectorizable


def _suits_kernels(heads: Sequence[Tensor], cache: LayerCache) -> bool:
    stored = cache.keys.dtype in (torch.float16, torch.float32)
    return stored and vectorizable(*heads, multiple=2 * LANES)


def rotate_and_store(
    heads: Sequence[Tensor],
    norms: Sequence[Norm | None],
    rotation: Rotation,
    cache: LayerCache,
    places: Places,
) -> Tensor:
    tokens, _, size = heads[0].shape
    if not _suits_kernels(heads, cache) or 2 * rotation.cos.shape[-1] != size:
        return reference.rotate_and_store(heads, norms, rotation, cache, places)
    check_indices("slots", places.slots, cache.keys.shape[0])
    check_indices("positions", places.positions, cache.keys.shape[2])
    queries = heads[0].new_empty(heads[0].shape)
    angles = rotation.cos.contiguous(), rotation.sin.contiguous()
    targets = [
        (*angles, queries, None, None),
        (*angles, cache.keys, places.slots, places.positions),
        (None, None, cache.values, places.slots, places.positions),
    ]
    launches = [
        floats.place_heads(
            tasks_for(x.numel(), ELEMENTS_PER_TASK, tokens),
            *(x.contiguous(), *norm_arguments(norm, size), *target),
            *(cache.keys.shape[2], tokens, x.shape[1]),
            size=size,
            interleaved=rotation.interleaved,
        )._replace(independent=index > 0)
        for index, (x, norm, target) in enumerate(zip(heads, norms, targets, strict=False))
    ]
    run(*launches)
    return queries


def cached_attention(
    queries: Tensor,
    cache: LayerCache,
    places: Places,
    scoring: Scoring,
    observe: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    if observe is not None or not _suits_kernels([queries], cache):
        forbid_replay()
        return reference.cached_attention(queries, cache, places, scoring, observe)
    tokens, heads, size = queries.shape
    slots, key_heads, capacity, _ = cache.keys.shape
    check_indices("slots", places.slots, slots)
    shape = {"group": heads // key_heads, "size": size}
    units, threads = tokens * key_heads, torch.get_num_threads()
    splits = threads // math.gcd(units, threads) if units < 4 * threads else 1
    partials = queries.new_empty(tokens * heads * splits, size + attention.PARTIAL_EXTRA)
    out = queries.new_empty(queries.shape)
    run(
        attention.attend_splits(
            min(units * splits, 16 * threads),
            *(queries.contiguous(), *cache, partials, *places),
            *(tokens, key_heads, capacity, splits),
            *(scoring.window, float(scoring.scale), float(scoring.cap) or None),
            **shape,
        ),
        attention.merge_splits(
            tasks_for(partials.numel(), ELEMENTS_PER_TASK, tokens * heads),
            *(partials, out, tokens * heads, splits),
            **shape,
        ),
    )
    return out
