"""The leaf modules that hold weights."""

import warnings
from collections.abc import Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from ailia_kernels import Norm, Packed, Weight, exact, ops, reference
from ailia_kernels.exact import is_traced, uncompiled
from ailia_kernels.torch_internals import StateDictModule, is_transformed
from ailia_loaders.gguf.watch import FileWatch
from ailia_py.errors import InvalidInputError, UnsupportedError

from .packed_bytes import guard

__all__ = [
    "KernelModule",
    "MappedEmbedding",
    "NarrowLinear",
    "PackedEmbedding",
    "PackedLinear",
    "PackedMatrix",
    "RMSNorm",
    "StoredLinear",
    "frozen",
    "is_untracked",
    "plain_linear",
    "refuse_tracing",
    "stored_weight",
]

_FEW_ROWS = 8  # up to which a product takes no longer than reading the weight


def frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


def stored_weight(layer: nn.Module) -> Tensor | None:
    """The parameter `weight`, which tied layers share. See `PackedMatrix.stored`."""
    return dict(layer.named_parameters(recurse=False)).get("weight")


def plain_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = weight if isinstance(weight, nn.Parameter) else frozen(weight)
    if bias is not None:
        layer.bias = frozen(bias)
    return layer


@uncompiled  # or the compiler would swallow the error, and go on into the kernels
def refuse_tracing() -> NoReturn:
    raise UnsupportedError(
        "torch.func, forward-mode autodiff and torch.compile cannot see into the kernels; load a "
        'model with exact=True, and a projector with weights="float32"'
    )


def _is_followed(x: Tensor) -> bool:
    return torch.compiler.is_dynamo_compiling() or is_transformed(x)


def is_untracked(*tensors: Tensor | None) -> bool:
    """Whether neither autograd nor a transform follows them, so that a kernel may read them."""
    wanted = any(x is not None and x.requires_grad for x in tensors)
    return not (is_traced() or (wanted and torch.is_grad_enabled()))


class KernelModule(nn.Module):
    """Computes with a kernel, unless it is part of an exact model."""

    exact = False


class RMSNorm(KernelModule):
    def __init__(self, weight: Tensor | None, eps: float) -> None:
        super().__init__()
        self.weight = None if weight is None else frozen(weight)
        self.eps = eps

    @property
    def operand(self) -> Norm:
        return Norm(self.weight, self.eps)

    def forward(self, x: Tensor) -> Tensor:
        trained = self.weight is not None and self.weight.requires_grad
        tracked = torch.is_grad_enabled() and (x.requires_grad or trained)
        if tracked or self.exact or is_traced():
            return reference.rms_norm(x, self.operand)
        return ops.rms_norm(x, self.operand)

    def extra_repr(self) -> str:
        return f"{'no weight' if self.weight is None else len(self.weight)}, eps={self.eps:.0e}"


class PackedMatrix(StateDictModule, KernelModule):
    def __init__(self, packed: Packed) -> None:
        super().__init__()
        # A parameter, unlike a buffer, stays tied to the output head when the model moves.
        self.weight = packed.data if isinstance(packed.data, nn.Parameter) else frozen(packed.data)
        self.quantization = packed.type
        self.shape = packed.shape
        self.tile_rows = packed.tile_rows
        self._stored_shape = packed.data.shape
        guard(self.weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        guard(self.stored)

    @property
    def stored(self) -> Tensor:
        """The bytes. They are `weight` too, except in `standard_layers.py`."""
        return cast(Tensor, self._parameters["weight"])

    @property
    def packed(self) -> Packed:
        stored = self.stored
        if stored.shape != self._stored_shape or stored.dtype != torch.uint8:
            raise InvalidInputError(
                f"the weight of a packed {self.quantization.name} layer was replaced by one of "
                "another size or type; replace the layer, for instance with its dequantized()"
            )
        return Packed(stored, self.quantization, self.shape, self.tile_rows)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The matrix as floats."""
        return ops.dequantize(self.packed, dtype)

    def before_saving(self, metadata: dict[str, Any]) -> None:
        metadata["quantization"] = self.quantization.name

    def before_loading(self, metadata: dict[str, Any]) -> str | None:
        # Q4_0 and Q4_K take the same number of bytes, so the shape alone would let one through.
        saved, own = metadata.get("quantization"), self.quantization.name
        if saved is None:
            problem = "the state does not name the quantization type of its packed weights"
            warnings.warn(f"{problem}; they are taken to be this model's", RuntimeWarning, 1)
        if saved in (None, own):
            return None
        return f"weight is {saved} in the state, and {own} in this model"


class StoredLinear(KernelModule):
    """A linear layer whose weight keeps the file's values, so that its scale stays beside it."""

    bias: nn.Parameter | None
    scale: nn.Parameter | None  # one number that multiplies the product, before the bias

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "scale"):  # an older pickle
            self.scale = None

    def finish(self, product: Tensor) -> Tensor:
        """The layer's output, from its input's product with `weight`."""
        product = product if self.scale is None else product * self.scale
        return product if self.bias is None else product + self.bias

    def _product(self, x: Tensor, weight: Weight) -> Tensor:
        if self.exact:
            return exact.linear(x, weight)
        if _is_followed(x):
            refuse_tracing()
        return ops.linear(x, weight)

    def _hold(self, bias: Tensor | None, scale: Tensor | None) -> None:
        self.bias = None if bias is None else frozen(bias)
        self.scale = None if scale is None else frozen(scale)

    def _scaled(self, matrix: Tensor) -> Tensor:
        return matrix if self.scale is None else matrix.mul_(self.scale.detach())


