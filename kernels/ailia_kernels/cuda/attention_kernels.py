"""Attention over the cache with a running softmax, so that no matrix of scores is ever stored.

The query heads that share a key head are rows of one product. A program computes `PART` elements
of each head's result, which keeps heads of 512 within the registers.
"""

import triton
import triton.language as tl

from .arrivals import arrives_last
from .functions import soft_cap
from .heads import store_heads
from .kv_cache import cache_offset
from .overlap import await_inputs

_DEPTH = tl.constexpr(128)  # elements of a head that one product of queries and keys takes
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that differences from it are never NaN


@triton.jit
def _accumulate(
    state, queries, keys, values, block_table, head_rows,
    element, first, last, starts, stops, scale, cap,
    SIZE: tl.constexpr, KEYS: tl.constexpr, DOUBLED: tl.constexpr,
):  # fmt: skip
    """Add positions `first` to `last` to each row's greatest score, sum of weights and result.

    `queries` points at each row; it sees from its start to its stop. No position past `last` is
    read, since unwritten ones may hold NaNs. Where operands are `DOUBLED`, queries of 512 would
    take every register, so they are read again for each block of keys.
    """
    peak, mass, mixed = state
    DEPTH: tl.constexpr = min(_DEPTH, max(16, triton.next_power_of_2(SIZE)))
    for start in range(first, last, KEYS):
        key = start + tl.arange(0, KEYS)
        at = cache_offset(block_table, *head_rows, key, key < last, SIZE)[:, None]
        written = (key < last)[:, None]
        v = tl.load(values + at + element[None, :], written & (element < SIZE)[None, :], 0)
        scores = tl.zeros((queries.shape[0], KEYS), tl.float32)
        for offset in tl.static_range(0, SIZE, DEPTH):
            depth = offset + tl.arange(0, DEPTH)[None, :]
            k = tl.load(keys + at + depth, written & (depth < SIZE), 0)
            wanted = depth < SIZE
            if DOUBLED and SIZE > 256:  # always true, but it keeps the load inside the loop
                wanted &= start >= 0
            q = tl.load(queries[:, None] + depth, wanted, 0)
            scores = tl.dot(q.to(k.dtype), tl.trans(k), scores)
        scores *= scale
        if cap is not None:
            scores = soft_cap(scores, cap)
        visible = (key[None, :] >= starts[:, None]) & (key[None, :] < stops[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, mass = higher, mass * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None])
    return peak, mass, mixed


@triton.jit
def _nothing_seen(ROWS: tl.constexpr, PART: tl.constexpr):
    peak = tl.full((ROWS,), _NO_SCORE, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, PART), tl.float32)


@triton.jit
def _only_sinks(sinks, head, counted, ROWS: tl.constexpr, PART: tl.constexpr):
    """The state before any key. A sink is a score with no value, which one split has to count."""
    peak, mass, mixed = _nothing_seen(ROWS, PART)
    if sinks is not None:
        peak = tl.where(counted, tl.maximum(tl.load(sinks + head).to(tl.float32), peak), peak)
        mass = tl.where(counted, mass + 1, mass)
    return peak, mass, mixed


@triton.jit
def _finish(heads, real, element, mixed, mass, SIZE: tl.constexpr):
    result = mixed / tl.maximum(mass, 1e-30)[:, None]
    tl.store(heads[:, None] + element[None, :], result, real[:, None] & (element < SIZE)[None, :])


