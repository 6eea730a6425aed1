"""A mixture of experts: small gated MLPs, of which each token uses a few."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ailia_kernels import Activation

from .blocks import gated_mlp
from .renamed import keeps_old_keywords
from .step import ForwardContext
from .weights import Weights

__all__ = ["Expert", "mix_experts", "read_experts"]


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


def read_experts(
    weights: Weights, count: int, hidden: int, width: int, activation: Activation
) -> nn.ModuleList:
    def linears(name: str, rows: int, columns: int, each: int = 1) -> Iterator[nn.Module]:
        weights.info(f"{name}.weight", (count, each * rows, columns))
        parts = count * each
        return (weights.part(index, parts).linear(name) for index in range(parts))

    if "ffn_gate_up_exps.weight" in weights:
        gates = ups = linears("ffn_gate_up_exps", hidden, width, each=2)  # they take turns
    else:
        gates, ups = linears("ffn_gate_exps", hidden, width), linears("ffn_up_exps", hidden, width)
    downs = linears("ffn_down_exps", width, hidden)
    return nn.ModuleList(Expert(next(gates), next(ups), down, activation) for down in downs)


@keeps_old_keywords
def mix_experts(
    context: ForwardContext, x: Tensor, experts: nn.ModuleList, chosen: Tensor, shares: Tensor
) -> Tensor:
    """Each token's chosen experts [batch, tokens, used], summed in those shares.

    The routing is read on the host, so a model that calls this is not `replayable`.
    """
    rows, picks = x.flatten(0, 1), chosen.flatten()
    shares = shares.reshape(-1, 1).to(x.dtype)
    groups = picks.argsort().split(picks.bincount(minlength=len(experts)).tolist())
    mixed = torch.zeros_like(rows)
    for expert, group in zip(experts, groups, strict=True):
        if len(group):
            tokens = group // chosen.shape[-1]
            mixed.index_add_(0, tokens, expert(rows[None, tokens], context)[0] * shares[group])
    return mixed.view_as(x)