class PackedLinear(PackedMatrix, StoredLinear):
    """A linear layer that multiplies by its quantized bytes. Gradients reach its input."""

    def __init__(
        self, packed: Packed, bias: Tensor | None = None, scale: Tensor | None = None
    ) -> None:
        super().__init__(packed)
        self.out_features, self.in_features = packed.shape
        self._hold(bias, scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self._product(x, self.packed))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The matrix as floats, times its scale."""
        return self._scaled(super().dequantize(dtype))

    def dequantized(self, dtype: torch.dtype = torch.float32) -> nn.Linear:
        """An `nn.Linear` that can take this layer's place."""
        return plain_linear(self.dequantize(dtype), self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.quantization.name}"


class PackedEmbedding(PackedMatrix):
    """A table that dequantizes the rows asked for, to float32."""

    def forward(self, ids: Tensor) -> Tensor:
        table = self.packed
        if table.data.is_cpu and not ids.is_cpu:
            return self.forward(ids.cpu()).to(ids.device)
        lookup = exact.lookup if self.exact or is_traced() else ops.lookup
        return lookup(table, ids.reshape(-1)).view(*ids.shape, self.shape[1])

    def dequantized(self, dtype: torch.dtype = torch.float32) -> nn.Embedding:
        """An `nn.Embedding` that can take this table's place."""
        return nn.Embedding.from_pretrained(self.dequantize(dtype))

    def extra_repr(self) -> str:
        return f"{self.shape[0]} x {self.shape[1]}, {self.quantization.name}"


class MappedEmbedding(PackedEmbedding):
    """A table whose bytes are still the file's, and so must not be read once that has changed."""

    def __init__(self, packed: Packed, watches: Sequence[FileWatch]) -> None:
        super().__init__(packed)
        self._watches = watches

    def __getstate__(self) -> dict[str, Any]:
        self.check_file()
        return super().__getstate__() | {"_watches": ()}  # a copy has bytes of its own

    @uncompiled
    def check_file(self) -> None:
        for watch in self._watches if self.weight.is_cpu else ():
            watch.check()

    def before_saving(self, metadata: dict[str, Any]) -> None:
        self.check_file()
        super().before_saving(metadata)

    @property
    def packed(self) -> Packed:
        self.check_file()
        return super().packed


class NarrowLinear(StoredLinear):
    """A linear layer with a 16-bit weight, whose input and output are float32."""

    allow_int16 = False  # in an encoder: its products may be made in 16-bit integers

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, scale: Tensor | None = None
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.weight = weight if isinstance(weight, nn.Parameter) else frozen(weight)
        self._hold(bias, scale)

    def forward(self, x: Tensor) -> Tensor:
        if self.allow_int16 and self._suits_int16(x):
            rows = ops.encoder_linear(x.flatten(0, -2), self.weight, self.bias)
            return rows.unflatten(0, x.shape[:-1])
        if self.weight.requires_grad or _is_followed(self.weight):
            product = nn.functional.linear(x, self.weight.to(x.dtype))
        else:
            product = self._product(x, self.weight)
        return self.finish(product)

    def _suits_int16(self, x: Tensor) -> bool:
        return (
            not self.exact
            and self.scale is None
            and is_untracked(x, self.weight, self.bias)
            and x.dtype == torch.float32
            and x.numel() > _FEW_ROWS * self.in_features
            and ops.fast_int16(x.device)
        )

    def dequantized(self, dtype: torch.dtype = torch.float32) -> nn.Linear:
        """An `nn.Linear` that can take this layer's place."""
        return plain_linear(self._scaled(self.weight.to(dtype, copy=True)), self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.weight.dtype}"
