"""Adapters around a model's layers, whose own weights stay as they are stored."""

import math
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from ailia_py.errors import InvalidInputError, StateError
from ailia_py.models.adapted import (
    VOCABULARY_LAYERS,
    Adapted,
    Adapter,
    Embedding,
    Factors,
    Linear,
    LoRAEmbedding,
    LoRALinear,
    RetrainedEmbedding,
    RetrainedLinear,
    sides,
)
from ailia_py.models.layers import PackedEmbedding, PackedLinear, stored_weight

__all__ = [
    "Factors",
    "LoRALinear",
    "adaptable_layers",
    "attach_factors",
    "attach_lora",
    "attached_adapter",
    "detach_lora",
    "linear_layers",
    "lora_layers",
]

# No adapter file has a place for one expert, and AltUp's matrices have a rank of 4 at most.
_ON_REQUEST = re.compile(r"\.experts\.|\.altup_")


def lora_layers(model: nn.Module) -> dict[str, LoRALinear | LoRAEmbedding]:
    """The layers that have a low-rank adapter, by name."""
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(each, LoRALinear | LoRAEmbedding)}


def adaptable_layers(model: nn.Module) -> dict[str, Linear | Embedding]:
    """The linear layers and embeddings by name. An adapted one counts once.

    One that PEFT has wrapped stands under the wrapper's name.
    """
    found: dict[str, Linear | Embedding] = {}
    within = None
    for name, module in model.named_modules():
        if within is None or not name.startswith(within):
            inner = getattr(module, "original_module", module)
            if isinstance(inner := getattr(inner, "base_layer", inner), Linear | Embedding):
                found[name], within = inner, f"{name}."
    return found


def linear_layers(model: nn.Module) -> dict[str, Linear]:
    """The linear layers by name. An adapted one counts once."""
    layers = adaptable_layers(model).items()
    return {name: each for name, each in layers if isinstance(each, Linear)}


def attached_adapter(model: nn.Module) -> Adapter:
    """What is attached now, on the CPU."""
    return {
        name: each.factors
        if isinstance(each, LoRALinear | LoRAEmbedding)
        else each.weight.detach().cpu()
        for name, each in model.named_modules()
        if isinstance(each, Adapted)
    }


def attach_lora(
    model: nn.Module,
    targets: str | Iterable[str] | None = None,
    *,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
    retrain: str | Iterable[str] = (),
) -> list[nn.Parameter]:
    """Put new adapters on the matching layers, and return the parameters to train.

    A target is a shell pattern for a layer's name or its last parts: `attn_q`, `blk.2?.ffn_*`.
    The default is every layer in the blocks but the experts' and AltUp's. An embedding, such as
    `token_embd`, is matched only by its own name.
    The change is scaled by `alpha / rank`, which is 1 by default, and starts at zero.
    `dropout` is the share of an adapter's inputs that are dropped after `model.train()`.
    `retrain` names `token_embd`, `output` or both, to be trained whole as float32 copies. If the
    two are tied, and both are named, they stay tied.
    """
    if not isinstance(rank, int) or rank < 1:
        raise InvalidInputError(f"rank must be a whole number of 1 or more, not {rank!r}")
    if alpha is not None and not 0 < alpha < math.inf:
        raise InvalidInputError(f"alpha must be a positive number, not {alpha}")
    if not 0 <= dropout < 1:
        raise InvalidInputError(f"dropout must be at least 0 and below 1, not {dropout}")
    layers = adaptable_layers(model)
    factors: Adapter = {}
    for name, layer in _matching(layers, targets).items():
        inputs, outputs = sides(layer)
        if rank > max(inputs, outputs):
            raise InvalidInputError(f"rank {rank:,} is larger than both sides of {name}")
        # They start as in PEFT, so that learning rates carry over.
        if isinstance(layer, Embedding):
            a, b = torch.zeros(rank, inputs), torch.randn(outputs, rank)
        else:
            a = torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5)
            b = torch.zeros(outputs, rank)
        factors[name] = Factors(a, b, (alpha or rank) / rank)
    copies: dict[int, Tensor] = {}
    for name in dict.fromkeys([retrain] if isinstance(retrain, str) else retrain):
        if name not in VOCABULARY_LAYERS or name not in layers:
            raise InvalidInputError(f"retrain takes token_embd and output, not {name!r}")
        if name in factors:
            raise InvalidInputError(f"{name} is both a target and to be retrained; choose one")
        _check_free(model, layers, name)
        if (weight := id(stored_weight(layers[name]))) not in copies:
            copies[weight] = _as_floats(layers[name])
        factors[name] = copies[weight]
    return attach_factors(model, factors, dropout)


