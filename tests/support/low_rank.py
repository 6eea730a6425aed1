"""Seeded adapters, and operands of `add_low_rank` in shapes that fill no block."""

import torch

from ailia_kernels.selfcheck import Operands
from ailia_py.research.lora import attach_lora, attached_adapter, detach_lora, linear_layers


def ragged_case(tokens, columns, outputs, ranks, several, normed=True, seed=0):
    """A layer for each of `outputs`. With `several`, each has all `ranks`, in another order."""
    make = Operands(seed)
    products, x = [make.floats(tokens, rows) for rows in outputs], make.floats(tokens, columns)
    norm = make.norm(columns) if normed else None
    if not several:
        changes = [make.low_rank(ranks[i % len(ranks)], n, columns) for i, n in enumerate(outputs)]
        return products, x, changes, None, norm
    ranks = [*ranks, 0]
    changes = [make.low_ranks(ranks[i:] + ranks[:i], n, columns) for i, n in enumerate(outputs)]
    drawn = torch.randint(len(ranks) + 1, (tokens,), generator=torch.Generator().manual_seed(seed))
    numbers = drawn.repeat_interleave(1 + seed % 3 * 10)[:tokens]  # in runs of 1, 11 or 21 rows
    return products, x, changes, numbers, norm


def seeded_adapter(model, seed, targets=None, **settings):
    """One that changes the model, as `read_lora` gives it. `settings` are `attach_lora`'s."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        for each in attach_lora(model, targets, **settings):
            each += 0.03 * torch.randn_like(each)
    adapter = attached_adapter(model)
    detach_lora(model)
    return adapter


def add_adapters(engine):
    """Gives it three of different ranks and targets, and returns them by name."""
    model = engine.model
    tables = [name for name in ("token_embd", "per_layer_token_embd") if hasattr(model, name)]
    layers = [name for name in linear_layers(model) if ".experts." not in name]
    some = [name for name in layers[1::3] if "altup" not in name]  # those are too small
    adapters = {
        "all": seeded_adapter(model, 1, layers, rank=3, alpha=6),
        "wide": seeded_adapter(model, 2, [*some, *tables], rank=19),
        "head": seeded_adapter(model, 3, layers[:2], rank=3, retrain=["token_embd", "output"]),
    }
    for name, adapter in adapters.items():
        engine.add_adapter(name, adapter)
    return adapters
