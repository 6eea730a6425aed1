"""The part of the reference that carries a state from token to token. It gives gradients."""

from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "UNIT_EPS",
    "UNREAD_ROW",
    "ZERO_ROW",
    "Decay",
    "StateRows",
    "causal_conv",
    "chunked_delta_rule",
    "convolve",
    "delta_rule",
]

ZERO_ROW, UNREAD_ROW = 0, 1  # the state before any token; where unwanted ones may be written
UNIT_EPS = 1e-6  # under the root that scales a query or a key to unit length
_CHUNK = 64


class StateRows(NamedTuple):
    """One layer's recurrent states, and how a flat run of tokens uses them.

    A sequence's tokens are adjacent. No row is both read and written.
    """

    states: Tensor  # float32 [rows, ...]; a row is contiguous, and rows may lie apart
    slots: Tensor  # int64 [tokens], as in `SlotMapping`
    before: Tensor  # the row with the state of the token's sequence before the step
    after: Tensor  # the row for the state after the token, or `UNREAD_ROW`

    def check(self, shape: tuple[int, ...]) -> None:
        """Raise ValueError unless a kernel may take each state for float32 of this shape."""
        row = self.states[0]
        if row.shape != shape or row.dtype != torch.float32 or not row.is_contiguous():
            raise ValueError(f"a state must be contiguous float32 {shape}, not {tuple(row.shape)}")


class Decay(NamedTuple):
    """At each token a head's state is multiplied by exp(rate * softplus(alpha + bias))."""

    rate: Tensor  # [value heads], negative
    bias: Tensor | None

    def suits(self, betas: Tensor, alphas: Tensor) -> bool:
        """Whether nothing is broadcast, which kernels do not do."""
        shapes = [x.shape for x in self if x is not None]
        return alphas.shape == betas.shape and all(shape == betas.shape[1:] for shape in shapes)


def convolve(windows: Tensor, weight: Tensor, silu: bool) -> Tensor:
    """Windows [..., taps, width] times a `weight` [width, taps], summed over the taps."""
    mixed = (windows * weight.T).sum(-2)
    return F.silu(mixed) if silu else mixed


def causal_conv(x: Tensor, weight: Tensor, rows: StateRows, silu: bool = False) -> Tensor:
    """A depthwise convolution of x [tokens, width] over time, the oldest tap first.

    A state is the last inputs: [taps - 1, width].
    """
    # Right for a sequence's first token. Not `states[before]`, which a CPU replay gives up on.
    windows = torch.cat([rows.states.index_select(0, rows.before), x[:, None].float()], 1)
    if len(x) > 1:
        order = _window_order(rows.slots, weight.shape[1])
        windows = windows.flatten(0, 1).index_select(0, order).view_as(windows)
    rows.states.index_copy_(0, rows.after, windows[:, 1:].detach())
    return convolve(windows, weight, silu).to(x.dtype)


def _window_order(slots: Tensor, taps: int) -> Tensor:
    """Where each token's taps are, in a table of `taps` rows a token: int64 [tokens * taps].

    A token's rows are its sequence's inputs from before the step, then its own input.
    """
    tokens, tap = (torch.arange(n, device=slots.device) for n in (len(slots), taps))
    earlier = tokens[:, None] - tap
    same = (slots.take(earlier.clamp(min=0)) == slots[:, None]) & (earlier >= 0)
    back = (same.cumsum(1) - 1).flip(1)  # as far as the tap reaches within the step
    return ((tokens[:, None] - back) * taps + tap + back).flatten()


def delta_rule(
    heads: Tensor, betas: Tensor, alphas: Tensor, decay: Decay, rows: StateRows
) -> Tensor:
    """The gated delta rule, which gives [tokens, value heads, size].

    `heads` [tokens, 2 * key heads + value heads, size] are the queries, the keys and the values.
    Value head j uses key head j % key heads. `betas` and `alphas` are [tokens, value heads].
    A state S is [value heads, key size, value size]. With q and k at unit length, each token
    decays S, adds k ⊗ sigmoid(beta) (v - Sᵀk), and gives Sᵀq / √size. Padding gives zeros.
    """
    slots, before, after = (column.tolist() for column in rows[1:])
    pieces = []
    for slot, run in groupby(range(len(slots)), slots.__getitem__):
        tokens = list(run)
        if slot < 0:
            pieces.append(heads.new_zeros(len(tokens), betas.shape[1], heads.shape[2]))
            continue
        start, state = tokens[0], rows.states[before[tokens[0]]][None].clone()
        for last in (t for t in tokens if after[t] != UNREAD_ROW or t == tokens[-1]):
            inputs = (x[None, start : last + 1] for x in (heads, betas, alphas))
            mixed, state = chunked_delta_rule(*inputs, decay=decay, state=state)
            rows.states[after[last]] = state[0].detach()
            pieces.append(mixed[0])
            start = last + 1
    return torch.cat(pieces)


def chunked_delta_rule(
    heads: Tensor,
    betas: Tensor,
    alphas: Tensor,
    *,
    decay: Decay,
    state: Tensor | None = None,
    padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`delta_rule` for a batch of sequences, and their last states. It passes over `padding`.

    Within a chunk each token's update depends linearly on those before it, so one triangular
    system gives them all.
    """
    (batch, _, count, size), value_heads = heads.shape, betas.shape[2]
    key_heads = (count - value_heads) // 2
    both, values = heads.float().transpose(1, 2).split([2 * key_heads, value_heads], 1)
    both = both * (both.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt()
    queries, keys = (x.repeat(1, value_heads // key_heads, 1, 1) for x in both.chunk(2, 1))
    alphas = alphas.float() if decay.bias is None else alphas.float() + decay.bias
    gates = betas.float().sigmoid(), decay.rate * F.softplus(alphas)
    if padding is not None:
        gates = gates[0] * ~padding[..., None], gates[1] * ~padding[..., None]
    if state is None:
        state = values.new_zeros(batch, value_heads, size, size)

    pieces, inputs = [], (queries, keys, values, *(gate.mT[..., None] for gate in gates))
    for q, k, v, beta, log_decay in zip(*(x.split(_CHUNK, 2) for x in inputs), strict=True):
        # Summed for each pair: a difference of two long sums would lose the small ones.
        between = log_decay.expand(-1, -1, -1, q.shape[2]).tril(-1).cumsum(2).exp().tril()
        since_start, until_end = log_decay.cumsum(2).exp(), between[:, :, -1, :, None]
        errors, system = beta * (v - since_start * (k @ state)), beta * between * (k @ k.mT)
        updates = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
        pieces.append(since_start * (q @ state) + (between * (q @ k.mT)) @ updates)
        state = since_start[:, :, -1:] * state + (until_end * k).mT @ updates
    return (torch.cat(pieces, 2).transpose(1, 2) * size**-0.5).to(heads.dtype), state
