"""Operations on attention heads and the cache."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import reference
from ..operands import LayerKV, Norm, Rotation, Scoring, SlotMapping, row_length
from . import attention, floats, q8_rows
from .graph import forbid_replay
from .language import LANES
from .launch import Launch, run, tasks_for
from .memory import empty
from .rows import ELEMENTS_PER_TASK, check_indices, norm_arguments, vectorizable

_FEW_TOKENS = 16
_TOGETHER = 8  # tokens of a prompt or a draft that share one pass over the keys and values
_IN_ORDER = None, None, None  # the slots, positions and block table of heads that go to no cache


def _suits_kernels(heads: Sequence[Tensor], cache: LayerKV) -> bool:
    stored = cache.keys.dtype in (torch.float16, torch.float32, torch.uint8)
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
    parts = (cache.keys, cache.values)[: len(heads) - 1]
    stored: list[tuple[Tensor | None, ...]] = [(part, *rows) for part in parts]
    packing = []
    if cache.keys.dtype == torch.uint8:  # floats first, since a row's scale depends on all of it
        unpacked = [empty(*x.shape) for x in heads[1:]]
        packing = [
            _pack(x, target, capacity)._replace(independent=index > 0)
            for index, (x, target) in enumerate(zip(unpacked, stored, strict=True))
        ]
        stored = [(x, *_IN_ORDER) for x in unpacked]
    targets, turns = [(queries, *_IN_ORDER), *stored], [angles, angles, (None, None)]
    launches = [
        floats.place_heads(
            tasks_for(x.numel(), ELEMENTS_PER_TASK, tokens),
            *(x.contiguous(), *norm_arguments(norm, size), *turns[index], *target),
            *(capacity, tokens, x.shape[1]),
            size=size,
            pairs=pairs,
            interleaved=rotation.interleaved,
        )._replace(independent=index > 0)
        for index, (x, norm, target) in enumerate(zip(heads, norms, targets, strict=False))
    ]
    run(*launches, *packing)
    return queries


def _pack(x: Tensor, target: Sequence[Tensor | None], capacity: int = 0) -> Launch:
    tokens, heads, size = x.shape
    tasks = tasks_for(4 * x.numel(), ELEMENTS_PER_TASK, tokens)
    return q8_rows.pack_heads(tasks, x, *target, capacity, tokens, heads, size=size)


def cached_attention(
    queries: Tensor,
    cache: LayerKV,
    places: SlotMapping,
    scoring: Scoring,
    observe: Callable[[Tensor], Tensor] | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    # PyTorch would first copy the pages into one piece, which only a prompt repays.
    narrow = queries.dtype == torch.bfloat16 and cache.keys.dtype in (torch.bfloat16, torch.uint8)
    widened = narrow and len(queries) <= _FEW_TOKENS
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
    out, queries, packing = empty(*queries.shape), queries.contiguous(), []
    if cache.keys.dtype == torch.uint8:
        room = empty(tokens, heads, 2 * row_length(torch.int16, size), dtype=torch.uint8)
        packing = [_pack(queries, (rounded := room.view(torch.int16), *_IN_ORDER))]
        queries = rounded
    run(
        *packing,
        attention.attend_splits(
            min(-(-tokens // _TOGETHER) * key_heads * splits, 16 * threads),
            *(queries, cache.keys, cache.values, cache.block_table, partials, *places),
            *(tokens, key_heads, capacity, splits, _TOGETHER),
            *(scoring.window, float(scoring.scale), float(scoring.cap) or None),
            **shape,
        ),
        attention.merge_splits(
            tasks_for(partials.numel(), ELEMENTS_PER_TASK, tokens * heads),
            *(partials, sinks, out, tokens, heads, splits),
            **shape,
            turned=bool(packing),
        ),
    )
    return out
