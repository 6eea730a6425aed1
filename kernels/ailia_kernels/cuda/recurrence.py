"""The causal convolution and the gated delta rule. The kernels find the sequences in a step.

A program holds some columns of one head's state in registers. A short run of tokens goes one by
one; a long one goes in chunks, as matrix products.
"""

import triton
import triton.language as tl
from torch import Tensor

from .. import recurrence
from ..recurrence import Decay, StateRows
from .functions import activate
from .graph import forbid_capture
from .launch import aligned, blocks, launch, power_of_two
from .overlap import await_inputs

_UNIT_EPS, _UNREAD_ROW = tl.constexpr(recurrence.UNIT_EPS), tl.constexpr(recurrence.UNREAD_ROW)
_CHUNK, _CHUNK_BITS = tl.constexpr(16), tl.constexpr(4)  # a run of so many tokens is a long one
_DEPTH = tl.constexpr(32)  # rows of a state in one product; more would not fit the registers
_DECODE_COLUMNS, _PREFILL_COLUMNS, _CHANNELS = 32, 16, 512  # of one program
_LARGEST_HEAD = 256
_MOST_SIDE_BY_SIDE = 32  # short runs; a program that has to take several does so in turn
_INDICES = ["slots", "before", "after", "row_stride", "tokens"]


