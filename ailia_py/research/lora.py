"""Low-rank adapters around a model's linear layers, whose own weights stay as they are stored."""

import math
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ailia_py.errors import InvalidInputError, StateError
from ailia_py.models.layers import NarrowLinear, PackedLinear, frozen

__all__ = [
    "Factors",
    "LoRALinear",
    "attach_factors",
    "attach_lora",
    "detach_lora",
    "linear_layers",
    "lora_layers",
]

# No adapter file has a place for one expert, and AltUp's matrices have a rank of 4 at most.
_ON_REQUEST = re.compile(r"\.experts\.|\.altup_")


class Factors(NamedTuple):
    """The change `scale * b @ a` to one matrix."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class LoRALinear(nn.Module):
    """`base(x) + scale * x @ lora_a.T @ lora_b.T`. Dropout acts after `model.train()`."""

    def __init__(self, base: "Linear", factors: Factors, dropout: float = 0.0) -> None:
        super().__init__()
        self.base, self.dropout = base, dropout
        self.in_features: int = base.in_features
        self.out_features: int = base.out_features
        device = next(base.parameters()).device
        self.lora_a = nn.Parameter(factors.a.to(device, torch.float32, copy=True))
        self.lora_b = nn.Parameter(factors.b.to(device, torch.float32, copy=True))
        # A parameter, so that an engine notices when it changes.
        self.scale = frozen(torch.tensor(float(factors.scale), device=device))
        self.training = base.training

    @property
    def factors(self) -> Factors:
        a, b = (factor.detach().float().cpu() for factor in (self.lora_a, self.lora_b))
        return Factors(a, b, float(self.scale))

    def forward(self, x: Tensor) -> Tensor:
        product = self.base(x)
        dropped = F.dropout(x.to(self.lora_a.dtype), self.dropout, self.training)
        change = F.linear(F.linear(dropped, self.lora_a) * self.scale, self.lora_b)
        return product + change.to(product.dtype)

    def extra_repr(self) -> str:
        return f"rank={len(self.lora_a)}, scale={float(self.scale):.3g}"


Linear = PackedLinear | NarrowLinear | nn.Linear | LoRALinear


def lora_layers(model: nn.Module) -> dict[str, LoRALinear]:
    """The adapted layers, by name."""
    return {name: each for name, each in model.named_modules() if isinstance(each, LoRALinear)}


def linear_layers(model: nn.Module) -> dict[str, Linear]:
    """The linear layers by name. An adapted one counts once."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, Linear)}
    return {name: each for name, each in layers.items() if name.rpartition(".")[0] not in layers}


def attach_lora(
    model: nn.Module,
    targets: str | Iterable[str] | None = None,
    *,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
) -> list[nn.Parameter]:
    """Put new adapters on the matching linear layers, and return the parameters to train.

    A target is a shell pattern for a layer's name or its last parts: `attn_q`, `blk.2?.ffn_*`.
    The default is every layer in the blocks but the experts' and AltUp's.
    The change is scaled by `alpha / rank`, which is 1 by default, and starts at zero.
    `dropout` is the share of an adapter's inputs that are dropped after `model.train()`.
    """
    if not isinstance(rank, int) or rank < 1:
        raise InvalidInputError(f"rank must be a whole number of 1 or more, not {rank!r}")
    if alpha is not None and not 0 < alpha < math.inf:
        raise InvalidInputError(f"alpha must be a positive number, not {alpha}")
    if not 0 <= dropout < 1:
        raise InvalidInputError(f"dropout must be at least 0 and below 1, not {dropout}")
    factors = {}
    for name, layer in _matching(linear_layers(model), targets).items():
        if rank > max(layer.in_features, layer.out_features):
            raise InvalidInputError(f"rank {rank:,} is larger than both sides of {name}")
        bound = layer.in_features**-0.5  # as in PEFT, so that learning rates carry over
        a = torch.empty(rank, layer.in_features).uniform_(-bound, bound)
        factors[name] = Factors(a, torch.zeros(layer.out_features, rank), (alpha or rank) / rank)
    return attach_factors(model, factors, dropout)


def attach_factors(
    model: nn.Module, factors: Mapping[str, Factors], dropout: float = 0.0
) -> list[nn.Parameter]:
    """Put adapters with these `factors` on the layers that they name, and return the factors."""
    layers = linear_layers(model)
    if taken := [name for name in factors if isinstance(layers[name], LoRALinear)]:
        raise StateError(f"{taken[0]} already has an adapter; call detach_lora first")
    with torch.inference_mode(False):  # inference tensors could neither be trained nor watched
        adapted = {name: LoRALinear(layers[name], each, dropout) for name, each in factors.items()}
    for name, layer in adapted.items():
        model.set_submodule(name, layer)
    return [factor for layer in adapted.values() for factor in (layer.lora_a, layer.lora_b)]


def detach_lora(model: nn.Module) -> None:
    """Remove every adapter, which leaves the model as it was before."""
    for name, layer in lora_layers(model).items():
        model.set_submodule(name, layer.base)


def _matching(layers: dict[str, Linear], targets: str | Iterable[str] | None) -> dict[str, Linear]:
    if targets is None:
        usual = {name: each for name, each in layers.items() if not _ON_REQUEST.search(name)}
        return _matching(usual, "blk.*")
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        found = {name for name in layers if fnmatchcase(f".{name}", f"*.{target}")}
        if not found:
            kinds = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise InvalidInputError(
                f"the pattern {target!r} matches no linear layer; "
                f"their names end in {', '.join(kinds)}"
            )
        chosen |= found
    if not chosen:
        raise InvalidInputError("targets must hold at least one pattern")
    return {name: layer for name, layer in layers.items() if name in chosen}