@triton.jit(do_not_specialize=["slots", "positions", "lengths", "capacity", "window", "tokens"])
def prefill_kernel(
    out, keys, values, block_table,
    slots, positions, lengths, capacity, window, scale, cap, sinks, queries, tokens,
    GROUP: tl.constexpr, SIZE: tl.constexpr,
    KEYS: tl.constexpr, PART: tl.constexpr, ROWS: tl.constexpr,
    DOUBLED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is [blocks of tokens, key heads, parts]. A block may span several slots."""
    await_inputs(OVERLAP)
    key_head, key_heads = tl.program_id(1), tl.num_programs(1)
    element = tl.program_id(2) * PART + tl.arange(0, PART)
    row = tl.arange(0, ROWS)
    token = tl.program_id(0).to(tl.int64) * (ROWS // GROUP) + row // GROUP
    real = (row < ROWS // GROUP * GROUP) & (token < tokens)
    token = tl.minimum(token, tokens - 1)
    heads = ((token * key_heads + key_head) * GROUP + row % GROUP) * SIZE
    starts = tl.maximum(tl.load(positions + token) - window + 1, 0).to(tl.int32)
    stops = tl.minimum(tl.load(lengths + token), capacity).to(tl.int32)
    waiting = tl.where(real, tl.load(slots + token), -1)

    state = _only_sinks(sinks, key_head * GROUP + row % GROUP, real, ROWS, PART)
    slot = tl.max(waiting, 0)
    while slot >= 0:
        own_stops = tl.where(waiting == slot, stops, 0)
        last = tl.max(own_stops, 0)
        first = tl.min(tl.where(waiting == slot, starts, last), 0)
        state = _accumulate(
            state, queries + heads,
            keys, values, block_table, (capacity, key_heads, slot, key_head),
            element, first, last, starts, own_stops, scale, cap, SIZE, KEYS, DOUBLED,
        )  # fmt: skip
        waiting = tl.where(waiting == slot, -1, waiting)
        slot = tl.max(waiting, 0)
    _finish(out + heads, real, element, state[2], state[1], SIZE)


@triton.jit(do_not_specialize=["slots", "positions", "lengths", "capacity", "window", "slot_count"])
def decode_kernel(
    out, keys, values, block_table,
    slots, positions, lengths, capacity, window, scale, cap, sinks,
    partial, totals,  # scratch for each split: its results; its greatest scores and sums
    arrivals,
    rotated,  # scratch for each program's queries; None if they come rotated
    slot_count, cos, sin,  # these and what follows are as in `rotate_kernel`
    queries, query_gain, query_eps,
    new_keys, key_gain, key_eps,
    new_values, value_gain, value_eps,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    KEYS: tl.constexpr, PART: tl.constexpr, SPLITS: tl.constexpr,
    DOUBLED: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is [splits of the length, key heads * parts, tokens].

    The split that finishes last joins them all, in a fixed order, so one launch is enough.
    """
    await_inputs(OVERLAP)
    PARTS: tl.constexpr = (SIZE + PART - 1) // PART
    HEADS: tl.constexpr = triton.next_power_of_2(GROUP)
    ROWS: tl.constexpr = max(16, HEADS)  # the least that tensor cores take
    split, token = tl.program_id(0), tl.program_id(2)
    key_head, key_heads = tl.program_id(1) // PARTS, tl.num_programs(1) // PARTS
    slot = tl.load(slots + token)
    first = tl.maximum(tl.load(positions + token) - window + 1, 0).to(tl.int32)
    last = tl.minimum(tl.load(lengths + token), capacity).to(tl.int32)
    span = tl.maximum(last - first, 1)
    share = tl.cdiv(span, SPLITS * KEYS) * KEYS
    used = tl.cdiv(span, share)
    if split >= used:
        return

    first += split * share
    last = tl.minimum(last, first + share)
    row, within = tl.arange(0, ROWS), tl.arange(0, PART)
    element = tl.program_id(1) % PARTS * PART + within
    group = (token * key_heads + key_head) * (GROUP * SIZE)
    task = token * tl.num_programs(1) + tl.program_id(1)
    queries += group
    if rotated is not None:
        rotated += (task * SPLITS + split) * (GROUP * SIZE)
        member = tl.arange(0, HEADS)[:, None]
        store_heads(
            rotated + member * SIZE, member < GROUP, queries + member % GROUP * SIZE,
            query_gain, query_eps, cos + token * PAIRS, sin + token * PAIRS,
            SIZE, PAIRS, INTERLEAVED,
        )  # fmt: skip
        queries = rotated
        if new_keys is not None:
            # No program waits for another: all that read a new row first write the same to it.
            for new in range(tl.num_programs(2)):
                position = tl.load(positions + new)
                ours = (tl.load(slots + new) == slot) & (slot >= 0) & (slot < slot_count)
                if ours & (position >= first) & (position < last):
                    at = (new * key_heads + key_head) * SIZE
                    to = cache_offset(
                        block_table, capacity, key_heads, slot, key_head, position, ours, SIZE
                    )
                    store_heads(
                        keys + to, True, new_keys + at, key_gain, key_eps,
                        cos + new * PAIRS, sin + new * PAIRS, SIZE, PAIRS, INTERLEAVED,
                    )  # fmt: skip
                    store_heads(
                        values + to, True, new_values + at, value_gain, value_eps,
                        None, None, SIZE, 0, False,
                    )  # fmt: skip
        tl.debug_barrier()
    peak, mass, mixed = _accumulate(
        _only_sinks(sinks, key_head * GROUP + row % GROUP, split == 0, ROWS, PART),
        queries + row % GROUP * SIZE,
        keys, values, block_table, (capacity, key_heads, slot, key_head),
        element, first, last, first + 0 * row, last + 0 * row, scale, cap, SIZE, KEYS, DOUBLED,
    )  # fmt: skip
    if used == 1:
        _finish(out + group + row * SIZE, row < GROUP, element, mixed, mass, SIZE)
        return

    partial += task * (SPLITS * HEADS * PART)
    totals += task * (SPLITS * HEADS * 2)
    own = split * HEADS + row
    tl.store(partial + own[:, None] * PART + within[None, :], mixed, (row < HEADS)[:, None])
    tl.store(totals + 2 * own, peak, row < HEADS)
    tl.store(totals + 2 * own + 1, mass, row < HEADS)
    if arrives_last(arrivals + task, used):
        joined, total = _join(partial, totals, used, HEADS, PART)
        head = tl.arange(0, HEADS)
        _finish(out + group + head * SIZE, head < GROUP, element, joined, total, SIZE)


@triton.jit
def _join(partial, totals, used, HEADS: tl.constexpr, PART: tl.constexpr):
    """Other multiprocessors wrote these, so the loads bypass this one's cache."""
    AT_ONCE: tl.constexpr = max(1, 64 // HEADS)
    peak, mass, mixed = _nothing_seen(HEADS, PART)
    for start in range(0, used, AT_ONCE):
        split = start + tl.arange(0, AT_ONCE)[:, None]
        at, live = split * HEADS + tl.arange(0, HEADS)[None, :], split < used
        peaks = tl.load(totals + 2 * at, live, _NO_SCORE, cache_modifier=".cg")
        masses = tl.load(totals + 2 * at + 1, live, 0, cache_modifier=".cg")
        elements = at[:, :, None] * PART + tl.arange(0, PART)[None, None, :]
        results = tl.load(partial + elements, live[:, :, None], 0, cache_modifier=".cg")
        higher = tl.maximum(peak, tl.max(peaks, 0))
        weights, decay = tl.exp(peaks - higher[None, :]), tl.exp(peak - higher)
        peak, mass = higher, mass * decay + tl.sum(weights * masses, 0)
        mixed = mixed * decay[:, None] + tl.sum(weights[:, :, None] * results, 0)
    return mixed, mass
