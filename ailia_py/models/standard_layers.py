"""Stored layers that pass for `nn.Linear` and `nn.Embedding`, as other libraries demand.

PEFT picks layers by those classes, and it and TRL take `weight` for a matrix of floats. So here
`weight` is one, which is dequantized as it is read. The parameter of that name stays packed.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ailia_kernels import ops
from ailia_kernels.torch_internals import convert_parameter_table

from .layers import NarrowLinear, PackedEmbedding, PackedLinear, PackedMatrix, frozen
from .packed_bytes import read_only, read_only_views, writes

__all__ = ["FloatWeight", "standardize"]

# These need no values.
_DESCRIBING = {
    *("__dir__", "__hash__", "__len__", "dim", "element_size", "get_device", "is_complex"),
    *("is_floating_point", "ndimension", "nelement", "numel", "size"),
}
_VIEWS = "T", "mT", "H", "mH", "real"


class FloatWeight(Tensor):
    """A packed layer's matrix. Writing to it, or training it, first unpacks the layer for good."""

    layer: Any
    stored: Tensor
    _is_param = True  # how a subclass passes for an `nn.Parameter`

    @staticmethod
    def of(layer: "_Unpackable") -> "FloatWeight":
        # Whatever reaches the memory behind PyTorch's back finds no number there.
        nothing = torch.full((), torch.nan, dtype=torch.float32, device=layer.stored.device)
        weight = nothing.expand(layer.shape).as_subclass(FloatWeight)
        weight.layer, weight.stored = layer, layer.stored
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
        own = isinstance(target, cls)
        if own and isinstance(target.layer, _Unpackable):
            if name == "detach" or (name, attribute) == ("__get__", "data"):
                return target
            if name == "data_ptr":  # which tells whether two layers are tied
                return target.layer.stored.data_ptr()
            if name in _DESCRIBING or (name == "__get__" and attribute not in _VIEWS):
                return super().__torch_function__(func, types, args, kwargs)
            if name == "__getitem__" and _picks_rows(args[1]):
                rows = target.layer.rows(args[1])
                return rows if getattr(args[1], "ndim", 0) else read_only(rows)  # a copy, or a view
            if "requires_grad" in (name.rstrip("_"), attribute):
                if not all([*args[1:], *kwargs.values()]):
                    return target
                target.layer.unpack()
            elif writes(name) or name == "__set__" or "out" in kwargs:
                target.layer.unpack()
        args, kwargs = _floats(args), {key: _floats(each) for key, each in kwargs.items()}
        result = func(*args, **kwargs)
        is_lost = own and isinstance(target.layer, _Unpackable) and args and result is not args[0]
        return read_only_views(result, args[0]) if is_lost else result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return _floats(self).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _floats(self).__reduce_ex__(protocol)


def _picks_rows(index: object) -> bool:
    if isinstance(index, Tensor):
        return index.dtype in (torch.int32, torch.int64)
    return isinstance(index, slice) or type(index) is int


def _floats(value: Any) -> Any:
    if isinstance(value, FloatWeight):
        layer = value.layer
        return layer.dequantize() if isinstance(layer, _Unpackable) else layer.weight
    return type(value)(map(_floats, value)) if type(value) in (list, tuple) else value


class _Parameters(dict[str, Any]):
    """`functional_call` ends by putting back what `getattr` gave it."""

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value.stored if isinstance(value, FloatWeight) else value)


class _Unpackable(PackedMatrix):
    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return FloatWeight.of(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, FloatWeight):
            if value.layer is self:
                return
            if isinstance(value.layer, _Unpackable):
                value.layer.unpack()  # to be tied, both need the floats
            value = value.layer.weight
        if name == "weight" and isinstance(value, nn.Parameter) and value.is_floating_point():
            self.unpack()
        nn.Module.__setattr__(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """One that is copied alone is unpacked: PEFT's `modules_to_save` trains such a copy."""
        alone = not memo
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if alone:
            twin.unpack()
        return twin

    def rows(self, index: Any) -> Tensor:
        ids = torch.arange(self.shape[0], device=self.stored.device)[index]
        if not ids.numel():
            return ids.new_empty(*ids.shape, self.shape[1], dtype=torch.float32)
        rows = ops.lookup(self.packed, ids.flatten().contiguous()).view(*ids.shape, -1)
        return rows if (scale := getattr(self, "scale", None)) is None else rows * scale

    def unpack(self) -> None:
        """Become a layer with a float32 weight, in place, so that hooks and wrappers stay."""
        with torch.inference_mode(False):
            matrix = frozen(self.dequantize())
        is_table = isinstance(self, PackedEmbedding)
        self.__class__ = nn.Embedding if is_table else StandardNarrowLinear  # type: ignore[assignment]
        self._parameters = {**self._parameters, "weight": matrix}
        if not is_table:
            self.scale = None


class StandardPackedLinear(_Unpackable, PackedLinear, nn.Linear):  # type: ignore[misc, override]
    pass


class StandardPackedEmbedding(_Unpackable, PackedEmbedding, nn.Embedding):  # type: ignore[misc, override]
    pass


class StandardNarrowLinear(NarrowLinear, nn.Linear):  # type: ignore[misc]
    pass


def standardize(layer: nn.Module) -> None:
    """Give a stored layer its standard class, in place. Any other module stays as it is."""
    if type(layer) is NarrowLinear:
        if layer.scale is not None:  # a reader of `weight` would miss it
            layer.weight, layer.scale = frozen(layer.dequantized().weight), None
        layer.__class__ = StandardNarrowLinear
    elif type(layer) is PackedLinear:
        layer.__class__ = StandardPackedLinear
    elif type(layer) is PackedEmbedding:
        settings = vars(nn.Embedding(*layer.shape, device="meta")).items()
        vars(layer).update({name: value for name, value in settings if name not in vars(layer)})
        layer.__class__ = StandardPackedEmbedding
    if isinstance(layer, _Unpackable):
        convert_parameter_table(layer, _Parameters)
