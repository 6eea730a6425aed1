"""The leaf modules that hold weights."""

from typing import Any

import torch
from torch import Tensor, nn

from ailia_kernels import Norm, Packed, ops, reference
from ailia_kernels.torch_internals import StateDictModule
from ailia_py.errors import InvalidInputError

__all__ = ["NarrowLinear", "PackedEmbedding", "PackedLinear", "RMSNorm", "frozen", "plain_linear"]


def frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


def plain_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = weight if isinstance(weight, nn.Parameter) else frozen(weight)
    if bias is not None:
        layer.bias = frozen(bias)
    return layer


class RMSNorm(nn.Module):
    def __init__(self, weight: Tensor | None, eps: float) -> None:
        super().__init__()
        self.weight = None if weight is None else frozen(weight)
        self.eps = eps

    @property
    def operand(self) -> Norm:
        return Norm(self.weight, self.eps)

    def forward(self, x: Tensor) -> Tensor:
        trained = self.weight is not None and self.weight.requires_grad
        if torch.is_grad_enabled() and (x.requires_grad or trained):
            return reference.rms_norm(x, self.operand)
        return ops.rms_norm(x, self.operand)

    def extra_repr(self) -> str:
        return f"{'no weight' if self.weight is None else len(self.weight)}, eps={self.eps:.0e}"


class _PackedMatrix(StateDictModule):
    def __init__(self, packed: Packed) -> None:
        super().__init__()
        # A parameter, unlike a buffer, stays tied to the output head when the model moves.
        self.weight = packed.data if isinstance(packed.data, nn.Parameter) else frozen(packed.data)
        self.quantization = packed.type
        self.shape = packed.shape
        self.tile_rows = packed.tile_rows
        self._stored_shape = packed.data.shape

    @property
    def packed(self) -> Packed:
        if self.weight.shape != self._stored_shape or self.weight.dtype != torch.uint8:
            raise InvalidInputError(
                f"the weight of a packed {self.quantization.name} layer was replaced by one of "
                "another size or type; replace the layer, for instance with its dequantized()"
            )
        return Packed(self.weight, self.quantization, self.shape, self.tile_rows)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The matrix as floats."""
        return ops.dequantize(self.packed, dtype)

    def before_saving(self, metadata: dict[str, Any]) -> None:
        metadata["quantization"] = self.quantization.name

    def before_loading(self, metadata: dict[str, Any]) -> str | None:
        # Q4_0 and Q4_K take the same number of bytes, so the shape alone would let one through.
        saved, own = metadata.get("quantization"), self.quantization.name
        if saved in (None, own):
            return None
        return f"weight is {saved} in the state, and {own} in this model"


class PackedLinear(_PackedMatrix):
    """A linear layer that multiplies by its quantized bytes. Gradients reach its input."""

    def __init__(self, packed: Packed, bias: Tensor | None = None) -> None:
        super().__init__(packed)
        self.out_features, self.in_features = packed.shape
        self.bias = None if bias is None else frozen(bias)

    def forward(self, x: Tensor) -> Tensor:
        product = ops.linear(x, self.packed)
        return product if self.bias is None else product + self.bias

    def dequantized(self, dtype: torch.dtype = torch.float32) -> nn.Linear:
        """An `nn.Linear` that can take this layer's place."""
        return plain_linear(self.dequantize(dtype), self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.quantization.name}"


class PackedEmbedding(_PackedMatrix):
    """A table that dequantizes the rows asked for, to float32."""

    def forward(self, ids: Tensor) -> Tensor:
        return ops.lookup(self.packed, ids.reshape(-1)).view(*ids.shape, self.shape[1])

    def dequantized(self, dtype: torch.dtype = torch.float32) -> nn.Embedding:
        """An `nn.Embedding` that can take this table's place."""
        return nn.Embedding.from_pretrained(self.dequantize(dtype))

    def extra_repr(self) -> str:
        return f"{self.shape[0]} x {self.shape[1]}, {self.quantization.name}"


class NarrowLinear(nn.Module):
    """A linear layer with a 16-bit weight, whose input and output are float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = weight if isinstance(weight, nn.Parameter) else frozen(weight)
        self.bias = None if bias is None else frozen(bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.requires_grad:
            product = nn.functional.linear(x, self.weight.to(x.dtype))
        else:
            product = ops.linear(x, self.weight)
        return product if self.bias is None else product + self.bias

    def dequantized(self, dtype: torch.dtype = torch.float32) -> nn.Linear:
        """An `nn.Linear` that can take this layer's place."""
        return plain_linear(self.weight.to(dtype, copy=True), self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.weight.dtype}"
