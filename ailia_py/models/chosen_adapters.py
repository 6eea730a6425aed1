"""Adapters that stay outside a model, so that each token of a step can take its own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ailia_kernels import LowRank, LowRankTable, Norm, ops, reference

__all__ = ["ChosenAdapters"]


class ChosenAdapters(NamedTuple):
    """Each changes the output of a layer, after the layer's hooks and any attached adapter."""

    numbers: Tensor  # int64 [tokens]: each one's adapter, or 0 for none
    tables: Mapping[nn.Module, LowRankTable]  # by the layer that they change
    # By embedding or head, then by number: the module whose output replaces that layer's.
    retrained: Mapping[nn.Module, Mapping[int, nn.Module]]
    costly: frozenset[int]  # the step's adapters that change an embedding or replace the head

    def changes(self, layer: nn.Module) -> bool:
        return layer in self.tables or bool(self._replacements(layer))

    def add_to(
        self,
        products: list[Tensor],
        x: Tensor,
        linears: Sequence[nn.Module],
        norm: Norm | None = None,
        exact: bool = False,
    ) -> list[Tensor]:
        """The `products` of `linears` with `x` [tokens, in] after `norm`, which it overwrites.

        If `exact`, PyTorch sees every operation.
        """
        changed = [index for index, linear in enumerate(linears) if linear in self.tables]
        if changed:
            add = reference.add_low_rank if exact else ops.add_low_rank
            tables = [self.tables[linears[index]] for index in changed]
            add([products[index] for index in changed], x, tables, self.numbers, norm)
        for index, linear in enumerate(linears):
            for number, head in self._replacements(linear):
                own = head(reference.rms_norm(x, norm))
                products[index] = self._where(number, own, products[index])
        return products

    def look_up(self, table: nn.Module, ids: Tensor) -> Tensor:
        """`table(ids)` for ids [1, tokens], as each token's adapter has it."""
        rows = table(ids)
        members = self.tables[table].members if table in self.tables else ()
        for number, member in enumerate(members):
            if member is not None and number in self.costly:
                rows = self._where(number, rows + _change_of_rows(member, ids[0]).to(rows), rows)
        for number, own in self._replacements(table):
            rows = self._where(number, own(ids), rows)
        return rows

    def _replacements(self, layer: nn.Module) -> list[tuple[int, nn.Module]]:
        return [each for each in self.retrained.get(layer, {}).items() if each[0] in self.costly]

    def _where(self, number: int, own: Tensor, others: Tensor) -> Tensor:
        return torch.where(self.numbers[:, None] == number, own.to(others), others)


def _change_of_rows(change: LowRank, ids: Tensor) -> Tensor:
    """By the kernel, since PyTorch's product would round a row by how many stand beside it."""
    a, b, scale = change
    narrow, rows = F.embedding(ids.to(a.device), a.T), a.new_zeros(len(ids), len(b))
    identity = torch.eye(len(a), device=a.device)
    return ops.add_low_rank([rows], narrow, [LowRank(identity, b, scale)])[0]
