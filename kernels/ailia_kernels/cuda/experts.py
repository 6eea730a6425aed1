"""A mixture of experts, routed on the device. `reference.py` has the arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import reference, targets
from ..operands import Activation, ExpertStacks, Routing, Stack
from .descriptions import grids_for
from .expert_kernels import expert_product_kernel, group_kernel, route_kernel
from .graph import forbid_capture
from .launch import aligned, blocks, launch, power_of_two
from .products import DENSE_TYPES, FEW_TOKENS, product_settings, project

_PAIRS_AT_ONCE = 1024


def route(scores: Tensor, used: int, factor: float = 1, scales: Tensor | None = None) -> Routing:
    tokens, experts = scores.shape
    if not (0 < used <= experts and factor > 0 and (scales is None or scales.shape == (experts,))):
        return reference.route(scores, used, factor, scales)
    chosen, shares = (scores.new_empty(tokens, used, dtype=t) for t in (torch.int64, torch.float32))
    operands = aligned(scores), float(factor), None if scales is None else aligned(scales)
    sizes = experts, used, power_of_two(experts), power_of_two(used)
    launch(route_kernel, (tokens,), shares, chosen, *operands, *sizes, num_warps=1)
    return Routing(chosen, shares)


def mix_experts(x: Tensor, experts: ExpertStacks, routing: Routing) -> Tensor:
    """A few tokens take their experts one by one. More are grouped, for the tensor cores."""
    experts.check(x, routing)
    gate, up, down = experts.stacks
    if x.dtype not in DENSE_TYPES or (gate.type is None) != (up.type is None) or not len(x):
        forbid_capture()
        return reference.mix_experts(x, experts, routing, project)
    chosen, shares, groups = aligned(routing.chosen.long()), aligned(routing.shares.float()), None
    is_exact = all(stack.data.dtype == torch.float32 for stack in experts.stacks)
    rows = aligned(x)
    if len(x) > FEW_TOKENS and not is_exact:
        count, pairs = len(gate.data), chosen.numel()
        rows = rows.bfloat16() if targets.of(x.device).has_bfloat16 else rows
        groups = chosen.new_empty(count, 1 + pairs, dtype=torch.int32)
        launch(group_kernel, (count,), groups, chosen, pairs, _PAIRS_AT_ONCE)
    hidden = rows.new_empty(chosen.numel(), gate.shape[0])
    _multiply(hidden, rows, [gate, up], chosen, groups, activation=experts.activation)
    products = x.new_empty(*chosen.shape, x.shape[1], dtype=torch.float32)
    _multiply(products, hidden, [down], chosen, groups, shares=shares)
    return products.sum(1).to(x.dtype)


def _operands(stack: Stack) -> list[object]:
    data = stack.data.detach()
    data = (data if data.stride()[1:] == (data.shape[2], 1) else aligned(data)).view(torch.uint8)
    terms = (None if term is None else aligned(term) for term in (stack.scale, stack.bias))
    return [data, data.stride(0), *terms]


def _multiply(
    out: Tensor,
    x: Tensor,
    stacks: Sequence[Stack],
    chosen: Tensor,
    groups: Tensor | None,
    activation: Activation | None = None,
    shares: Tensor | None = None,
) -> None:
    """Fill `out` with each pair's product. `x` has a row for each token, or for each pair."""
    (rows, columns), pairs, experts = stacks[0].shape, chosen.numel(), len(stacks[0].data)
    types = [DENSE_TYPES[s.data.dtype] if s.type is None else s.type.name for s in stacks]
    kind = "dense" if stacks[0].type is None else "packed"
    all_rows = chosen.shape[1] * len(stacks) * rows  # that one token reads
    each = 1 if groups is None else 2 * blocks(pairs, experts)  # some get more than their share
    size = each, all_rows, columns
    options = product_settings(kind, size, x.device, groups is None, len(stacks) > 1)
    options.pop("PROGRAMS", None)  # the experts give enough
    launch(
        expert_product_kernel,
        (blocks(rows, options["ROWS"]) * (pairs if groups is None else experts),),
        out,
        *_operands(stacks[0]),
        *(_operands(stacks[1]) if activation else [None] * 4),
        x,
        pairs // len(x),
        chosen,
        shares,
        groups,
        pairs,
        experts,
        rows,
        columns,
        grids_for(types, x.device),
        types[0],
        types[-1],
        activation,
        **options,
    )
