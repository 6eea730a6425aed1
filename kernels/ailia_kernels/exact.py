"""Products with stored weights that round nothing, and that PyTorch can transform and compile.

A weight is dequantized a slice at a time, in the backward pass too. That is lossless, and happens
inside two registered operators. A product is linear in its input, so each of its derivatives is
another product.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from . import ops, reference
from .operands import TILE_ROWS, ExpertStacks, Packed, Routing, Stack, Weight
from .torch_internals import is_transforming

__all__ = ["is_traced", "linear", "lookup", "mix_experts", "uncompiled"]

P = ParamSpec("P")
R = TypeVar("R")

_SLICE_ELEMENTS = 1 << 22
_FLOATS = -1  # in place of a quantization type
_FROZEN = "stacked experts have no derivative; use the weights of experts[i]"


@dataclass(frozen=True)  # not a tuple, which torch.func would take apart
class _Form:
    """How a tensor holds a matrix, in the plain numbers that an operator takes."""

    type: int
    rows: int
    columns: int
    tile_rows: int

    def __iter__(self) -> Iterator[int]:
        return iter((self.type, self.rows, self.columns, self.tile_rows))

    @classmethod
    def of(cls, weight: Weight) -> "_Form":
        if isinstance(weight, Packed):
            return cls(weight.type.value, *weight.shape, weight.tile_rows)
        return cls(_FLOATS, weight.shape[0], weight.shape[1], 1)

    def packed(self, data: Tensor) -> Packed:
        type = GGMLQuantizationType(self.type)
        return Packed(data, type, (self.rows, self.columns), self.tile_rows)

    def slices(self, data: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Runs of rows, and their values."""
        count = _SLICE_ELEMENTS // self.columns + 1
        for start in range(0, self.rows, count):
            rows = slice(start, min(start + count, self.rows))
            if self.type == _FLOATS:
                yield rows, data[rows].to(dtype)
            else:
                ids = torch.arange(rows.start, rows.stop, device=data.device)
                yield rows, ops.lookup(self.packed(data), ids).to(dtype)


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without importing the compiler, which takes seconds."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        chosen = (
            torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
        )
        return chosen(*args, **kwargs)

    return call


def is_traced() -> bool:
    """Whether a transform or the compiler is following this code, so that no kernel may run."""
    return is_transforming() or torch.compiler.is_dynamo_compiling()


def lookup(table: Packed, ids: Tensor) -> Tensor:
    """Dequantized rows: float32 [ids, columns]."""
    return torch.ops.ailia.rows(ids, table.data, list(_Form.of(table)))


def linear(x: Tensor, weight: Weight) -> Tensor:
    """Matmul of `x` [..., in] with a frozen `weight` [out, in], in the type of `x`."""
    data = weight.data if isinstance(weight, Packed) else weight
    product = _product(x.reshape(-1, x.shape[-1]), data, None, list(_Form.of(weight)), False)
    return product.reshape(*x.shape[:-1], weight.shape[0])


def mix_experts(x: Tensor, experts: ExpertStacks, routing: Routing) -> Tensor:
    """`reference.mix_experts`, with no shape that depends on the routing."""
    chosen, order = routing.chosen.sort(-1)  # the order in which the reference sums them
    picks, used = chosen.flatten(), chosen.shape[-1]

    def layer(rows: Tensor, stack: Stack) -> Tensor:
        form = [_FLOATS if stack.type is None else stack.type.value, *stack.shape, TILE_ROWS]
        product = _product(rows, stack.data, picks, form, False)
        product = product if stack.scale is None else product * stack.scale[picks, None]
        return product if stack.bias is None else product + stack.bias[picks]

    rows = x.repeat_interleave(used, 0)
    gates, values = layer(rows, experts.gate), layer(rows, experts.up)
    outputs = layer(reference.apply_gate(gates, values, experts.activation), experts.down)
    shares = routing.shares.gather(-1, order).to(x.dtype)
    first, *others = (outputs.unflatten(0, (-1, used)) * shares[..., None]).unbind(1)
    return sum(others, first)


