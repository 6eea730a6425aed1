"""A mixture of experts: small gated MLPs, of which each token uses a few."""

from collections.abc import Callable
from typing import Any, Self

import torch
from gguf import ExpertGatingFuncType
from torch import Tensor, nn

from ailia_kernels import Activation, ExpertStacks, Routing, Stack, exact, ops, reference
from ailia_kernels.exact import uncompiled
from ailia_kernels.torch_internals import has_global_hooks, without_buffers, without_children
from ailia_py.errors import InvalidInputError

from .blocks import gated_mlp, project
from .config import Hyperparameters
from .convolution import wants_gradient
from .layers import KernelModule, NarrowLinear, PackedLinear, frozen, plain_linear
from .lazy_list import LazyList
from .renamed import keeps_old_keywords
from .step import ForwardContext
from .weights import Weights

__all__ = [
    "Expert",
    "Experts",
    "check_scores",
    "mix_experts",
    "read_expert_counts",
    "read_experts",
    "route",
    "routed_mlp",
]

_ROLES = ("gate", "up", "down")
_PARTS = {"weight": "data", "bias": "bias", "scale": "scale"}  # in a layer, and in a `Stack`


@keeps_old_keywords
class Expert(nn.Module):
    """Sees only the tokens that are routed to it, as a batch of one."""

    def __init__(
        self, gate: nn.Module, up: nn.Module, down: nn.Module, activation: Activation
    ) -> None:
        super().__init__()
        self.ffn_gate, self.ffn_up, self.ffn_down = gate, up, down
        self.activation: Activation = activation

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return gated_mlp(
            context, x, None, self.ffn_gate, self.ffn_up, self.ffn_down, self.activation
        )


class Experts(LazyList, KernelModule):
    """A block's experts, held as three stacks of matrices. `experts[e]` is an `Expert`.

    Its weights are views of the stacks, so writing to them in place reaches the kernels.
    """

    _activation: Activation
    _layouts: list[tuple[Any, tuple[int, int], bool]]  # type, shape, and whether an `nn.Linear`

    @classmethod
    def of(cls, stacks: ExpertStacks, dtype: torch.dtype) -> Self:
        """`dtype` is that of the activations."""
        experts = cls()
        experts.size, experts._activation = len(stacks.gate.data), stacks.activation
        experts._layouts = [(s.type, s.shape, s.data.dtype == dtype) for s in stacks.stacks]
        for role, stack in zip(_ROLES, stacks.stacks, strict=True):
            for part in _PARTS.values():  # a `state_dict` has them expert by expert
                experts.register_buffer(f"{role}_{part}", getattr(stack, part), persistent=False)
        return experts

    @property
    def stacks(self) -> ExpertStacks:
        gate, up, down = (
            Stack(getattr(self, f"{role}_data"), type, shape, *self._terms(role))
            for role, (type, shape, _) in zip(_ROLES, self._layouts, strict=True)
        )
        return ExpertStacks(gate, up, down, self._activation)

    def _terms(self, role: str) -> tuple[Tensor | None, Tensor | None]:
        return getattr(self, f"{role}_bias"), getattr(self, f"{role}_scale")

    def make(self, index: int) -> Expert:
        layers: list[nn.Module] = []
        for stack, (_, _, is_plain) in zip(self.stacks.stacks, self._layouts, strict=True):
            layer: nn.Module
            if isinstance(matrix := stack.matrix(index), Tensor):
                layer = plain_linear(matrix) if is_plain else NarrowLinear(matrix)
            else:
                layer = PackedLinear(matrix)
            if self.exact and isinstance(layer, KernelModule):
                layer.exact = True
            layers.append(_point_at(layer, stack, index))
        return Expert(layers[0], layers[1], layers[2], self._activation)

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> bool:
        stacks = dict(self.named_buffers(recurse=False))
        if all(convert(empty := each[:0]) is empty for each in stacks.values()):
            return self.is_closed  # nothing moves, unless an expert has tensors of its own
        self.close()
        if not self.is_as_made():
            self.size, self._opened = 0, None  # an ordinary list from now on
            for name in stacks:
                delattr(self, name)
            return False
        for name, each in stacks.items():
            setattr(self, name, convert(each))
        if not self.is_closed:
            self._point_experts_at_stacks()
            self.note_as_made()
        return True

    def _point_experts_at_stacks(self) -> None:
        for index, expert in enumerate(self):
            for layer, stack in zip(expert.children(), self.stacks.stacks, strict=True):
                _point_at(layer, stack, index)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has either the stacks or the experts, which would no longer share memory."""
        state = super().__getstate__() | {"_opened": None}
        if self.is_as_made():
            return without_children(state)
        return without_buffers(state) | {"size": 0}


def _point_at(layer: nn.Module, stack: Stack, index: int) -> nn.Module:
    """Give `layer` one expert's part of `stack` as its parameters."""
    for name, part in _PARTS.items():
        if (whole := getattr(stack, part)) is not None:
            if getattr(layer, name) is None:
                setattr(layer, name, frozen(whole[index]))  # it shares the stack's count of writes
            getattr(layer, name).data = _with_own_storage(whole[index])
    return layer


