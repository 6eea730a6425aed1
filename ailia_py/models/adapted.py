"""The modules that stand in for a layer while it has an adapter. Each keeps the layer as `base`."""

from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ailia_kernels import LowRank

from .layers import NarrowLinear, PackedEmbedding, PackedLinear, frozen

__all__ = [
    "VOCABULARY_LAYERS",
    "Adapted",
    "Adapter",
    "Embedding",
    "Factors",
    "Linear",
    "LoRAEmbedding",
    "LoRALinear",
    "RetrainedEmbedding",
    "RetrainedLinear",
    "matrix_shape",
    "sides",
]

VOCABULARY_LAYERS = ("token_embd", "output")  # the two that an adapter may retrain whole


class Factors(NamedTuple):
    """The change `scale * b @ a` to one matrix. An embedding's inputs are the tokens."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


# By layer: a low-rank change, or the retrained matrix [tokens, width] that replaces its own.
Adapter: TypeAlias = dict[str, Factors | Tensor]


class _LoRA(nn.Module):
    def __init__(self, base: nn.Module, factors: Factors) -> None:
        super().__init__()
        self.base = base
        device = next(base.parameters()).device
        self.lora_a, self.lora_b = (
            nn.Parameter(factor.to(device, torch.float32, copy=True).contiguous())
            for factor in (factors.a, factors.b)
        )
        # A parameter, so that an engine notices when it changes.
        self.scale = frozen(torch.tensor(float(factors.scale), device=device))
        self.training = base.training

    @property
    def factors(self) -> Factors:
        a, b = (factor.detach().float().cpu() for factor in (self.lora_a, self.lora_b))
        return Factors(a, b, float(self.scale))

    def extra_repr(self) -> str:
        return f"rank={len(self.lora_a)}, scale={float(self.scale):.3g}"


class LoRALinear(_LoRA):
    """`base(x) + scale * x @ lora_a.T @ lora_b.T`. Dropout acts after `model.train()`."""

    def __init__(self, base: "Linear", factors: Factors, dropout: float = 0.0) -> None:
        super().__init__(base, factors)
        self.dropout = dropout
        self.in_features: int = base.in_features
        self.out_features: int = base.out_features

    @property
    def operand(self) -> LowRank:
        """The parameters themselves, so that a kernel sees every change to them."""
        return LowRank(self.lora_a, self.lora_b, self.scale)

    def forward(self, x: Tensor) -> Tensor:
        product = self.base(x)
        dropped = F.dropout(x.to(self.lora_a.dtype), self.dropout, self.training)
        change = F.linear(F.linear(dropped, self.lora_a) * self.scale, self.lora_b)
        return product + change.to(product.dtype)


class LoRAEmbedding(_LoRA):
    """`base(ids) + scale * lora_a.T[ids] @ lora_b.T`. As in PEFT, it has no dropout."""

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.base(ids)
        narrow = F.embedding(ids.to(self.lora_a.device), self.lora_a.T)
        return rows + F.linear(narrow * self.scale, self.lora_b).to(rows)


class RetrainedLinear(NarrowLinear):
    """A head with another `weight`, of any float type."""

    def __init__(self, base: "Linear", weight: nn.Parameter) -> None:
        super().__init__(weight, getattr(base, "bias", None))
        self.base = base
        self.exact = getattr(base, "exact", False)
        self.training = base.training


class RetrainedEmbedding(nn.Module):
    """A table with another `weight`, of any float type."""

    def __init__(self, base: "Embedding", weight: nn.Parameter) -> None:
        super().__init__()
        self.base, self.weight = base, weight
        self.training = base.training

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids.to(self.weight.device), self.weight).to(ids.device)

    def extra_repr(self) -> str:
        return f"{len(self.weight)} x {self.weight.shape[1]}, {self.weight.dtype}"


Linear = PackedLinear | NarrowLinear | nn.Linear | LoRALinear
Embedding = PackedEmbedding | nn.Embedding | LoRAEmbedding | RetrainedEmbedding
Adapted = LoRALinear | LoRAEmbedding | RetrainedLinear | RetrainedEmbedding


def matrix_shape(layer: nn.Module) -> tuple[int, int]:
    """That of a linear layer's or an embedding's matrix, as a file stores it."""
    layer = layer.base if isinstance(layer, Adapted) else layer
    packed = isinstance(layer, PackedLinear | PackedEmbedding)
    rows, columns = layer.shape if packed else layer.weight.shape  # type: ignore[misc]
    return rows, columns


def sides(layer: nn.Module) -> tuple[int, int]:
    """The inputs and the outputs of `Factors` for this layer."""
    rows, columns = matrix_shape(layer)
    return (rows, columns) if isinstance(layer, Embedding) else (columns, rows)