def _product(
    x: Tensor, data: Tensor, picks: Tensor | None, form: list[int], transposed: bool
) -> Tensor:
    """Each row of `x` times the matrix in `data`, or in a stack the one that `picks` names."""
    arguments = x, data, picks, _Form(*form), transposed
    if not torch.compiler.is_dynamo_compiling():
        return _Product.apply(*arguments)
    if is_transforming():  # the compiler would trace `forward` alone, and lose the tangent
        return torch.compiler.disable(_Product.apply)(*arguments)
    return torch.ops.ailia.product(x, data, picks, form, transposed)


class _Product(torch.autograd.Function):
    """An operator can have a backward formula, but only a function can have a forward one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, data: Tensor, picks: Tensor | None, form: Any, transposed: bool) -> Any:
        return torch.ops.ailia.product(x, data, picks, list(form), transposed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, data, picks, ctx.form, ctx.transposed = inputs
        ctx.save_for_backward(data, picks)
        ctx.save_for_forward(data, picks)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[1]:
            raise NotImplementedError(_FROZEN)
        if gradient is not None:
            data, picks = ctx.saved_tensors
            gradient = _product(gradient, data, picks, ctx.form, not ctx.transposed)
        return gradient, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, of_data: Tensor | None, *_: None) -> Tensor:
        if of_data is not None:
            raise NotImplementedError(_FROZEN)
        data, picks = ctx.saved_tensors
        return _product(tangent, data, picks, ctx.form, ctx.transposed)


def _compute_rows(ids: Tensor, data: Tensor, form: list[int]) -> Tensor:
    return ops.lookup(_Form(*form).packed(data), ids)


def _empty_rows(ids: Tensor, data: Tensor, form: list[int]) -> Tensor:
    return ids.new_empty(ids.shape[0], _Form(*form).columns, dtype=torch.float32)


def _compute_product(
    x: Tensor, data: Tensor, picks: Tensor | None, form: list[int], transposed: bool
) -> Tensor:
    product = _empty_product(x, data, picks, form, transposed)
    if picks is not None:
        for number, own in enumerate(picks.argsort(stable=True).split(picks.bincount().tolist())):
            if len(own):
                product[own] = _compute_product(x[own], data[number], None, form, transposed)
    elif transposed:
        product.zero_()
        for rows, matrix in _Form(*form).slices(data, x.dtype):
            product.addmm_(x[:, rows], matrix)
    else:
        for rows, matrix in _Form(*form).slices(data, x.dtype):
            product[:, rows] = x @ matrix.T
    return product


def _empty_product(
    x: Tensor, data: Tensor, picks: Tensor | None, form: list[int], transposed: bool
) -> Tensor:
    _, rows, columns, _ = form
    return x.new_empty(x.shape[0], columns if transposed else rows)


def _define(name: str, schema: str, compute: Callable[..., Tensor], empty: Any) -> None:
    """For an operator that works row by row, and whose second argument is the weight."""

    def batched(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
        operator, size = getattr(torch.ops.ailia, name), info.batch_size

        def batch_first(index: int) -> Any:
            x, dim = arguments[index], dims[index]
            return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)

        given = {i: batch_first(i) for i, x in enumerate(arguments) if isinstance(x, Tensor)}
        if dims[1] is not None:  # an ensemble: each member has its own weight
            members = (
                [given[i][member] if i in given else x for i, x in enumerate(arguments)]
                for member in range(size)
            )
            return torch.stack([operator(*each) for each in members]), 0
        del given[1]
        flat = [given[i].flatten(0, 1) if i in given else x for i, x in enumerate(arguments)]
        return operator(*flat).unflatten(0, given[0].shape[:2]), 0

    torch.library.define(f"ailia::{name}", f"{schema} -> Tensor")
    torch.library.impl(f"ailia::{name}", "default", compute)
    torch.library.register_fake(f"ailia::{name}", empty)
    torch.library.register_vmap(f"ailia::{name}", batched)


_define("rows", "(Tensor ids, Tensor data, int[] form)", _compute_rows, _empty_rows)
_define(
    "product",
    "(Tensor x, Tensor data, Tensor? picks, int[] form, bool transposed)",
    _compute_product,
    _empty_product,
)
torch.library.register_autograd(
    "ailia::product", _Product.backward, setup_context=_Product.setup_context
)