@triton.jit(do_not_specialize=_INDICES[:-1])
def conv_kernel(
    out, x, weight, states, slots, before, after, row_stride,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr,
    CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    real, slot, target = channel < WIDTH, tl.load(slots + token), tl.load(after + token)
    kept = states + tl.load(before + token) * row_stride + channel
    total = tl.zeros((CHANNELS,), tl.float32)
    earlier = token * 0  # how many of its inputs before its own are in this step
    for back in tl.static_range(TAPS):
        within = tl.load(slots + token - back, token >= back, -2) == slot
        earlier = tl.where(within, back, earlier)
        tap = TAPS - 1 - back
        value = tl.load(x + (token - back) * WIDTH + channel, real & within, 0).to(tl.float32)
        value += tl.load(kept + (earlier + tap) * WIDTH, real & (within == 0), 0)
        total += value * tl.load(weight + channel * TAPS + tap, real, 0).to(tl.float32)
        if back < TAPS - 1:
            at = target * row_stride + (tap - 1) * WIDTH + channel
            tl.store(states + at, value, real & (target != _UNREAD_ROW))
    tl.store(out + token * WIDTH + channel, activate(total, "silu") if SILU else total, real)


@triton.jit
def _gates(betas, alphas, rate, bias, head, at, real):
    """The strength of an update, and the logarithm of the decay. Both are 0 where not `real`."""
    alpha = tl.load(alphas + at, real, 0).to(tl.float32)
    if bias is not None:
        alpha += tl.load(bias + head).to(tl.float32)
    small = tl.exp(-tl.abs(alpha))  # 1 + small would round its digits away
    tail = tl.where(small < 0.02, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    log_decay = tl.load(rate + head).to(tl.float32) * (tl.maximum(alpha, 0) + tail)
    beta = tl.sigmoid(tl.load(betas + at, real, 0).to(tl.float32))
    return tl.where(real, beta, 0), tl.where(real, log_decay, 0)


@triton.jit
def _unit(source, real):
    x = tl.load(source, real, 0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0) + _UNIT_EPS)


@triton.jit
def _slot(slots, token, tokens):
    return tl.load(slots + token, (token >= 0) & (token < tokens), -2)


@triton.jit
def _own_state(SIZE: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr):
    """This program's rows and columns, their places in a row of states, and which exist."""
    row = tl.arange(0, ROWS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    cells = (tl.program_id(1) * SIZE + row[:, None]) * SIZE + column[None, :]
    return row, column, cells, (row < SIZE)[:, None] & (column < SIZE)[None, :]


@triton.jit(do_not_specialize=_INDICES)
def delta_decode_kernel(
    out, heads, betas, alphas, rate, bias, states, slots, before, after, row_stride, tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The short runs, and padding. The grid is [some tokens, value heads, blocks of columns]."""
    await_inputs(OVERLAP)
    head = tl.program_id(1)
    row, column, cells, exists = _own_state(SIZE, COLUMNS, triton.next_power_of_2(SIZE))
    for first in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(first, tl.int64)
        slot = _slot(slots, token, tokens)
        starts = _slot(slots, token - 1, tokens) != slot
        if slot < 0:
            tl.store(out + (token * HEADS + head) * SIZE + column, 0.0, column < SIZE)
        elif starts & (_slot(slots, token + _CHUNK - 1, tokens) != slot):
            state = tl.load(states + tl.load(before + token) * row_stride + cells, exists, 0)
            while _slot(slots, token, tokens) == slot:
                own = heads + token * ((2 * KEY_HEADS + HEADS) * SIZE)
                q = _unit(own + head % KEY_HEADS * SIZE + row, row < SIZE)
                k = _unit(own + (KEY_HEADS + head % KEY_HEADS) * SIZE + row, row < SIZE)
                v = tl.load(own + (2 * KEY_HEADS + head) * SIZE + column, column < SIZE, 0)
                at, target = token * HEADS + head, tl.load(after + token)
                beta, log_decay = _gates(betas, alphas, rate, bias, head, at, slot >= 0)
                state *= tl.exp(log_decay)
                update = beta * (v.to(tl.float32) - tl.sum(state * k[:, None], 0))
                state += k[:, None] * update[None, :]
                mixed = tl.sum(state * q[:, None], 0) * SIZE**-0.5
                tl.store(out + at * SIZE + column, mixed, column < SIZE)
                tl.store(
                    states + target * row_stride + cells, state, exists & (target != _UNREAD_ROW)
                )
                token += 1


@triton.jit
def _product(a, b, TF32: tl.constexpr):
    return tl.dot(a, b, input_precision="tf32x3" if TF32 else "ieee")  # as exact as float32


@triton.jit
def _inverse(system, TF32: tl.constexpr):
    """Of the identity plus the part of `system` below the diagonal, by blocks that double."""
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -system, 0))
    for level in tl.static_range(1, _CHUNK_BITS):
        joining = tl.where((i > j) & ((i ^ j) >> level == 1), system, 0)
        inverse -= _product(inverse, _product(joining, inverse, TF32), TF32)
    return inverse


@triton.jit(do_not_specialize=_INDICES)
def delta_prefill_kernel(
    out, heads, betas, alphas, rate, bias, states, slots, before, after, row_stride, tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    COLUMNS: tl.constexpr, TF32: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The long runs. The grid's first side is windows of a chunk; one may start in each."""
    await_inputs(OVERLAP)
    head, index = tl.program_id(1), tl.arange(0, _CHUNK)
    row, column, cells, exists = _own_state(SIZE, COLUMNS, _DEPTH)
    window = tl.program_id(0).to(tl.int64) * _CHUNK + index
    here = _slot(slots, window, tokens)
    starts = (here >= 0) & (_slot(slots, window - 1, tokens) != here)
    first = tl.max(
        tl.where(starts & (_slot(slots, window + _CHUNK - 1, tokens) == here), window, -1), 0
    )
    if first >= 0:
        slot = tl.load(slots + first)
        source, state = states + tl.load(before + first) * row_stride + cells, ()
        for top in tl.static_range(0, SIZE, _DEPTH):
            state += (tl.load(source + top * SIZE, exists & (top + row < SIZE)[:, None], 0),)
        while _slot(slots, first, tokens) == slot:
            # A chunk ends with the run, or at a token whose state is wanted.
            token = first + index
            within = _slot(slots, token, tokens) == slot
            wanted = tl.load(after + token, within, _UNREAD_ROW) != _UNREAD_ROW
            count = tl.min(tl.where(within, tl.where(wanted, index + 1, _CHUNK), index), 0)
            real, at = index < count, token * HEADS + head
            own = heads + token[:, None] * ((2 * KEY_HEADS + HEADS) * SIZE)
            queries = own + head % KEY_HEADS * SIZE + row[None, :]
            keys, valued = queries + KEY_HEADS * SIZE, real[:, None] & (column < SIZE)[None, :]

            # Products of queries, keys and the state. Scaling to unit length comes after them.
            kk = tl.zeros((_CHUNK, _CHUNK), tl.float32)
            ks = tl.zeros((_CHUNK, COLUMNS), tl.float32)
            qk, qs = kk, ks
            qq = tl.zeros((_CHUNK,), tl.float32)
            for top in tl.static_range(0, SIZE, _DEPTH):
                keyed = real[:, None] & (top + row < SIZE)[None, :]
                q = tl.load(queries + top, keyed, 0).to(tl.float32)
                k = tl.load(keys + top, keyed, 0).to(tl.float32)
                qq += tl.sum(q * q, 1)
                kk += _product(k, tl.trans(k), TF32)
                qk += _product(q, tl.trans(k), TF32)
                ks += _product(k, state[top // _DEPTH], TF32)
                qs += _product(q, state[top // _DEPTH], TF32)
            unit = tl.rsqrt(
                tl.sum(tl.where(index[:, None] == index[None, :], kk, 0), 1) + _UNIT_EPS
            )

            v = tl.load(own + (2 * KEY_HEADS + head) * SIZE + column[None, :], valued, 0)
            beta, log_decay = _gates(betas, alphas, rate, bias, head, at, real)
            later = tl.where(index[:, None] > index[None, :], log_decay[:, None], 0)
            between = tl.where(index[:, None] >= index[None, :], tl.exp(tl.cumsum(later, 0)), 0)
            between *= unit[None, :]
            since_start, until_end = tl.exp(tl.cumsum(log_decay, 0)), tl.exp(tl.sum(later, 0))
            errors = beta[:, None] * (v.to(tl.float32) - (since_start * unit)[:, None] * ks)
            updates = _product(_inverse((beta * unit)[:, None] * between * kk, TF32), errors, TF32)
            mixed = since_start[:, None] * qs + _product(between * qk, updates, TF32)
            mixed *= tl.rsqrt((qq + _UNIT_EPS) * SIZE)[:, None]
            tl.store(out + at[:, None] * SIZE + column[None, :], mixed, valued)

            first += count
            target, decay, advanced = tl.load(after + first - 1), tl.exp(tl.sum(log_decay, 0)), ()
            updates *= (until_end * unit)[:, None]
            for top in tl.static_range(0, SIZE, _DEPTH):
                k = tl.load(keys + top, real[:, None] & (top + row < SIZE)[None, :], 0)
                change = _product(tl.trans(k.to(tl.float32)), updates, TF32)
                part = state[top // _DEPTH] * decay + change
                advanced += (part,)
                if target != _UNREAD_ROW:
                    fits = exists & (top + row < SIZE)[:, None]
                    tl.store(states + target * row_stride + cells + top * SIZE, part, fits)
            state = advanced


def _row_arguments(rows: StateRows, shape: tuple[int, ...]) -> tuple[Tensor | int, ...]:
    rows.check(shape)
    return rows.states, *(column.contiguous() for column in rows[1:]), rows.states.stride(0)


def causal_conv(x: Tensor, weight: Tensor, rows: StateRows, silu: bool = False) -> Tensor:
    (tokens, width), taps = x.shape, weight.shape[1]
    if len(weight) != width:
        return recurrence.causal_conv(x, weight, rows, silu)
    out, channels = x.new_empty(tokens, width), min(_CHANNELS, power_of_two(width))
    launch(
        conv_kernel,
        (tokens, blocks(width, channels)),
        out,
        *(aligned(x), aligned(weight), *_row_arguments(rows, (taps - 1, width))),
        WIDTH=width,
        TAPS=taps,
        SILU=silu,
        CHANNELS=channels,
    )
    return out


def delta_rule(
    heads: Tensor, betas: Tensor, alphas: Tensor, decay: Decay, rows: StateRows
) -> Tensor:
    (tokens, count, size), value_heads = heads.shape, betas.shape[1]
    if size > _LARGEST_HEAD or not decay.suits(betas, alphas):
        forbid_capture()
        return recurrence.delta_rule(heads, betas, alphas, decay, rows)
    out = heads.new_empty(tokens, value_heads, size)
    inputs = [None if x is None else aligned(x) for x in (heads, betas, alphas, *decay)]
    arguments = *inputs, *_row_arguments(rows, (value_heads, size, size)), tokens
    for kernel, programs, columns in (
        (delta_prefill_kernel, tokens // _CHUNK.value, _PREFILL_COLUMNS),
        (delta_decode_kernel, min(tokens, _MOST_SIDE_BY_SIDE), _DECODE_COLUMNS),
    ):
        launch(
            kernel,
            (programs, value_heads, blocks(size, columns)),
            out,
            *arguments,
            KEY_HEADS=(count - value_heads) // 2,
            HEADS=value_heads,
            SIZE=size,
            COLUMNS=columns,
        )
    return out
