"""The blocks that every decoder is written over, on tensors [batch, tokens, width].

Each has a fused form, which hands its modules' weights to a kernel, and a plain form, which
calls the modules so that hooks and gradients work. Both apply adapters.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from ailia_kernels import Activation, LayerKV, Norm, Rotation, Weight, ops, reference

from .adapted import LoRALinear
from .config import LayerConfig
from .devices import moved
from .hook_points import HookPoints, pass_through
from .layers import PackedLinear, StoredLinear
from .renamed import keeps_old_keywords
from .rotary import Rotary
from .step import ForwardContext, Step

__all__ = [
    "add_norm",
    "attention",
    "call_linear",
    "gate_values",
    "gated_mlp",
    "gated_project",
    "logits",
    "project",
    "project_and_add",
    "rotate_and_store",
]


def _weight(linear: nn.Module) -> Weight:
    return linear.packed if isinstance(linear, PackedLinear) else linear.get_parameter("weight")


def _operand(norm: nn.Module | None) -> Norm | None:
    return None if norm is None else Norm(norm.weight, norm.eps)  # type: ignore[arg-type]


def _call(module: nn.Module | None, x: Tensor) -> Tensor:
    return x if module is None else module(x)


def _bare(context: ForwardContext, *linears: nn.Module) -> bool:
    """Whether each is a product alone, so that a kernel may go straight on from it."""
    chosen = context.adapters
    return context.fused and not any(
        isinstance(linear, LoRALinear)
        or linear.bias is not None
        or (isinstance(linear, StoredLinear) and linear.scale is not None)
        or (chosen is not None and chosen.changes(linear))
        for linear in linears
    )


def _finish(linear: nn.Module, product: Tensor) -> Tensor:
    if isinstance(linear, StoredLinear):
        return linear.finish(product)
    return product if linear.bias is None else product + cast(Tensor, linear.bias)


def _products(rows: Tensor, linears: Sequence[nn.Module], norm: Norm | None) -> list[Tensor]:
    """Fused, with the adapters that are attached."""
    adapters = {i: each for i, each in enumerate(linears) if isinstance(each, LoRALinear)}
    if not adapters:
        products = ops.project(rows, [_weight(each) for each in linears], norm)
        return list(map(_finish, linears, products))
    bases = [adapters[i].base if i in adapters else each for i, each in enumerate(linears)]
    products, changes = _products(rows, bases, norm), [each.operand for each in adapters.values()]
    ops.add_low_rank([products[i] for i in adapters], rows, changes, None, norm)
    return products


def call_linear(context: ForwardContext, linear: nn.Module, x: Tensor) -> Tensor:
    """`linear(x)` by its module, with the adapters that the tokens have chosen."""
    product = linear(x)
    if (chosen := context.adapters) is None or not chosen.changes(linear):
        return product
    rows = product[0].clone()  # a hook may keep the product
    return chosen.add_to([rows], x[0], [linear], exact=context.exact)[0][None]


@keeps_old_keywords
def project(
    context: ForwardContext, x: Tensor, linears: Sequence[nn.Module], norm: nn.Module | None = None
) -> list[Tensor]:
    """`linear(norm(x))` for each of `linears`."""
    if not context.fused:
        x = _call(norm, x)
        return [call_linear(context, linear, x) for linear in linears]
    rows, operand = x.flatten(0, 1), _operand(norm)
    products = _products(rows, linears, operand)
    if context.adapters is not None:
        products = context.adapters.add_to(products, rows, linears, operand)
    return [product.unflatten(0, x.shape[:2]) for product in products]


@keeps_old_keywords
def gated_mlp(
    context: ForwardContext,
    x: Tensor,
    norm: nn.Module | None,
    gate: nn.Module,
    up: nn.Module,
    down: nn.Module,
    activation: Activation,
) -> Tensor:
    """`down(activation(gate(h)) * up(h))`, where `h` is `norm(x)`."""
    return project(context, gated_project(context, x, norm, gate, up, activation), [down])[0]


def gated_project(
    context: ForwardContext,
    x: Tensor,
    norm: nn.Module | None,
    gate: nn.Module,
    up: nn.Module,
    activation: Activation,
) -> Tensor:
    """The first half of `gated_mlp`."""
    if _bare(context, gate, up):
        rows = x.flatten(0, 1)
        hidden = ops.gated_project(rows, _weight(gate), _weight(up), activation, _operand(norm))
        return hidden.unflatten(0, x.shape[:2])
    gates, values = project(context, x, [gate, up], norm)
    return (ops if context.fused else reference).apply_gate(gates, values, activation)


@keeps_old_keywords
def gate_values(
    context: ForwardContext, x: Tensor, gate: nn.Module, values: Tensor, activation: Activation
) -> Tensor:
    """`activation(gate(x)) * values`."""
    if _bare(context, gate):
        gated = ops.gate_values(x.flatten(0, 1), _weight(gate), values.flatten(0, 1), activation)
        return gated.unflatten(0, x.shape[:2])
    [gates] = project(context, x, [gate])
    return (ops if context.fused else reference).apply_gate(gates, values, activation)


@keeps_old_keywords
def add_norm(
    context: ForwardContext,
    residual: Tensor,
    x: Tensor,
    norm: nn.Module | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """(residual + norm(x)) * scale."""
    if context.fused:
        return ops.add_norm(residual, x, _operand(norm), scale)
    return reference.add_norm(residual, _call(norm, x), None, scale)


def project_and_add(
    context: ForwardContext,
    residual: Tensor,
    x: Tensor,
    linear: nn.Module,
    norm: nn.Module | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """(residual + norm(linear(x))) * scale."""
    if _bare(context, linear):
        rows = residual.flatten(0, 1), x.flatten(0, 1)
        total = ops.project_and_add(*rows, _weight(linear), _operand(norm), scale)
        return total.unflatten(0, x.shape[:2])
    return add_norm(context, residual, project(context, x, [linear])[0], norm, scale)


@keeps_old_keywords
def logits(context: ForwardContext, x: Tensor, head: nn.Module, cap: float) -> Tensor:
    """`head(x)` in float32, squashed to within `cap` unless that is 0."""
    if _bare(context, head):
        return ops.capped_project(x.flatten(0, 1), _weight(head), cap).unflatten(0, x.shape[:2])
    return reference.soft_cap(project(context, x, [head])[0].float(), cap)


def rotate_and_store(
    step: Step,
    layer: LayerConfig,
    rotation: Rotation,
    projections: Sequence[Tensor],
    norms: Sequence[nn.Module | None],
) -> Tensor:
    """The first half of fused attention. Returns the queries [tokens, heads, head size]."""
    operands = _head_operands(step, layer, rotation, projections, norms)
    return ops.rotate_and_store(*operands, step.places)


def _head_operands(
    step: Step,
    layer: LayerConfig,
    rotation: Rotation,
    projections: Sequence[Tensor],
    norms: Sequence[nn.Module | None],
) -> tuple[list[Tensor], list[Norm | None], Rotation, LayerKV]:
    heads = [x[0].unflatten(-1, (-1, layer.head_size)) for x in projections]
    rotation = Rotation(rotation.cos[0], rotation.sin[0], rotation.interleaved)
    return heads, [_operand(norm) for norm in norms], rotation, step.cache[layer.cache_layer]


@keeps_old_keywords
def attention(
    context: ForwardContext,
    layer: LayerConfig,
    rotary: Rotary,
    projections: Sequence[Tensor],
    weights_seen: HookPoints | nn.Module,
    norms: Sequence[nn.Module | None] = (None, None, None),
    sinks: Tensor | None = None,
) -> Tensor:
    """Head norms, rotary, cache write and attention.

    `projections` are queries, keys and values, or only queries in a layer that shares a cache.
    `weights_seen` is the block's `hook_points`, or a module for the attention weights alone.
    Scores and weights are computed only if one is watched, or the pass is exact: PyTorch's fused
    attention has no forward-mode derivative.
    `norms` are the projections' head norms, and `layer` is the calling block's.
    `sinks` has a score for each head, which takes part of its attention and gives nothing.
    """
    layer = context.claim_cache(layer, writes=len(projections) > 1)
    queries = projections[0]
    if len(projections) == 1 and (owner := context.cache_device(layer)) != queries.device:
        # The cache is far larger than the queries, so they go to it.
        sent = _call(norms[0], queries.unflatten(-1, (-1, layer.head_size))).flatten(2).to(owner)
        there, sinks = context.on(owner), moved(sinks, owner)
        return attention(there, layer, rotary, [sent], weights_seen, sinks=sinks).to(queries.device)
    norms, rotation, step = norms[: len(projections)], context.rotation(rotary), context.step
    if context.fused and step is not None:
        operands = _head_operands(step, layer, rotation, projections, norms)
        mixed = ops.rotary_attention(*operands, context.places(step, layer), layer.scoring, sinks)
        return mixed.flatten(1)[None]

    heads = [x.unflatten(-1, (-1, layer.head_size)) for x in projections]
    points = (
        weights_seen if isinstance(weights_seen, HookPoints) else HookPoints(weights=weights_seen)
    )
    observe = points.observer(always=context.exact)
    queries, *own = (_call(norm, x) for norm, x in zip(norms, heads, strict=True))
    queries = pass_through(points.queries, reference.rotate(queries, rotation))
    if own:
        own[0] = pass_through(points.keys, reference.rotate(own[0], rotation))
    if step is not None:
        cache = step.cache[layer.cache_layer]
        if own:
            reference.store(own[0][0], own[1][0], cache, step.places)
        tracked = any(x.requires_grad for x in (queries, *own)) or (
            sinks is not None and sinks.requires_grad and torch.is_grad_enabled()
        )
        attend = reference.cached_attention if tracked or context.exact else ops.cached_attention
        places = context.places(step, layer)
        return attend(queries[0], cache, places, layer.scoring, observe, sinks).flatten(1)[None]
    if own:
        context.keep(layer, *own)
    keys, values = context.keys_and_values[layer.cache_layer]
    visible = context.visible(layer)
    mixed = reference.attend(
        queries.transpose(1, 2), keys, values, visible, layer.scoring, observe, sinks
    )
    return mixed.transpose(1, 2).flatten(2)
