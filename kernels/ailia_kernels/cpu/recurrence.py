"""The causal convolution and the gated delta rule.

The columns of a head's state do not depend on one another, and 16 of them fit the first-level
cache. So a prompt goes token by token at the full rate of the multipliers, in fewer operations than
the chunked form takes, and a state is read from memory once and written once.
"""

import torch
from torch import Tensor

from .. import recurrence
from ..recurrence import UNIT_EPS, UNREAD_ROW, Decay, StateRows
from .floats import exp
from .language import LANES, Builder, Pointer, Value, Variable
from .launch import Kernel, run, tasks_for
from .memory import empty
from .rows import ELEMENTS_PER_TASK, check_indices

_LARGEST_HEAD = 1024  # its columns are on the stack


def _softplus(x: Value) -> Value:
    """max(x, 0) + log(1 + y) for y = exp(-|x|). That logarithm is 2 atanh(y / (2 + y))."""
    y = exp(x.minimum(-x))
    t = y / (2 + y)
    series = t * t * (1 / 15) + 1 / 13
    for order in range(11, 0, -2):
        series = series * (t * t) + 1 / order
    return x.maximum(0) + 2 * t * series


def _continues(slots: Pointer, token: Value, back: int) -> Value:
    """Whether the token that far back is in this step, and in the same sequence."""
    difference = slots[(token - back).maximum(0)] - slots[token]
    return (token > back - 1) & (difference > -1) & (difference < 1)


