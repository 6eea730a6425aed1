"""The parameter of a packed layer, which refuses edits that take its bytes for a matrix."""

from typing import Any

import torch
from torch import Tensor, nn

from ailia_kernels.torch_internals import is_in_torch_dispatch_mode, is_transforming, tree_map
from ailia_py.errors import InvalidInputError

__all__ = ["PackedBytes", "guard", "read_only", "read_only_views", "writes"]

_REFUSAL = (
    "a packed weight holds quantized bytes in tiles, not rows and columns, so it takes no "
    "arithmetic and no write to a part; replace the layer with its dequantized(), and edit that"
)
_AUGMENTED = "add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED)}
_REFUSED = (
    *("index_add_", "index_copy_", "index_fill_", "index_put_", "masked_fill_", "scatter_"),
    *("add_", "clamp_", "clip_", "div_", "neg_", "pow_", "sign_", "sub_", "tril_", "triu_"),
    *("__iadd__", "__ifloordiv__", "__ipow__", "__isub__", "__itruediv__"),
)
_TAKING_ZERO = "fill_", "mul_", "__imul__"  # bytes of zero are weights of zero


def _is_whole(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(each is ... or (isinstance(each, slice) and each == slice(None)) for each in parts)


def writes(name: str) -> bool:
    """Whether the tensor method of this name works in place."""
    return name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def read_only(part: Tensor) -> Tensor:
    """`part` of a packed weight, refusing writes."""
    return part.as_subclass(_Part)


def read_only_views(result: Any, source: Tensor | None) -> Any:
    """`result`, in which the views of `source` refuse writes, and nothing else does."""

    def checked(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        x = x.as_subclass(Tensor) if isinstance(x, _Part) else x
        if source is None or x.layout != torch.strided or is_transforming():
            return x
        # By storage, as inference mode does not record which tensors are views.
        return read_only(x) if x.untyped_storage() is source.untyped_storage() else x

    return tree_map(checked, result) if isinstance(result, tuple) else checked(result)


class _Part(Tensor):
    """Some of a weight's bytes or values, to be read."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
        if (writes(name) or "out" in kwargs) and isinstance(target, cls):
            raise InvalidInputError(_REFUSAL)
        result = super().__torch_function__(func, types, args, kwargs)
        return read_only_views(result, target if isinstance(target, cls) else None)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


class PackedBytes(nn.Parameter):
    """It may be read, zeroed or replaced whole. Operators cost what they do on any parameter."""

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

    def detach(self) -> Tensor:
        """Guarded too, since that is what `state_dict` holds."""
        plain = super().detach()
        return plain if is_in_torch_dispatch_mode() else PackedBytes(plain, requires_grad=False)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain parameter, which `torch.load` opens without trusting the file."""
        return nn.Parameter(super().detach(), requires_grad=False).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Packed bytes:\n{super().detach()!r}"


def _refuse(*_: object, **__: object) -> None:
    raise InvalidInputError(_REFUSAL)


def _zero_or_refuse(weight: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor) or value != 0:
        raise InvalidInputError(_REFUSAL)
    return weight.zero_()


for _name in (*_REFUSED, *_TAKING_ZERO):
    setattr(PackedBytes, _name, _refuse if _name in _REFUSED else _zero_or_refuse)


def guard(weight: Tensor) -> None:
    """Make it `PackedBytes` in place, so that a layer that is tied to it stays so."""
    if type(weight) is nn.Parameter and weight.dtype == torch.uint8:
        weight.__class__ = PackedBytes
