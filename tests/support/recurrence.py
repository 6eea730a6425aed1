"""Random steps for the recurrent operations, and their results by the definition."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from ailia_kernels.recurrence import UNREAD_ROW, ZERO_ROW, Decay, StateRows
from support.blocks import error

RUNS = st.lists(st.sampled_from([1, 1, 2, 4, 15, 16, 17, 70]), min_size=1, max_size=3)


def step_rows(runs, padding, shape, device):
    """A sequence for each run. The states after its last two tokens are kept, and after its 5th."""
    slots, before, after, rows = [], [], [], UNREAD_ROW + 1
    for slot, count in enumerate(runs):
        slots += [len(runs) - slot] * count
        before += [rows] * count
        for token in range(count):
            kept = token == 4 or token >= count - 2
            rows += kept
            after.append(rows if kept else UNREAD_ROW)
        rows += 1
    fillers = (slots, -1), (before, ZERO_ROW), (after, UNREAD_ROW)
    columns = [
        torch.tensor(column + [filler] * padding, device=device) for column, filler in fillers
    ]
    states = torch.randn(rows, 2, *shape).to(device)[:, 1]  # rows that lie apart
    states[ZERO_ROW] = 0
    return StateRows(states, *columns)


def _worst_error(found, rows, original, advance):
    """Of the outputs and of all rows of state, against `advance` from token to token."""
    slots, before, after = (column.tolist() for column in rows[1:])
    outputs, states = [], original.clone()
    for token, slot in enumerate(slots):
        if slot >= 0:
            if not token or slots[token - 1] != slot:
                state = original[before[token]]
            output, state = advance(token, state)
            outputs.append(output)
            states[after[token]] = state
    assert found.isfinite().all() and not rows.states[ZERO_ROW].any()
    pairs = zip(rows.states.cpu()[UNREAD_ROW + 1 :], states[UNREAD_ROW + 1 :], strict=True)
    pairs = [*pairs, (found.cpu()[: len(outputs)], torch.stack(outputs))]
    return max(error(ours.float(), truth.float()) for ours, truth in pairs)


@torch.random.fork_rng(devices=[])
def conv_error(operation, runs, padding, taps, width, device="cpu"):
    def advance(token, state):
        window = torch.cat([state, x[token, None].double()])
        return F.silu((window.T * weight).sum(1)), window[1:]

    torch.manual_seed(sum(runs))
    x, weight = torch.randn(sum(runs) + padding, width), torch.randn(width, taps)
    rows = step_rows(runs, padding, (taps - 1, width), device)
    original = rows.states.cpu().double()
    found = operation(x.to(device), weight.to(device), rows, True)
    return _worst_error(found, rows, original, advance)


@torch.random.fork_rng(devices=[])
def delta_error(operation, runs, padding, size, alike, device="cpu", key_heads=2, value_heads=4):
    """With `alike`, all keys are nearly one and are written in full: the hardest for chunks."""

    def advance(token, state):
        q, k, v = heads[token].double().split([key_heads, key_heads, value_heads])
        q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q, k = (x[torch.arange(value_heads) % key_heads] for x in (q, k))
        state = state * (rate * F.softplus(alphas[token].double() + bias)).exp()[:, None, None]
        update = betas[token, :, None].sigmoid() * (v - torch.einsum("hkv,hk->hv", state, k))
        state = state + k[:, :, None] * update[:, None]
        return torch.einsum("hkv,hk->hv", state, q) / size**0.5, state

    torch.manual_seed(sum(runs))
    tokens = sum(runs) + padding
    heads = torch.randn(tokens, 2 * key_heads + value_heads, size)
    betas, alphas = 3 * torch.randn(2, tokens, value_heads)
    rate, bias = -torch.logspace(-3, 2, value_heads), torch.linspace(3, -8, value_heads)
    if alike:
        heads[:, key_heads : 2 * key_heads] += 30
        betas += 10
    rows = step_rows(runs, padding, (value_heads, size, size), device)
    original, decay = rows.states.cpu().double(), Decay(rate.to(device), bias.to(device))
    found = operation(*(x.to(device) for x in (heads, betas, alphas)), decay, rows)
    assert not found[sum(runs) :].any()
    return _worst_error(found, rows, original, advance)
