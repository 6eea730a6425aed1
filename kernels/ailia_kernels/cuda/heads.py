"""Head norms, rotary and the cache write, in one launch: a program for each head of each token."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..operands import LayerKV, Norm, Rotation, SlotMapping
from .kv_cache import cache_offset
from .launch import aligned, launch, norm_arguments, power_of_two
from .overlap import await_inputs, prefetch


@triton.jit
def store_heads(
    target, fits, source, gain, eps, cos, sin,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Normalize and rotate. `target` and `source` point at one head, or at several [heads, 1]."""
    index = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    x = tl.load(source + index, index < SIZE, 0).to(tl.float32)
    y = x if gain is None else x * tl.load(gain + index, index < SIZE, 0).to(tl.float32)
    if cos is not None:
        turns = index < 2 * PAIRS
        if INTERLEAVED:
            leads, pair, partner = index % 2 == 0, index // 2, index ^ 1
        else:
            leads, pair, partner = index < PAIRS, index % PAIRS, (index + PAIRS) % (2 * PAIRS)
        other = tl.load(source + partner, turns, 0).to(tl.float32)
        if gain is not None:
            other *= tl.load(gain + partner, turns, 0).to(tl.float32)
        other = tl.where(leads, -other, other)
        y = y * tl.load(cos + pair, turns, 1) + other * tl.load(sin + pair, turns, 0)
    if eps is not None:
        y *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
    tl.store(target + index, y, (index < SIZE) & fits)


@triton.jit(do_not_specialize=["slots", "positions", "slot_count", "capacity"])
def rotate_kernel(
    out, cos, sin,
    queries, query_gain, query_eps,
    keys, key_gain, key_eps,  # None, with all that follows, in a layer that writes no cache
    values, value_gain, value_eps,
    key_cache, value_cache, block_table, slots, positions, slot_count, capacity,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if query_gain is not None:
        prefetch(query_gain, 0, SIZE, OVERLAP)
    if key_gain is not None:
        prefetch(key_gain, 0, SIZE, OVERLAP)
    await_inputs(OVERLAP)
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cos += token * PAIRS
    sin += token * PAIRS
    if keys is None or head < HEADS:
        at = (token * HEADS + head) * SIZE
        store_heads(
            out + at, True, queries + at, query_gain, query_eps, cos, sin, SIZE, PAIRS, INTERLEAVED
        )
    else:
        own = (head - HEADS) % KEY_HEADS
        slot, position = tl.load(slots + token), tl.load(positions + token)
        fits = (slot >= 0) & (slot < slot_count) & (position >= 0) & (position < capacity)
        at = (token * KEY_HEADS + own) * SIZE
        to = cache_offset(block_table, capacity, KEY_HEADS, slot, own, position, fits, SIZE)
        if head < HEADS + KEY_HEADS:
            target = key_cache + to
            store_heads(
                target, fits, keys + at, key_gain, key_eps, cos, sin, SIZE, PAIRS, INTERLEAVED
            )
        else:
            target = value_cache + to
            store_heads(
                target, fits, values + at, value_gain, value_eps, None, None, SIZE, 0, False
            )


def head_arguments(
    heads: Sequence[Tensor], norms: Sequence[Norm | None], rotation: Rotation | None
) -> list[object]:
    """`cos` and `sin`, then the queries, keys and values, each with its `gain` and `eps`."""
    found: list[object] = [None, None] if rotation is None else [*map(aligned, rotation[:2])]
    for x, norm in zip(heads, norms, strict=True):
        found += aligned(x), *norm_arguments(norm)
    return found + [None] * 3 * (3 - len(heads))


def rotate_and_store(
    heads: Sequence[Tensor],
    norms: Sequence[Norm | None],
    rotation: Rotation,
    cache: LayerKV,
    places: SlotMapping,
) -> Tensor:
    if not all(x.is_contiguous() and x.is_floating_point() for x in (cache.keys, cache.values)):
        return reference.rotate_and_store(heads, norms, rotation, cache, places)
    tokens, count, size = heads[0].shape
    slot_count, key_heads, capacity, _ = cache.shape
    writes = len(heads) > 1
    rows = places.slots.contiguous(), places.positions.contiguous()
    target = cache.keys, cache.values, cache.block_table, *rows, slot_count, capacity
    output = heads[0].new_empty(tokens, count, size)
    launch(
        rotate_kernel,
        (tokens, count + 2 * key_heads * writes),
        output,
        *head_arguments(heads, norms, rotation),
        *(target if writes else [None] * 7),
        HEADS=count,
        KEY_HEADS=key_heads,
        SIZE=size,
        PAIRS=rotation.cos.shape[-1],
        INTERLEAVED=rotation.interleaved,
        num_warps=min(4, max(1, power_of_two(size) // 128)),
    )
    return output
