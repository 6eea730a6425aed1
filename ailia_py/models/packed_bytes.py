"""The parameter of a packed layer, which refuses edits that take its bytes for a matrix."""

from typing import Any

import torch
from torch import Tensor, nn

from ailia_kernels.torch_internals import is_in_torch_dispatch_mode
from ailia_py.errors import InvalidInputError

__all__ = ["PackedBytes", "guard", "read_only", "writes"]

_REFUSAL = (
    "a packed weight holds quantized bytes in tiles, not rows and columns, so writing to a part "
    "of it would change other weights; replace the layer with its dequantized(), and edit that"
)
_AUGMENTED = "add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED)}
_INDEXED_WRITES = "index_add_", "index_copy_", "index_fill_", "index_put_", "scatter_"


def _is_whole(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(each is ... or (isinstance(each, slice) and each == slice(None)) for each in parts)


def writes(name: str) -> bool:
    """Whether the tensor method of this name works in place."""
    return name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def read_only(part: Tensor) -> Tensor:
    """`part` of a packed weight, refusing writes."""
    return part.as_subclass(_Part)


class _Part(Tensor):
    """Some of a weight's bytes or values, to be read."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if writes(name) and isinstance(args[0] if args else kwargs.get("tensor"), cls):
            raise InvalidInputError(_REFUSAL)
        result = super().__torch_function__(func, types, args, kwargs)
        is_copy = isinstance(result, cls) and name not in ("__getitem__", "__get__", "detach")
        return result.as_subclass(Tensor) if is_copy else result


class PackedBytes(nn.Parameter):
    """It may be read, and written as a whole. Operators cost what they do on any parameter."""

    def __getitem__(self, index: Any) -> Tensor:
        return self if _is_whole(index) else read_only(super().__getitem__(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        if not _is_whole(index):
            raise InvalidInputError(_REFUSAL)
        super().__setitem__(index, value)

    @property
    def data(self) -> Tensor:
        plain = super().data  # which is what the compiler's own checks expect
        return plain if is_in_torch_dispatch_mode() else PackedBytes(plain, requires_grad=False)

    @data.setter
    def data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain parameter, which `torch.load` opens without trusting the file."""
        return nn.Parameter(self.detach(), requires_grad=False).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Packed bytes:\n{self.detach()!r}"


def _refuse(*_: object, **__: object) -> None:
    raise InvalidInputError(_REFUSAL)


for _name in _INDEXED_WRITES:
    setattr(PackedBytes, _name, _refuse)


def guard(weight: Tensor) -> None:
    """Make it `PackedBytes` in place, so that a layer that is tied to it stays so."""
    if type(weight) is nn.Parameter and weight.dtype == torch.uint8:
        weight.__class__ = PackedBytes