@Kernel
def convolve_tokens(
    k: Builder,
    x: Pointer,
    weight: Pointer,
    out: Pointer,
    states: Pointer,
    slots: Pointer,
    before: Pointer,
    after: Pointer,
    row_stride: Value,
    tokens: Value,
    width: Value,
    *,
    taps: int,
    silu: bool,
) -> None:
    start, stop = k.share(width // LANES)
    for token in k.loop(0, tokens):
        earlier, sources = k.constant(0, token.element), [x + token * width]
        for back in range(1, taps):  # `earlier` counts those of its inputs that are in this step
            within = _continues(slots, token, back)
            earlier = within.where(back, earlier)
            kept = states + before[token] * row_stride + (earlier + taps - 1 - back) * width
            address = k.ir.select(within.ir, (x + (token - back) * width).ir, kept.ir)
            sources.insert(0, Pointer(k, address, torch.float32))
        for i in k.loop(start * LANES, stop * LANES, LANES):
            weights, total = weight.load(i * taps, LANES * taps), k.zeros()
            for tap, source in enumerate(sources):
                total += source.load(i) * weights.pick(range(tap, LANES * taps, taps))
            out.store(token * width + i, total / (exp(-total) + 1) if silu else total)
        with k.when(after[token] > UNREAD_ROW):
            for tap, source in enumerate(sources[1:]):
                for i in k.loop(start * LANES, stop * LANES, LANES):
                    states.store(after[token] * row_stride + tap * width + i, source.load(i))


@Kernel
def scale_heads(
    k: Builder,
    heads: Pointer,
    out: Pointer,
    tokens: Value,
    count: Value,
    key_heads: Value,
    *,
    size: int,
) -> None:
    """Keys at unit length and queries at 1 / √size, as [key heads, tokens, 2, size]."""
    for index in k.loop(*k.share(tokens * key_heads)):
        token, head = index // key_heads, index % key_heads
        for is_key in range(2):
            source = heads + (token * count + is_key * key_heads + head) * size
            squares = Variable(k.zeros())
            for i in k.loop(0, size, LANES):
                squares.value += source.load(i) * source.load(i)
            factor = (1 if is_key else size**-0.5) / (squares.value.sum() + UNIT_EPS).apply("sqrt")
            for i in k.loop(0, size, LANES):
                out.store(
                    ((head * tokens + token) * 2 + is_key) * size + i, source.load(i) * factor
                )


@Kernel
def open_gates(
    k: Builder,
    betas: Pointer,
    alphas: Pointer,
    rate: Pointer,
    bias: Pointer | None,
    out: Pointer,
    tokens: Value,
    heads: Value,
) -> None:
    """Each token's strength of update and its decay, as [value heads, tokens, 2]."""
    for index in k.loop(*k.share(tokens * heads)):
        token, head = index // heads, index % heads
        alpha = alphas[index] if bias is None else alphas[index] + bias[head]
        out[(head * tokens + token) * 2] = 1 / (exp(-betas[index]) + 1)
        out[(head * tokens + token) * 2 + 1] = exp(rate[head] * _softplus(alpha))


@Kernel
def scan_states(
    k: Builder,
    scaled: Pointer,
    values: Pointer,
    gates: Pointer,
    out: Pointer,
    states: Pointer,
    slots: Pointer,
    before: Pointer,
    after: Pointer,
    row_stride: Value,
    tokens: Value,
    key_heads: Value,
    heads: Value,
    *,
    size: int,
) -> None:
    """One pass over the columns updates them, reads this query, and reads the next key."""
    columns, value_stride = k.scratch(size * LANES), (2 * key_heads + heads) * size
    for head in k.loop(*k.share(heads)):
        own = scaled + head % key_heads * tokens * (2 * size)
        for column in k.loop(0, size, LANES):
            at = head * size * size + column
            ahead = (head + 1) * size * size + column * size  # as much of the next head, in order
            recalled = Variable(k.zeros())
            for token in k.loop(0, tokens):
                query, key = own + token * (2 * size), own + token * (2 * size) + size
                next_key = own + (token + 1).minimum(tokens - 1) * (2 * size) + size
                with k.when(_continues(slots, token, 1) ^ 1):
                    state = states + before[token] * row_stride
                    found = [Variable(k.zeros()) for _ in range(2)]  # as below, to round alike
                    for i in k.loop(0, size, 2):
                        for n in range(2):
                            state.prefetch(ahead + (i + n) * LANES)
                            columns.store((i + n) * LANES, row := state.load(at + (i + n) * size))
                            found[n].value += row * key[i + n]
                    recalled.value = found[0].value + found[1].value

                value = values + token * value_stride + head * size + column
                value.prefetch(4 * value_stride)
                beta, decay = (gates[(head * tokens + token) * 2 + n] for n in range(2))
                update = (value.load() - recalled.value * decay) * beta
                # Two sums of each, so that no addition waits for the one before it.
                read, found = ([Variable(k.zeros()) for _ in range(2)] for _ in range(2))
                for i in k.loop(0, size, 4):
                    for n in range(4):
                        row = update * key[i + n] + columns.load((i + n) * LANES) * decay
                        columns.store((i + n) * LANES, row)
                        read[n % 2].value += row * query[i + n]
                        found[n % 2].value += row * next_key[i + n]
                recalled.value = found[0].value + found[1].value
                mixed = (slots[token] < 0).where(k.zeros(), read[0].value + read[1].value)
                out.store((token * heads + head) * size + column, mixed)

                with k.when(after[token] > UNREAD_ROW):
                    state = states + after[token] * row_stride
                    for i in k.loop(0, size):
                        state.prefetch(ahead + i * LANES)
                        state.store(at + i * size, columns.load(i * LANES))


def _row_arguments(rows: StateRows, shape: tuple[int, ...]) -> tuple[Tensor | int, ...]:
    states = rows.states
    rows.check(shape)
    for indices in rows[2:]:
        check_indices("rows of state", indices, len(states))
    return states, *(column.long().contiguous() for column in rows[1:]), states.stride(0)


def _dense(x: Tensor) -> Tensor:
    return x.float().contiguous()


def causal_conv(x: Tensor, weight: Tensor, rows: StateRows, silu: bool = False) -> Tensor:
    (tokens, width), taps = x.shape, weight.shape[1]
    if width % LANES or len(weight) != width:
        return recurrence.causal_conv(x, weight, rows, silu)
    out, tasks = empty(tokens, width), tasks_for(16 * x.numel(), ELEMENTS_PER_TASK, width // LANES)
    arguments = _dense(x), _dense(weight), out, *_row_arguments(rows, (taps - 1, width))
    # More tasks than threads would each read short pieces of the rows.
    tasks = min(tasks, torch.get_num_threads())
    run(convolve_tokens(tasks, *arguments, tokens, width, taps=taps, silu=silu))
    return out.to(x.dtype)


def delta_rule(
    heads: Tensor, betas: Tensor, alphas: Tensor, decay: Decay, rows: StateRows
) -> Tensor:
    (tokens, count, size), value_heads = heads.shape, betas.shape[1]
    if size % LANES or size > _LARGEST_HEAD or not decay.suits(betas, alphas):
        return recurrence.delta_rule(heads, betas, alphas, decay, rows)
    key_heads, dense = (count - value_heads) // 2, _dense(heads)
    scaled, gates = empty(key_heads, tokens, 2, size), empty(value_heads, tokens, 2)
    out, bias = empty(tokens, value_heads, size), None if decay.bias is None else _dense(decay.bias)
    tasks = tasks_for(scaled.numel(), ELEMENTS_PER_TASK, tokens * key_heads)
    run(
        scale_heads(tasks, dense, scaled, tokens, count, key_heads, size=size),
        open_gates(
            tasks, *map(_dense, (betas, alphas, decay.rate)), bias, gates, tokens, value_heads
        )._replace(independent=True),
        scan_states(
            tasks_for(out.numel() * size, 4 * ELEMENTS_PER_TASK, value_heads),
            *(scaled, dense[:, 2 * key_heads :], gates, out),
            *_row_arguments(rows, (value_heads, size, size)),
            *(tokens, key_heads, value_heads),
            size=size,
        ),
    )
    return out.to(heads.dtype)