def attach_factors(
    model: nn.Module, factors: Mapping[str, Factors | Tensor], dropout: float = 0.0
) -> list[nn.Parameter]:
    """Put adapters with these `factors` on the layers that they name, and return their parameters.

    A matrix in place of factors replaces the layer's own. One that is given twice is tied.
    """
    layers, adapted = adaptable_layers(model), dict[str, nn.Module]()
    pairs: list[nn.Parameter] = []
    matrices: dict[int, nn.Parameter] = {}
    with torch.inference_mode(False):  # inference tensors could neither be trained nor watched
        for name, change in factors.items():
            _check_free(model, layers, name)
            base = layers[name]
            if isinstance(change, Factors):
                adapted[name] = layer = (
                    LoRALinear(base, change, dropout)
                    if isinstance(base, Linear)
                    else LoRAEmbedding(base, change)
                )
                pairs += layer.lora_a, layer.lora_b
                continue
            if id(change) not in matrices:
                device = next(base.parameters()).device
                matrices[id(change)] = nn.Parameter(change.to(device, copy=True).contiguous())
            adapted[name] = (
                RetrainedLinear(base, matrices[id(change)])
                if isinstance(base, Linear)
                else RetrainedEmbedding(base, matrices[id(change)])
            )
    for name, module in adapted.items():
        model.set_submodule(name, module)
    return [*pairs, *matrices.values()]


def detach_lora(model: nn.Module) -> None:
    """Remove every adapter, which leaves the model as it was before."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Adapted):
            model.set_submodule(name, layer.base)


def _check_free(model: nn.Module, layers: Mapping[str, nn.Module], name: str) -> None:
    if isinstance(layers[name], Adapted):
        raise StateError(f"{name} already has an adapter; call detach_lora first")
    if model.get_submodule(name) is not layers[name]:
        raise StateError(f"{name} already has an adapter of PEFT's; unload that first")


def _as_floats(layer: Linear | Embedding) -> Tensor:
    if isinstance(layer, PackedLinear | PackedEmbedding):
        return layer.dequantize()
    scale = getattr(layer, "scale", None)
    return layer.get_parameter("weight").detach().float() * (1 if scale is None else float(scale))


def _matching(
    layers: dict[str, Linear | Embedding], targets: str | Iterable[str] | None
) -> dict[str, Linear | Embedding]:
    if targets is None:
        usual = {name: each for name, each in layers.items() if not _ON_REQUEST.search(name)}
        return _matching(usual, "blk.*")
    linears = [name for name, layer in layers.items() if isinstance(layer, Linear)]
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        found = {name for name in linears if fnmatchcase(f".{name}", f"*.{target}")}
        found |= layers.keys() & {target}
        if not found:
            kinds = dict.fromkeys(name.rpartition(".")[2] for name in linears)
            raise InvalidInputError(
                f"the pattern {target!r} matches no linear layer; "
                f"their names end in {', '.join(kinds)}"
            )
        chosen |= found
    if not chosen:
        raise InvalidInputError("targets must hold at least one pattern")
    return {name: layer for name, layer in layers.items() if name in chosen}