def _with_own_storage(view: Tensor) -> Tensor:
    """The same memory, in a form that is saved without the rest of the stack."""
    if view.is_meta:
        return view
    start = view.storage_offset() * view.itemsize
    storage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def read_expert_counts(hparams: Hyperparameters) -> tuple[int, int]:
    """How many experts a block has, and how many of them a token uses."""
    count, used = hparams.count("expert_count"), hparams.count("expert_used_count")
    if used > count:
        raise hparams.broken("expert_used_count", f"{used}, of {count} experts")
    # The values that describe what `route` does.
    hparams.accept("expert_gating_func", ExpertGatingFuncType.SOFTMAX)
    hparams.accept("expert_weights_norm", True)
    hparams.accept("expert_weights_scale", 0, 1)
    for key in ("expert_group_count", "expert_group_used_count"):
        hparams.accept(key, 0, 1)
    return count, used


def read_experts(
    weights: Weights, count: int, hidden: int, width: int, activation: Activation
) -> Experts:
    """`count` experts from a block's `ffn_*_exps`, with the biases and scales that it has."""
    weights = weights.placed("experts")
    if "ffn_gate_up_exps.weight" in weights:
        gate, up = weights.stacks("ffn_gate_up_exps", (count, hidden, width), fused=2)
    else:
        [gate], [up] = (weights.stacks(f"ffn_{r}_exps", (count, hidden, width)) for r in _ROLES[:2])
    [down] = weights.stacks("ffn_down_exps", (count, width, hidden))
    return Experts.of(ExpertStacks(gate, up, down, activation), weights.dtype)


@uncompiled
def check_scores(scores: Tensor, experts: nn.ModuleList) -> None:
    """Deleting an expert renumbers the others, which would then get the wrong tokens."""
    if scores.shape[-1] != len(experts):
        raise InvalidInputError(
            f"the router scores {scores.shape[-1]} experts, but its block has {len(experts)}"
        )


def route(
    context: ForwardContext,
    scores: Tensor,
    used: int,
    factor: float = 1,
    scales: Tensor | None = None,
) -> Routing:
    """The `used` best experts by `scores` [batch, tokens, experts], and their softmax.

    `factor` multiplies the scores, and `scales` [experts] the shares.
    """
    choose = ops.route if context.fused else reference.route
    routing = choose(scores.flatten(0, 1), used, factor, scales)
    return Routing(*(each.unflatten(0, scores.shape[:2]) for each in routing))


@uncompiled  # no guard would notice that one expert was hooked or changed
@keeps_old_keywords
def mix_experts(
    context: ForwardContext, x: Tensor, experts: nn.ModuleList, chosen: Tensor, shares: Tensor
) -> Tensor:
    """Each token's chosen experts [batch, tokens, used], summed in those shares.

    The experts are called one by one where that could be noticed, and for the kernels' gradients.
    """
    if (device := _device_of(experts) or x.device) != x.device:
        x_there, chosen, shares = (each.to(device) for each in (x, chosen, shares))
        return mix_experts(context, x_there, experts, chosen, shares).to(x.device)
    rows, routing = x.flatten(0, 1), Routing(chosen.flatten(0, -2), shares.flatten(0, -2))
    find: Callable[[int], nn.Module] = experts.__getitem__
    if isinstance(experts, Experts):
        at_once = context.exact or not wants_gradient(x, shares)
        if at_once and not has_global_hooks() and experts.is_as_made():
            mix = exact.mix_experts if context.exact else ops.mix_experts
            return mix(rows, experts.stacks, routing).view_as(x)
        find = experts.make if experts.is_closed else find
    ops.forbid_capture(x.device)
    mixed = reference.by_expert(rows, routing, lambda e, own: find(e)(own[None], context)[0])
    return mixed.view_as(x)


def _device_of(experts: nn.ModuleList) -> torch.device | None:
    """That of the stacks; in an ordinary list, of the first weight."""
    weight = getattr(experts, "gate_data", None)
    weight = next(experts.parameters(), None) if weight is None else weight
    return None if weight is None else weight.device


@uncompiled
def routed_mlp(
    context: ForwardContext, x: Tensor, router: nn.Module, experts: nn.ModuleList, used: int
) -> Tensor:
    """The mixture of the `used` experts that `router` scores highest for each token."""
    [scores] = project(context, x, [router])
    check_scores(scores, experts)
    return mix_experts(context, x, experts, *route(context, scores, used))
